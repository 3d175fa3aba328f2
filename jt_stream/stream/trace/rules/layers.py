"""Streaming rules for layers: convolutions, pools and padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn
from jittor.depthwise_conv import DepthwiseConv

from ....kernels.operands import Window
from ....ops.arguments import Geometry, Size, check_var, geometry
from ....ops.convolution import convolve
from ....ops.function import derived
from ....ops.max_pool import pool, stock_geometry
from ...ir import ops
from ..proxy import Proxy, is_map, is_proxy
from ..record import (
    constant,
    record_node,
    record_reducer,
    require_nchw,
    rule,
)
from ..recording import UNKNOWN_MEND, recording, refuse

#: A pool over a whole map of more pixels than this becomes a summary, so that the map can be cut.
LARGEST_WINDOW_POOL = 9
POINT = Window((1, 1))


def record_convolution(
    x: Proxy,
    weight: jt.Var,
    bias: jt.Var | None,
    groups: int,
    shape: Geometry,
    shifts_only: bool = False,
) -> Proxy:
    if not is_map(x) or is_proxy(weight) or is_proxy(bias):
        refuse(f"convolves with filters that come from the image. {UNKNOWN_MEND}")
    channels, outs = x.shape[1], weight.shape[0]
    if weight.shape[1] * groups != channels or outs % groups:
        refuse(
            f"has filters of shape {tuple(weight.shape)} in {groups} group(s), which take "
            f"{weight.shape[1] * groups} channels, but its input has {channels}."
        )
    if bias is not None and tuple(bias.shape) != (outs,):
        refuse(f"has {outs} filters but a bias of shape {tuple(bias.shape)}.")
    constants = constant(weight), None if bias is None else constant(bias)
    op = ops.Convolution(ops.Window(*shape.window), groups, shifts_only=shifts_only)
    return record_node(op, [x], constants, outs, shape.size)


def record_window_sum(x: Proxy, shape: Geometry, weight: float = 1.0) -> Proxy:
    channels = x.shape[1]
    filters = jt.array(np.full((channels, 1, *shape.window.kernel), weight), "float64").stop_grad()
    return record_convolution(x, filters, None, channels, shape)


def record_affine(x: Proxy, scale: jt.Var | None, shift: jt.Var | None) -> Proxy:
    """`x * scale + shift`, each with one value per channel."""
    channels = x.shape[1]
    factors = jt.ones([channels], x.dtype).stop_grad() if scale is None else scale
    weight = reshaped(factors, [channels, 1, 1, 1])
    bias = None if shift is None else reshaped(shift, [channels])
    return record_convolution(
        x, weight, bias, channels, Geometry(POINT, x.value.size), scale is None
    )


def reshaped(var: jt.Var, shape: Sequence[int]) -> jt.Var:
    """It keeps the name of `var`, for the graph's listing."""
    return derived(var.reshape(shape), var).name(var.name())


@rule(convolve)
def _convolve(_: Any, *args: Any) -> Proxy:
    return record_convolution(*args)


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
    return record_convolution(x, weight, bias, groups, shape)


@rule(nn.Conv.execute)
def _conv_layer(_: Any, layer: nn.Conv, x: Proxy) -> Proxy:
    settings = layer.stride, layer.padding, layer.dilation, layer.groups
    return _conv2d(None, x, layer.weight, layer.bias, *settings)


@rule(jt.Function.__call__)
def _function(_: Any, function: jt.Function, *args: Any) -> Proxy:
    if type(function) is DepthwiseConv:
        x, weight = args
        settings = function.stride, function.padding, function.dilation, x.shape[1]
        return _conv2d(None, x, weight, None, *settings)
    refuse(
        f"calls {type(function).__name__}, a jt.Function or backward hook whose gradient cannot be "
        f"seen into. {UNKNOWN_MEND}"
    )


def _require_local(x: Proxy, shape: Geometry) -> None:
    if recording().masked and tuple(shape.window.kernel) == x.value.size != (1, 1) == tuple(
        shape.size
    ):
        refuse(
            "has a window as large as the map, which counts masked pixels too. Use adaptive "
            "pooling."
        )


def _is_global(x: Proxy, window: Window, ceil: bool) -> bool:
    """Whether a pool has a single window, which is better taken as a summary."""
    if not recording().may_summarise or recording().masked:
        return False
    if any(window.pad) or window.dilation != (1, 1):
        return False
    axes = zip(x.value.size, window.kernel, window.stride, strict=True)
    single = all(0 <= n - kernel < (1 if ceil else stride) for n, kernel, stride in axes)
    return single and math.prod(window.kernel) > LARGEST_WINDOW_POOL


