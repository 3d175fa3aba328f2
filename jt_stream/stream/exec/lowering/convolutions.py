"""Lowers convolutions, plain and transposed. That of an image is one of a single slice."""

from __future__ import annotations

import math

from ....kernels import convolution, slices, winograd
from ....kernels.operands import Buffer, Epilogue, View, Window
from ...ir import ops
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, by_sample, pass_on
from .windows import kernel_window, local_padding, residual

Convolving = ops.Convolution | ops.TransposedConvolution


def _of_tap(filters: Buffer, tap: int) -> Buffer:
    """The (O, C, KH, KW) of one depth tap."""
    size = filters.nbytes // math.prod(filters.shape[:-4])
    return filters._replace(offset=filters.offset + tap * size, shape=filters.shape[-4:])


class _Filters(convolution.Filters):
    """Those of one depth tap. The pass arranges them, once for all tiles."""

    def __init__(self, op: Convolving, scope: Scope, tap: int, direct: bool) -> None:
        method = "direct" if direct else op.method
        super().__init__(_of_tap(scope.constant(0), tap), op.groups, method)
        self._scope, self._tap = scope, tap

    def arranged(self, back: bool) -> Buffer:
        shape = winograd.arranged_shape(self._weight, back)
        return self._scope.outside("arranged", 2 * self._tap + back, shape)


class _Local:
    """A convolution as seen from the cell, and from what the tile holds of the input x."""

    def __init__(self, op: Convolving, scope: Scope, x: TileBuffer) -> None:
        sign = -1 if isinstance(op, ops.TransposedConvolution) else 1
        window = op.window._replace(pad=local_padding(op.window.pad, x, sign))
        self._op, self._scope = op, scope
        self._window: Window = kernel_window(ops.Window(*(own[-2:] for own in window)))
        self._depth = slices.Depth(*(own[0] for own in window)) if x.view.is_stack else None

    def apply(self, source: View, back: bool, target: Epilogue, direct: bool = False) -> None:
        """The forward pass, or going `back`, the input gradient."""

        def by_tap(tap: int, view: View, to: Epilogue) -> None:
            filters = _Filters(self._op, self._scope, tap, direct)
            (filters.input_grad if back else filters.forward)(view, self._window, to)

        for view, to in by_sample(source, target):
            if self._depth:
                slices.convolve(view, self._depth, back, to, by_tap)
            else:
                by_tap(0, view, to)

    def add_filter_grad(self, x: View, dy: View) -> None:
        scope, shape = self._scope, self._scope.constant(0).shape

        def by_tap(tap: int, view: View, grad: View, with_bias: bool) -> None:
            # Nobody reads the total of a missing bias, or the one after it.
            totals = _of_tap(scope.total(0, shape), tap), scope.total(2 - with_bias, shape[-4:-3])
            convolution.filter_grad(view, grad, self._window, *totals, True, self._op.method)

        for view, grad in by_sample(x, dy):
            if self._depth:
                slices.filter_grad(view, grad, self._depth, by_tap)
            else:
                by_tap(0, view, grad, True)


@forward.register
def _convolve(op: ops.Convolution, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    epilogue = Epilogue(out.view, scope.constant(1), residual(inputs, out), bounds=op.bounds)
    _Local(op, scope, inputs[0]).apply(inputs[0].view, False, epilogue, op.direct_forward)
    scope.program.counts["pixels convolved"] += out.region.area * scope.stage.batch


@backward.register
def _convolve_back(
    op: ops.Convolution, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    local = _Local(op, scope, inputs[0])
    if len(inputs) > 1:
        pass_on(grad, inputs[1], targets(1))
    if target := targets(0):
        local.apply(grad.view, True, target)
    if any(scope.wanted):
        local.add_filter_grad(inputs[0].view, grad.view)


@forward.register
def _spread(op: ops.TransposedConvolution, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    (x,) = inputs
    if x.region.area:
        _Local(op, scope, x).apply(x.view, True, Epilogue(out.view))
    else:
        out.filled(0)


@backward.register
def _spread_back(
    op: ops.TransposedConvolution, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,) = inputs
    local = _Local(op, scope, x)
    if target := targets(0):
        local.apply(grad.view, False, target)
    if scope.wanted[0] and x.region.area:
        local.add_filter_grad(grad.view, x.view)
