"""The pass that fits a volume's max-pools to the CPU's kernels, which take two axes."""

from __future__ import annotations

from . import ops
from .graph import Graph
from .node import Node

_IDLE = ops.WindowSpec.point(3)


def split_pools_by_axis(graph: Graph) -> Graph:
    """Pool the slices before the depth."""
    nodes = list(graph.nodes)
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, ops.MaxPool) and len(node.spec.size) == 3:
            *first, nodes[index] = _split(node.op, node, nodes[node.inputs[0]], len(nodes))
            nodes += first
    return graph.rebuilt(nodes)


def _split(op: ops.MaxPool, node: Node, source: Node, free: int) -> list[Node]:
    """One node or two. The first of two will have the index `free`."""
    old, new, pairs = source.spec.size, node.spec.size, list(zip(op.window, _IDLE, strict=True))
    flat = ops.MaxPool(ops.WindowSpec(*(idle[:1] + own[1:] for own, idle in pairs)), 0)
    deep = ops.MaxPool(ops.WindowSpec(*(own[:1] + idle[1:] for own, idle in pairs)), 1)
    if deep.window == _IDLE and old[0] == new[0]:
        return [node._replace(op=flat)]
    if flat.window == _IDLE and old[1:] == new[1:]:
        return [node._replace(op=deep)]
    between = node.spec._replace(shape=(*source.spec.shape[:3], *new[1:]))
    return [node._replace(op=flat, spec=between), node._replace(op=deep, inputs=(free,))]
