"""Dense and grouped convolution: forward and input gradient, as implicit matrix products.

They read their views in place: on a CPU planar ones, and on a GPU any. The filter
gradient is in `weight_grad.py`.
"""

from __future__ import annotations

import jittor as jt

from ..calls.launch import launch, on_gpu
from ..calls.operands import Epilogue, View, Window
from ..cpu import dense as cpu
from ..cuda import dense as cuda


def convolve(
    source: View, filters: jt.Var, groups: int, window: Window, back: bool, epilogue: Epilogue
) -> None:
    """The forward pass, or going `back`, the input gradient."""
    text = cuda.CONVOLVE if on_gpu() else cpu.CONVOLVE
    launch(text, "convolve", source.dtype, source, filters, groups, window, back, epilogue)
