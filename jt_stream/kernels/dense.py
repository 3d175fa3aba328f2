"""Dense and grouped convolution: forward and input gradient, as implicit matrix products.

They work on NCHW views with no change of layout. On a CPU, filters go through `arrange` first, once
for any number of calls. The filter gradient is in `weight_grad.py`.
"""

from __future__ import annotations

import jittor as jt

from .cpu import dense as cpu
from .cuda import dense as cuda
from .launch import Written, launch, on_gpu
from .operands import Epilogue, View, Window

#: Multiples, on every machine, of the rows in a block: of ours, and of Winograd's wide ones.
ROW_MULTIPLES = 8, 32


def arranged_shape(weight: jt.Var, groups: int, transposed: bool, wide: bool) -> tuple[int, ...]:
    outs, ins, height, width = weight.shape
    rows, depth = (ins, outs // groups) if transposed else (outs // groups, ins)
    return groups, rows + -rows % ROW_MULTIPLES[wide], depth, height * width


def arrange(weight: jt.Var, groups: int, window: Window, transposed: bool, wide: bool) -> jt.Var:
    """The filters as the forward pass reads them, or if `transposed`, the way back."""
    outs, ins = weight.shape[0] // groups, weight.shape[1]
    arranged = jt.empty(arranged_shape(weight, groups, transposed, wide), weight.dtype)
    arguments = (weight, groups, outs, ins, window, transposed, wide, Written(arranged))
    launch(cpu.ARRANGE, "arrange", str(weight.dtype), *arguments)
    return arranged


def convolve(
    source: View, filters: jt.Var, groups: int, window: Window, back: bool, epilogue: Epilogue
) -> None:
    """The forward pass, or going `back`, the input gradient."""
    text = cuda.CONVOLVE if on_gpu() else cpu.CONVOLVE
    launch(text, "convolve", source.dtype, source, filters, groups, window, back, epilogue)
