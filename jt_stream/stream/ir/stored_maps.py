"""Passes that shrink the maps stored between phases, by reloading or recomputing them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from . import ops
from .graph import Graph
from .node import Node

#: A map that is read more than this many phases later is reloaded. A residual block takes two.
NEAR_PHASES = 2
#: A convolution of the image is cheap if each value takes at most this many multiply-adds.
CHEAP_TAPS = 128


def _edges_between_phases(graph: Graph) -> Iterator[tuple[int, int, int]]:
    """Yield (reader, map, reader's phase) for each read of a map that an earlier phase computed."""
    for index, node in enumerate(graph.nodes):
        phase = graph.computed_in(index)
        for source in dict.fromkeys(node.inputs):
            if graph.nodes[source].inputs and graph.phases[source] < phase:
                yield index, source, phase


def reload_skips(graph: Graph, near: int = NEAR_PHASES) -> Graph:
    """In a volume, make what reads a map over `near` phases later, such as a skip, `Reload` it.

    A U-Net's decoder lags its skips by half the receptive field. Each tile would otherwise hold and
    store that margin along three axes, which is many times its cell. A copy follows each reload, so
    that every position is reloaded by just one tile.
    """
    if graph.spatial_ndim < 3:
        return graph
    nodes, copies = list(graph.nodes), dict[tuple[int, int], int]()
    for reader, source, phase in _edges_between_phases(graph):
        if phase - graph.phases[source] <= near:
            continue
        if (source, phase) not in copies:
            op, spec, *_ = nodes[source]
            nodes.append(Node(ops.Reload(ops.bounds_of(op)), spec, (source,)))
            copy = ops.Pointwise.copy(spec.shape[1])
            nodes.append(Node(copy, spec, (len(nodes) - 1,), earliest=phase))
            copies[source, phase] = len(nodes) - 1
        nodes[reader] = nodes[reader].rewired(source, copies[source, phase])
    return graph.rebuilt(nodes) if copies else graph


def postpone_decoder(graph: Graph) -> Graph | None:
    """Move all from the first upsampling onwards to a second phase, which reloads its skips.

    Return None for a graph that never upsamples, or that has several phases already.
    """

    def upsamples(node: Node) -> bool:
        if not isinstance(node.op, ops.TransposedConvolution | ops.Resample):
            return False
        return math.prod(node.spec.size) > math.prod(graph.nodes[node.inputs[0]].spec.size)

    maps = (index for index, node in enumerate(graph.nodes) if node.spec.is_map)
    if any(map(graph.computed_in, maps)) or not any(map(upsamples, graph.nodes)):
        return None
    nodes = [node._replace(earliest=int(upsamples(node))) for node in graph.nodes]
    return reload_skips(graph.rebuilt(nodes), near=0)


def recompute_cheap_maps(graph: Graph) -> Graph:
    """Recompute a map in a later phase if it follows cheaply from an image or a stored map."""
    old, edges = graph.nodes, list(_edges_between_phases(graph))
    stored, nodes = {source for _, source, _ in edges}, list(old)

    def is_cheap(index: int) -> bool:
        op, spec, inputs, constants, *_ = old[index]
        if isinstance(op, ops.Convolution):
            is_first, weight = not any(old[i].inputs for i in inputs), old[constants[0] or 0].spec
            return is_first and math.prod(weight.shape) <= CHEAP_TAPS * spec.shape[1]
        return len(inputs) == 1 and isinstance(op, ops.Pointwise)

    def chain(index: int) -> list[int]:
        """Return the maps to recompute for this one, last first, or none if it must be stored."""
        if not is_cheap(index):
            return []
        source = old[index].inputs[0]
        if behind := chain(source):
            return [index, *behind]
        return [index] if source in stored or not old[source].inputs else []

    copies: dict[tuple[int, int], int] = {}
    for reader, source, phase in edges:
        for index in reversed(again := chain(source)):
            if (index, phase) not in copies:
                inputs = tuple(copies.get((own, phase), own) for own in old[index].inputs)
                nodes.append(old[index]._replace(inputs=inputs, earliest=phase))
                copies[index, phase] = len(nodes) - 1
        if again:
            nodes[reader] = nodes[reader].rewired(source, copies[source, phase])
    return graph.rebuilt(nodes)
