"""Streaming rules for layers: convolutions, pools and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn
from jittor.depthwise_conv import DepthwiseConv

from ....kernels.operands import Window
from ....ops.arguments import Geometry, Size, check_var, geometry
from ....ops.convolution import convolve
from ....ops.function import derived, snapshot
from ....ops.max_pool import pool, stock_geometry
from ...exec.lowering.windows import POINT, Average, BorderPad, ConstantPad, Convolution, MaxPool
from ...plan.axis_maps import PadMap
from ..proxy import MASKED, UNKNOWN_MEND, Proxy, is_map, is_proxy, refuse
from ..record import record_node, require_nchw, rule


def float32_value(number: float) -> float:
    """A Python number as Jittor's ops see it, in every dtype."""
    return float(np.float32(number))


def record_convolution(
    x: Proxy, weight: jt.Var, bias: jt.Var | None, groups: int, shape: Geometry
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
    node = Convolution(
        shape.window, snapshot(weight), bias if bias is None else snapshot(bias), groups
    )
    return record_node(node, [x], outs, shape.size)


def record_window_sum(x: Proxy, shape: Geometry, weight: float = 1.0) -> Proxy:
    channels = x.shape[1]
    filters = jt.array(np.full((channels, 1, *shape.window.kernel), weight), "float64").stop_grad()
    return record_convolution(x, filters, None, channels, shape)


def record_affine(x: Proxy, scale: jt.Var | None, shift: jt.Var | None) -> Proxy:
    """`x * scale + shift`, each with one value per channel."""
    channels = x.shape[1]
    if scale is None:
        scale = jt.ones([channels], x.dtype).stop_grad()
    weight = derived(scale.reshape([channels, 1, 1, 1]), scale)
    bias = None if shift is None else derived(shift.reshape([channels]), shift)
    return record_node(Convolution(POINT, weight, bias, channels), [x])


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
    if MASKED.get() and tuple(shape.window.kernel) == x.value.size != (1, 1) == tuple(shape.size):
        refuse(
            "has a window as large as the map, which counts masked pixels too. Use adaptive "
            "pooling."
        )


@rule(pool)
def _max_pool(_: Any, x: Proxy, shape: Geometry, return_indices: bool) -> Proxy:
    if return_indices:
        refuse("returns the indices of its maxima. Set return_indices=False.")
    _require_local(x, shape)
    return record_node(MaxPool(shape.window), [x], size=shape.size)


@rule(nn.Pool.execute)
def _pool_layer(_: Any, layer: nn.Pool, x: Any) -> Any:
    require_nchw(x.value)
    shape = stock_geometry(layer, x)
    _require_local(x, shape)
    if layer.op == "maximum":
        return _max_pool(None, x, shape, layer.return_indices)
    if layer.op == "minimum":
        lowest: Any = _max_pool(None, -x, shape, False)
        return -lowest
    if layer.op == "add":
        return record_window_sum(x, shape)
    if layer.op != "mean":
        refuse(f"pools with op={layer.op!r}. Use maximum, minimum, mean or add.")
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
    average = Average(window, x.value.size, counted, bool(layer.ceil_mode))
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
        return record_node(
            ConstantPad(POINT._replace(pad=(top, left)), float(value)), [x], size=padded
        )
    reflect = mode == "reflect"
    if reflect and (max(top, bottom) >= height or max(left, right) >= width):
        refuse(
            f"reflects a {height} x {width} map by {tuple(padding)}, which is more than it has. "
            "Use a larger image or less padding."
        )
    borders = PadMap(pad=top, reflect=reflect), PadMap(pad=left, reflect=reflect)
    return record_node(BorderPad(borders, size), [x], size=padded)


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
