"""Convolutions of whole volumes, with groups. On a CPU they are sums over the depth taps."""

from __future__ import annotations

import jittor as jt

from ..kernels.launch import on_gpu
from ..kernels.operands import Window
from .arguments import Geometry, Size, check_var
from .convolution import as_plain_convolution, convolve_checked, require_filters
from .function import are_plain
from .windows import Windows, sliding_window


def conv3d(
    x: jt.Var,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> jt.Var:
    """The arguments are those of `jt.nn.conv3d`."""
    check_var("x", x, "N, C, D, H, W")
    check_var("weight", weight, "O, C / groups, KD, KH, KW")
    kernel = tuple(weight.shape)[2:]
    shape = sliding_window(tuple(x.shape)[2:], kernel, stride, padding, dilation)
    return convolve_volume(x, weight, bias, groups, shape)


def convolve_volume(
    x: jt.Var, weight: jt.Var, bias: jt.Var | None, groups: int, shape: Windows | Geometry
) -> jt.Var:
    """A convolution of (N, C, D, H, W) by a checked window."""
    require_filters(x, weight, bias, groups)
    whole = Geometry(Window(*shape.window), shape.size)
    if on_gpu() and are_plain(x, weight, bias):
        return convolve_checked(x, weight, bias, groups, whole)
    (batch, channels, _, height, width), (depth, rows, columns) = x.shape, shape.size
    taps, step, gap, pad = (own[0] for own in shape.window)
    flat = Geometry(whole.window.flat, (rows, columns))

    def term(tap: int) -> jt.Var:
        places = [f"i0 / {depth}", "i1", f"i0 % {depth} * {step} + {tap * gap} - {pad}", "i2", "i3"]
        slices = x.reindex([batch * depth, channels, height, width], places)
        return convolve_checked(slices, weight[:, :, tap], None if tap else bias, groups, flat)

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
    """The arguments are those of `jt.nn.conv_transpose3d`."""
    check_var("x", input, "N, C, D, H, W")
    check_var("weight", weight, "C, O / groups, KD, KH, KW")
    settings = stride, padding, output_padding, dilation
    spread, turned, shape = as_plain_convolution(input, weight, groups, *settings)
    return convolve_volume(spread, turned, bias, groups, shape)
