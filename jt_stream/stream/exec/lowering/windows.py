"""Lowers the operations that move values: convolutions, pools, padding and concatenation."""

from __future__ import annotations

import itertools
from typing import Any

from ....kernels import border, convolution, max_pool, winograd
from ....kernels.copy import copy
from ....kernels.launch import allocate
from ....kernels.operands import Buffer, Epilogue, Window
from ...ir import ops
from ...plan.memory.arena import Name
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, pass_on


def kernel_window(window: ops.Window) -> Window:
    """Kernels take two spatial axes."""
    return Window(*((down, across) for down, across in window))


def _padding(pad: ops.Sizes, x: TileBuffer, sign: int = 1) -> Any:
    """The padding as seen from the cell and from what the tile holds of the input."""
    return tuple(own + sign * shift for own, shift in zip(pad, x.region.corner, strict=True))


def local_window(window: ops.Window, x: TileBuffer, sign: int = 1) -> Window:
    """The window as seen from there too. With the sign -1, x holds the windows' results."""
    return kernel_window(window._replace(pad=_padding(window.pad, x, sign)))


class _Filters(convolution.Filters):
    """The pass arranges them, once for all tiles."""

    def __init__(self, op: ops.Convolution | ops.TransposedConvolution, scope: Scope) -> None:
        super().__init__(scope.constant(0), op.groups, op.method)
        self._scope = scope

    def arranged(self, back: bool) -> Buffer:
        return self._scope.outside("arranged", back, winograd.arranged_shape(self._weight, back))


def _add_filter_grad(scope: Scope, x: TileBuffer, grad: TileBuffer, window: Window) -> None:
    shape = scope.constant(0).shape  # a missing bias has a total too, which nobody reads
    totals = scope.total(0, shape), scope.total(1, shape[:1])
    convolution.filter_grad(x.view, grad.view, window, *totals, True, ops.method_of(scope.stage.op))


def residual(inputs: Inputs, out: TileBuffer) -> Any:
    """The view of the second input, if there is one, that an epilogue adds."""
    return inputs[1].crop(out.region).view if len(inputs) > 1 else None


@forward.register
def _convolve(op: ops.Convolution, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    epilogue = Epilogue(out.view, scope.constant(1), residual(inputs, out), bounds=op.bounds)
    direct = convolution.Filters(scope.constant(0), op.groups)
    filters = direct if op.direct_forward else _Filters(op, scope)
    filters.forward(inputs[0].view, local_window(op.window, inputs[0]), epilogue)
    scope.program.counts["pixels convolved"] += out.region.area * scope.stage.batch


@backward.register
def _convolve_back(
    op: ops.Convolution, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    window = local_window(op.window, inputs[0])
    if len(inputs) > 1:
        pass_on(grad, inputs[1], targets(1))
    if target := targets(0):
        _Filters(op, scope).input_grad(grad.view, window, target)
    if any(scope.wanted):
        _add_filter_grad(scope, inputs[0], grad, window)


@forward.register
def _spread(op: ops.TransposedConvolution, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    (x,) = inputs
    if x.region.area:
        _Filters(op, scope).input_grad(x.view, local_window(op.window, x, -1), Epilogue(out.view))
    else:
        out.filled(0)


@backward.register
def _spread_back(
    op: ops.TransposedConvolution, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,) = inputs
    window = local_window(op.window, x, -1)
    if target := targets(0):
        _Filters(op, scope).forward(grad.view, window, target)
    if scope.wanted[0] and x.region.area:
        _add_filter_grad(scope, grad, x, window)


@forward.register
def _add(op: ops.Add | ops.Clamp, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    epilogue = Epilogue(out.view, add=residual(inputs, out), bounds=op.bounds)
    copy(inputs[0].view, epilogue, at=out.position(inputs[0].region))


@backward.register
def _add_back(
    op: ops.Add | ops.Clamp, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    for number, x in enumerate(inputs):
        pass_on(grad, x, targets(number))


def _codes(op: ops.MaxPool, scope: Scope, cell: TileBuffer) -> Buffer:
    dtype = max_pool.code_dtype(kernel_window(op.window))
    if not scope.differentiated:
        return allocate((1, 1, 1, 1), dtype)
    shape = scope.stage.batch, scope.stage.channels, *cell.region.shape
    return scope.program.placed(Name("codes", scope.number), shape, dtype)


@forward.register
def _pool(op: ops.MaxPool, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    window, codes = local_window(op.window, inputs[0]), _codes(op, scope, out)
    max_pool.forward(inputs[0].view, window, Epilogue(out.view), codes, scope.differentiated)


@backward.register
def _pool_back(
    op: ops.MaxPool, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        max_pool.input_grad(
            grad.view, _codes(op, scope, grad), local_window(op.window, inputs[0]), target
        )


def _divide(
    op: ops.Average, scope: Scope, sums: TileBuffer, target: Epilogue, at: Any, rounded: bool
) -> None:
    window, (height, width) = kernel_window(op.window), op.size
    corner = scope.variables("cell")
    border.average(sums.view, corner, window, (height, width), target, at, op.counted, rounded)


@forward.register
def _average(op: ops.Average, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    _divide(op, scope, inputs[0].crop(out.region), Epilogue(out.view), (0, 0), op.ceil)


@backward.register
def _average_back(
    op: ops.Average, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        _divide(op, scope, grad, target, inputs[0].position(grad.region), not op.ceil)


@forward.register
def _pad(op: ops.ConstantPad, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    copy(inputs[0].view, Epilogue(out.view), _padding(op.pad, inputs[0]), op.fill)


@backward.register
def _pad_back(
    op: ops.ConstantPad, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        top, left = _padding(op.pad, inputs[0])
        copy(grad.view, target, at=(-top, -left))


def _extend(op: ops.BorderPad, scope: Scope, x: TileBuffer, target: Epilogue, back: bool) -> None:
    (top, left), (height, width) = op.pad, op.size
    corners = scope.variables("held", scope.stage.inputs[0]), scope.variables("cell")
    border.extend(x.view, target, (top, left), (height, width), corners, op.reflect, back)


@forward.register
def _mirror(op: ops.BorderPad, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    _extend(op, scope, inputs[0], Epilogue(out.view), back=False)


@backward.register
def _mirror_back(
    op: ops.BorderPad, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        _extend(op, scope, grad, target, back=True)


def _channels(inputs: Inputs, joined: TileBuffer) -> list[TileBuffer]:
    """The part of a concatenation that each input fills."""
    ends = [0, *itertools.accumulate(x.view.channels for x in inputs)]
    views = (joined.view.select(start, stop - start) for start, stop in itertools.pairwise(ends))
    return [TileBuffer(view, joined.region) for view in views]


@forward.register
def _concat(op: ops.Concat, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    for x, part in zip(inputs, _channels(inputs, out), strict=True):
        copy(x.view, Epilogue(part.view), at=out.position(x.region))


@backward.register
def _concat_back(
    op: ops.Concat, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    for number, part in enumerate(_channels(inputs, grad)):
        pass_on(part, inputs[number], targets(number))
