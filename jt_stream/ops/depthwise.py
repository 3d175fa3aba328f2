"""Depthwise convolution."""

from __future__ import annotations

import jittor as jt

from .arguments import Padding, Size, along_a_row, check_parameter, check_var, geometry
from .convolution import convolve
from .volumes import convolve_volume


def depthwise_conv2d(
    x: jt.Var,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
) -> jt.Var:
    """Convolve each channel of `x` (N, C, H, W) with its own M filters.

    With `weight` of shape (C * M, 1, KH, KW) and `bias` of shape (C * M,):

        y[n, o, i, j] = bias[o] + sum(weight[o, 0, p, q] * padded[n, o // M,
                                      i * stride + p * dilation, j * stride + q * dilation])

    `padding` is an int, (rows, columns), (left, right, top, bottom), "valid", "same" or
    "real same". `x` is float32, float64, float16 or bfloat16. The weight and bias have its dtype,
    or float32 beside a half type. Other shapes and dtypes, and a kernel larger than the padded
    input, are refused.
    """
    check_var("x", x, "N, C, H, W")
    _check_parameters(x, weight, bias, "KH, KW")
    shape = geometry(x, tuple(weight.shape)[2:], stride, padding, dilation)
    return convolve(x, weight, bias, x.shape[1], shape)


def depthwise_conv3d(
    x: jt.Var,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
) -> jt.Var:
    """Convolve each channel of `x` (N, C, D, H, W) with its own M filters.

    `weight` is (C * M, 1, KD, KH, KW). `padding` is an int, (depth, rows, columns), (left, right,
    top, bottom, front, back), "valid", "same" or "real same". See `depthwise_conv2d` for the rest.
    """
    check_var("x", x, "N, C, D, H, W")
    _check_parameters(x, weight, bias, "KD, KH, KW")
    shape = geometry(x, tuple(weight.shape)[2:], stride, padding, dilation)
    return convolve_volume(x, weight, bias, x.shape[1], shape)


def _check_parameters(x: jt.Var, weight: jt.Var, bias: jt.Var | None, taps: str) -> None:
    check_parameter("weight", weight, f"C * multiplier, 1, {taps}", x)
    outs, ins, channels = weight.shape[0], weight.shape[1], x.shape[1]
    if ins != 1 or outs % channels:
        raise ValueError(
            f"x has {channels} channels, so weight must have shape "
            f"({channels} * multiplier, 1, ...), not ({outs}, {ins}, ...)"
        )
    if bias is not None:
        check_parameter("bias", bias, "C * multiplier", x)
        if bias.shape[0] != outs:
            raise ValueError(f"bias must have one value per filter, {outs}, not {bias.shape[0]}")


def depthwise_conv1d(
    x: jt.Var,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
) -> jt.Var:
    """Convolve each channel of `x` (N, C, L) with its own M filters, as `depthwise_conv2d` does.

    `weight` is (C * M, 1, K). `padding` is an int, (left, right), "valid", "same" or "real same".
    """
    check_var("x", x, "N, C, L")
    check_parameter("weight", weight, "C * multiplier, 1, K", x)
    padding, stride, dilation = along_a_row(padding, stride=stride, dilation=dilation)
    y = depthwise_conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias, stride, padding, dilation)
    return y.squeeze(2)


class DepthwiseConv(jt.Function):
    """A replacement for `jittor.depthwise_conv.DepthwiseConv` that can be called many times."""

    def __init__(self, stride: Size = 1, padding: Padding = 0, dilation: Size = 1) -> None:
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def execute(self, x: jt.Var, weight: jt.Var) -> jt.Var:
        return depthwise_conv2d(x, weight, None, self.stride, self.padding, self.dilation)

    def __call__(self, x: jt.Var, weight: jt.Var) -> jt.Var:
        return self.execute(x, weight)  # not taped here: each call makes its own Function
