"""The 2-D layers of `jt_stream.nn`."""

from __future__ import annotations

import math

import jittor as jt

from ..kernels.calls.operands import Window
from .arguments import Padding, Size, check_var, integers, pair, sides
from .depthwise import depthwise_conv2d
from .max_pool import max_pool2d


class _WindowLayer(jt.Module):
    def __init__(self, kernel_size: Size, stride: Size, padding: Padding, dilation: Size) -> None:
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride = pair("stride", stride)
        self.dilation = pair("dilation", dilation)
        self.padding = padding
        sides(padding, (1, 1), Window(self.kernel_size))  # reject bad padding now, not at first use


class DepthwiseConv2d(_WindowLayer):
    """A layer that applies `ops.depthwise_conv2d`.

    Its parameters have the names, shapes and initial distribution of those of
    `jt.nn.Conv(channels, channels * multiplier, kernel_size, groups=channels)`.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        multiplier: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation)
        (self.channels,) = integers("channels", channels, (1,), least=1)
        (self.multiplier,) = integers("multiplier", multiplier, (1,), least=1)
        outs, bound = self.channels * self.multiplier, 1 / math.sqrt(math.prod(self.kernel_size))
        self.weight = jt.init.invariant_uniform([outs, 1, *self.kernel_size], "float32")
        self.bias = jt.init.uniform([outs], "float32", -bound, bound) if bias else None

    def execute(self, x: jt.Var) -> jt.Var:
        check_var("x", x, "N, C, H, W")
        if x.shape[1] != self.channels:
            raise ValueError(f"x has {x.shape[1]} channels, but this layer takes {self.channels}")
        return depthwise_conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation)

    def extra_repr(self) -> str:
        return (
            f"{self.channels}, {self.kernel_size}, stride={self.stride}, padding={self.padding!r}, "
            f"dilation={self.dilation}, multiplier={self.multiplier}, bias={self.bias is not None}"
        )


class MaxPool2d(_WindowLayer):
    """A layer that applies `ops.max_pool2d`."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> None:
        super().__init__(kernel_size, kernel_size if stride is None else stride, padding, dilation)
        self.ceil_mode, self.return_indices = ceil_mode, return_indices

    def execute(self, x: jt.Var) -> jt.Var | tuple[jt.Var, jt.Var]:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return max_pool2d(x, *window, self.ceil_mode, self.return_indices)
