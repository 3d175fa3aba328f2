"""The choice between the depthwise, Winograd and dense kernels, behind one set of three calls."""

from __future__ import annotations

import jittor as jt

from . import dense, depthwise, weight_grad, winograd
from .launch import on_gpu
from .operands import Epilogue, View, Window


def _is_depthwise(ins: int, outs: int) -> bool:
    """Whether groups that read `ins` channels and write `outs` go to the depthwise kernels."""
    return ins == 1 and (outs <= 8 or on_gpu())


class Filters:
    """A convolution's weight, in the maps' compute dtype, and the kernels that apply it."""

    def __init__(self, weight: jt.Var, groups: int, by_winograd: bool = False) -> None:
        self._weight, self._groups, self._by_winograd = weight, groups, by_winograd
        self._group_size = weight.shape[1], weight.shape[0] // groups

    def arranged(self, back: bool) -> jt.Var:
        """The filters for Winograd's kernel."""
        return winograd.arrange(self._weight, back)

    def forward(self, x: View, window: Window, epilogue: Epilogue) -> None:
        if _is_depthwise(*self._group_size):
            depthwise.forward(x, self._weight, window, epilogue)
        else:
            self._convolve(x, window, False, epilogue)

    def input_grad(self, dy: View, window: Window, epilogue: Epilogue) -> None:
        if _is_depthwise(*self._group_size):
            depthwise.input_grad(dy, self._weight, window, epilogue)
        else:
            self._convolve(dy, window, True, epilogue)

    def _convolve(self, source: View, window: Window, back: bool, epilogue: Epilogue) -> None:
        if self._by_winograd:
            winograd.convolve(source, self.arranged(back), window, back, epilogue)
        else:
            dense.convolve(source, self._weight, self._groups, window, back, epilogue)


def sum_dtype(x: View, dy: View, groups: int) -> str:
    """The narrowest dtype in which `filter_grad` can give a sum that nothing is added to.

    Per-sample gradients are many short sums, and writing them is most of the work.
    """
    dense = not on_gpu() and not _is_depthwise(x.channels // groups, dy.channels // groups)
    short = x.var.shape[0] * dy.height * dy.width <= 2**14
    return "float32" if dense and short and x.dtype == "float32" else "float64"


def filter_grad(
    x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool, by_winograd: bool = False
) -> None:
    """Write, or with `add` add, the filter and bias gradients to `dw` and `db`."""
    outs, ins = dw.shape[0], dw.shape[1]
    if _is_depthwise(ins, outs * ins // x.channels):
        depthwise.filter_grad(x, dy, window, dw, db, add)
    elif by_winograd:
        winograd.filter_grad(x, dy, window, dw, db, add)
    else:
        weight_grad.filter_grad(x, dy, window, dw, db, add)
