"""Streaming rules for pools, unpooling and resizing."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jittor import nn

from ....kernels.calls.operands import Window
from ....ops.arguments import Geometry, pair, sizes
from ....ops.max_pool import pool, stock_geometry
from ...ir import ops
from ...ir.tables import BandMatrix
from .. import bands
from ..dispatch import rule
from ..planes import assembled, kernel_value
from ..proxy import Proxy, is_map
from ..record import record_reducer
from ..recording import GLOBAL_REMEDY, Value, recording, refuse
from ..spread import LARGEST_SUMMARY
from ..views import MAX_BLOCK, is_turned, planar, turned
from .convolutions import planar_floats, window_sum

#: A pool over a whole map of more pixels than this becomes a summary, so that the map can be cut.
LARGEST_WINDOW_POOL = 9
#: The taps that bfloat16 can count.
MAX_INDEXED_TAPS = 256


_BINS: dict[str, Callable[..., ops.Bins]] = {
    "sum": ops.Bins,
    "mean": ops.MeanBins,
    "max": ops.MaxBins,
    "first": functools.partial(ops.MaxBins, ties="first"),
    "share": functools.partial(ops.MaxBins, ties="share"),
}


class Resized(NamedTuple):
    """Marks a resized map with its source and the matrices that resized it."""

    source: Value
    bands: tuple[BandMatrix | None, ...]


def record_bins(x: Value, kind: str, kernel: Sequence[int], stride: Sequence[int]) -> Any:
    """Record a summary of the "sum", "mean", "max" or "first" maximum of each window.

    With "first", only the first of several equal maxima gets a gradient.
    """
    axes = zip(x.size, kernel, stride, strict=True)
    shape = *x.shape[:2], *((n - length) // step + 1 for n, length, step in axes)
    return record_reducer(_BINS[kind](tuple(kernel), tuple(stride)), [x], shape, x.dtype)


def as_bins(x: Proxy, window: Window | ops.WindowSpec, size: Sequence[int]) -> bool:
    """Whether a pool has so few and large windows that it is better taken as a summary."""
    whole, ones = x.layout.shape[2:], (1,) * len(size)
    if recording().masked:
        if tuple(window.kernel) == whole != ones == tuple(size):
            refuse(
                "has a window as large as the map, which counts masked pixels too. Use adaptive "
                "pooling."
            )
        return False
    axes = zip(whole, size, window.kernel, window.stride, strict=True)
    if any(window.pad) or window.dilation != ones:
        return False
    if any((count - 1) * stride + kernel > n for n, count, kernel, stride in axes):
        return False
    if math.prod(size) == 1:
        return math.prod(window.kernel) > LARGEST_WINDOW_POOL
    return math.prod(size) <= LARGEST_SUMMARY and max(window.kernel) > MAX_BLOCK // 2


@rule(pool)
def _max_pool(_: Any, x: Proxy, shape: Geometry, return_indices: bool) -> Any:
    if is_turned(x) and 1 in shape.window.kernel and not return_indices:  # or ties would move
        other = Geometry(Window(*(own[::-1] for own in shape.window)), shape.size[::-1])
        return _max_pool(None, turned(x), other, False).transpose(0, 1, 3, 2)
    value, window = planar_floats(x), ops.WindowSpec(*shape.window)
    if not return_indices and as_bins(x, *shape):
        return record_bins(value, "first", window.kernel, window.stride)
    result = Proxy(kernel_value(ops.MaxPool(window), [value], size=shape.size))
    if not return_indices:
        return result
    if math.prod(window.kernel) > MAX_INDEXED_TAPS:
        refuse(
            f"returns the indices of maxima over windows of {window.kernel}, where the limit is "
            f"{MAX_INDEXED_TAPS} pixels. Set return_indices=False."
        )
    winners = kernel_value(ops.Winners(window), [value], size=shape.size)
    winners.spec, winners.stopped = winners.spec._replace(dtype="int32"), True
    return result, Proxy(winners)


def _on_turned(record: Any, execute: Any, layer: Any, x: Proxy, *names: str) -> Any:
    """Apply the rule `record` to an (N, C, W, H) map, with the settings `names` reversed."""
    twin = copy.copy(layer)
    for name in names:
        own = getattr(layer, name)
        setattr(twin, name, own if isinstance(own, int) else tuple(own)[::-1])
    return record(execute, twin, turned(x)).transpose(0, 1, 3, 2)


@rule(nn.Pool.execute)
def _pool_layer(execute: Any, layer: nn.Pool, x: Any) -> Any:
    if is_turned(x) and 1 in layer.kernel_size and not layer.return_indices:
        return _on_turned(_pool_layer, execute, layer, x, "kernel_size", "stride", "padding")
    value = planar_floats(x)
    if layer.op not in ("maximum", "minimum", "mean", "add"):
        refuse(f"pools with op={layer.op!r}. Use maximum, minimum, mean or add.")
    window = Window(layer.kernel_size, layer.stride, pad=layer.padding)
    is_whole = tuple(window.kernel) == value.size and not any(window.pad)
    shape = Geometry(window, (1, 1)) if is_whole else stock_geometry(layer, x)
    if layer.op == "maximum":
        return _max_pool(None, x, shape, bool(layer.return_indices))
    if layer.op == "minimum":
        return -_max_pool(None, -x, shape, False)
    if as_bins(x, *shape):
        return record_bins(
            value, {"add": "sum"}.get(layer.op, "mean"), window.kernel, window.stride
        )
    if layer.op == "add":
        return Proxy(window_sum(value, *shape))
    return Proxy(_average(layer, value, shape))


def _average(layer: nn.Pool, x: Value, shape: Geometry) -> Value:
    window = shape.window
    counted = bool(layer.count_include_pad) or not layer.ceil_mode  # as Jittor has it
    if counted and x.dtype == "float32":
        return window_sum(x, *shape, 1 / math.prod(window.kernel))
    if not counted and any(
        (shape.size[a] - 1) * window.stride[a] - window.pad[a] >= x.size[a]
        or window.pad[a] >= window.kernel[a]
        for a in (0, 1)
    ):
        refuse(
            "averages a window that holds no pixel, and so divides by zero. Use ceil_mode=False, "
            "or padding that counts."
        )
    rounded = "output" if layer.ceil_mode else "gradient"
    average = ops.Average(ops.WindowSpec(*window), x.size, counted, rounded)
    return kernel_value(average, [window_sum(x, *shape)])


_ADAPTIVE = nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d


@rule(*(kind.execute for kind in _ADAPTIVE))
def _adaptive_pool(execute: Any, layer: Any, x: Proxy) -> Any:
    """Record an adaptive pool. Jittor's bins have one size, and overlap by the remainder."""
    wanted, axes = layer.output_size, 3 if isinstance(layer, _ADAPTIVE[1::2]) else 2
    wanted = (wanted,) * axes if isinstance(wanted, int) else tuple(wanted)
    if set(wanted) == {1} or getattr(layer, "return_indices", False) or axes > len(x.value.size):
        return execute(layer, x)
    if is_turned(x) and 1 in x.value.size:
        return _on_turned(_adaptive_pool, execute, layer, x, "output_size")
    value, is_mean = planar_floats(x, axes), isinstance(layer, _ADAPTIVE[:2])
    given = [own or n for own, n in zip(wanted, value.size, strict=True)]
    size = sizes("output_size", given, axes, most=2**31)
    if any(count > n for count, n in zip(size, value.size, strict=True)):
        refuse(f"pools a map of {value.size} to more bins, {size}. Use a larger image.")
    stride = [n // count for n, count in zip(value.size, size, strict=True)]
    kernel = [
        n - (count - 1) * step for n, count, step in zip(value.size, size, stride, strict=True)
    ]
    is_flat = any(count == 1 < n for count, n in zip(size, value.size, strict=True))
    if math.prod(size) <= LARGEST_SUMMARY or is_flat or (max(kernel) > MAX_BLOCK and not is_mean):
        return record_bins(value, "mean" if is_mean else "max", kernel, stride)
    if is_mean:
        means = tuple(map(bands.averaging, value.size, kernel, stride))
        return Proxy(kernel_value(ops.Resample(means), [value], size=size))
    return execute(layer, x)


@rule(nn.MaxUnpool2d.execute)
def _unpool(_: Any, layer: nn.MaxUnpool2d, x: Proxy, id: Any, output_size: Any = None) -> Proxy:
    winners = id.value.root if is_map(x) and is_map(id) else None
    is_whole = winners and id.order is None and id.layout == Proxy(winners).layout
    if not (is_whole and winners and isinstance(winners.op, ops.Winners)):
        refuse("unpools by something other than a max-pool's own indices. Pass those as they are.")
    value, window, width = planar_floats(x), winners.op.window, winners.inputs[0].size[1]
    is_short = any(own < n for own, n in zip(id.value.size, value.size, strict=True))
    if is_short or value.shape[:2] != id.value.shape[:2]:
        refuse(f"unpools a map of shape {value.shape} by indices of shape {id.value.shape}.")
    grown = [n * step for n, step in zip(value.size, layer.stride, strict=True)]
    size = pair("output_size", tuple(output_size or grown)[-2:], most=2**31)
    if tuple(layer.stride) == tuple(layer.kernel_size):
        own = ops.WindowSpec(tuple(layer.stride), tuple(layer.stride), (1, 1), (0, 0))
    elif size[1] == width:
        own = window
    else:
        refuse(
            f"unpools to {size[1]} columns by indices into {width}, which scatters the values over "
            "the image. Pass the shape of the pool's input as output_size."
        )
    op = ops.Unpool(own, window, (width, size[1]))
    return Proxy(kernel_value(op, [value, id.value], size=size))


@rule(nn.resize)
def _resize(_: Any, img: Proxy, size: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    if is_turned(img):
        return nn.resize(turned(img), tuple(size)[::-1], *args, **kwargs).transpose(0, 1, 3, 2)
    value, size = planar(img), pair("size", tuple(size), most=2**31)
    result = Proxy(bands.resize(value, size, *args, **kwargs))
    note = result.note = Resized(value, getattr(result.value.op, "bands", (None, None)))
    is_coarse = any(old > MAX_BLOCK * new for old, new in zip(value.size, size, strict=True))
    if is_coarse and math.prod(size) <= LARGEST_SUMMARY and not recording().masked:
        result = assembled(result)  # or each of its pixels would hold back much of the image
        result.note = note
    return result


@rule(nn.grid_sample, nn.grid_sampler)
def _grid_sample(*_: Any, **__: Any) -> None:
    refuse(
        "samples a map at places that have no bound, as deformable sampling and grid_sample do, so "
        f"any pixel may need any other. {GLOBAL_REMEDY}"
    )
