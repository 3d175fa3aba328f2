"""Lowers convolutions, plain and transposed, to our own kernels or to cuDNN."""

from __future__ import annotations

import functools
import math

import jittor as jt

from ....kernels import convolution, depthwise, slices, stacks, winograd
from ....kernels.launch import on_gpu
from ....kernels.operands import Buffer, Epilogue, View
from ...ir import ops
from . import library
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, pass_on
from .windows import local_window

Convolving = ops.Convolution | ops.TransposedConvolution


def _for_winograd(
    shape: tuple[int, ...], tap: int, back: bool, weight: jt.Var, *_: object
) -> jt.Var:
    if tuple(weight.shape) != shape:
        weight = weight.reshape([-1, *shape])[tap]
    return winograd.arrange(weight, back)


def _by_taps(weight: jt.Var, *_: object) -> jt.Var:
    return depthwise.arrange(weight)


class _Filters(convolution.Filters):
    """A stage's filters, or on a CPU those of one depth tap. The pass arranges them, once."""

    def __init__(self, weight: Buffer, op: Convolving, method: str, scope: Scope, tap: int) -> None:
        super().__init__(weight, op.groups, method)
        self._scope, self._tap = scope, tap

    def for_winograd(self, back: bool) -> Buffer:
        shape = winograd.arranged_shape(self._weight, back)
        recipe = functools.partial(_for_winograd, self._weight.shape, self._tap, back)
        return self._scope.arranged(2 * self._tap + back, shape, self._scope.wide, recipe)

    def by_taps(self) -> Buffer:
        shape = depthwise.arranged_shape(self._weight.shape)
        return self._scope.arranged(0, shape, self._scope.wide, _by_taps)


class _Local:
    """A convolution by our kernels, as seen from the cell and from what the tile holds of x."""

    def __init__(self, op: Convolving, scope: Scope, x: TileBuffer) -> None:
        self._op, self._scope = op, scope
        self._window = local_window(
            op.window, x, -1 if isinstance(op, ops.TransposedConvolution) else 1
        )
        self._method = "direct" if ops.by_library(op) else op.method
        self._ceiling = getattr(op, "ceiling", math.inf)
        #: On a CPU, a volume's window along the depth.
        self._depth = None
        if len(op.window.kernel) == 3 and not on_gpu():
            self._depth = slices.Depth(*(own[0] for own in self._window))
            self._window = self._window.flat

    def _of_tap(self, filters: Buffer, tap: int) -> Buffer:
        """The filters of one launch, as (O, C, taps before the last axis, taps along it)."""
        taps = self._depth.kernel if self._depth else 1
        (outs, ins), kernel = filters.shape[taps > 1 :][:2], self._window.kernel
        shape = outs, ins, math.prod(kernel[:-1]), kernel[-1]
        return filters._replace(offset=filters.offset + tap * filters.nbytes // taps, shape=shape)

    def apply(self, source: View, back: bool, target: Epilogue, direct: bool = False) -> None:
        """The forward pass, or going `back`, the input gradient."""

        def by_tap(tap: int, view: View, to: Epilogue) -> None:
            weight, method = self._of_tap(self._scope.constant(0), tap), self._method
            filters = _Filters(weight, self._op, "direct" if direct else method, self._scope, tap)
            filters.apply(view, self._window, back, to, math.inf if back else self._ceiling)

        if not self._depth:
            by_tap(0, source, target)
            return
        for stack, to in stacks.of_samples(source, target, always=True):
            slices.convolve(stack, self._depth, back, to, by_tap)

    def add_filter_grad(self, x: View, dy: View) -> None:
        scope = self._scope

        def by_tap(tap: int, view: View, grad: View, with_bias: bool) -> None:
            dw = self._of_tap(scope.total(0), tap)
            # Nobody reads the total of a missing bias, or the one after it.
            db = scope.total(2 - with_bias, dw.shape[:1])
            convolution.filter_grad(
                view, grad, self._window, dw, db, True, self._method, self._ceiling
            )

        if not self._depth:
            by_tap(0, x, dy, True)
            return
        for stack, grad in stacks.of_samples(x, dy, always=True):
            slices.filter_grad(stack, grad, self._depth, by_tap)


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
    _Local(op, scope, inputs[0]).apply(inputs[0].view, False, epilogue, op.direct_forward)
    _count(scope, out)


@backward.register
def _convolve_back(
    op: ops.Convolution, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if scope.window.area:
        library.convolve_back(op, scope, inputs, grad, targets)
        return
    library.gate(op, scope, grad)
    local = _Local(op, scope, inputs[0])
    if len(inputs) > 1:
        pass_on(grad, inputs[1], targets(1))
    if target := targets(0):
        local.apply(grad.view, True, target)
    if any(scope.wanted):
        local.add_filter_grad(inputs[0].view, grad.view)
    _count(scope, grad, bool(target) + any(scope.wanted))


@forward.register
def _spread(op: ops.TransposedConvolution, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    (x,) = inputs
    if scope.window.area:
        library.spread(op, scope, x, out)
    elif x.region.area:
        _Local(op, scope, x).apply(x.view, True, Epilogue(out.view))
        _count(scope, x)
    else:
        out.filled(0)


@backward.register
def _spread_back(
    op: ops.TransposedConvolution, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,) = inputs
    if scope.window.area:
        library.spread_back(op, scope, x, grad, targets(0))
        return
    local = _Local(op, scope, x)
    if target := targets(0):
        local.apply(grad.view, False, target)
    if scope.wanted[0] and x.region.area:
        local.add_filter_grad(grad.view, x.view)
    _count(scope, x, bool(target) + scope.wanted[0])
