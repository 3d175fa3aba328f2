"""Streaming rules for transposed convolution, with upsampling and pixel shuffle as cases of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn
from numpy.typing import NDArray

from ....kernels.operands import Pair, Window
from ....ops.arguments import Size, check_var, pair
from ....ops.function import from_numpy
from ...ir import ops
from ..proxy import Proxy, is_map, is_proxy
from ..record import (
    constant,
    record_node,
    record_summary,
    require_nchw,
    rule,
)
from ..recording import UNKNOWN_MEND, refuse
from .layers import record_affine
from .primitives import spread_summary


@rule(nn.conv_transpose)
def _conv_transpose(
    _: Any,
    input: Proxy,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Proxy:
    if not is_map(input) or is_proxy(weight) or is_proxy(bias):
        refuse(f"convolves with filters that come from the image. {UNKNOWN_MEND}")
    require_nchw(input.value)
    check_var("weight", weight, "C, O / groups, KH, KW")
    channels, outs = input.shape[1], weight.shape[1] * groups
    if weight.shape[0] != channels or channels % groups:
        refuse(
            f"has filters of shape {tuple(weight.shape)} in {groups} group(s), but its input has "
            f"{channels} channels."
        )
    if bias is not None and tuple(bias.shape) != (outs,):
        refuse(f"has {outs} filters but a bias of shape {tuple(bias.shape)}.")
    window = Window(
        (weight.shape[2], weight.shape[3]),
        pair("stride", stride),
        pair("dilation", dilation),
        pair("padding", padding, least=0),
    )
    extra = pair("output_padding", output_padding, least=0)
    height, width = (
        (n - 1) * window.stride[a] + window.extent(a) - 2 * window.pad[a] + extra[a]
        for a, n in enumerate(input.value.size)
    )
    if min(height, width) < 1:
        refuse(f"has padding {window.pad}, which leaves nothing of its output.")
    op = ops.TransposedConvolution(ops.Window(*window), groups)
    y = record_node(op, [input], [constant(weight)], outs, (height, width))
    return y if bias is None else record_affine(y, None, bias)


@rule(nn.ConvTranspose.execute)
def _conv_transpose_layer(_: Any, layer: nn.ConvTranspose, x: Proxy) -> Any:
    settings = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
    return _conv_transpose(None, x, layer.weight, layer.bias, *settings)


def _spread(x: Proxy, filters: NDArray[Any], stride: Pair, pad: Pair, size: Pair) -> Proxy:
    """Each output channel comes from its own `len(filters)` input channels, through `filters`."""
    outs = x.shape[1] // len(filters)
    weight = from_numpy(np.tile(filters[:, None], (outs, 1, 1, 1)), x.value.dtype).stop_grad()
    op = ops.TransposedConvolution(ops.Window(filters.shape[1:], stride, (1, 1), pad), outs)
    return record_node(op, [x], [constant(weight)], outs, size)


@rule(nn.PixelShuffle.execute)
def _pixel_shuffle(_: Any, layer: nn.PixelShuffle, x: Proxy) -> Proxy:
    require_nchw(x.value)
    factor, (height, width) = layer.upscale_factor, x.value.size
    if x.shape[1] % factor**2:
        refuse(f"shuffles {factor**2} channels into each, but its input has {x.shape[1]}.")
    filters = np.eye(factor**2).reshape(-1, factor, factor)
    return _spread(x, filters, (factor, factor), (0, 0), (height * factor, width * factor))


def _tent(factor: int) -> NDArray[np.float64]:
    """What one input gives to the outputs around it, in bilinear upsampling."""
    count = 2 * factor - factor % 2
    return 1 - np.abs(np.arange(count) - (count - 1) / 2) / factor


@rule(nn.resize, summaries=True)
def _resize(
    function: Any,
    img: Any,
    size: Sequence[int],
    mode: str = "nearest",
    align_corners: bool = False,
    tf_mode: bool = False,
) -> Any:
    size = pair("size", tuple(size), most=2**31)
    if not is_map(img):
        if tuple(img.shape)[2:] == (1, 1) and mode in ("nearest", "bilinear"):
            return spread_summary(jt.Var.broadcast, img, [*list(img.shape)[:2], *size])
        return record_summary(function, img, size, mode, align_corners, tf_mode)
    require_nchw(img.value)
    height, width = img.value.size
    if align_corners or mode not in ("nearest", "bilinear") or (tf_mode and mode != "nearest"):
        refuse(
            f"resamples with mode={mode!r}, align_corners={align_corners}, tf_mode={tf_mode}. Use "
            "nearest or bilinear, with both of those False."
        )
    if size[0] % height or size[1] % width:
        refuse(
            f"resamples {height} x {width} to {size[0]} x {size[1]}. Upsample by a whole factor "
            "and crop or pad to the size wanted, or downsample with a pool."
        )
    factors = size[0] // height, size[1] // width
    if mode == "nearest":
        return _spread(img, np.ones((1, *factors)), factors, (0, 0), size)
    top, left = (factor + factor // 2 for factor in factors)
    filters = np.outer(*map(_tent, factors))[None]
    return _spread(nn.pad(img, (1, 1, 1, 1), "replicate"), filters, factors, (top, left), size)