def _global_pool(x: Any, kernel: Sequence[int], kind: str) -> Any:
    require_nchw(x.value)
    recording().summarised = True
    x = x[:, :, : kernel[0], : kernel[1]]
    if kind in ("mean", "add"):
        return x.reduce(kind, [2, 3], keepdims=True)
    shape = *x.value.shape[:2], 1, 1
    top: Any = record_reducer(
        ops.FirstMax(), [-x if kind == "minimum" else x], shape, x.value.dtype
    )
    return -top if kind == "minimum" else top


@rule(pool)
def _max_pool(_: Any, x: Proxy, shape: Geometry, return_indices: bool) -> Proxy:
    if return_indices:
        refuse("returns the indices of its maxima. Set return_indices=False.")
    _require_local(x, shape)
    if shape.size == (1, 1) and _is_global(x, shape.window, ceil=False):
        return _global_pool(x, shape.window.kernel, "maximum")
    return record_node(ops.MaxPool(ops.Window(*shape.window)), [x], size=shape.size)


@rule(nn.Pool.execute)
def _pool_layer(_: Any, layer: nn.Pool, x: Any) -> Any:
    require_nchw(x.value)
    if layer.op not in ("maximum", "minimum", "mean", "add"):
        refuse(f"pools with op={layer.op!r}. Use maximum, minimum, mean or add.")
    window = Window(layer.kernel_size, layer.stride, pad=layer.padding)
    if _is_global(x, window, layer.ceil_mode) and not layer.return_indices:
        return _global_pool(x, window.kernel, layer.op)
    shape = stock_geometry(layer, x)
    _require_local(x, shape)
    if layer.op == "maximum":
        return _max_pool(None, x, shape, layer.return_indices)
    if layer.op == "minimum":
        lowest: Any = _max_pool(None, -x, shape, False)
        return -lowest
    if layer.op == "add":
        return record_window_sum(x, shape)
    window = shape.window
    counted = bool(layer.count_include_pad) or not layer.ceil_mode  # as Jittor has it
    if counted and x.dtype == "float32":
        return record_window_sum(x, shape, 1 / (window.kernel[0] * window.kernel[1]))
    if not counted and any(
        (shape.size[a] - 1) * window.stride[a] - window.pad[a] >= x.value.size[a]
        or window.pad[a] >= window.kernel[a]
        for a in (0, 1)
    ):
        refuse(
            "averages a window that holds no pixel, and so divides by zero. Use ceil_mode=False, "
            "or padding that counts."
        )
    average = ops.Average(ops.Window(*window), x.value.size, counted, bool(layer.ceil_mode))
    return record_node(average, [record_window_sum(x, shape)])


@rule(nn.pad)
def _pad(
    _: Any, x: Proxy, padding: Sequence[int], mode: str = "constant", value: float = 0
) -> Proxy:
    if mode not in ("constant", "reflect", "replicate"):
        refuse(f"pads in {mode} mode, which is not local. Use constant, reflect or replicate.")
    if len(padding) % 2 or any(padding[4:]):
        refuse(f"pads by {tuple(padding)}. Pad rows and columns only; add channels with jt.concat.")
    require_nchw(x.value)
    left, right, top, bottom = (int(p) for p in (*padding, 0, 0, 0, 0)[:4])
    height, width = size = x.value.size
    padded = height + top + bottom, width + left + right
    if min(padded) < 1:
        refuse(f"pads a {height} x {width} map by {tuple(padding)}, which leaves nothing of it.")
    if mode == "constant":
        return record_node(ops.ConstantPad((top, left), float(value)), [x], size=padded)
    reflect = mode == "reflect"
    if reflect and (max(top, bottom) >= height or max(left, right) >= width):
        refuse(
            f"reflects a {height} x {width} map by {tuple(padding)}, which is more than it has. "
            "Use a larger image or less padding."
        )
    return record_node(ops.BorderPad((top, left), size, reflect), [x], size=padded)


def _pad_layer_rule(layer_class: type, mode: str) -> None:
    @rule(vars(layer_class)["execute"])
    def _pad_layer(_: Any, layer: Any, x: Proxy) -> Any:
        sides = layer.pl, layer.pr, layer.pt, layer.pb
        return _pad(None, x, sides, mode, getattr(layer, "value", 0))


_pad_layer_rule(nn.ZeroPad2d, "constant")
_pad_layer_rule(nn.ConstantPad2d, "constant")
_pad_layer_rule(nn.ReflectionPad2d, "reflect")
_pad_layer_rule(nn.ReplicationPad2d, "replicate")


def record_subsample(x: Proxy, rows: range, columns: range) -> Proxy:
    """`x[:, :, rows, columns]`."""
    if not rows or not columns or min(rows.step, columns.step) < 0:
        refuse(
            f"takes rows {rows} and columns {columns}. Slices must run forwards and not be empty."
        )
    window = Window((1, 1), (rows.step, columns.step), pad=(-rows.start, -columns.start))
    return record_window_sum(x, Geometry(window, (len(rows), len(columns))))
