"""Reshapes, permutes and broadcasts maps, and moves between a map and its blocks.

A reshape that cuts the rows or columns into blocks, as for attention in windows, gives a *coarser*
map, with one position for each block and planes for the block's pixels. It is *refined* again when
a layer needs the pixels side by side.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..ir import ops
from .factors import Factors, Place
from .planes import front_of, gathered, moved, order_of, planes, view
from .proxy import Proxy
from .recording import GLOBAL_REMEDY, Value, recording, refuse

#: The longest side of a block.
MAX_BLOCK = 64

Blocks = Mapping[int, int]


def lifted(x: Proxy, ndim: int) -> Proxy:
    """Prepend dimensions of length 1 up to `ndim`, as broadcasting does."""
    shape = x.layout.shape
    return x if len(shape) == ndim else reshape(x, (1,) * (ndim - len(shape)) + shape)


def permute(x: Proxy, dims: Sequence[int]) -> Proxy:
    return view(x, x.layout.permute(dims), order_of(x).transpose(dims))


def expand(x: Proxy, shape: Sequence[int]) -> Proxy:
    """Broadcast a map in the dimensions that hold no spatial axis."""
    layout = x.layout.with_lead(shape)
    return view(x, layout, np.broadcast_to(order_of(x), layout.lead))


def compact(x: Proxy) -> Proxy:
    """Shrink the broadcast dimensions of a map back to length 1: the reverse of `expand`."""
    if x.order is None or 0 not in x.order.strides:
        return x
    steps = enumerate(x.order.strides)
    order = x.order[tuple(slice(None if step or d in x.layout.dims else 1) for d, step in steps)]
    return Proxy(x.value, x.layout.with_lead(order.shape), order)


def reshape(x: Proxy, shape: Sequence[int]) -> Proxy:
    if (layout := x.layout.reshape(shape)) and not _single_windows(layout):
        return view(x, layout, x.order)
    result = _in_blocks(x, shape)
    if result is None:
        result = _in_blocks(apart(x, x.layout.dims), shape)
    if result is None:
        refuse(
            f"reshapes {x.layout} to {tuple(shape)}, which cuts the rows or columns, and not into "
            f"whole blocks of at most {MAX_BLOCK}. {GLOBAL_REMEDY}"
        )
    return result


def _in_blocks(x: Proxy, shape: Sequence[int]) -> Proxy | None:
    """Reshape a map by cutting its axes into blocks, or return None if they are too large."""
    blocks = x.layout.blocks_in(shape)
    coarse = Factors.of(x.layout.shape, x.layout.coarser(blocks).places).reshape(shape)
    if not coarse or max(blocks.values(), default=1) > MAX_BLOCK:
        return None
    result = _coarsened(x, blocks | _single_windows(coarse, blocks))
    layout = result.layout.reshape(shape)
    assert layout
    return view(result, layout, result.order)


def _single_windows(layout: Factors, cut: Collection[int] = ()) -> dict[int, int]:
    """Find the axes that are one window long, in (..., windows, rows, windows, columns, ...)."""
    single = {
        p.axis: p
        for p in layout.places
        if p.axis not in cut and p.dim > 1 and layout.shape[p.dim - 1 : p.dim + 1] == (1, p.size)
    }
    starts = [p.dim - (p.axis in single) for p in layout.places if p.axis in (*single, *cut)]
    if len(layout.shape) < 6 or len(starts) < 2 or starts[1] != starts[0] + 2:
        return {}
    return {axis: p.size for axis, p in single.items() if p.size <= MAX_BLOCK // 2}


def _window(blocks: Blocks) -> ops.WindowSpec:
    sides = tuple(blocks.get(axis, 1) for axis in range(recording().axes))
    return ops.WindowSpec.point(len(sides))._replace(kernel=sides, stride=sides)


def _coarsened(x: Proxy, blocks: Blocks) -> Proxy:
    if not blocks:
        return x
    window, value = _window(blocks), planes(x)
    size = [n // side for n, side in zip(value.size, window.kernel, strict=True)]
    result = moved(ops.Unfold(window), value, size, value.shape[1] * math.prod(window.kernel))
    sizes = [factor.size if factor.axis is None else 1 for factor in x.layout.factors]
    order = np.arange(result.spec.planes).reshape(*sizes, *window.kernel)
    for axis in blocks:
        order = order.swapaxes(x.layout.position(axis), axis - recording().axes)
    layout = Factors.of(x.layout.shape, x.layout.coarser(blocks).places)
    return Proxy(result, layout, order.reshape(layout.lead))


def refined(x: Proxy, places: Sequence[Place]) -> Proxy | None:
    """Fold blocks back into pixels so that the spatial axes have `places`, or return None."""
    if tuple(places) == x.layout.places:
        return x
    start = tuple(place._replace(size=x.value.size[place.axis]) for place in places)
    coarse, fine = Factors(x.layout.shape, start), Factors(x.layout.shape, tuple(places))
    counted = (math.prod(factor.size for factor in own.factors) for own in (coarse, fine))
    if not set(x.layout.places) <= set(start) or set(counted) != {math.prod(coarse.shape)}:
        return None
    if any(place.size % x.value.size[place.axis] for place in places):
        return None
    blocks = {place.axis: place.size // x.value.size[place.axis] for place in places}
    sizes = [f.size if f.axis is None else blocks[f.axis] for f in fine.factors]
    order = order_of(x).reshape(*sizes, *[1] * len(x.value.size))
    for axis in blocks:
        order = order.swapaxes(fine.position(axis), axis - recording().axes)
    window, (samples, channels) = _window(blocks), front_of(fine.lead)
    value = gathered(x.value, order, (samples, channels * math.prod(window.kernel)))
    size = [n * side for n, side in zip(value.size, window.kernel, strict=True)]
    return Proxy(moved(ops.Fold(window), value, size, channels), fine)


def _finest(layout: Factors, dims: Collection[int]) -> tuple[Place, ...]:
    """Return the places after each spatial axis in `dims` absorbs the factor that follows it."""
    inner = {p.axis: layout.factors[layout.position(p.axis) + 1].size for p in layout.places}
    return layout.finer({p.axis: inner[p.axis] for p in layout.places if p.dim in dims}).places


def apart(x: Proxy, dims: Collection[int]) -> Proxy:
    """Refine a map as far as possible in the dimensions `dims`."""
    result = refined(x, _finest(x.layout, dims))
    assert result is not None
    return result


def as_planar(x: Proxy) -> Proxy | None:
    """Return a map in the layout (N, C, H, W) or (N, C, D, H, W), or None if it has another."""
    is_whole = x.ndim == 2 + len(x.value.size)
    return refined(x, Factors.planar(x.layout.shape).places) if is_whole else None


def is_planar(x: Proxy) -> bool:
    return x.ndim == 2 + len(x.value.size) and x.layout == Factors.planar(x.layout.shape)


def is_channels_first(x: Proxy) -> bool:
    """Whether a map's dimensions are samples, channels and then nothing but pixels."""
    return not x.layout.dims & {0, 1} and set(x.layout.lead[2:]) == {1}


