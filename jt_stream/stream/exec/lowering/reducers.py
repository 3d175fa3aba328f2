"""Lowers reducers: kernels measure a cell for the host, and spread the host's seed over it."""

from __future__ import annotations

import functools

from ....kernels import planes
from ....kernels.copy import convert
from ....kernels.launch import allocate
from ....kernels.operands import Buffer, Epilogue, View
from ...ir import ops
from ...plan.memory.arena import Name
from ...plan.regions import Region
from ..program import Load, Save
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, pass_on, write_grad


@forward.register
def _hand_over(
    op: ops.Output | ops.FirstMax, scope: Scope, inputs: Inputs, out: TileBuffer
) -> None:
    x = inputs[0]
    if x.region != out.region or x.view.dtype != scope.wide:
        x = x.like(out.region, scope.wide)
        convert(inputs[0].crop(out.region).view, Epilogue(x.view))
    scope.program.add(Save(Name("measure", scope.number), (x.buffer,)))


@backward.register
def _take_back(
    op: ops.Output | ops.FirstMax, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,) = inputs
    upstream = x.like(grad.region, scope.wide)
    scope.program.add(Load(Name("upstream", scope.number), upstream.buffer))
    pass_on(upstream.cast(x.view.dtype), x, targets(0))


def _places(scope: Scope, kind: str, region: Region) -> Buffer:
    places = allocate(region.shape, "int32")
    scope.program.add(Load(Name(kind, scope.number), places))
    return places


def _measure(op: ops.Reducer, x: View, *others: View) -> list[Buffer]:
    if isinstance(op, ops.SoftmaxPool):
        return planes.softmax_sums(x, *others)
    if isinstance(op, ops.SharedMax):
        return planes.largest_and_ties(x)
    if isinstance(op, ops.Max):
        return [planes.largest(x, -1 if isinstance(op, ops.Min) else 1)]
    return planes.sums(x, squares=isinstance(op, ops.Moments))


@forward.register
def _gather(op: ops.Reducer, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    cells = [x.crop(out.region) for x in inputs]
    if scope.kept:  # those positions, in one row
        row = Region.at((0, 0), (1, scope.kept))
        places = _places(scope, "kept places", row)
        cells = [x.picked(places, row) for x in cells]
    measures = _measure(op, *(x.view for x in cells))
    scope.program.add(Save(Name("measure", scope.number), tuple(measures)))


def _write(op: ops.Reducer, scope: Scope, cells: Inputs, number: int, to: Epilogue) -> None:
    """The gradient of one input's cell. The host's seeds are laid out as the kernels take them."""
    x = cells[0].view
    batch = x.var.shape[0]
    if isinstance(op, ops.SoftmaxPool):
        table = scope.outside("seed", 0, (batch, x.channels + 2))
        planes.attention_grad(x, cells[1].view, table, bool(number), to)
        return
    slope, level, centre = (scope.outside("seed", k, (batch, x.channels)) for k in range(3))
    planes.apply(x, slope, level, centre, to, matches=isinstance(op, ops.Max))


@backward.register
def _scatter(
    op: ops.Reducer, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    cell = grad.region
    cells = [x.crop(cell) for x in inputs]
    places = _places(scope, "masked places", cell) if scope.kept else None
    for number, x in enumerate(inputs):
        write, target = functools.partial(_write, op, scope, cells, number), targets(number)
        if places and target:
            part = x.like(cell)
            write(Epilogue(part.view))
            pass_on(part.picked(places, cell), x, target)
        else:
            write_grad(x, cell, target, write)
