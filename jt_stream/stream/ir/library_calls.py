"""The pass that fits a graph to cuDNN, and the constraints that cuDNN puts on buffers.

cuDNN takes only dense maps, so the rows of a call's input must be `stride` times as long as those
of its output, margins included. That *links* the two maps. Linked maps form a *family*.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from . import ops
from .formats import is_depthwise
from .graph import Graph
from .node import Node

#: The finer map, the coarser map, and the ratio of their resolutions along each axis.
Link = tuple[int, int, ops.Sizes]


def links_of(index: int, node: Any) -> Iterator[Link]:
    """Yield the links that a node or a stage makes, starting with that of its main input."""
    if ops.by_library(node.op):
        (source, *added), stride = node.inputs, node.op.window.stride
        is_transposed = isinstance(node.op, ops.TransposedConvolution)
        yield (index, source, stride) if is_transposed else (source, index, stride)
        yield from ((other, index, stride) for other in added)


class Families:
    """A union-find of linked maps. `scales` has each map's resolution relative to its family."""

    def __init__(self) -> None:
        self.members: dict[int, list[int]] = {}
        self.scales: dict[int, tuple[Fraction, ...]] = {}

    def join(self, fine: int, coarse: int, stride: ops.Sizes) -> bool:
        """Link two maps. Return False, changing nothing, if they already have another ratio."""
        for index in (fine, coarse):
            self.members.setdefault(index, [index])
            self.scales.setdefault(index, (Fraction(1),) * len(stride))
        sides = zip(self.scales[fine], self.scales[coarse], stride, strict=True)
        factors = [ours / (theirs * step) for ours, theirs, step in sides]
        if self.members[fine] is self.members[coarse]:
            return set(factors) == {1}
        for index in self.members[coarse]:
            self.scales[index] = tuple(
                a * b for a, b in zip(self.scales[index], factors, strict=True)
            )
            self.members[fine].append(index)
            self.members[index] = self.members[fine]
        return True

    def __iter__(self) -> Iterator[list[int]]:
        return (members for index, members in self.members.items() if index == members[0])


def fit_to_library(graph: Graph, takes_ceiling: Callable[[Any], bool]) -> Graph:
    """Settle which convolutions cuDNN can run, and which of their clamps it can fuse.

    `takes_ceiling(window)` says whether the depthwise kernels can clamp their input from above.
    """
    nodes, readers, families = list(graph.nodes), graph.readers, Families()
    for index, node in enumerate(graph.nodes):
        # Two paths to one map can differ in their total stride only if the map is tiny.
        if not all(families.join(*link) for link in links_of(index, node)):
            nodes[index] = node.with_op(method="direct")
    from_floats = set[int]()
    for index, node in enumerate(graph.nodes):
        if "float" in getattr(node.op, "read_as", "") or from_floats.intersection(node.inputs):
            from_floats.add(index)
        if not ops.by_library(nodes[index].op):
            continue
        if index in from_floats and isinstance(node.op, ops.Convolution):
            nodes[index] = nodes[index].with_op(may_meet_nan=True)
        own = [nodes[reader] for reader in readers[index]]
        if (ceiling := ops.bounds_of(node.op)[1]) < math.inf and all(
            _can_clamp(reader, index, node, takes_ceiling) for reader in own
        ):
            nodes[index] = nodes[index].with_op(leaves_ceiling=True)
            for reader in readers[index]:
                nodes[reader] = nodes[reader].with_op(ceiling=ceiling)
    return graph.rebuilt(_cut_at_strides(nodes, readers) if graph.spatial_ndim == 3 else nodes)


def _can_clamp(
    reader: Node, index: int, source: Node, takes_ceiling: Callable[[Any], bool]
) -> bool:
    op = reader.op
    return (
        isinstance(op, ops.Convolution)
        and reader.inputs == (index,)
        and is_depthwise(reader, source)
        and takes_ceiling(op.window)
    )


def _cut_at_strides(nodes: list[Node], readers: Sequence[Sequence[int]]) -> list[Node]:
    """Insert a copy on the coarse side of each strided call, so that no family spans a stride.

    A margin of 2 at the coarsest map is 64 at the finest, which in a volume is much of a tile.
    """

    def copy_of(index: int) -> Node:
        return Node(ops.Pointwise.copy(nodes[index].spec.shape[1]), nodes[index].spec, (index,))

    for index, node in enumerate(list(nodes)):
        if not any(max(stride) > 1 for *_, stride in links_of(index, node)):
            continue
        if isinstance(node.op, ops.Convolution):
            coarse, linked = index, [i for i in readers[index] if ops.by_library(nodes[i].op)]
        else:
            coarse = node.inputs[0]
            linked = [index] * ops.by_library(nodes[coarse].op)
        if linked:
            nodes.append(copy_of(coarse))
        for reader in linked:
            nodes[reader] = nodes[reader].rewired(coarse, len(nodes) - 1)
    return nodes
