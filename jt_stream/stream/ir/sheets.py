"""The pass that fits a volume's layers to the CPU's kernels, which take two axes."""

from __future__ import annotations

from . import ops
from .graph import Graph
from .node import Node

_IDLE = ops.Window.point(3)


def split_into_sheets(graph: Graph) -> Graph:
    """Give convolutions their filters by depth tap, and pool the slices before the depth."""
    nodes = list(graph.nodes)
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, ops.MaxPool) and len(node.spec.size) == 3:
            *first, nodes[index] = _split(node.op, node, nodes[node.inputs[0]], len(nodes))
            nodes += first
        elif isinstance(node.op, ops.Convolution | ops.TransposedConvolution):
            weight, *others = node.constants
            spec = nodes[weight or 0].spec
            if len(spec.shape) == 5 and spec.shape[2] > 1:
                outs, ins, depth, *kernel = spec.shape
                spec = spec._replace(shape=(depth, outs, ins, *kernel))
                nodes[index] = node._replace(constants=(len(nodes), *others))
                nodes.append(Node(ops.ByDepthTap(), spec, constants=(weight,)))
    return graph.rebuilt(nodes)


def _split(op: ops.MaxPool, node: Node, source: Node, free: int) -> list[Node]:
    """One node or two. The first of two will have the index `free`."""
    old, new, pairs = source.spec.size, node.spec.size, list(zip(op.window, _IDLE, strict=True))
    flat = ops.MaxPool(ops.Window(*(idle[:1] + own[1:] for own, idle in pairs)), 0)
    deep = ops.MaxPool(ops.Window(*(own[:1] + idle[1:] for own, idle in pairs)), 1)
    if deep.window == _IDLE and old[0] == new[0]:
        return [node._replace(op=flat)]
    if flat.window == _IDLE and old[1:] == new[1:]:
        return [node._replace(op=deep)]
    between = node.spec._replace(shape=(*source.spec.shape[:3], *new[1:]))
    return [node._replace(op=flat, spec=between), node._replace(op=deep, inputs=(free,))]
