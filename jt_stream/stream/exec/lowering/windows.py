"""Lowers the operations that move values: pools, padding and concatenation."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from ....kernels.calls.launch import absent
from ....kernels.calls.operands import Epilogue, View, Window
from ....kernels.movement import border
from ....kernels.movement.copy import convert, copy
from ....kernels.pooling import max_pool
from ...ir import ops
from ...plan.memory.arena import Name
from ...plan.regions import Region
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, narrowed, pass_on


def local_padding(pad: ops.Sizes, x: TileBuffer, sign: int = 1) -> Any:
    """Return the padding between the cell's corner and what the tile holds of the input `x`."""
    return tuple(own + sign * shift for own, shift in zip(pad, x.region.corner, strict=True))


def local_window(window: ops.WindowSpec, x: TileBuffer, sign: int = 1) -> Window:
    """Return a window with its `local_padding`. The sign is -1 for a transposed operation."""
    return Window(*window._replace(pad=local_padding(window.pad, x, sign)))


def _codes(op: ops.MaxPool, scope: Scope, cell: TileBuffer) -> View:
    dtype, view = max_pool.code_dtype(Window(*op.window)), cell.view
    if not scope.differentiated:
        return absent(dtype)

    def place(shape: tuple[int, ...], dtype: str) -> Any:
        return scope.program.placed(Name("codes", scope.number), shape, dtype)

    return TileBuffer.new(view.planes, cell.region, dtype, view.is_channels_last, place).view


def _slices_read(op: ops.MaxPool, x: TileBuffer, cell: Region) -> Region:
    """Return what `x` holds of the cell's slices, or all of it if the pool is not sliced."""
    own = (cell[axis] if axis == op.across else span for axis, span in enumerate(x.region))
    return Region(own) if x.region.area else x.region


def _launches(op: ops.MaxPool, window: Window, codes: View, cell: View) -> Iterator[Any]:
    """Yield each launch's window, its argmax codes, and the function that gives its views."""
    if op.across is None:
        yield window, codes, lambda view: view
        return
    across, flat = op.across, Window(*((own[1 - op.across], own[2]) for own in window))
    for n in range(cell.samples):

        def slices(view: View, n: int = n) -> View:
            own = view.slices_of(n, across)
            return own if min(view.size) else own.nothing(cell.size[across])

        buffer = codes.var
        size = buffer.nbytes // cell.samples * bool(codes.samples)
        own = buffer._replace(offset=buffer.offset + n * size, shape=(1, *buffer.shape[1:]))
        yield flat, codes._replace(var=own), slices


@forward.register
def _pool(op: ops.MaxPool, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    (x,), codes = inputs, _codes(op, scope, out)
    view = x.crop(_slices_read(op, x, out.region)).view
    for window, own, seen in _launches(op, local_window(op.window, x), codes, out.view):
        max_pool.forward(seen(view), window, Epilogue(seen(out.view)), own, scope.differentiated)


@backward.register
def _pool_back(
    op: ops.MaxPool, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,), codes = inputs, _codes(op, scope, grad)
    if target := targets(0):
        to = narrowed(target, x, _slices_read(op, x, grad.region))
        for window, own, seen in _launches(op, local_window(op.window, x), codes, grad.view):
            max_pool.input_grad(seen(grad.view), own, window, to.through(seen))


def _divide(
    op: ops.Average, scope: Scope, sums: TileBuffer, target: Epilogue, at: Any, result: str
) -> None:
    window, corner, rounded = Window(*op.window), scope.variables("cell"), op.rounded == result
    border.average(sums.view, corner, window, op.size, target, at, op.counted, rounded)


@forward.register
def _average(op: ops.Average, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    _divide(op, scope, inputs[0].crop(out.region), Epilogue(out.view), (0, 0), "output")


@backward.register
def _average_back(
    op: ops.Average, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        _divide(op, scope, grad, target, inputs[0].position(grad.region), "gradient")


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
    corners = scope.variables("held", scope.stage.inputs[0]), scope.variables("cell")
    border.extend(x.view, target, op.pad, op.size, corners, op.reflect, back)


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
    """Return the channels of a concatenation that each input fills."""
    ends = itertools.pairwise([0, *itertools.accumulate(x.view.channels for x in inputs)])
    return [joined._replace(view=joined.view.select(a, b - a)) for a, b in ends]


@forward.register
def _concat(op: ops.Concat, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    for x, part in zip(inputs, _channels(inputs, out), strict=True):
        convert(x.crop(out.region).view, Epilogue(part.view))


@backward.register
def _concat_back(
    op: ops.Concat, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    for number, (x, part) in enumerate(zip(inputs, _channels(inputs, grad), strict=True)):
        pass_on(part, x, targets(number))
