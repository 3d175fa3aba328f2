"""The pass that turns an operation on a volume into one on its slices and one along its depth."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from . import ops
from .graph import Graph
from .node import Node

#: What each attribute with an entry for every axis has for one that is left alone.
_IDLE = {"bands": None, "pad": 0}


def split_into_sheets(graph: Graph) -> Graph:
    nodes = list(graph.nodes)
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, ops.SheetOp) and len(node.spec.size) == 3:
            *first, nodes[index] = _split(node.op, node, graph.nodes[node.inputs[0]], len(nodes))
            nodes += first
    return graph.rebuilt(nodes)


def _split(op: ops.SheetOp, node: Node, source: Node, free: int) -> list[Node]:
    """One node or two. The first of two will have the index `free`."""
    old, new = source.spec.size, node.spec.size
    flat, deep = _on_sheets(op, 0, old), _on_sheets(op, 1, old)
    if _is_idle(deep) and old[0] == new[0]:
        return [node._replace(op=flat)]
    if _is_idle(flat) and old[1:] == new[1:]:
        return [node._replace(op=deep)]
    # A max-pool's first maximum, and the taps of the others, are in raster order.
    depth_first = isinstance(op, ops.Unfold) or (isinstance(op, ops.Resample) and new[0] < old[0])
    first, second = (deep, flat) if depth_first else (flat, deep)
    size = (new[0], *old[1:]) if depth_first else (old[0], *new[1:])
    batch, channels = source.spec.shape[:2]
    if isinstance(first, ops.Unfold):
        channels *= math.prod(first.window.kernel)
    elif isinstance(first, ops.Fold):
        channels //= math.prod(first.window.kernel)
    between = node.spec._replace(shape=(batch, channels, *size))
    if isinstance(second, ops.BorderPad):
        second = dataclasses.replace(second, size=(size[0], size[2]))
    return [node._replace(op=first, spec=between), node._replace(op=second, inputs=(free,))]


def _on_sheets(op: ops.SheetOp, across: int, size: ops.Sizes) -> ops.SheetOp:
    """Across the axis 0, what it does to rows and columns. Across 1, what it does to the depth."""

    def pair(values: tuple[Any, ...], idle: Any) -> tuple[Any, ...]:
        return (values[0], idle) if across else values[1:]

    changes: dict[str, Any] = {
        name: pair(getattr(op, name), idle) for name, idle in _IDLE.items() if hasattr(op, name)
    }
    if isinstance(op, ops.BorderPad):
        changes["size"] = pair(size, size[2])
    if isinstance(op, ops.MaxPool | ops.Unfold | ops.Fold):
        changes["window"] = ops.Window(*map(pair, op.window, (1, 1, 1, 0)))
    return dataclasses.replace(op, across=across, **changes)


def _is_idle(op: ops.SheetOp) -> bool:
    if isinstance(op, ops.MaxPool | ops.Unfold | ops.Fold):
        return op.window == ops.Window.point(2)
    return not any(any(getattr(op, name, ())) for name in _IDLE)
