"""Depthwise convolution: forward, input gradient and filter gradient.

Filters are `(C * multiplier, 1, KH, KW)`.
"""

from __future__ import annotations

import jittor as jt

from .cpu import depthwise as cpu
from .cpu import depthwise_filter as cpu_filter
from .cuda import depthwise as cuda
from .cuda import depthwise_filter as cuda_filter
from .launch import Written, launch, on_gpu
from .operands import Epilogue, View, Window


def by_channels(x: View, y: View, window: Window) -> bool:
    """Whether a window from `x` to `y`, or its gradient, is staged by channels on a CPU.

    Depthwise forward plus both gradients on 2 Zen 3 cores, by channels against by rows: 7 x 7 maps,
    6.8 against 14.4 ms; 28 x 28 at stride 2, 5.0 against 10.2; 32 x 32 with a 13 x 13 filter, 7.9
    against 12.2; 14 x 14 to 28 x 28 at stride 1, within 20%. Larger maps leave the cache.
    """
    small = max(view.height * view.row for view in (x, y)) <= 1024
    return small and x.channels == y.channels >= 8 and max(map(window.extent, (0, 1))) <= 64


def tiles_variant(window: Window) -> str | None:
    """The template arguments of the tiled CUDA kernels, or None for the general ones.

    The limits are those of shared memory in float64.
    """
    largest = 31 if window.stride == (1, 1) else 15
    dilated = tuple(map(window.extent, (0, 1))) != window.kernel
    if dilated or max(window.stride) > 2 or max(window.kernel) > largest:
        return None
    return "<{}, {}, {}, {}>".format(*window.kernel, *window.stride)


def forward(x: View, filters: jt.Var, window: Window, epilogue: Epilogue) -> None:
    if not on_gpu():
        layout = by_channels(x, epilogue.out, window)
        launch(cpu.FORWARD, "forward", x.dtype, x, filters, window, layout, epilogue)
    elif variant := tiles_variant(window):
        launch(cuda.TILES, f"forward_tiles{variant}", x.dtype, x, filters, window, epilogue)
    else:
        launch(cuda.GENERAL, "gather", x.dtype, x, filters, window, False, epilogue)


def input_grad(dy: View, filters: jt.Var, window: Window, epilogue: Epilogue) -> None:
    if not on_gpu():
        layout = by_channels(epilogue.out, dy, window)
        launch(cpu.INPUT_GRAD, "input_grad", dy.dtype, dy, filters, window, layout, epilogue)
    elif (variant := tiles_variant(window)) and dy.channels == epilogue.out.channels:
        launch(cuda.TILES, f"input_grad_tiles{variant}", dy.dtype, dy, filters, window, epilogue)
    else:
        launch(cuda.GENERAL, "gather", dy.dtype, dy, filters, window, True, epilogue)


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool) -> None:
    """Write, or with `add` add, the filter and bias gradients to the float64 `dw` and `db`."""
    sums = add, Written(dw), Written(db)
    if not on_gpu():
        layout = by_channels(x, dy, window)
        launch(cpu_filter.FILTER_GRAD, "filter_grad", x.dtype, x, dy, window, layout, *sums)
    elif variant := tiles_variant(window):
        launch(cuda_filter.TILES, f"filter_grad_tiles{variant}", x.dtype, x, dy, window, *sums)
    else:
        launch(cuda_filter.GENERAL, "filter_grad", x.dtype, x, dy, window, *sums)
