"""Depthwise convolution: forward, input gradient and filter gradient.

Filters are `(C * multiplier, 1, *kernel)`. The CPU's kernels take planar maps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jittor as jt

from ..calls.launch import Written, all_packed, launch, launch_anywhere, on_gpu
from ..calls.operands import Epilogue, Sizes, Table, View, Window, padded
from ..cpu import depthwise as cpu
from ..cpu import depthwise_filter as cpu_filter
from ..cuda import depthwise as cuda
from ..cuda import depthwise_filter as cuda_filter
from ..cuda import depthwise_general as general
from ..cuda import depthwise_patches as patches
from ..movement.copy import convert

#: Limits of the fast CUDA kernels: the 2-D taps that fit a thread's registers, and filter width.
HELD_TAPS, WIDEST = 49, 31


def by_channels(x: View, y: View, window: Window) -> bool:
    """Return whether the CPU kernel should vectorise across channels, rather than along rows.

    Depthwise forward plus both gradients on 2 Zen 3 cores, by channels against by rows: 7 x 7 maps,
    6.8 against 14.4 ms; 28 x 28 at stride 2, 5.0 against 10.2; 32 x 32 with a 13 x 13 filter, 7.9
    against 12.2; 14 x 14 to 28 x 28 at stride 1, within 20%. Larger maps leave the cache.
    """
    small = max(view.height * view.row for view in (x, y)) <= 1024
    return small and x.channels == y.channels >= 8 and max(map(window.flat.extent, (0, 1))) <= 64


def tiles_variant(window: Window) -> str | None:
    """Return the template arguments of the planar CUDA kernels, or None for other windows.

    The limits on the window come from the size of shared memory in float64.
    """
    largest = WIDEST if window.stride == (1, 1) else 15
    if len(window.kernel) > 2 or tuple(map(window.extent, (0, 1))) != window.kernel:
        return None
    if max(window.stride) > 2 or max(window.kernel) > largest:
        return None
    return "<{}, {}, {}, {}>".format(*window.kernel, *window.stride)


def patches_variant(window: Window) -> str | None:
    """Return the channels-last kernels' first template arguments, or None for other windows."""
    (rows, columns), strides, dilations, _ = window.flat
    fits = [
        step == 1 or (step == 2 and gap == 1) for step, gap in zip(strides, dilations, strict=True)
    ]
    if not fits[1] or columns > WIDEST:
        return None
    if fits[0] and rows * columns <= HELD_TAPS and rows <= 15:
        return "{}, {}, {}, {}".format(rows, columns, *strides)
    return f"0, {columns}, 1, {strides[1]}"


def takes_ceiling(window: Sequence[Sizes]) -> bool:
    """Return whether this window's channels-last kernels can clip their input to a ceiling."""
    return patches_variant(Window(*window)) is not None


def arranged_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return the shape in which channels-last kernels read filters: a padded row per tap."""
    return math.prod(shape[1:]), padded(shape[0])


def arrange(weight: jt.Var) -> jt.Var:
    """Copy the filters into their `arranged_shape`, which any number of calls can reuse."""
    arranged = jt.empty(arranged_shape(weight.shape), weight.dtype)
    shape = 1, weight.shape[0], 1, arranged.shape[0]
    convert(View.of(weight, shape), Epilogue(View.channels_last(arranged, shape)))
    return arranged


def takes_arranged(x: View, y: View) -> bool:
    """Return whether a convolution from `x` to `y` runs on the channels-last kernels."""
    return x.channels == y.channels and all_packed(x, y)


def convolve(
    source: View,
    filters: jt.Var,
    window: Window,
    back: bool,
    to: Epilogue,
    ceiling: float = math.inf,
) -> None:
    """Compute the forward pass or, with `back`, the input gradient.

    The source is read as `min(source, ceiling)`. A finite ceiling requires `takes_ceiling`.
    """
    dtype, out = source.dtype, to.out
    x, y = (out, source) if back else (source, out)
    is_arranged, taps = takes_arranged(x, y), math.prod(window.kernel)
    table = Table(filters, padded(y.channels), 1) if is_arranged else Table(filters, 1, taps)
    if is_arranged and (variant := patches_variant(window)):
        function = f"depthwise_patches<{variant}, {int(ceiling < math.inf)}, {int(back)}>"
        arguments = source, table, window, ceiling, to
        launch_anywhere(patches.CONVOLVE, function, dtype, *arguments, channels_last=True)
        return
    assert ceiling == math.inf
    name, variant = "input_grad" if back else "forward", _planar_variant(x, y, window)
    if not on_gpu():
        text = cpu.INPUT_GRAD if back else cpu.FORWARD
        launch(text, name, dtype, source, filters, window, by_channels(x, y, window), to)
    elif variant and not (back and x.channels != y.channels):
        launch(cuda.TILES, f"{name}_tiles{variant}", dtype, source, filters, window, to)
    else:
        given = general.CONVOLVE, "depthwise_general", dtype, source, table, window, back, to
        launch_anywhere(*given, channels_last=is_arranged)


def _planar_variant(x: View, y: View, window: Window) -> str | None:
    return None if x.is_channels_last or y.is_channels_last else tiles_variant(window)


def filter_grad(
    x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool, ceiling: float = math.inf
) -> None:
    """Write the filter and bias gradients to the float64 `dw` and `db`, or with `add`, add them."""
    sums, is_packed = (add, Written(dw), Written(db)), takes_arranged(x, dy)
    if is_packed and (variant := patches_variant(window)):
        function = f"depthwise_patches_filter_grad<{variant}, {int(ceiling < math.inf)}>"
        arguments = x, dy, window, ceiling, *sums
        launch_anywhere(patches.FILTER_GRAD, function, x.dtype, *arguments, channels_last=True)
        return
    assert ceiling == math.inf
    if not on_gpu():
        layout = by_channels(x, dy, window)
        launch(cpu_filter.FILTER_GRAD, "filter_grad", x.dtype, x, dy, window, layout, *sums)
    elif variant := _planar_variant(x, dy, window):
        launch(cuda_filter.TILES, f"filter_grad_tiles{variant}", x.dtype, x, dy, window, *sums)
    else:
        given = general.FILTER_GRAD, "depthwise_general_filter_grad", x.dtype, x, dy, window, *sums
        launch_anywhere(*given, channels_last=is_packed)
