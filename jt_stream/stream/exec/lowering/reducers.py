"""Lowers reducers: kernels measure a cell for the host, and spread the host's seed over it."""

from __future__ import annotations

import functools

from ....kernels import convolution, planes
from ....kernels.copy import convert
from ....kernels.launch import allocate
from ....kernels.operands import Buffer, Epilogue, View, Window
from ...ir import ops
from ...plan.memory.arena import Name
from ...plan.regions import Region
from ..program import Load, Save
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, one_sample, pass_on, write_grad

POINT = Window((1, 1))


@forward.register
def _hand_over(op: ops.Output | ops.Bins, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    x = inputs[0]
    if x.region != out.region or x.view.dtype != scope.wide:
        x = x.like(out.region, scope.wide)
        convert(inputs[0].crop(out.region).view, Epilogue(x.view))
    scope.program.add(Save(Name("measure", scope.number), (x.buffer,)))


@backward.register
def _take_back(
    op: ops.Output | ops.Bins, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,) = inputs
    upstream = x.like(grad.region, scope.wide)
    if isinstance(op, ops.Bins) and op.kind == "max":  # the host finds the ties by their values
        convert(x.crop(grad.region).view, Epilogue(upstream.view))
        scope.program.add(Save(Name("values", scope.number), (upstream.buffer,)))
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


def _counted(scope: Scope, inputs: Inputs, cell: Region) -> list[TileBuffer]:
    """The inputs' cells, or the positions that a mask keeps of them, in one row."""
    cells = [x.crop(cell) for x in inputs]
    if not scope.kept:
        return cells
    row = Region.at((0, 0), (1, scope.kept))
    places = _places(scope, "kept places", row)
    return [x.picked(places, row) for x in cells]


@forward.register
def _gather(op: ops.Reducer, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    measures = _measure(op, *(x.view for x in _counted(scope, inputs, out.region)))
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


# A product over pixels is the filter gradient of a 1 x 1 convolution, whose two other passes give
# its own gradients. It is wide: the weights of a softmax over an image are too small for half.


def _filter_shape(op: ops.Product, first: View, second: View) -> tuple[int, ...]:
    return first.channels, second.channels // op.groups, 1, 1


@forward.register
def _multiply(op: ops.Product, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    a, b = (one_sample(x.cast(scope.wide).view) for x in _counted(scope, inputs, out.region))
    sums, unused = allocate(_filter_shape(op, a, b), "float64"), allocate((a.channels,), "float64")
    convolution.filter_grad(b, a, POINT, sums, unused, False)
    scope.program.add(Save(Name("measure", scope.number), (sums,)))


@backward.register
def _multiply_back(
    op: ops.Product, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    cell = grad.region
    a, b = (one_sample(x.crop(cell).cast(scope.wide).view) for x in inputs)
    filters = convolution.Filters(scope.outside("seed", 0, _filter_shape(op, a, b)), op.groups)
    places = _places(scope, "masked places", cell) if scope.kept else None
    for number, x in enumerate(inputs):
        if target := targets(number):
            part = x.like(cell, scope.wide)
            write, other = (filters.input_grad, a) if number else (filters.forward, b)
            write(other, POINT, Epilogue(one_sample(part.view)))
            pass_on((part.picked(places, cell) if places else part).cast(x.view.dtype), x, target)
