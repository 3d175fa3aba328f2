"""Lowers the operations that move values: pools, padding and concatenation."""

from __future__ import annotations

import itertools
from typing import Any

from ....kernels import border, max_pool
from ....kernels.copy import copy
from ....kernels.launch import allocate
from ....kernels.operands import Buffer, Epilogue, View, Window
from ...ir import ops
from ...plan.memory.arena import Name
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, by_sample, pass_on


def kernel_window(window: ops.Window) -> Window:
    """Kernels take two spatial axes."""
    return Window(*((down, across) for down, across in window))


def local_padding(pad: ops.Sizes, x: TileBuffer, sign: int = 1) -> Any:
    """The padding as seen from the cell and from what the tile holds of the input."""
    return tuple(own + sign * shift for own, shift in zip(pad, x.region.corner, strict=True))


def local_window(window: ops.Window, x: TileBuffer, sign: int = 1) -> Window:
    """The window as seen from there too. With the sign -1, x holds the windows' results."""
    return kernel_window(window._replace(pad=local_padding(window.pad, x, sign)))


def residual(inputs: Inputs, out: TileBuffer) -> Any:
    """The view of the second input, if there is one, that an epilogue adds."""
    return inputs[1].crop(out.region).view if len(inputs) > 1 else None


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
    shape = *cell.planes, *cell.region.shape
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
    copy(inputs[0].view, Epilogue(out.view), local_padding(op.pad, inputs[0]), op.fill)


@backward.register
def _pad_back(
    op: ops.ConstantPad, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        copy(grad.view, target, at=[-pad for pad in local_padding(op.pad, inputs[0])])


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


def _channels(inputs: Inputs, joined: TileBuffer) -> list[list[View]]:
    """The part of a concatenation that each input fills, `by_sample`."""
    ends = itertools.pairwise([0, *itertools.accumulate(x.planes[1] for x in inputs)])
    return [[view.select(a, b - a) for (view,) in by_sample(joined.view)] for a, b in ends]


@forward.register
def _concat(op: ops.Concat, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    for x, parts in zip(inputs, _channels(inputs, out), strict=True):
        for (view,), part in zip(by_sample(x.view), parts, strict=True):
            copy(view, Epilogue(part), at=out.position(x.region))


@backward.register
def _concat_back(
    op: ops.Concat, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    for number, (x, parts) in enumerate(zip(inputs, _channels(inputs, grad), strict=True)):
        for (_, target), part in zip(by_sample(x.view, targets(number)), parts, strict=True):
            pass_on(TileBuffer(part, grad.region), x, target)
