"""Dense and grouped convolution as implicit matrix products: all three passes.

The kernels read their views in place. The CPU's take planar views, and the GPU's take any.
"""

from __future__ import annotations

import jittor as jt

from ..calls.launch import Written, launch, on_gpu
from ..calls.operands import Epilogue, View, Window
from ..cpu import dense as cpu
from ..cpu import weight_grad as cpu_filter
from ..cuda import dense as cuda
from ..cuda import weight_grad as cuda_filter


def convolve(
    source: View, filters: jt.Var, groups: int, window: Window, back: bool, epilogue: Epilogue
) -> None:
    """Compute the forward pass or, with `back`, the input gradient."""
    text = cuda.CONVOLVE if on_gpu() else cpu.CONVOLVE
    launch(text, "convolve", source.dtype, source, filters, groups, window, back, epilogue)


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool) -> None:
    """Write the filter and bias gradients to `dw` and `db`, or with `add`, add them."""
    arguments = x, dy, x.channels // dw.shape[1], window, add, Written(dw), Written(db)
    launch(
        (cuda_filter if on_gpu() else cpu_filter).FILTER_GRAD, "filter_grad", x.dtype, *arguments
    )
