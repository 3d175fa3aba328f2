"""The pass that fits a graph to cuDNN, and the links that its calls make between maps.

cuDNN takes dense maps only, so the rows of a call's input are a stride times as long as those of
its output, margins included. That *links* the two, and maps that are linked form a *family*.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from . import ops
from .formats import is_depthwise
from .graph import Graph
from .node import Node

#: A map, the map that it is linked to, and how many times as fine the first is along each axis.
Link = tuple[int, int, ops.Sizes]


def links_of(index: int, node: Any) -> Iterator[Link]:
    """The links that a node or a stage makes. The first is that of its own two sides."""
    if ops.by_library(node.op):
        source, *added = node.inputs
        stride = node.op.window.stride
        yield (
            (source, index, stride)
            if isinstance(node.op, ops.Convolution)
            else (index, source, stride)
        )
        yield from ((other, index, stride) for other in added)


class Families:
    """Maps by the links between them. `scales` has how fine each is within its family."""

    def __init__(self) -> None:
        self.members: dict[int, list[int]] = {}
        self.scales: dict[int, tuple[Fraction, ...]] = {}

    def join(self, fine: int, coarse: int, stride: ops.Sizes) -> bool:
        """Returns False, and changes nothing, if other links give the two another ratio."""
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
    """`takes_ceiling` says whether the depthwise kernels for a window can clamp their input."""
    nodes, readers = list(graph.nodes), defaultdict[int, list[int]](list)
    families = Families()
    for index, node in enumerate(graph.nodes):
        for source in node.inputs:
            readers[source].append(index)
        # Two ways to one map can differ in their strides only where it is tiny.
        if not all(families.join(*link) for link in links_of(index, node)):
            nodes[index] = _changed(node, method="direct")
    of_floats = set[int]()
    for index, node in enumerate(graph.nodes):
        if "float" in getattr(node.op, "read_as", "") or of_floats.intersection(node.inputs):
            of_floats.add(index)
        if not ops.by_library(nodes[index].op):
            continue
        if index in of_floats and isinstance(node.op, ops.Convolution):
            nodes[index] = _changed(nodes[index], may_meet_nan=True)
        own = [nodes[reader] for reader in readers[index]]
        if (ceiling := ops.bounds_of(node.op)[1]) < math.inf and all(
            _can_clamp(reader, index, node, takes_ceiling) for reader in own
        ):
            nodes[index] = _changed(nodes[index], leaves_ceiling=True)
            for reader in readers[index]:
                nodes[reader] = _changed(nodes[reader], ceiling=ceiling)
    return graph.rebuilt(_cut_at_strides(nodes, readers) if graph.spatial_ndim == 3 else nodes)


def _changed(node: Node, **attributes: Any) -> Node:
    return node._replace(op=dataclasses.replace(node.op, **attributes))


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


def _cut_at_strides(nodes: list[Node], readers: Mapping[int, Sequence[int]]) -> list[Node]:
    """Copy the coarse side of each strided call, where other calls would join its family.

    A margin of two at the coarsest map is 64 at the finest, which in a volume is much of a tile.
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
            inputs = (len(nodes) - 1 if own == coarse else own for own in nodes[reader].inputs)
            nodes[reader] = nodes[reader]._replace(inputs=tuple(inputs))
    return nodes