def is_turned(x: Proxy) -> bool:
    """Whether a map's dimensions are (N, C, W, H), as a signal's are in Jittor's Conv1d."""
    places = x.layout.places
    is_whole = len(places) == 2 or x.layout.shape[2:] == x.value.size[::-1]
    has_both = x.ndim == 4 and len(x.value.size) == 2 and is_whole
    return has_both and bool(places) and all(place.dim == 3 - place.axis for place in places)


def turned(x: Proxy) -> Proxy:
    return permute(x, (0, 1, 3, 2))


def settled(x: Proxy) -> Proxy:
    """Put the pixels of a map's blocks side by side again, where they clearly belong so."""
    is_plain = x.layout.places or x.layout.shape[2:] in recording().sizes
    if is_plain and (result := as_planar(x)) is not None:
        return result
    places = _finest(x.layout, x.layout.dims)
    return apart(x, x.layout.dims) if tuple(p.size for p in places) in recording().sizes else x


def planar(x: Proxy, axes: int = 2) -> Value:
    """Return the value of a map, and refuse any layout but (N, C, H, W) or (N, C, D, H, W)."""
    if len(x.value.size) != axes or (result := as_planar(x)) is None:
        remedy = "Use its 3-D form on a volume." if len(x.value.size) > axes else ""
        refuse(
            f"needs a map of shape (N, C, {'D, ' * (axes - 2)}H, W), and gets {x.layout}, where h "
            f"and w are the rows and columns. {remedy or 'Reshape or permute it back first.'}"
        )
    return planes(result, x.layout.shape[:2])


def resized(layout: Factors, size: Sequence[int]) -> Factors:
    """Return a layout with new spatial lengths. An axis that changes must be a whole dimension."""
    shape = list(layout.shape)
    for place in layout.places:
        shape[place.dim] = shape[place.dim] // place.size * size[place.axis]
    return Factors.of(shape, (place._replace(size=size[place.axis]) for place in layout.places))
