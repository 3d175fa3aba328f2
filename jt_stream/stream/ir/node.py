"""`Node`: an operation in its place in a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .ops import Op
from .spec import TensorSpec


class Node(NamedTuple):
    """Its operands are earlier nodes, by index."""

    op: Op
    spec: TensorSpec
    inputs: tuple[int, ...] = ()
    constants: tuple[int | None, ...] = ()
    #: Whether `stop_grad` ends the gradient here.
    stopped: bool = False
    #: The phase before which it is not computed, though its operands would allow that.
    earliest: int = 0

    @property
    def operands(self) -> tuple[int, ...]:
        return *self.inputs, *(index for index in self.constants if index is not None)

    def renumbered(self, new: Callable[[int], int]) -> Node:
        constants = tuple(None if index is None else new(index) for index in self.constants)
        return self._replace(inputs=tuple(map(new, self.inputs)), constants=constants)
