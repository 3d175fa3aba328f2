"""The Function behind every convolution, whether depthwise, grouped or dense."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jittor as jt

from ..kernels.calls.launch import FLOATS
from ..kernels.calls.operands import Epilogue, View, Window
from ..kernels.convolution import methods
from ..kernels.movement.copy import narrow
from .arguments import Geometry, Size
from .function import FirstOrder, Grads, cast
from .windows import transposed_window


def convolve(
    x: jt.Var, weight: jt.Var, bias: jt.Var | None, groups: int, geometry: Geometry
) -> jt.Var:
    """Convolve `x`. The caller has checked the arguments."""
    return Convolution(groups, geometry)(x, weight, bias)


def convolve_checked(
    x: jt.Var, weight: jt.Var, bias: jt.Var | None, groups: int, geometry: Geometry
) -> jt.Var:
    """Check that the filters fit `x`, and convolve. A float64 weight makes `x` float64 too."""
    require_filters(x, weight, bias, groups)
    x = cast(x, "float64") if weight.dtype == "float64" else x
    return convolve(x, weight, bias, groups, geometry)


def as_plain_convolution(
    input: jt.Var, weight: jt.Var, groups: int, *settings: Size
) -> tuple[jt.Var, jt.Var, Geometry]:
    """Rewrite a transposed convolution as a plain one. `settings` go to `transposed_window`.

    Return the input with zeros between its pixels, the flipped filters, and the new geometry.
    """
    (batch, channels, *size), (ins, outs, *taps) = input.shape, weight.shape
    shape = transposed_window(size, taps, *settings)
    kernel, steps, gaps, pads = shape.window
    spread = input.reindex(
        [batch, channels, *((n - 1) * step + 1 for n, step in zip(size, steps, strict=True))],
        ["i0", "i1", *(f"i{dim} / {step}" for dim, step in enumerate(steps, 2))],
        overflow_conditions=[f"i{dim} % {step}" for dim, step in enumerate(steps, 2)],
    )
    channel = f"i0 / {outs} * {ins // groups} + i1", f"i0 % {outs}"
    flipped = weight.reindex(
        [outs * groups, ins // groups, *kernel],
        [*channel, *(f"{k - 1} - i{dim}" for dim, k in enumerate(kernel, 2))],
    )
    before = tuple((k - 1) * gap - pad for k, gap, pad in zip(kernel, gaps, pads, strict=True))
    window = Window(kernel, (1,) * len(size), gaps, before)
    return spread, flipped, shape._replace(window=window)


def require_filters(x: jt.Var, weight: jt.Var, bias: jt.Var | None, groups: int) -> None:
    """Raise unless the shapes of the weight and bias fit the channels of `x`."""
    outs, ins = weight.shape[0], weight.shape[1] * groups
    if ins != x.shape[1] or outs % groups or (bias is not None and tuple(bias.shape) != (outs,)):
        raise ValueError(
            f"filters of shape {tuple(weight.shape)} in {groups} group(s), or their bias, do not "
            f"fit an input of shape {tuple(x.shape)}"
        )


def filter_grad(x: View, dy: View, window: Window, groups: int) -> tuple[jt.Var, jt.Var]:
    """Return the gradients of the weight and the bias, in float64."""
    empty = x.samples * math.prod(dy.size) == 0
    create = jt.zeros if empty else jt.empty
    dw = create([dy.channels, x.channels // groups, *window.kernel], "float64")
    db = create([dy.channels], "float64")
    if not empty:
        shape = x.samples, dy.channels, *dy.size
        method = methods.method_for(window, groups, x.channels, shape, x.dtype)
        methods.filter_grad(x, dy, window, dw, db, False, method)
    return dw, db


def per_sample_filter_grad(x: View, dy: View, window: Window, groups: int) -> tuple[jt.Var, jt.Var]:
    """Return each sample's weight and bias gradients, in float64 or for short sums float32.

    The batch is folded into the channels, so the kernels see each sample as further groups.
    """
    batch, outs = dy.samples, dy.channels
    shape = [outs, x.channels // groups, *window.kernel]
    if batch * math.prod(dy.size) == 0:
        return jt.zeros([batch, *shape], "float64"), jt.zeros([batch, outs], "float64")
    x, dy = x.one_sample(), dy.one_sample()
    dtype = methods.sum_dtype(x, dy, batch * groups)
    dw, db = jt.empty([batch * outs, *shape[1:]], dtype), jt.empty([batch * outs], dtype)
    methods.filter_grad(x, dy, window, dw, db, add=False)
    return dw.reshape([batch, *shape]), db.reshape([batch, outs])


class Convolution(FirstOrder):
    """A differentiable convolution of planar maps, which the kernels read in place."""

    def __init__(self, groups: int, geometry: Geometry) -> None:
        self.groups, (self.window, self.size) = groups, geometry

    def read(self, var: jt.Var) -> View:
        """Return the view through which the kernels read a Var."""
        return View.of(var)

    def apply(self, source: View, shape: Sequence[int], back: bool, bias: jt.Var | None) -> jt.Var:
        """Return the output or, with `back`, the input gradient. The result has `shape`."""
        out = jt.empty(shape, self.dtype)
        filters = methods.Filters(self.weight, self.groups, self.method)
        filters.apply(source, self.window, back, Epilogue(View.of(out), bias))
        return out

    def execute(self, x: jt.Var, weight: jt.Var, bias: jt.Var | None) -> jt.Var:
        self.shape, self.dtype = tuple(x.shape), str(x.dtype)
        self.x = self.read(x)
        self.dtypes = [str(p.dtype) for p in (weight, weight if bias is None else bias)]
        computed, shape = FLOATS[self.dtype][1], (x.shape[0], weight.shape[0], *self.size)
        self.weight, bias = cast(weight, computed), None if bias is None else cast(bias, computed)
        self.method = methods.method_for(self.window, self.groups, x.shape[1], shape, self.dtype)
        return self._result(self.x, shape, False, bias)

    def _result(
        self, source: View, shape: Sequence[int], back: bool, bias: jt.Var | None
    ) -> jt.Var:
        return self.apply(source, shape, back, bias) if shape[0] else jt.empty(shape, self.dtype)

    def backward(self, upstream: Grads) -> Grads:
        dy = self.read(cast(upstream[0], self.dtype))
        grads = [self._result(dy, self.shape, True, None) if self.wanted[0] else None, None, None]
        if any(self.wanted[1:]):
            sums = filter_grad(self.x, dy, self.window, self.groups)
            for index in (1, 2):
                if self.wanted[index]:
                    grads[index] = narrow(sums[index - 1], self.dtypes[index - 1])
        return grads
