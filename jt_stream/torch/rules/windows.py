"""Rules for convolutions and pools."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jittor import nn

from ...ops import max_pool, volumes
from ...ops.arguments import geometry
from ...stream.ir import ops
from ...stream.ir.tables import BandMatrix
from ...stream.trace.planes import kernel_value
from ...stream.trace.proxy import Proxy
from ...stream.trace.recording import GLOBAL_REMEDY, recording, refuse
from ...stream.trace.rules.convolutions import planar_floats, window_sum
from ...stream.trace.rules.pools import as_bins, record_bins
from ...stream.trace.spread import LARGEST_SUMMARY
from ..registry import Call, is_map, rewrite, rule, var
from .reductions import maximum

Sizes = Sequence[int]
_NO_INDICES = f"uses the indices of a max-pool of aten's for a volume or for bins. {GLOBAL_REMEDY}"


def _each_axis(values: Any, ndim: int) -> tuple[int, ...]:
    """Return a setting with one number for each axis. ATen allows a single one for all."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (ndim // len(values))


def _ndim(result: Call) -> int:
    """Return the spatial axes of a pool, which its name gives."""
    return 3 if "3d" in result.op.__name__ else 2


@rule("convolution")
def _convolution(
    _: Call,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    extra: Sizes,
    groups: int,
) -> Any:
    ndim = weight.ndim - 2
    stride, padding, dilation, extra = (
        _each_axis(own, ndim) for own in (stride, padding, dilation, extra)
    )
    if ndim == 1:  # a signal is one row high
        settings = (1, *stride), (0, *padding), (1, *dilation), is_transposed, (0, *extra), groups
        return torch.convolution(x.unsqueeze(2), weight.unsqueeze(2), bias, *settings).squeeze(2)
    operands = var(x), var(weight), var(bias)
    if not is_transposed:
        convolve = nn.conv2d if ndim == 2 else volumes.conv3d
        return convolve(*operands, stride, padding, dilation, groups)
    convolve = nn.conv_transpose if ndim == 2 else volumes.conv_transpose3d
    return convolve(*operands, stride, padding, extra, groups, dilation)


@rule("im2col")
def _unfold(result: Call, x: torch.Tensor, kernel: Sizes, *settings: Sizes) -> Any:
    return nn.unfold(var(x), *(_each_axis(own, 2) for own in (kernel, *settings)))


def _pool_settings(result: Call, kernel: Sizes, stride: Sizes, *others: Sizes) -> list[Any]:
    return [_each_axis(own, _ndim(result)) for own in (kernel, stride or kernel, *others)]


@rewrite("max_pool1d")
def _max_pool1d(_: Any, x: torch.Tensor, kernel: Any, stride: Any, *rest: Any) -> Any:
    if not is_map(x):
        return NotImplemented
    kernel, stride, padding, dilation = (
        _each_axis(own, 1) for own in (kernel, stride or kernel, *rest[:2])
    )
    settings = (1, *kernel), (1, *stride), (0, *padding), (1, *dilation), rest[2]
    return torch.max_pool2d(x.unsqueeze(-2), *settings).squeeze(-2)


@rule("max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(result: Call, x: torch.Tensor, *settings: Any) -> Any:
    window, ceil_mode = _pool_settings(result, *settings[:4]), settings[4]
    shape, has_indices = geometry(var(x), *[*window, ceil_mode]), len(result.results) > 1
    if _ndim(result) == 2:
        return max_pool.pool(var(x), shape, has_indices)
    y = max_pool.pool_volume(var(x), shape)
    return (y, _NO_INDICES) if has_indices else y


@rule("max_unpool2d")
def _max_unpool(_: Call, x: torch.Tensor, indices: torch.Tensor, size: Sizes) -> Any:
    winners = var(indices).value.root if is_map(indices) else None
    if not (winners and isinstance(winners.op, ops.Winners)):
        refuse("unpools by something other than a max-pool's own indices. Pass those as they are.")
    window, pooled = winners.op.window, winners.inputs[0].size
    if tuple(size) != pooled or window != window._replace(
        stride=window.kernel, dilation=(1, 1), pad=(0, 0)
    ):
        refuse(
            "unpools windows that overlap or are padded, or to another size than the pool's input, "
            f"{pooled}. Pool with a stride of the kernel's size, and pass that size as output_size."
        )
    return nn.MaxUnpool2d(window.kernel, window.stride)(var(x), var(indices), pooled)


@functools.lru_cache(256)
def _averages(
    length: int, count: int, kernel: int, stride: int, pad: int, pads_count: bool
) -> BandMatrix:
    """Return the means of windows along one axis. What overhangs the padding never counts."""
    places = np.arange(count)[:, None] * stride - pad + np.arange(kernel)
    low, high = (-pad, length + pad) if pads_count else (0, length)
    return BandMatrix.of(
        length, places, 1 / ((places >= low) & (places < high)).sum(1, keepdims=True)
    )


@rule("avg_pool2d avg_pool3d")
def _average_pool(
    result: Call,
    x: torch.Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    pads_count: bool,
    divisor: int | None,
) -> Any:
    value = planar_floats(var(x), _ndim(result))
    kernel, stride, padding = _pool_settings(result, kernel, stride, padding)
    if tuple(kernel) == value.size and not (any(padding) or divisor or recording().masked):
        return x.mean(list(range(2, x.ndim)), keepdim=True)
    window, size = geometry(var(x), kernel, stride, padding, 1, ceil_mode)
    if not divisor and as_bins(var(x), window, size):
        return record_bins(value, "mean", kernel, stride)
    axes = list(zip(value.size, size, kernel, stride, padding, strict=True))
    is_inside = all((count - 1) * step + k <= n + 2 * pad for n, count, k, step, pad in axes)
    if divisor or (is_inside and (pads_count or not any(padding))):
        return Proxy(window_sum(value, window, size, 1 / (divisor or math.prod(kernel))))
    tables = tuple(_averages(*axis, pads_count) for axis in axes)
    return Proxy(kernel_value(ops.Resample(tables), [value], size=size))


def _bins(length: int, count: int) -> tuple[Any, Any]:
    """Return where each of PyTorch's adaptive bins starts and stops. Their lengths may differ."""
    return np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)


