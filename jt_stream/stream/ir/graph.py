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
    """Node 0 is the image. Print it for a listing."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    #: Summaries that are computed though no output needs them, as they move running statistics.
    effects: tuple[int, ...]
    #: Of arithmetic, weights and results.
    dtype: str
    #: The spatial axes that the module sees. The maps of a signal, which has one, are one row high.
    spatial_ndim: int = 2

    @cached_property
    def phases(self) -> tuple[int, ...]:
        """For each node, the first sweep over the image that can use its result."""
        found: list[int] = []
        for node in self.nodes:
            earliest = max([node.earliest, *(found[index] for index in node.operands)])
            found.append(earliest + isinstance(node.op, Reducer))
        return tuple(found)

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
        """Of those `nodes` that the outputs and effects need, each after its operands."""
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


def ancestry(lasts: Sequence[Item], behind: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """These items and all that lie `behind` them, each after those behind it."""
    done: dict[Item, None] = {}
    stack = list(reversed(lasts))
    while stack:
        if waiting := [item for item in behind(stack[-1]) if item not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)
