"""Dense 3 x 3 convolution on a CPU by Winograd's F(4 x 4, 3 x 3), with 1/4 of the products.

A volume's filters may have up to three taps along the depth. An output's rounding depends on its
position in a 4 x 4 block and on the rest of that block, unless its window is flat (see
`cpu/winograd_flat.py`).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jittor as jt

from ..calls.launch import Written, is_enabled, launch, on_gpu
from ..calls.operands import Epilogue, View, Window
from ..cpu import winograd as cpu
from ..cpu import winograd_filter as cpu_filter

SWITCH = "JT_STREAM_WINOGRAD"
#: The kernels write channels in groups. On every machine, the group's size divides this number.
WIDEST_GROUP = 32


def suits(window: Window, groups: int, ins: int, out_shape: Sequence[int], dtype: str) -> bool:
    """Return whether a convolution should use the Winograd kernels, in all three passes.

    On 2 Zen 3 cores, against the direct kernels: 16 to 32 channels, 2.1 times as fast; 256 channels
    in 16 blocks, 2.2; maps of 3 x 3, which fill 9 of a block's 16 places, 1.8. With fewer channels,
    most of a group would be idle under AVX-512.
    """
    (depth, *kernel), stride, dilation, _ = window.solid
    if kernel != [3, 3] or depth > 3 or max(*stride, *dilation, groups) > 1:
        return False
    samples, outs, *slices, height, width = out_shape
    batch = samples * math.prod(slices)
    blocks = batch * math.ceil(height / 4) * math.ceil(width / 4)
    return (
        dtype != "float64"
        and min(ins, outs) >= 16
        and max(ins, outs) >= 24
        and blocks >= 16
        and batch * height * width >= 8 * blocks
        and not on_gpu()
        and is_enabled(SWITCH, "direct convolution")
    )


def arranged_shape(weight: jt.Var, back: bool) -> tuple[int, ...]:
    written, read = (weight.shape[1], weight.shape[0]) if back else tuple(weight.shape)[:2]
    return written + -written % WIDEST_GROUP, read, math.prod(tuple(weight.shape)[2:])


def arrange(weight: jt.Var, back: bool) -> jt.Var:
    """Copy the filters into the layout that `convolve` reads in one direction, for reuse."""
    arranged = jt.empty(arranged_shape(weight, back), weight.dtype)
    sizes = weight.shape[0], weight.shape[1], arranged.shape[2] // 9
    launch(cpu.ARRANGE, "arrange", str(weight.dtype), weight, *sizes, back, Written(arranged))
    return arranged


def convolve(source: View, filters: jt.Var, window: Window, back: bool, epilogue: Epilogue) -> None:
    """Compute the forward pass or, with `back`, the input gradient, from arranged filters."""
    launch(cpu.CONVOLVE, "convolve", source.dtype, source, filters, window, back, epilogue)


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool) -> None:
    """Write the filter and bias gradients to the float64 `dw` and `db`, or with `add`, add them."""
    arguments = x, dy, window, add, Written(dw), Written(db)
    launch(cpu_filter.FILTER_GRAD, "filter_grad", x.dtype, *arguments)
