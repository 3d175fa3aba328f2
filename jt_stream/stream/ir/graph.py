"""`Graph`: what a module does to an image of one shape. It is immutable and hashable."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from .node import Node
from .ops import Input, Reducer
from .text import format_graph

Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True, repr=False)
class Graph:
    """Nodes in topological order, of which node 0 is the image. Print it for a listing."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    #: Summaries that no output needs, but which are computed because they update running
    #: statistics.
    effects: tuple[int, ...]
    #: The dtype of arithmetic, weights and results.
    dtype: str
    #: The number of spatial axes that the module sees. A 1-D signal has maps that are one row high.
    spatial_ndim: int = 2

    @cached_property
    def phases(self) -> tuple[int, ...]:
        """For each node, the first sweep over the image that can use its result."""
        found: list[int] = []
        for node in self.nodes:
            earliest = max([node.earliest, *(found[index] for index in node.operands)])
            found.append(earliest + isinstance(node.op, Reducer))
        return tuple(found)

    def computed_in(self, index: int) -> int:
        """Return the phase that computes a node. A reducer's result is usable one phase later."""
        return self.phases[index] - isinstance(self.nodes[index].op, Reducer)

    @cached_property
    def readers(self) -> list[list[int]]:
        """For each node, the nodes that have it as an input, once for each use."""
        found: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for source in node.inputs:
                found[source].append(index)
        return found

    @cached_property
    def requires_grad(self) -> tuple[bool, ...]:
        """For each node, whether its gradient leads to an input or constant that wants one."""
        found: list[bool] = []
        for node in self.nodes:
            leads = any(found[index] for index in node.operands)
            if not node.operands:
                leads = not isinstance(node.op, Input) or node.op.requires_grad
            found.append(leads and not node.stopped and "float" in node.spec.dtype)
        return tuple(found)

    def rebuilt(self, nodes: Sequence[Node]) -> Graph:
        """Return a graph of those `nodes` that the outputs and effects need, sorted anew."""
        order = ancestry([0, *self.outputs, *self.effects], lambda index: nodes[index].operands)
        new = {old: index for index, old in enumerate(order)}.__getitem__
        return replace(
            self,
            nodes=tuple(nodes[old].renumbered(new) for old in order),
            outputs=tuple(map(new, self.outputs)),
            effects=tuple(map(new, self.effects)),
        )

    def __repr__(self) -> str:
        return format_graph(self.nodes, self.phases, self.outputs)


def ancestry(roots: Sequence[Item], parents: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Return `roots` and all their ancestors, each after its `parents`."""
    done: dict[Item, None] = {}
    pending = list(reversed(roots))
    while pending:
        if waiting := [item for item in parents(pending[-1]) if item not in done]:
            pending += reversed(waiting)
        else:
            done[pending.pop()] = None
    return list(done)
