"""Dense 3 x 3 convolution with a quarter of the products, by Winograd's F(4 x 4, 3 x 3). CPU only.

Its rounding depends on a pixel's place in a block of 4 x 4, and on the rest of that block.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import jittor as jt

from .cpu import winograd as cpu
from .launch import Written, launch, on_gpu
from .operands import Epilogue, View, Window

SWITCH = "JT_STREAM_WINOGRAD"


def is_allowed() -> bool:
    setting = os.environ.get(SWITCH, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0, for direct convolution, or 1, not {setting!r}")
    return setting != "0"


def suits(window: Window, groups: int, ins: int, out_shape: Sequence[int], dtype: str) -> bool:
    """Whether a convolution goes to these kernels, in all three passes."""
    if (*window[:3], groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    batch, outs, height, width = out_shape
    blocks = batch * math.ceil(height / 4) * math.ceil(width / 4)
    return (
        dtype != "float64"
        and min(ins, outs) >= 16
        and blocks >= 16
        and batch * height * width >= 8 * blocks
        and not on_gpu()
        and is_allowed()
    )


def convolve(source: View, filters: jt.Var, window: Window, back: bool, epilogue: Epilogue) -> None:
    """The forward pass, or going `back`, the input gradient. Filters are arranged wide."""
    launch(cpu.CONVOLVE, "convolve", source.dtype, source, filters, window, back, epilogue)


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool) -> None:
    """Write, or with `add` add, the filter and bias gradients to the float64 `dw` and `db`."""
    launch(cpu.FILTER_GRAD, "filter_grad", x.dtype, x, dy, window, add, Written(dw), Written(db))
