"""Lowers the operations that treat each pixel alone and have a kernel."""

from __future__ import annotations

import functools

from ....kernels import pixels, planes
from ....kernels.operands import Epilogue, View
from ...ir import ops
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, by_sample, pass_on, write_grad
from .windows import residual


def _curve(op: ops.Activation | ops.ChannelNorm, x: View, to: Epilogue, dy: View | None) -> None:
    """The result, or with `dy`, the input's gradient."""
    if isinstance(op, ops.Activation):
        pixels.activate(x, op.kind, to, dy, op.leak)
        return
    for own, target, grad in by_sample(x, to, dy):
        pixels.standardise(own, op.eps, target, grad)


@forward.register
def _apply_curve(
    op: ops.Activation | ops.ChannelNorm, scope: Scope, inputs: Inputs, out: TileBuffer
) -> None:
    _curve(op, inputs[0].crop(out.region).view, Epilogue(out.view), None)


@backward.register
def _curve_back(
    op: ops.Activation | ops.ChannelNorm,
    scope: Scope,
    inputs: Inputs,
    grad: TileBuffer,
    targets: Targets,
) -> None:
    x = inputs[0].crop(grad.region).view
    write_grad(inputs[0], grad.region, targets(0), lambda to: _curve(op, x, to, grad.view))


def _drop(op: ops.Dropout, scope: Scope, x: TileBuffer, to: Epilogue) -> None:
    pixels.drop(x.view, scope.variables("cell"), scope.constant(0), op.share, to)


@forward.register
def _dropout(op: ops.Dropout, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    _drop(op, scope, inputs[0].crop(out.region), Epilogue(out.view))


@backward.register
def _dropout_back(
    op: ops.Dropout, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    write_grad(inputs[0], grad.region, targets(0), lambda to: _drop(op, scope, grad, to))


@forward.register
def _scale(op: ops.Scale, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    scale, shift, centre = map(scope.constant, range(3))
    epilogue = Epilogue(out.view, add=residual(inputs, out), bounds=op.bounds)
    planes.apply(inputs[0].crop(out.region).view, scale, shift, centre, epilogue)


@backward.register
def _scale_back(
    op: ops.Scale, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    scale, shift, centre = map(scope.constant, range(3))
    if len(inputs) > 1:
        pass_on(grad, inputs[1], targets(1))
    write_grad(
        inputs[0],
        grad.region,
        targets(0),
        lambda to: planes.apply(grad.view, scale, None, None, to),
    )
    if any(scope.wanted):
        x, shape = inputs[0].crop(grad.region).view, (scale or shift).shape
        planes.apply_grad(x, grad.view, centre, scope.total(0, shape), scope.total(1, shape), True)


def _pick(scope: Scope, x: TileBuffer, back: bool, to: Epilogue) -> None:
    tables = scope.table(2 * back), scope.table(2 * back + 1)
    pixels.gather(x.view.one_sample(), *tables, to.through(View.one_sample))


@forward.register
def _gather(op: ops.Gather, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    _pick(scope, inputs[0].crop(out.region), False, Epilogue(out.view))


@backward.register
def _gather_back(
    op: ops.Gather, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    write_grad(inputs[0], grad.region, targets(0), lambda to: _pick(scope, grad, True, to))


@forward.register
def _multiply(op: ops.PixelProduct, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    a, b = (x.crop(out.region).view.one_sample() for x in inputs)
    sizes = op.rows, op.inner, op.columns
    pixels.multiply(a, b, sizes, (False, False), Epilogue(out.view.one_sample()))


@backward.register
def _multiply_back(
    op: ops.PixelProduct, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    a, b, dy = (x.crop(grad.region).view.one_sample() for x in (*inputs, grad))

    def write(number: int, to: Epilogue) -> None:
        if number:
            pixels.multiply(
                a, dy, (op.inner, op.rows, op.columns), (True, False), to.through(View.one_sample)
            )
        else:
            pixels.multiply(
                dy, b, (op.rows, op.columns, op.inner), (False, True), to.through(View.one_sample)
            )

    for number, x in enumerate(inputs):
        write_grad(x, grad.region, targets(number), functools.partial(write, number))
