"""The layers of `jt_stream.nn` for volumes and signals, which stock Jittor lacks or breaks.

Their arguments and parameters are those of PyTorch's layers of the same names.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn

from .arguments import Size, check_var, integers, sizes
from .depthwise import depthwise_conv2d
from .function import from_numpy
from .interpolation import interpolate
from .max_pool import max_pool2d
from .volumes import conv3d, conv_transpose3d

LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}


class _Convolving(jt.Module):
    def _set_up(
        self, channels: Sequence[int], kernel: Sequence[int], groups: int, bias: bool
    ) -> None:
        """Create the parameters. `channels` is (weight axis 0, axis 1 times groups, outputs)."""
        first, second, outs = integers("the channels", tuple(channels), (3,), least=1)
        (self.groups,) = integers("groups", groups, (1,), least=1)
        if first % self.groups or second % self.groups:
            raise ValueError(f"{groups} groups do not divide {first} and {second} channels")
        shape = [first, second // self.groups, *kernel]
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.kernel_size, self.weight = tuple(kernel), jt.init.invariant_uniform(shape, "float32")
        self.bias = jt.init.uniform([outs], "float32", -bound, bound) if bias else None


class Conv3d(_Convolving):
    """A 3-D convolution like `jt.nn.Conv3d`, whose groups also work on a CPU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.dilation = sizes("stride", stride, 3), sizes("dilation", dilation, 3)
        self.padding, kernel = sizes("padding", padding, 3, 0), sizes("kernel_size", kernel_size, 3)
        self._set_up((out_channels, in_channels, out_channels), kernel, groups, bias)

    def execute(self, x: jt.Var) -> jt.Var:
        settings = self.stride, self.padding, self.dilation, self.groups
        return conv3d(x, self.weight, self.bias, *settings)


class _Transposed(_Convolving):
    _ndim: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
    ) -> None:
        ndim, self.in_channels, self.out_channels = self._ndim, in_channels, out_channels
        self.stride = sizes("stride", stride, ndim)
        self.dilation = sizes("dilation", dilation, ndim)
        self.padding = sizes("padding", padding, ndim, least=0)
        self.output_padding = sizes("output_padding", output_padding, ndim, least=0)
        kernel = sizes("kernel_size", kernel_size, ndim)
        self._set_up((in_channels, out_channels, out_channels), kernel, groups, bias)


class ConvTranspose3d(_Transposed):
    """A transposed 3-D convolution like `jt.nn.ConvTranspose3d`, with support for groups."""

    _ndim = 3

    def execute(self, x: jt.Var) -> jt.Var:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return conv_transpose3d(x, self.weight, self.bias, *settings)


class ConvTranspose1d(_Transposed):
    """A transposed convolution of (N, C, L)."""

    _ndim = 1

    def execute(self, x: jt.Var) -> jt.Var:
        check_var("x", x, "N, C, L")
        settings = *self.stride, *self.padding, *self.output_padding, self.groups, *self.dilation
        return conv_transpose1d(x, self.weight, self.bias, settings)


def conv_transpose1d(
    x: jt.Var, weight: jt.Var, bias: jt.Var | None, settings: Sequence[int]
) -> jt.Var:
    """Apply a transposed convolution to `x` (N, C, L).

    `settings` is (stride, padding, output padding, groups, dilation).
    """
    step, pad, extra, groups, gap = settings
    x, weight = (own.reshape([own.shape[0], own.shape[1], 1, 1, -1]) for own in (x, weight))
    others = (1, 1, step), (0, 0, pad), (0, 0, extra), groups, (1, 1, gap)
    y = conv_transpose3d(x, weight, bias, *others)
    return y.reshape([y.shape[0], y.shape[1], -1])


class _Pool1d(jt.Module):
    def __init__(self, kernel_size: int, stride: int | None = None, padding: int = 0) -> None:
        (self.kernel_size,) = sizes("kernel_size", kernel_size, 1)
        (self.stride,) = sizes("stride", kernel_size if stride is None else stride, 1)
        (self.padding,) = sizes("padding", padding, 1, least=0)


class MaxPool1d(_Pool1d):
    """Max-pooling of (N, C, L). The first of equal maxima takes the gradient."""

    def execute(self, x: jt.Var) -> jt.Var:
        check_var("x", x, "N, C, L")
        y: jt.Var = max_pool2d(
            x.unsqueeze(2), (1, self.kernel_size), (1, self.stride), (0, self.padding)
        )
        return y.squeeze(2)


class AvgPool1d(_Pool1d):
    """Average pooling of (N, C, L). Padding counts towards each window's size."""

    def execute(self, x: jt.Var) -> jt.Var:
        check_var("x", x, "N, C, L")
        shares = np.full((x.shape[1], 1, 1, self.kernel_size), 1 / self.kernel_size)
        weight = from_numpy(shares, "float64" if x.dtype == "float64" else "float32").stop_grad()
        y = depthwise_conv2d(x.unsqueeze(2), weight, None, (1, self.stride), (0, self.padding))
        return y.squeeze(2)


class Upsample(jt.Module):
    """Resizes a signal, an image or a volume, to a `size` or by a `scale_factor`.

    `mode` is "nearest", or "linear", "bilinear" or "trilinear". A `size` passed to the call
    overrides both settings, which helps to match a skip connection. The sampling coordinates
    depend only on the input's and the output's size.
    """

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        if mode not in ("nearest", *LINEAR.values()):
            raise ValueError(f"mode must be nearest, {', '.join(LINEAR.values())}, not {mode!r}")
        if size is not None and scale_factor is not None:
            raise ValueError("pass size or scale_factor, not both")
        self.size, self.scale_factor = size, scale_factor
        self.mode, self.align_corners = mode, bool(align_corners)

    def execute(self, x: jt.Var, size: Size | None = None) -> jt.Var:
        if x.ndim not in LINEAR or self.mode not in ("nearest", LINEAR[x.ndim]):
            raise ValueError(f"mode={self.mode!r} does not suit an input of shape {tuple(x.shape)}")
        size = self.size if size is None else size
        wanted = self._scaled(tuple(x.shape)[2:]) if size is None else size
        new = sizes("size", wanted, x.ndim - 2, most=2**30)
        return interpolate(x, new, self.mode != "nearest", self.align_corners)

    def _scaled(self, old: Sequence[int]) -> list[int]:
        factors: Any = self.scale_factor
        factors = [factors] * len(old) if isinstance(factors, Real) else factors
        if factors is None or len(factors) != len(old):
            raise ValueError(f"pass a size, or a scale_factor for {len(old)} axes, not {factors!r}")
        return [int(n * factor) for n, factor in zip(old, factors, strict=True)]


class Dropout3d(nn.Dropout2d):
    """Drops whole channels of (N, C, D, H, W). Unlike Jittor's, it starts in training mode."""

    def __init__(self, p: float = 0.5, is_train: bool = True) -> None:
        super().__init__(p, is_train)

    def execute(self, input: jt.Var) -> jt.Var:
        check_var("x", input, "N, C, D, H, W")
        batch, channels, *_, width = input.shape
        return super().execute(input.reshape([batch, channels, -1, width])).reshape(input.shape)
