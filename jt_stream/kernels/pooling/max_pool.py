"""Max-pool: forward and input gradient.

The forward pass stores a *code* for each window: the index of its winning tap, in raster order. If
a window holds only padding, the winner is padding too, and its gradient is dropped. The CPU's
kernels are 2-D.
"""

from __future__ import annotations

import math

import jittor as jt

from ..calls.launch import Written, all_packed, launch, launch_anywhere, on_gpu
from ..calls.operands import Epilogue, Pair, View, Window
from ..cpu import max_pool as cpu
from ..cuda import max_pool as cuda

LOCATE = r"""
template <class Code, class Index> struct Locate {
    const Code* codes;
    Window k;
    I rows, columns, H, W;
    Index* indices;
    INLINE void operator()(I i) const {
        const I y = i / columns % rows * k.sy - k.top + codes[i] / k.kw * k.dy;
        const I x = i % columns * k.sx - k.left + codes[i] % k.kw * k.dx;
        indices[i] = y >= 0 && y < H && x >= 0 && x < W ? y * W + x : -1;
    }
};

template <class Code, class Index>
void locate(const Code* codes, I count, Window k, I rows, I columns, I H, I W, Index* indices) {
    each_index(count, Locate<Code, Index>{codes, k, rows, columns, H, W, indices});
}
"""


def code_dtype(window: Window) -> str:
    """Return the smallest dtype that holds the index of any tap of the window."""
    return "uint8" if math.prod(window.kernel) <= 256 else "int32"


def forward(x: View, window: Window, epilogue: Epilogue, codes: View, coded: bool) -> None:
    """Pool `x`. With `coded`, also fill `codes`, a contiguous map of the output's shape."""
    if on_gpu():
        arguments = cuda.FORWARD, "max_pool", x.dtype, x, window, epilogue, coded, Written(codes)
        launch_anywhere(*arguments, channels_last=all_packed(x, epilogue))
    else:
        launch(cpu.FORWARD, "forward", x.dtype, x, window, epilogue, coded, Written(codes.var))


def input_grad(dy: View, codes: View, window: Window, epilogue: Epilogue) -> None:
    """Send each window's gradient to the tap that its code names."""
    if on_gpu():
        arguments = cuda.INPUT_GRAD, "max_pool_grad", dy.dtype, dy, codes, window, epilogue
        launch_anywhere(*arguments, channels_last=all_packed(dy, epilogue))
    else:
        launch(cpu.INPUT_GRAD, "input_grad", dy.dtype, dy, codes.var, window, epilogue)


def locate(codes: jt.Var, window: Window, size: Pair) -> jt.Var:
    """Return each winner's `row * W + column` in an input of `size`, or -1 where padding won."""
    indices = jt.empty(codes.shape, "int32" if size[0] * size[1] <= 2**31 else "int64")
    if indices.numel():
        geometry = window, codes.shape[2], codes.shape[3], *size
        launch(LOCATE, "locate", "float32", codes, codes.numel(), *geometry, Written(indices))
    return indices
