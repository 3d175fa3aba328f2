"""Passes over the maps that go from one phase to another, which in a volume are large."""

from __future__ import annotations

import math
from collections.abc import Iterator

from . import ops
from .graph import Graph
from .node import Node

#: A map that waits for more phases than this is recalled. A residual block takes two.
NEAR_PHASES = 2
#: The multiply-adds for each value up to which a convolution of the image itself is cheap.
CHEAP_TAPS = 128


def _handed_over(graph: Graph) -> Iterator[tuple[int, int, int]]:
    """Each reader of an earlier phase's map, that map, and the reader's phase."""
    for index, node in enumerate(graph.nodes):
        phase = graph.phases[index] - isinstance(node.op, ops.Reducer)
        for source in dict.fromkeys(node.inputs):
            if graph.nodes[source].inputs and graph.phases[source] < phase:
                yield index, source, phase


def _reading(node: Node, old: int, new: int) -> Node:
    return node._replace(inputs=tuple(new if own == old else own for own in node.inputs))


def reload_skips(graph: Graph) -> Graph:
    """In a volume, let late readers `Reload` a map.

    A U-Net's decoder lags its skips by half the receptive field. Each tile would hold and store
    that margin along three axes, which is many times its cell. The copy that follows a recall
    reads each position in just one tile.
    """
    if graph.spatial_ndim < 3:
        return graph
    nodes, copies = list(graph.nodes), dict[tuple[int, int], int]()
    for reader, source, phase in _handed_over(graph):
        if phase - graph.phases[source] <= NEAR_PHASES:
            continue
        if (source, phase) not in copies:
            op, spec, *_ = nodes[source]
            nodes.append(Node(ops.Reload(ops.bounds_of(op)), spec, (source,)))
            nodes.append(
                Node(ops.Pointwise.copy(spec.shape[1]), spec, (len(nodes) - 1,), earliest=phase)
            )
            copies[source, phase] = len(nodes) - 1
        nodes[reader] = _reading(nodes[reader], source, copies[source, phase])
    return graph.rebuilt(nodes)


def recompute_cheap_maps(graph: Graph) -> Graph:
    """Compute a map again in a later phase, where it follows cheaply from what is there anyway.

    That is an image, or a map that is stored in any case.
    """
    old, edges = graph.nodes, list(_handed_over(graph))
    stored, nodes = {source for _, source, _ in edges}, list(old)

    def is_cheap(index: int) -> bool:
        op, spec, inputs, constants, *_ = old[index]
        if isinstance(op, ops.Convolution):
            is_first, weight = not any(old[i].inputs for i in inputs), old[constants[0] or 0].spec
            return is_first and math.prod(weight.shape) <= CHEAP_TAPS * spec.shape[1]
        return len(inputs) == 1 and isinstance(op, ops.Pointwise)

    def chain(index: int) -> list[int]:
        """The maps to compute again, from the last, or none if it must be stored."""
        if not is_cheap(index):
            return []
        source = old[index].inputs[0]
        if behind := chain(source):
            return [index, *behind]
        return [index] if source in stored or not old[source].inputs else []

    twins: dict[tuple[int, int], int] = {}
    for reader, source, phase in edges:
        for index in reversed(again := chain(source)):
            if (index, phase) not in twins:
                inputs = tuple(twins.get((own, phase), own) for own in old[index].inputs)
                nodes.append(old[index]._replace(inputs=inputs, earliest=phase))
                twins[index, phase] = len(nodes) - 1
        if again:
            nodes[reader] = _reading(nodes[reader], source, twins[source, phase])
    return graph.rebuilt(nodes)
