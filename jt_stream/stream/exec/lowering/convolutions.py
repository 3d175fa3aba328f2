"""Lowers convolutions, plain and transposed, to our own kernels or to cuDNN."""

from __future__ import annotations

import functools
import math

import jittor as jt

from ....kernels.calls.operands import Buffer, Epilogue, View
from ....kernels.convolution import depthwise, methods, winograd
from ...ir import ops
from . import library
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, pass_on
from .windows import local_window


def _for_winograd(shape: tuple[int, ...], back: bool, weight: jt.Var, *_: object) -> jt.Var:
    return winograd.arrange(weight if tuple(weight.shape) == shape else weight.reshape(shape), back)


def _by_taps(weight: jt.Var, *_: object) -> jt.Var:
    return depthwise.arrange(weight)


class _Filters(methods.Filters):
    """A stage's filters, which the pass rearranges for the kernels only once."""

    def __init__(self, weight: Buffer, op: ops.AnyConvolution, method: str, scope: Scope) -> None:
        super().__init__(weight, op.groups, method)
        self._scope = scope

    def for_winograd(self, back: bool) -> Buffer:
        shape = winograd.arranged_shape(self._weight, back)
        recipe = functools.partial(_for_winograd, self._weight.shape, back)
        return self._scope.arranged(back, shape, self._scope.wide, recipe)

    def by_taps(self) -> Buffer:
        shape = depthwise.arranged_shape(self._weight.shape)
        return self._scope.arranged(0, shape, self._scope.wide, _by_taps)


class _OwnKernels:
    """A stage's convolution by our own kernels, placed between the cell and the held input `x`."""

    def __init__(self, op: ops.AnyConvolution, scope: Scope, x: TileBuffer) -> None:
        self._op, self._scope = op, scope
        sign = -1 if isinstance(op, ops.TransposedConvolution) else 1
        self._window = local_window(op.window, x, sign)
        self._method = "direct" if ops.by_library(op) else op.method
        self._ceiling = getattr(op, "ceiling", math.inf)
        (outs, ins, *_), kernel = scope.constant(0).shape, self._window.kernel
        #: The filters' shape, with all taps before the last axis flattened into one.
        self._shape = outs, ins, math.prod(kernel[:-1]), kernel[-1]

    def apply(self, source: View, back: bool, to: Epilogue) -> None:
        """Convolve `source`, or with `back`, compute the input gradient from it."""
        weight = self._scope.constant(0)._replace(shape=self._shape)
        filters = _Filters(weight, self._op, self._method, self._scope)
        filters.apply(source, self._window, back, to, math.inf if back else self._ceiling)

    def add_filter_grad(self, x: View, dy: View) -> None:
        dw = self._scope.total(0)._replace(shape=self._shape)
        db = self._scope.total(1, self._shape[:1])  # unused if there is no bias
        methods.filter_grad(x, dy, self._window, dw, db, True, self._method, self._ceiling)


def _count(scope: Scope, coarse: TileBuffer, passes: int = 1) -> None:
    products = math.prod(scope.stage.constants[0] or ()) * coarse.region.area * scope.stage.batch
    scope.program.counts["operations"] += 2 * products * passes


@forward.register
def _convolve(op: ops.Convolution, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    scope.program.counts["pixels convolved"] += out.region.area * scope.stage.batch
    if scope.window.area:
        library.convolve(op, scope, inputs, out)
        return
    added = inputs[1].crop(out.region).view if len(inputs) > 1 else None
    epilogue = Epilogue(out.view, library.bias_of(scope), added, bounds=op.bounds)
    _OwnKernels(op, scope, inputs[0]).apply(inputs[0].view, False, epilogue)
    _count(scope, out)


@backward.register
def _convolve_back(
    op: ops.Convolution, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if scope.window.area:
        library.convolve_back(op, scope, inputs, grad, targets)
        return
    library.gate(op, scope, grad)
    kernels = _OwnKernels(op, scope, inputs[0])
    if len(inputs) > 1:
        pass_on(grad, inputs[1], targets(1))
    if target := targets(0):
        kernels.apply(grad.view, True, target)
    if any(scope.wanted):
        kernels.add_filter_grad(inputs[0].view, grad.view)
    _count(scope, grad, bool(target) + any(scope.wanted))


@forward.register
def _transposed(
    op: ops.TransposedConvolution, scope: Scope, inputs: Inputs, out: TileBuffer
) -> None:
    (x,) = inputs
    if scope.window.area:
        library.transposed(op, scope, x, out)
    elif x.region.area:
        _OwnKernels(op, scope, x).apply(x.view, True, Epilogue(out.view))
        _count(scope, x)
    else:
        out.filled(0)


@backward.register
def _transposed_back(
    op: ops.TransposedConvolution, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,) = inputs
    if scope.window.area:
        library.transposed_back(op, scope, x, grad, targets(0))
        return
    kernels = _OwnKernels(op, scope, x)
    if target := targets(0):
        kernels.apply(grad.view, False, target)
    if scope.wanted[0] and x.region.area:
        kernels.add_filter_grad(grad.view, x.view)
    _count(scope, x, bool(target) + scope.wanted[0])
