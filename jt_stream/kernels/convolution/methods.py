"""Chooses a convolution's kernels, and runs the three passes on the chosen ones.

A *method* is "direct", "winograd", "library" (cuDNN) or "tf32" (cuDNN with TF32 rounding). The
CPU's kernels take planar maps, and the GPU's take either format.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jittor as jt

from ...expressions.tree import of_map
from ..calls.launch import on_gpu
from ..calls.operands import Epilogue, Sizes, Table, View, Window
from ..generated.pointwise import Term, evaluate
from ..movement.copy import convert
from . import cudnn, cudnn_trials, dense, depthwise, winograd

LIBRARY_METHODS = ("library", "tf32")


def is_depthwise(ins: int, outs: int) -> bool:
    """Return whether groups of `ins` input and `outs` output channels count as depthwise."""
    return ins == 1 and (outs <= 8 or on_gpu())


def method_for(
    window: Sequence[Sizes],
    groups: int,
    ins: int,
    out_shape: Sequence[int],
    dtype: str,
    tf32: bool = False,
    channels_last: bool = False,
) -> str:
    """Return the fastest method for a convolution with `ins` input channels."""
    window = Window(*window)
    if cudnn_trials.suits(window, groups, ins, out_shape[1], dtype, tf32, channels_last):
        return "tf32" if tf32 and dtype == "float32" else "library"
    return "winograd" if winograd.suits(window, groups, ins, out_shape, dtype) else "direct"


def _uses_cudnn(method: str, window: Window, x: View, y: View) -> bool:
    """Return whether the method is cuDNN's, and the maps are contiguous, planar and not empty."""
    return (
        method in LIBRARY_METHODS
        and all(cudnn.is_dense(own) and not own.is_channels_last for own in (x, y))
        and min(*x.size, *y.size) > 0
        and cudnn.padding_after(window.solid, x.size, y.size) is not None
    )


class Filters:
    """A convolution's weight, in the maps' compute dtype, and the kernels that apply it."""

    def __init__(self, weight: jt.Var, groups: int, method: str = "direct") -> None:
        self._weight, self._groups, self._method = weight, groups, method

    def for_winograd(self, back: bool) -> jt.Var:
        """Return the filters in the layout that the Winograd kernel reads."""
        return winograd.arrange(self._weight, back)

    def by_taps(self) -> jt.Var:
        """Return depthwise filters in the layout that the channels-last kernels read."""
        return depthwise.arrange(self._weight)

    def apply(
        self, source: View, window: Window, back: bool, to: Epilogue, ceiling: float = math.inf
    ) -> None:
        """Compute the forward pass or, with `back`, the input gradient.

        Only a depthwise convolution takes a `ceiling`: see `depthwise.convolve`.
        """
        weight, (x, y) = self._weight, (to.out, source) if back else (source, to.out)
        if _uses_cudnn(self._method, window, x, y):
            self._apply_cudnn(source, window, back, to)
        elif is_depthwise(weight.shape[1], weight.shape[0] // self._groups):
            filters = self.by_taps() if depthwise.takes_arranged(x, y) else weight
            depthwise.convolve(source, filters, window, back, to, ceiling)
        elif self._method == "winograd":
            winograd.convolve(source, self.for_winograd(back), window, back, to)
        else:
            dense.convolve(source, weight, self._groups, window, back, to)

    def _apply_cudnn(self, source: View, window: Window, back: bool, to: Epilogue) -> None:
        """Convolve whole planar Vars. cuDNN fuses nothing there, so a bias takes a second pass."""
        filters, plain = self._weight, Epilogue(to.out)
        if source.dtype != "float32":
            filters = jt.empty(filters.shape, source.dtype)
            convert(View.of(self._weight), Epilogue(View.of(filters)))
        if to.bias is not None:
            plain = Epilogue(View.of(jt.empty(to.out.var.shape, source.dtype)))
        use = cudnn.Use(self._groups, self._method == "tf32")
        cudnn.convolve(source, self._weight, (filters, None), window, back, plain, use)
        if to.bias is not None:
            convert(plain.out, to)


def sum_dtype(x: View, dy: View, groups: int) -> str:
    """Return the narrowest dtype that `filter_grad` can write accurately, without `add`.

    Per-sample gradients are many short sums, and writing them out is most of the work.
    """
    dense = not on_gpu() and not is_depthwise(x.channels // groups, dy.channels // groups)
    short = x.samples * math.prod(dy.size) <= 2**14
    return "float32" if dense and short and x.dtype == "float32" else "float64"


def filter_grad(
    x: View,
    dy: View,
    window: Window,
    dw: jt.Var,
    db: jt.Var,
    add: bool,
    method: str = "direct",
    ceiling: float = math.inf,
) -> None:
    """Write the filter and bias gradients to `dw` and `db`, or with `add`, add them."""
    (outs, ins, *_), tf32 = dw.shape, method == "tf32"
    if _uses_cudnn(method, window, x, dy) and cudnn.has_filter_grad(x.dtype, tf32):
        cudnn.filter_grad(x, dy, window, dw, add, cudnn.Use(x.channels // ins, tf32))
        evaluate([dy], terms=[Term(of_map(0, outs), outs, Table.of(db, outs))], add=add)
    elif is_depthwise(ins, outs * ins // x.channels):
        depthwise.filter_grad(x, dy, window, dw, db, add, ceiling)
    elif method == "winograd":
        winograd.filter_grad(x, dy, window, dw, db, add)
    else:
        dense.filter_grad(x, dy, window, dw, db, add)
