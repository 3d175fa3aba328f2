"""The two rules by which an operation is lowered, `forward` and `backward`, and what they get.

A rule sees all that its tile holds of each input, and whatever lies outside that is the padding at
the true border of the image. Regions count from the corner of the cell. Gradients are taken with
respect to a map *before* its clamp: the epilogues that `backward` writes through apply that gate,
and add to what is there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....kernels.operands import Buffer, Epilogue, Variable
from ...ir import ops
from ...plan.memory.arena import Name
from ...plan.stages import Stage
from ..program import ProgramBuilder
from .tile_buffer import TileBuffer

Inputs = Sequence[TileBuffer]
#: Gives the epilogue for all that the tile holds of one input, or None if it needs no gradient.
#: Once asked for, an epilogue must be written through.
Targets = Callable[[int], Epilogue | None]


class Scope(NamedTuple):
    """One stage in the program that is being built."""

    program: ProgramBuilder
    number: int
    stage: Stage
    #: The dtype of arithmetic.
    wide: str
    #: Which of its constants need a gradient.
    wanted: tuple[bool, ...]
    #: Whether the stage's gradient may be taken from what this program computes.
    differentiated: bool
    #: For a reducer, how many positions of its cell a mask keeps, or 0 if it keeps all.
    kept: int

    def constant(self, position: int) -> Any:
        """The buffer of a constant, or None if it is absent."""
        shape = self.stage.constants[position]
        return shape and self.outside("constant", position, shape)

    def total(self, position: int, shape: tuple[int, ...]) -> Buffer:
        """The float64 sum of a constant's gradient over the tiles."""
        return self.program.outside(Name("total", self.number, position), shape, "float64")

    def table(self, number: int) -> Buffer:
        """The buffer of one of the operation's own arrays."""
        array = self.stage.op.table(number)
        dtype = self.wide if array.dtype.kind == "f" else "int32"
        return self.program.outside(Name("table", self.number, number), array.shape, dtype)

    def outside(self, kind: str, part: int, shape: tuple[int, ...]) -> Buffer:
        return self.program.outside(Name(kind, self.number, part), shape, self.wide)

    def variables(self, kind: str, of: int | None = None) -> Any:
        """A corner in the whole map, such as the "cell"'s, which differs from run to run.

        It has a number for each axis that the operation sees.
        """
        axes = [i for i in range(len(self.stage.axis_maps)) if i != ops.across_of(self.stage.op)]
        return tuple(Variable(Name(kind, self.number if of is None else of, i)) for i in axes)


@functools.singledispatch
def forward(op: ops.Op, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    """Write the cell `out`. For a reducer, hand over what it measures of the cell's region."""
    raise NotImplementedError(f"{op} has no kernel")


@functools.singledispatch
def backward(op: ops.Op, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets) -> None:
    """Pass the cell's gradient on to the inputs' targets and the constants' totals.

    A reducer has its gradient from the host, and only the region of `grad` means anything.
    """
    raise NotImplementedError(f"{op} has no kernel")
