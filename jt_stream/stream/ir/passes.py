"""The passes for both devices. After them, each map is the work of one kernel or one replay."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable

from . import ops
from .fusion import fuse
from .graph import Graph, ancestry
from .node import Node

#: The operations that read maps of any dtype, and all those that do not count as layers.
_CONVERTING = ops.Pointwise | ops.Concat | ops.Resample | ops.Replay | ops.Reducer
_NO_LAYER = _CONVERTING | ops.Gather | ops.Input


def optimise(graph: Graph, stored: str) -> Graph:
    """Fuse a graph, and give the maps that its layers read the dtype `stored`."""
    return set_storage(fuse(graph), stored)


def _ties_of(op: ops.Op) -> str:
    return "first" if isinstance(op, ops.Winners) else getattr(op, "ties", "ignored")


def choose_methods(graph: Graph, method_for: Callable[..., str]) -> Graph:
    """Choose each convolution's `method_for(window, groups, input channels, output shape, dtype)`.

    Convolutions that feed a maximum over the image, or a pool's indices, stay direct. Winograd's
    algorithm rounds equal windows differently, as cuDNN may in tiles of different shapes, and that
    breaks ties. cuDNN is still allowed where ties share one gradient.
    """
    nodes = list(graph.nodes)

    def feeding(wanted: Callable[[ops.Op], bool]) -> set[int]:
        found = [index for index, node in enumerate(nodes) if wanted(node.op)]
        return set(ancestry(found, lambda index: nodes[index].inputs))

    tied = feeding(lambda op: _ties_of(op) != "ignored")
    direct = feeding(lambda op: _ties_of(op) in ("each", "first"))
    for index, (op, spec, inputs, *_) in enumerate(graph.nodes):
        if index in direct or not isinstance(op, ops.AnyConvolution):
            continue
        source, is_transposed = nodes[inputs[0]].spec, isinstance(op, ops.TransposedConvolution)
        read, written = (spec, source) if is_transposed else (source, spec)
        method = method_for(op.window, op.groups, read.shape[1], written.shape, spec.dtype)
        if method == "winograd" and (is_transposed or index in tied):
            continue
        nodes[index] = nodes[index].with_op(method=method)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def set_storage(graph: Graph, stored: str) -> Graph:
    """Give each map the dtype in which tiles hold it.

    A map that depends on an image gets the narrow dtype `stored` if a layer reads or writes it, or
    if it lies between layers. Other maps keep the graph's dtype, so that losses and labels are not
    rounded, unless a kernel needs them in the same dtype as a narrow map.
    """
    nodes, from_image = graph.nodes, set[int]()
    same_dtype: dict[int, set[int]] = defaultdict(set)
    for index, (op, _, inputs, *_) in enumerate(nodes):
        if (isinstance(op, ops.Input) and op.is_image) or from_image.intersection(inputs):
            from_image.add(index)
        if isinstance(op, ops.SoftmaxPool) or not isinstance(op, _CONVERTING):
            for source in inputs:
                same_dtype[index].add(source)
                same_dtype[source].add(index)
    layers = [
        i for i, node in enumerate(nodes) if node.inputs and not isinstance(node.op, _NO_LAYER)
    ]
    upstream = ancestry(layers, lambda i: nodes[i].inputs)
    floats = (i for i in upstream if "float" in nodes[i].spec.dtype)
    between = (i for i in floats if i in same_dtype or nodes[i].spec.shape[1] > 1)
    narrow = fresh = {0} | from_image.intersection(between)
    while fresh := {other for index in fresh for other in same_dtype[index]} - narrow:
        narrow = narrow | fresh

    def held(index: int, node: Node) -> Node:
        if not node.spec.is_map or isinstance(node.op, ops.Reducer):
            return node
        spec = node.spec._replace(dtype=stored if index in narrow else graph.dtype)
        return node._replace(spec=spec, stopped=node.stopped or "float" not in node.spec.dtype)

    return dataclasses.replace(graph, nodes=tuple(held(*pair) for pair in enumerate(graph.nodes)))
