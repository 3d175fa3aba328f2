"""The choice between the convolution kernels, behind one set of three calls.

A *method* is "direct", "winograd", or for cuDNN and cuBLAS, "library" or "tf32".
"""

from __future__ import annotations

from collections.abc import Sequence

import jittor as jt

from . import dense, depthwise, libraries, weight_grad, winograd
from .launch import on_gpu
from .operands import Epilogue, View, Window


def _is_depthwise(ins: int, outs: int) -> bool:
    """Whether groups that read `ins` channels and write `outs` go to the depthwise kernels."""
    return ins == 1 and (outs <= 8 or on_gpu())


def method_for(
    window: Window, groups: int, ins: int, out_shape: Sequence[int], dtype: str, tf32: bool = False
) -> str:
    """The fastest for a convolution that reads `ins` channels."""
    if libraries.suits(window, groups, ins, out_shape[1], dtype, tf32):
        return "tf32" if tf32 and dtype == "float32" else "library"
    return "winograd" if winograd.suits(window, groups, ins, out_shape, dtype) else "direct"


class Filters:
    """A convolution's weight, in the maps' compute dtype, and the kernels that apply it."""

    def __init__(self, weight: jt.Var, groups: int, method: str = "direct") -> None:
        self._weight, self._groups, self._method = weight, groups, method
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
        arguments = source, self._weight, self._groups, window, back, epilogue
        if self._method == "winograd":
            winograd.convolve(source, self.arranged(back), window, back, epilogue)
        elif self._method == "direct":
            dense.convolve(*arguments)
        else:
            libraries.convolve(*arguments, self._method == "tf32")


def sum_dtype(x: View, dy: View, groups: int) -> str:
    """The narrowest dtype in which `filter_grad` can give a sum that nothing is added to.

    Per-sample gradients are many short sums, and writing them is most of the work.
    """
    dense = not on_gpu() and not _is_depthwise(x.channels // groups, dy.channels // groups)
    short = x.samples * dy.height * dy.width <= 2**14
    return "float32" if dense and short and x.dtype == "float32" else "float64"


def filter_grad(
    x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool, method: str = "direct"
) -> None:
    """Write, or with `add` add, the filter and bias gradients to `dw` and `db`."""
    outs, ins = dw.shape[0], dw.shape[1]
    if _is_depthwise(ins, outs * ins // x.channels):
        depthwise.filter_grad(x, dy, window, dw, db, add)
    elif method == "winograd":
        winograd.filter_grad(x, dy, window, dw, db, add)
    elif method != "direct" and libraries.has_filter_grad(window, x.channels // ins, x.dtype):
        libraries.filter_grad(x, dy, window, dw, db, add, method == "tf32")
    else:
        weight_grad.filter_grad(x, dy, window, dw, db, add)
