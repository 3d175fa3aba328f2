"""Lowers reducers: kernels measure a cell, and in the backward pass spread a seed over it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ....kernels import convolution, planes, statistics
from ....kernels.copy import convert
from ....kernels.launch import allocate
from ....kernels.operands import Buffer, Epilogue, View, Window
from ...ir import ops
from ...plan.memory.arena import Name
from ...plan.regions import Region
from ..program import Load, Save
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, pass_on, write_grad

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
    scope.program.add(Load(Name("upstream", scope.number), upstream.buffer))
    pass_on(upstream.cast(x.view.dtype), x, targets(0))


def _places(scope: Scope, kind: str, region: Region) -> Buffer:
    places = allocate(region.shape, "int32")
    scope.program.add(Load(Name(kind, scope.number), places))
    return places


def _peaks(op: ops.Max, x: View) -> list[Buffer]:
    return (
        planes.largest_and_ties(x)
        if isinstance(op, ops.SharedMax)
        else [planes.largest(x, op.sign)]
    )


def _running(scope: Scope, shape: tuple[int, ...]) -> Buffer:
    return scope.program.outside(Name("running", scope.number), shape, "float64")


def _counted(scope: Scope, inputs: Inputs, cell: Region) -> list[TileBuffer]:
    """The inputs' cells, or the positions that a mask keeps of them, in one row."""
    cells = [x.crop(cell) for x in inputs]
    if not scope.kept:
        return cells
    row = Region.at([0] * len(cell), [*[1] * (len(cell) - 1), scope.kept])
    places = _places(scope, "kept places", row)
    return [x.picked(places, row) for x in cells]


@forward.register
def _find_peaks(op: ops.Max, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    measures = _peaks(op, _counted(scope, inputs, out.region)[0].view)
    scope.program.add(Save(Name("measure", scope.number), tuple(measures)))


@forward.register
def _gather(op: ops.Statistic, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    cells = _counted(scope, inputs, out.region)
    x, *scores = (cell.view for cell in cells)
    measures = planes.softmax_sums(x, *scores) if scores else planes.sums(x, op.kind == "moments")
    running = _running(scope, (*cells[0].planes, 3))
    statistics.join(op.kind, measures, cells[0].region.area, running)


def _spread(
    scope: Scope,
    inputs: Inputs,
    cell: Region,
    targets: Targets,
    write: Callable[[int, Epilogue], None],
) -> None:
    """Pass on the gradient of each input's cell, which `write` makes, where a mask keeps it."""
    places = _places(scope, "masked places", cell) if scope.kept else None
    for number, x in enumerate(inputs):
        target = targets(number)
        if places and target:
            part = x.like(cell)
            write(number, Epilogue(part.view))
            pass_on(part.picked(places, cell), x, target)
        else:
            write_grad(x, cell, target, functools.partial(write, number))


@backward.register
def _to_peaks(
    op: ops.Max, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    """The host has recorded which cells hold an extreme. Within one it is found anew, so that no
    value of the forward pass is compared with a recomputed one."""
    x = inputs[0].crop(grad.region).view
    grads = allocate(inputs[0].planes, scope.wide)
    scope.program.add(Load(Name("upstream", scope.number), grads))
    centre = planes.aim(_peaks(op, _counted(scope, inputs, grad.region)[0].view), op.sign, grads)

    def write(_: int, to: Epilogue) -> None:
        planes.apply(x, grads, None, centre, to, matches=True)

    _spread(scope, inputs, grad.region, targets, write)


@backward.register
def _scatter(
    op: ops.Statistic, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    x, *scores = (own.crop(grad.region).view for own in inputs)
    batch, channels = inputs[0].planes
    shape = batch, channels + 2 * len(scores)

    def write(number: int, to: Epilogue) -> None:
        if scores:
            planes.attention_grad(x, scores[0], scope.outside("seed", 0, shape), bool(number), to)
        else:
            slope, level, centre = (scope.outside("seed", k, shape) for k in range(3))
            planes.apply(x, slope, level, centre, to)

    _spread(scope, inputs, grad.region, targets, write)


# A product over pixels is the filter gradient of a 1 x 1 convolution, whose two other passes give
# its own gradients. It is wide: the weights of a softmax over an image are too small for half.


def _filter_shape(op: ops.Product, first: View, second: View) -> tuple[int, ...]:
    return first.channels, second.channels // op.groups, 1, 1


@forward.register
def _multiply(op: ops.Product, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    a, b = (x.cast(scope.wide).view.one_sample() for x in _counted(scope, inputs, out.region))
    sums, unused = _running(scope, _filter_shape(op, a, b)), scope.total(0, (a.channels,))
    convolution.filter_grad(b, a, POINT, sums, unused, True)


@backward.register
def _multiply_back(
    op: ops.Product, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    cell = grad.region
    a, b = (x.crop(cell).cast(scope.wide).view.one_sample() for x in inputs)
    filters = convolution.Filters(scope.outside("seed", 0, _filter_shape(op, a, b)), op.groups)
    places = _places(scope, "masked places", cell) if scope.kept else None
    for number, x in enumerate(inputs):
        if target := targets(number):
            part = x.like(cell, scope.wide)
            write, other = (filters.input_grad, a) if number else (filters.forward, b)
            write(other, POINT, Epilogue(part.view.one_sample()))
            pass_on((part.picked(places, cell) if places else part).cast(x.view.dtype), x, target)
