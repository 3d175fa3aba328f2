"""Convolutions of whole volumes, with groups."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jittor as jt

from ..kernels.calls.launch import on_gpu
from ..kernels.calls.operands import Epilogue, View, padded
from ..kernels.convolution import methods
from ..kernels.movement.copy import convert
from .arguments import Geometry, Size, check_var
from .convolution import Convolution, as_plain_convolution, convolve_checked, require_filters
from .function import are_plain, cast
from .windows import sliding_window


def conv3d(
    x: jt.Var,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> jt.Var:
    """Convolve a batch of volumes. The arguments are those of `jt.nn.conv3d`."""
    check_var("x", x, "N, C, D, H, W")
    check_var("weight", weight, "O, C / groups, KD, KH, KW")
    kernel = tuple(weight.shape)[2:]
    shape = sliding_window(tuple(x.shape)[2:], kernel, stride, padding, dilation)
    return convolve_volume(x, weight, bias, groups, shape)


def convolve_volume(
    x: jt.Var, weight: jt.Var, bias: jt.Var | None, groups: int, shape: Geometry
) -> jt.Var:
    """Convolve `x` (N, C, D, H, W), given a geometry that has been checked."""
    require_filters(x, weight, bias, groups)
    if not are_plain(x, weight, bias):
        return _as_2d_convolutions(x, weight, bias, groups, shape)
    x = cast(x, "float64") if weight.dtype == "float64" else x
    is_depthwise = on_gpu() and x.shape[1] == weight.shape[0] == groups > 1
    return (_ChannelsLast if is_depthwise else Convolution)(groups, shape)(x, weight, bias)


def _as_2d_convolutions(
    x: jt.Var, weight: jt.Var, bias: jt.Var | None, groups: int, shape: Geometry
) -> jt.Var:
    """Sum one 2-D convolution per depth tap, since tracing and per-sample rules cover those."""
    (batch, channels, _, height, width), (depth, rows, columns) = x.shape, shape.size
    taps, step, gap, pad = (own[0] for own in shape.window)
    flat = Geometry(shape.window.flat, (rows, columns))

    def term(tap: int) -> jt.Var:
        places = [f"i0 / {depth}", "i1", f"i0 % {depth} * {step} + {tap * gap} - {pad}", "i2", "i3"]
        images = x.reindex([batch * depth, channels, height, width], places)
        return convolve_checked(images, weight[:, :, tap], None if tap else bias, groups, flat)

    y = sum(map(term, range(1, taps)), term(0))
    return y.reshape([batch, depth, weight.shape[0], rows, columns]).transpose(0, 2, 1, 3, 4)


def conv_transpose3d(
    input: jt.Var,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> jt.Var:
    """Apply a transposed convolution, with the arguments of `jt.nn.conv_transpose3d`."""
    check_var("x", input, "N, C, D, H, W")
    check_var("weight", weight, "C, O / groups, KD, KH, KW")
    settings = stride, padding, output_padding, dilation
    spread, flipped, shape = as_plain_convolution(input, weight, groups, *settings)
    return convolve_volume(spread, flipped, bias, groups, shape)


class _ChannelsLast(Convolution):
    """A depthwise 3-D convolution on channels-last copies, which the fast GPU kernels need."""

    def _blank(self, shape: Sequence[int]) -> View:
        var = jt.empty([shape[0], math.prod(shape[2:]), 1, padded(shape[1])], self.dtype)
        return View.channels_last(var, shape)

    def read(self, var: jt.Var) -> View:
        if (view := self._blank(tuple(var.shape))).samples:
            convert(View.of(var), Epilogue(view))
        return view

    def apply(self, source: View, shape: Sequence[int], back: bool, bias: jt.Var | None) -> jt.Var:
        view, out = self._blank(shape), jt.empty(shape, self.dtype)
        filters = methods.Filters(self.weight, self.groups)
        filters.apply(source, self.window, back, Epilogue(view, bias))
        convert(view, Epilogue(View.of(out)))
        return out
