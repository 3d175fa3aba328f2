"""The two rules by which an operation is lowered, `forward` and `backward`, and what they get.

A rule sees all that its tile holds of each input, and whatever lies outside that is the padding at
the true border of the image. Regions count from the corner of the cell. Gradients are taken with
respect to a map *before* its clamp: the epilogues that `backward` writes through add to what is
there, and apply that gate unless the map `gates_itself`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....expressions.tree import Expr, nodes_of
from ....kernels.calls.operands import Buffer, Epilogue, Table, Variable, View, three
from ...ir import ops
from ...plan.memory.arena import Name
from ...plan.regions import Region
from ...plan.stages import Stage
from ..program import ProgramBuilder, Recipe
from .tile_buffer import Allocator, TileBuffer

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
    #: For a reducer, whether a mask leaves out some positions of its cell.
    is_masked: bool
    #: The regions of `plan/frames.py`, from the cell's corner. Without a call the window is empty.
    frame: Region
    window: Region
    #: In the backward step of a stage that `gates_itself`, its cell.
    result: TileBuffer | None = None

    def constant(self, position: int) -> Any:
        """The buffer of a constant, or None if it is absent."""
        shape = self.stage.constants[position]
        return shape and self.outside("constant", position, shape)

    def tables(self, tree: Expr) -> list[Table]:
        """All constants, as this tree reads them."""
        widths = {own.value: own.channels for own in nodes_of([tree]) if own.op == "constant"}
        positions = range(len(self.stage.constants))
        return [
            Table.of(self.constant(position), widths.get(position, 1)) for position in positions
        ]

    def total(self, position: int, shape: tuple[int, ...] | None = None) -> Buffer:
        """The float64 sum of a constant's gradient over the tiles. By default it has its shape."""
        shape = shape or self.stage.constants[position] or ()
        return self.program.outside(Name("total", self.number, position), shape, "float64")

    def arranged(self, part: int, shape: tuple[int, ...], dtype: str, recipe: Recipe) -> Buffer:
        """The buffer of what `recipe` makes of the stage's constants, once for each pass."""
        return self.program.outside(Name("arranged", self.number, part), shape, dtype, recipe)

    def whole(self, kind: str, planes: tuple[int, int], cell: Region) -> View:
        """The cell in a Var that has the stage's whole map."""
        return whole_view(self.program, Name(kind, self.number), planes, cell, self.wide)

    def saving(self, kind: str) -> Allocator:
        """Gives a buffer that the pass takes when the program has run."""
        return functools.partial(self.program.save, Name(kind, self.number))

    def table(self, number: int) -> Buffer:
        """The buffer of one of the operation's own arrays."""
        array = self.stage.op.table(number)
        dtype = self.wide if array.dtype.kind == "f" else "int32"
        return self.program.outside(Name("table", self.number, number), array.shape, dtype)

    def outside(self, kind: str, part: int, shape: tuple[int, ...]) -> Buffer:
        return self.program.outside(Name(kind, self.number, part), shape, self.wide)

    def variables(self, kind: str, of: int | None = None) -> Any:
        """A number for each axis that differs from run to run, such as the "cell"'s corner."""
        own = self.number if of is None else of
        return tuple(Variable(Name(kind, own, axis)) for axis in range(len(self.stage.axis_maps)))


def whole_view(
    program: ProgramBuilder, name: Name, planes: tuple[int, int], cell: Region, dtype: str
) -> View:
    """A stage's cell in a planar Var of its whole map, whose size no program depends on."""
    origin, plane, *steps = (Variable(Name("step", name.of, part)) for part in range(4))
    sample = Variable(Name("planes", name.of, planes[1]))
    fields: list[Any] = [origin, sample, plane, *steps, 1, *planes, *three(cell.shape, 1)]
    return View(program.whole(name, dtype), *fields)


@functools.singledispatch
def forward(op: ops.Op, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    """Write the cell `out`. A reducer takes in the cell's region."""
    raise NotImplementedError(f"{op} has no kernel")


@functools.singledispatch
def backward(op: ops.Op, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets) -> None:
    """Pass the cell's gradient on to the inputs' targets and the constants' totals.

    A reducer has its gradient from a seed, and only the region of `grad` means anything.
    """
    raise NotImplementedError(f"{op} has no kernel")
