"""The pass that splits 3-D max-pools into 2-D ones, since the CPU's kernels are 2-D."""

from __future__ import annotations

from . import ops
from .graph import Graph
from .node import Node

_IDENTITY = ops.WindowSpec.point(3)


def split_pools_by_axis(graph: Graph) -> Graph:
    """Make each 3-D max-pool a pool within the slices, followed by a pool along the depth."""
    if graph.spatial_ndim < 3:
        return graph
    nodes = list(graph.nodes)
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, ops.MaxPool) and len(node.spec.size) == 3:
            *first, nodes[index] = _split(node.op, node, nodes[node.inputs[0]], len(nodes))
            nodes += first
    return graph.rebuilt(nodes)


def _split(op: ops.MaxPool, node: Node, source: Node, free: int) -> list[Node]:
    """Return the one or two pools that replace `node`. The first of two gets the index `free`."""
    old, new, pairs = source.spec.size, node.spec.size, list(zip(op.window, _IDENTITY, strict=True))
    flat = ops.MaxPool(ops.WindowSpec(*(idle[:1] + own[1:] for own, idle in pairs)), 0)
    deep = ops.MaxPool(ops.WindowSpec(*(own[:1] + idle[1:] for own, idle in pairs)), 1)
    if deep.window == _IDENTITY and old[0] == new[0]:
        return [node._replace(op=flat)]
    if flat.window == _IDENTITY and old[1:] == new[1:]:
        return [node._replace(op=deep)]
    between = node.spec._replace(shape=(*source.spec.shape[:3], *new[1:]))
    return [node._replace(op=flat, spec=between), node._replace(op=deep, inputs=(free,))]