def _even_window(size: Sizes, counts: Sizes) -> tuple[list[int], list[int]] | None:
    """Return the kernel and stride of adaptive bins, if they have one length and spacing."""
    kernel, stride = [], []
    for starts, stops in map(_bins, size, counts):
        lengths, steps = set(stops - starts), set(np.diff(starts)) or set(stops)
        if len(lengths) > 1 or len(steps) > 1 or 0 in steps:
            return None
        kernel.append(int(lengths.pop()))
        stride.append(int(steps.pop()))
    return kernel, stride


@functools.lru_cache(256)
def _bin_means(length: int, count: int) -> BandMatrix:
    starts, stops = (own[:, None] for own in _bins(length, count))
    places = starts + np.arange((stops - starts).max())
    return BandMatrix.of(length, np.where(places < stops, places, -1), 1 / (stops - starts))


@rule("adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_average(result: Call, x: torch.Tensor, _: Sizes) -> Any:
    ndim = _ndim(result)
    counts = result.shape[-ndim:]
    if set(counts) == {1}:
        return x.mean(list(range(-ndim, 0)), keepdim=True)
    value = planar_floats(var(x), ndim)
    if tuple(counts) == value.size:
        return x
    is_few = math.prod(counts) <= LARGEST_SUMMARY
    is_flat = any(count == 1 < n for count, n in zip(counts, value.size, strict=True))
    if (is_few or is_flat) and (window := _even_window(value.size, counts)):
        return record_bins(value, "mean", *window)
    if is_few:
        return _means_of_uneven_bins(x, counts)
    tables = tuple(map(_bin_means, value.size, counts))
    return Proxy(kernel_value(ops.Resample(tables), [value], size=counts))


def _means_of_uneven_bins(x: torch.Tensor, counts: Sizes) -> torch.Tensor:
    """Pool into few bins as a product with a plane for each, so that no pixel has to wait."""
    size, inside = x.shape[2:], torch.ones_like(x[:1, :1]).reshape(x.shape[2:])
    for axis, (length, count) in enumerate(zip(size, counts, strict=True)):
        starts, stops = (own[:, None] for own in _bins(length, count))
        line = (np.arange(length) >= starts) & (np.arange(length) < stops)
        shape = [count, *(length if own == axis else 1 for own in range(len(size)))]
        inside = inside.unsqueeze(axis) * torch.from_numpy(line).to(x.device, x.dtype).reshape(
            shape
        )
    planes = inside.reshape(math.prod(counts), -1)
    pixels = planes.sum(1).clamp(min=1)  # a mask may leave a bin empty
    return (x.flatten(2) @ planes.t() / pixels).reshape(*x.shape[:2], *counts)


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(result: Call, x: torch.Tensor, _: Sizes) -> Any:
    ndim = _ndim(result)
    counts = result.shape[-ndim:]
    if set(counts) == {1}:
        return maximum(x, range(x.ndim - ndim, x.ndim), "first"), _NO_INDICES
    value = planar_floats(var(x), ndim)
    if not (window := _even_window(value.size, counts)):
        refuse(
            f"takes maxima of {value.size} pixels in {tuple(counts)} bins, which have different "
            "sizes. Use a size that the bins divide, or one bin."
        )
    if math.prod(counts) <= LARGEST_SUMMARY or 1 in counts:
        return record_bins(value, "first", *window), _NO_INDICES
    return (torch.max_pool2d if ndim == 2 else torch.max_pool3d)(x, *window), _NO_INDICES
