"""Max-pool: forward and input gradient.

The forward pass leaves a *code* for each window: `row * KW + column` of its winning tap. In a
window that holds only padding, that tap is padding too, and so its gradient goes nowhere.
"""

from __future__ import annotations

import jittor as jt

from .cpu import max_pool as cpu
from .cuda import max_pool as cuda
from .launch import Written, launch, on_gpu
from .operands import Epilogue, Pair, View, Window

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
    return "uint8" if window.kernel[0] * window.kernel[1] <= 256 else "int32"


def forward(x: View, window: Window, epilogue: Epilogue, codes: jt.Var, coded: bool) -> None:
    """`codes` has the output's shape if `coded`; otherwise it is any 4-d Var and left alone."""
    source = (cuda if on_gpu() else cpu).FORWARD
    launch(source, "forward", x.dtype, x, window, epilogue, coded, Written(codes))


def input_grad(dy: View, codes: jt.Var, window: Window, epilogue: Epilogue) -> None:
    source = (cuda if on_gpu() else cpu).INPUT_GRAD
    launch(source, "input_grad", dy.dtype, dy, codes, window, epilogue)


def locate(codes: jt.Var, window: Window, size: Pair) -> jt.Var:
    """Each winner's `row * W + column` in a map of this size, or -1 for padding."""
    indices = jt.empty(codes.shape, "int32" if size[0] * size[1] <= 2**31 else "int64")
    if indices.numel():
        geometry = window, codes.shape[2], codes.shape[3], *size
        launch(LOCATE, "locate", "float32", codes, codes.numel(), *geometry, Written(indices))
    return indices
