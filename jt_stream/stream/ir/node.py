"""`Node`: one operation of a graph, with its operands and the type of its result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from .ops import Op
from .spec import TensorSpec


class Node(NamedTuple):
    """An operation and its operands, which are the indices of earlier nodes."""

    op: Op
    spec: TensorSpec
    inputs: tuple[int, ...] = ()
    constants: tuple[int | None, ...] = ()
    #: Whether `stop_grad` ends the gradient here.
    stopped: bool = False
    #: The earliest phase in which to compute the node, even if its operands are known sooner.
    earliest: int = 0

    @property
    def operands(self) -> tuple[int, ...]:
        return *self.inputs, *(index for index in self.constants if index is not None)

    def with_op(self, **attributes: Any) -> Node:
        """Return this node with some attributes of its operation changed."""
        return self._replace(op=dataclasses.replace(self.op, **attributes))

    def rewired(self, old: int, new: int) -> Node:
        """Return this node with the input `old` replaced by `new`."""
        return self._replace(inputs=tuple(new if own == old else own for own in self.inputs))

    def renumbered(self, new: Callable[[int], int]) -> Node:
        constants = tuple(None if index is None else new(index) for index in self.constants)
        return self._replace(inputs=tuple(map(new, self.inputs)), constants=constants)
