"""Streaming rules for the layers of volumes and signals.

A 3-D layer on a map that is no volume, as on the frames of a clip, is traced as Jittor writes it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn

from ....ops import interpolation, volumes
from ....ops.arguments import Geometry, Size, check_var
from ....ops.layers_nd import conv_transpose1d
from ....ops.max_pool import pool_volume
from ....ops.windows import sliding_window
from ...ir import ops
from ...ir.tables import BandMatrix
from .. import bands, views
from ..dispatch import rule
from ..factors import Factors, Place
from ..planes import floats, kernel_value, on_channels, planes
from ..proxy import Proxy, is_map
from ..record import reshaped
from ..recording import GLOBAL_REMEDY, Value, recording, refuse
from ..spread import LARGEST_SUMMARY, on_summaries, spread
from .convolutions import convolved, planar_floats, require_held, spread_by, window_sum
from .pools import as_bins, record_bins


def _is_volume(x: Any) -> bool:
    return is_map(x) and len(x.value.size) == 3


@rule(nn.conv3d)
def _conv3d(
    function: Any,
    x: Proxy,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Any:
    require_held(x, weight, bias)
    if not _is_volume(x):
        return function(x, weight, bias, stride, padding, dilation, groups)
    return volumes.conv3d(x, weight, bias, stride, padding, dilation, groups)


@rule(volumes.convolve_volume)
def _convolve_volume(
    function: Any, x: Proxy, weight: jt.Var, bias: jt.Var | None, groups: int, shape: Geometry
) -> Any:
    require_held(x, weight, bias)
    if not _is_volume(x):
        return function(x, weight, bias, groups, shape)
    is_point = shape == (ops.WindowSpec.point(3), x.layout.shape[2:])
    if is_point and 1 not in x.layout.dims and not views.is_planar(x):
        return on_channels(x, 1, lambda value: convolved(value, weight, bias, groups))
    return Proxy(convolved(planar_floats(x, 3), weight, bias, groups, shape))


@rule(nn.conv_transpose3d, volumes.conv_transpose3d)
def _conv_transpose3d(
    function: Any,
    input: Proxy,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Any:
    require_held(input, weight, bias)
    if not _is_volume(input):
        return function(input, weight, bias, stride, padding, output_padding, groups, dilation)
    check_var("weight", weight, "C, O / groups, KD, KH, KW")
    settings = stride, padding, output_padding, dilation
    return Proxy(spread_by(planar_floats(input, 3), weight, bias, groups, *settings))


@rule(conv_transpose1d)
def _conv_transpose1d(_: Any, x: Any, weight: Any, bias: Any, settings: Sequence[int]) -> Any:
    step, pad, extra, groups, gap = settings
    filters = reshaped(weight, [weight.shape[0], weight.shape[1], 1, -1])
    others = (1, step), (0, pad), (0, extra), groups, (1, gap)
    return nn.conv_transpose(x.unsqueeze(2), filters, bias, *others).squeeze(2)


def _maxima(x: Proxy, value: Value, window: ops.WindowSpec, size: Sequence[int]) -> Any:
    if as_bins(x, window, size):
        return record_bins(value, "first", window.kernel, window.stride)
    return Proxy(kernel_value(ops.MaxPool(window), [value], size=size))


@rule(pool_volume)
def _pool_volume(function: Any, x: Proxy, shape: Geometry) -> Any:
    if not _is_volume(x):
        return function(x, shape)
    return _maxima(x, planar_floats(x, 3), ops.WindowSpec(*shape.window), shape.size)


@rule(nn.Pool3d.execute)
def _pool3d(execute: Any, layer: Any, x: Any) -> Any:
    if not _is_volume(x):
        return execute(layer, x)
    if layer.return_indices or layer.op not in ("maximum", "minimum", "mean", "add"):
        refuse(
            f"pools a volume with op={layer.op!r} and return_indices={layer.return_indices}. Use "
            "maximum, minimum, mean or add, without indices."
        )
    value = planar_floats(-x if layer.op == "minimum" else x, 3)
    settings = layer.kernel_size, layer.stride, layer.padding, 1, bool(layer.ceil_mode)
    own, size = sliding_window(value.size, *settings)
    window, kind = ops.WindowSpec(*own), {"add": "sum", "mean": "mean"}.get(layer.op, "first")
    if kind == "first":
        result = _maxima(x, value, window, size)
    elif as_bins(x, window, size):
        result = record_bins(value, kind, window.kernel, window.stride)
    elif kind == "mean" and layer.ceil_mode and not layer.count_include_pad:
        means = tuple(map(_means, value.size, size, window.kernel, window.stride, window.pad))
        result = Proxy(kernel_value(ops.Resample(means), [value], size=size))
    else:
        share = 1 / math.prod(window.kernel) if kind == "mean" else 1
        result = Proxy(window_sum(value, window, size, share))
    return -result if layer.op == "minimum" else result


def _means(old: int, new: int, kernel: int, stride: int, pad: int) -> BandMatrix:
    """Return the matrix that averages each window over its positions inside the map."""
    places = np.arange(new)[:, None] * stride - pad + np.arange(kernel)
    counts = ((places >= 0) & (places < old)).sum(1, keepdims=True)
    if not counts.all():
        refuse(
            "averages a window that holds no voxel, and so divides by zero. Use ceil_mode=False, "
            "or padding that counts."
        )
    return BandMatrix.of(old, places, 1 / counts)


@functools.lru_cache(256)
def _interpolating(old: int, new: int, linear: bool, align_corners: bool) -> BandMatrix | None:
    if old == new:
        return None
    return BandMatrix.of(old, *interpolation.taps(old, new, linear, align_corners))


@rule(interpolation.interpolate, summaries=True)
def _interpolate(function: Any, x: Any, size: Sequence[int], *settings: bool) -> Any:
    if not is_map(x) and (
        math.prod(size) <= LARGEST_SUMMARY or len(size) != recording().spatial_ndim
    ):
        return on_summaries(function, x, size, *settings)
    sides = zip(tuple(x.shape)[2:], size, strict=True)
    return resized_by(x, [_interpolating(*own, *settings) for own in sides], blends=settings[0])


def resized_by(x: Any, tables: Sequence[BandMatrix | None], blends: bool) -> Proxy:
    """Resample each axis after the channels by its table. Unless it `blends`, values only move."""
    ndim, axes = recording().spatial_ndim, recording().axes
    size = [len(own) if own else n for own, n in zip(tables, tuple(x.shape)[2:], strict=True)]

    def layout(shape: Sequence[int]) -> Factors:
        own = enumerate(shape[2:], 2)
        return Factors.of(shape, (Place(dim - len(shape) + axes, dim, 1, n) for dim, n in own))

    old = layout(tuple(x.shape))
    x = x if is_map(x) else spread(x, old)
    if len(size) not in (ndim, axes) or (x := views.refined(x, old.places)) is None:
        refuse(f"resizes a map whose last axes are not the image's, in order. {GLOBAL_REMEDY}")
    value: Value = planes(x, old.shape[:2])
    new, tables = (1, *size)[-axes:], (None, *tables)[-axes:]
    if not (blends and any(tables)):
        value = bands.resampled(value, tables).alias()
    else:
        value = kernel_value(ops.Resample(tables), [floats(value)], size=new)
    return Proxy(value, layout((*old.shape[:2], *size)))
