"""Dense and grouped convolution: forward and input gradient, as implicit matrix products.

They work on NCHW views with no change of layout. Filters go through `arrange` first, once for any
number of calls. The filter gradient is in `weight_grad.py`.
"""

from __future__ import annotations

import jittor as jt

from .cpu import dense as cpu
from .launch import Written, launch
from .operands import Sink, View, Window

#: A multiple of MR on every machine.
ROW_MULTIPLE = 8


def arrange(weight: jt.Var, groups: int, window: Window, transposed: bool) -> jt.Var:
    """The filters in the order that `forward`, or if `transposed` `input_grad`, reads them."""
    outs, ins, height, width = weight.shape
    outs //= groups
    rows, depth = (ins, outs) if transposed else (outs, ins)
    rows += -rows % ROW_MULTIPLE
    arranged = jt.empty([groups, rows, depth, height * width], weight.dtype)
    arguments = (weight, groups, outs, ins, window, transposed, Written(arranged))
    launch(cpu.ARRANGE, "arrange", str(weight.dtype), *arguments)
    return arranged


def forward(x: View, filters: jt.Var, window: Window, sink: Sink) -> None:
    launch(cpu.CONVOLVE, "convolve", x.dtype, x, filters, filters.shape[0], window, False, sink)


def input_grad(dy: View, filters: jt.Var, window: Window, sink: Sink) -> None:
    launch(cpu.CONVOLVE, "convolve", dy.dtype, dy, filters, filters.shape[0], window, True, sink)
