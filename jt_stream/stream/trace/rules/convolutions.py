"""Streaming rules for convolutions, plain and transposed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn

from ....expressions.tree import of_constant, of_map
from ....kernels.calls.operands import Window
from ....kernels.device.memory import upload
from ....ops.arguments import Geometry, Size, check_var, geometry
from ....ops.convolution import convolve
from ....ops.windows import transposed_window
from ...ir import ops
from ..dispatch import rule
from ..planes import kernel_value, on_channels, pointwise
from ..proxy import Proxy, is_map
from ..record import constant, rearranged, reshaped
from ..recording import UNKNOWN_REMEDY, Value, refuse
from ..views import is_planar, is_turned, planar, turned

POINT = Window((1, 1))


def convolved(
    x: Value,
    weight: jt.Var,
    bias: jt.Var | None = None,
    groups: int = 1,
    shape: tuple[Sequence[ops.Sizes], Sequence[int]] | None = None,
) -> Value:
    """Record a convolution. `shape` is (window, output size), or None for 1 x 1 filters."""
    _check_filters(x.shape[1], weight, bias, groups)
    constants = constant(weight), None if bias is None else constant(bias)
    window, size = shape or (ops.WindowSpec.point(len(x.size)), x.size)
    op = ops.Convolution(ops.WindowSpec(*window), groups)
    return kernel_value(op, [x], constants, weight.shape[0], size)


def _check_filters(channels: int, weight: jt.Var, bias: jt.Var | None, groups: int) -> None:
    if weight.shape[1] * groups != channels or weight.shape[0] % groups:
        refuse(
            f"has filters of shape {tuple(weight.shape)} in {groups} group(s), which take "
            f"{weight.shape[1] * groups} channels, but its input has {channels}."
        )
    _check_bias(bias, weight.shape[0])


def _check_bias(bias: jt.Var | None, outs: int) -> None:
    if bias is not None and tuple(bias.shape) != (outs,):
        refuse(f"has {outs} filters but a bias of shape {tuple(bias.shape)}.")


def window_sum(
    x: Value, window: Sequence[ops.Sizes], size: Sequence[int], weight: float = 1.0
) -> Value:
    """Record the sum of each window, times `weight`, as a depthwise convolution."""
    channels = x.shape[1]
    filters = upload(np.full((channels, 1, *window[0]), weight), "float64")
    return convolved(x, filters, None, channels, (window, size))


def affine(x: Value, scale: jt.Var | None, shift: jt.Var) -> Value:
    """Record `x * scale + shift`, where scale and shift have one value per channel."""
    channels, parts = x.shape[1], [constant(own) for own in (scale, shift) if own is not None]
    scaled = (
        of_map(0, channels) if scale is None else of_map(0, channels) * of_constant(0, channels)
    )
    return pointwise(ops.Pointwise(scaled + of_constant(len(parts) - 1, channels)), [x], parts)


def planar_floats(x: Proxy, axes: int = 2) -> Value:
    if not x.value.dtype.startswith("float"):
        refuse(f"slides a window over a {x.value.dtype} map. Cast it to a float type first.")
    return planar(x, axes)


def require_held(x: Any, *filters: Any) -> None:
    """Refuse a convolution unless x is a map and the filters are not."""
    if not is_map(x) or any(map(is_map, filters)):
        refuse(f"convolves with filters that are a map. {UNKNOWN_REMEDY}")


@rule(convolve)
def _convolve(
    _: Any, x: Proxy, weight: jt.Var, bias: jt.Var | None, groups: int, shape: Geometry
) -> Any:
    require_held(x, weight, bias)
    is_point = shape == (POINT, x.layout.shape[2:]) and 1 not in x.layout.dims
    if is_point and not is_planar(x):  # as a Conv1d on tokens has it
        return on_channels(x, 1, lambda value: convolved(value, weight, bias, groups))
    if x.layout.dims == {0}:
        return _within_windows(x, weight, bias, groups, shape)
    if is_turned(x):  # so turn the filters instead
        other = [own[::-1] for own in shape.window], shape.size[::-1]
        filters = rearranged(weight, _turned_filters)
        return turned(Proxy(convolved(planar_floats(turned(x)), filters, bias, groups, other)))
    return Proxy(convolved(planar_floats(x), weight, bias, groups, shape))


def _turned_filters(v: jt.Var) -> jt.Var:
    return v.transpose(0, 1, 3, 2)


def _within_windows(x: Any, weight: Any, bias: Any, groups: int, shape: Geometry) -> Any:
    """Convolve a map whose samples are windows, so that all its other dimensions count planes."""
    (kernel, stride, dilation, pad), size = shape
    outs, ins = weight.shape[0], weight.shape[1]
    _check_filters(x.shape[1], weight, bias, groups)
    places = [f"i{4 + a} * {stride[a]} + i{6 + a} * {dilation[a]} - {pad[a]}" for a in (0, 1)]
    taps = x.reindex(
        [x.shape[0], groups, 1, ins, *size, *kernel], ["i0", f"i1 * {ins} + i3", *places]
    )
    filters = reshaped(weight, [groups, outs // groups, ins, 1, 1, *kernel])
    y = (taps * filters).sum([3, 6, 7]).reshape([x.shape[0], outs, *size])
    return y if bias is None else y + reshaped(bias, [outs, 1, 1])


@rule(nn.conv2d)
def _conv2d(
    _: Any,
    x: Proxy,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Proxy:
    check_var("x", x, "N, C, H, W")
    check_var("weight", weight, "O, C / groups, KH, KW")
    shape = geometry(x, tuple(weight.shape)[2:], stride, padding, dilation)
    result: Proxy = _convolve(None, x, weight, bias, groups, shape)
    return result


@rule(nn.Conv.execute)
def _conv_layer(_: Any, layer: nn.Conv, x: Proxy) -> Any:
    settings = layer.stride, layer.padding, layer.dilation, layer.groups
    return _conv2d(None, x, layer.weight, layer.bias, *settings)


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
    require_held(input, weight, bias)
    check_var("weight", weight, "C, O / groups, KH, KW")
    settings = stride, padding, output_padding, dilation
    if not is_turned(input):
        return Proxy(spread_by(planar_floats(input), weight, bias, groups, *settings))
    other = (own[::-1] if isinstance(own, tuple | list) else own for own in settings)
    filters = rearranged(weight, _turned_filters)
    return turned(Proxy(spread_by(planar_floats(turned(input)), filters, bias, groups, *other)))


def spread_by(x: Value, weight: jt.Var, bias: jt.Var | None, groups: int, *settings: Size) -> Value:
    """Record a transposed convolution, with the settings that `transposed_window` takes."""
    channels, outs = x.shape[1], weight.shape[1] * groups
    if weight.shape[0] != channels or channels % groups:
        refuse(
            f"has filters of shape {tuple(weight.shape)} in {groups} group(s), but its input has "
            f"{channels} channels."
        )
    _check_bias(bias, outs)
    window, size = transposed_window(x.size, tuple(weight.shape)[2:], *settings)
    op = ops.TransposedConvolution(ops.WindowSpec(*window), groups)
    y = kernel_value(op, [x], [constant(weight)], outs, size)
    return y if bias is None else affine(y, None, bias)


@rule(nn.ConvTranspose.execute)
def _conv_transpose_layer(_: Any, layer: nn.ConvTranspose, x: Proxy) -> Any:
    settings = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
    return _conv_transpose(None, x, layer.weight, layer.bias, *settings)
