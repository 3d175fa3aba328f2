"""Dense 3 x 3 convolution of a batch of small maps, with fewer products. CPU only."""

from __future__ import annotations

import jittor as jt

from .cpu import winograd as cpu
from .launch import Written, launch, on_gpu
from .operands import Epilogue, View, Window


def suits(x: View, y: View, window: Window, groups: int) -> bool:
    """Whether a window from `x` to `y`, and its input gradient, go to these kernels.

    Sixteen channels fill a vector, a sample's tiles must stay in the cache, and enough of them must
    share the cost of transforming the filters.
    """
    batch = x.var.shape[0]
    return (
        (*window[:3], groups) == ((3, 3), (1, 1), (1, 1), 1)
        and not on_gpu()
        and x.dtype == "float32"
        and 16 <= min(x.channels, y.channels) <= max(x.channels, y.channels) <= 512
        and all(
            view.height * view.width > 0 and view.height * view.var.shape[3] <= 1024
            for view in (x, y)
        )
        and batch >= 4
        and 1024 <= batch * y.height * y.width <= 2**20
    )


def suits_filter_grad(x: View, dy: View, window: Window, groups: int) -> bool:
    """Its partial sums grow with the filters, so a wide layer needs more pixels to pay for them."""
    pixels = x.var.shape[0] * dy.height * dy.width
    return suits(x, dy, window, groups) and x.channels * dy.channels <= 48 * pixels


def convolve(source: View, weight: jt.Var, window: Window, back: bool, epilogue: Epilogue) -> None:
    """The forward pass, or going `back`, the input gradient."""
    launch(cpu.CONVOLVE, "convolve", source.dtype, source, weight, window, back, epilogue)


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool) -> None:
    """Write, or with `add` add, the filter and bias gradients to the float64 `dw` and `db`."""
    launch(cpu.FILTER_GRAD, "filter_grad", x.dtype, x, dy, window, add, Written(dw), Written(db))
