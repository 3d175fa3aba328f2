"""The two rules by which an operation is lowered, `forward` and `backward`, and their arguments.

A rule sees all that its tile holds of each input. Whatever lies outside that is the padding at the
true border of the image. Regions count from the corner of the cell. Gradients are taken with
respect to a map *before* its clamp: the epilogues that `backward` writes through add to what is
there, and apply the clamp's gradient (the *gate*) unless the map `gates_itself`.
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
from .tile_buffer import TileBuffer

Inputs = Sequence[TileBuffer]
#: Returns the epilogue for the gradient of all that the tile holds of an input, or None if the
#: input needs no gradient. A rule that asks for an epilogue must write through it.
Targets = Callable[[int], Epilogue | None]


class Scope(NamedTuple):
    """What a rule knows of its stage, and its access to the program that is being built."""

    program: ProgramBuilder
    number: int
    stage: Stage
    #: The dtype of arithmetic.
    wide: str
    #: Which of the stage's constants need a gradient.
    wanted: tuple[bool, ...]
    #: Whether a backward step may use this step's results, such as a max-pool's argmax.
    differentiated: bool
    #: For a reducer, whether a mask leaves out some positions of its cell.
    is_masked: bool
    #: The regions of `plan/frames.py`, from the cell's corner. Only cuDNN's calls have a window.
    frame: Region
    window: Region
    #: In the backward step of a stage that `gates_itself`, the cell of its map.
    result: TileBuffer | None = None

    def constant(self, position: int) -> Any:
        """Return the buffer of a constant, or None if it is absent."""
        shape = self.stage.constants[position]
        return shape and self.outside("constant", position, shape)

    def tables(self, tree: Expr) -> list[Table]:
        """Return all constants, each with as many channels as this expression reads of it."""
        widths = {own.value: own.channels for own in nodes_of([tree]) if own.op == "constant"}
        positions = range(len(self.stage.constants))
        return [Table.of(self.constant(k), widths.get(k, 1)) for k in positions]

    def total(self, position: int, shape: tuple[int, ...] | None = None) -> Buffer:
        """Return the float64 sum of a constant's gradient over all tiles."""
        shape = shape or self.stage.constants[position] or ()
        return self.program.outside(Name("total", self.number, position), shape, "float64")

    def arranged(self, part: int, shape: tuple[int, ...], dtype: str, recipe: Recipe) -> Buffer:
        """Return the buffer of what `recipe` makes of the stage's constants, once per pass."""
        return self.program.outside(Name("arranged", self.number, part), shape, dtype, recipe)

    def whole(self, kind: str, planes: tuple[int, int], cell: Region) -> View:
        """Return a view of the cell within a Var that has the stage's whole map."""
        return whole_view(self.program, Name(kind, self.number), planes, cell, self.wide)

    def table(self, number: int) -> Buffer:
        """Return the buffer of one of the operation's lookup tables."""
        array = self.stage.op.table(number)
        dtype = self.wide if array.dtype.kind == "f" else "int32"
        return self.program.outside(Name("table", self.number, number), array.shape, dtype)

    def outside(self, kind: str, part: int, shape: tuple[int, ...]) -> Buffer:
        return self.program.outside(Name(kind, self.number, part), shape, self.wide)

    def variables(self, kind: str, of: int | None = None) -> Any:
        """Return a run-time number for each axis, such as the corner of the "cell"."""
        own = self.number if of is None else of
        return tuple(Variable(Name(kind, own, axis)) for axis in range(len(self.stage.axis_maps)))


def whole_view(
    program: ProgramBuilder, name: Name, planes: tuple[int, int], cell: Region, dtype: str
) -> View:
    """View a cell in a planar Var of a whole map, whose size is only known at run time."""
    origin, plane, *steps = (Variable(Name("step", name.of, part)) for part in range(4))
    sample = Variable(Name("planes", name.of, planes[1]))
    fields: list[Any] = [origin, sample, plane, *steps, 1, *planes, *three(cell.shape, 1)]
    return View(program.whole(name, dtype), *fields)


@functools.singledispatch
def forward(op: ops.Op, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    """Record the kernels that write the cell `out`. For a reducer, `out` only gives the region."""
    raise NotImplementedError(f"{op} has no kernel")


@functools.singledispatch
def backward(op: ops.Op, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets) -> None:
    """Record the kernels that pass a cell's gradient to the inputs' targets and constants' totals.

    A reducer takes its gradient from a seed, and `grad` only gives the region.
    """
    raise NotImplementedError(f"{op} has no kernel")
