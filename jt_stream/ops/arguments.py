"""Checks and normalises the arguments that convolutions and pools share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..kernels.calls.launch import FLOATS
from ..kernels.calls.operands import Pair, Sizes, Window

Size = int | Sequence[int]
Padding = int | Sequence[int] | str

#: The largest kernel size, stride, dilation or padding.
LIMIT = 2**16
#: The most pixels that a dilated window, or a step along all axes, may cover.
AREA_LIMIT = 2**22


class Geometry(NamedTuple):
    """A convolution's or pool's window, and the spatial size of its output."""

    window: Window
    size: Sizes


def integers(name: str, value: Any, lengths: tuple[int, ...], least: int) -> tuple[int, ...]:
    """Check an int or a sequence of ints, and return it as a tuple of one of these `lengths`."""
    values = tuple(value) if isinstance(value, tuple | list | jt.NanoVector) else (value,)
    whole = all(isinstance(v, Integral) and not isinstance(v, bool) for v in values)
    if not whole or len(values) not in lengths:
        counts = " or ".join(str(n) for n in lengths if n > 1)
        form = f"an int or {counts} ints" if counts else "an int"
        raise ValueError(f"{name} must be {form}, not {value!r}")
    if min(values) < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return tuple(map(int, values))


def sizes(name: str, value: Size, ndim: int, least: int = 1, most: int = LIMIT) -> tuple[int, ...]:
    """Check an int or one int per axis, and return a tuple of `ndim` ints."""
    values = integers(name, value, (1, ndim), least)
    if max(values) > most:
        raise ValueError(f"{name} must be at most {most}, not {value!r}")
    return values * (ndim // len(values))


def pair(name: str, value: Size, most: int = LIMIT) -> Pair:
    """Check an int or a pair of ints, and return (rows, columns)."""
    down, across = sizes(name, value, 2, most=most)
    return down, across


def per_channel(name: str, values: Any, default: float) -> NDArray[np.float64]:
    """Check the argument `mean` or `std`, and return it as a vector."""
    try:
        vector = np.array(default if values is None else values, np.float64).reshape(-1)
    except (TypeError, ValueError):
        vector = np.array([np.nan])
    if not np.isfinite(vector).all() or not vector.size or (name == "std" and vector.min() <= 0):
        kind = "positive" if name == "std" else "finite"
        raise ValueError(f"{name} must be a {kind} number, or one per channel, not {values!r}")
    return vector


def sides(padding: Padding, size: Sizes, window: Window) -> list[Pair]:
    """Check any form of padding, and return the (before, after) amounts for each axis."""
    axes = len(size)
    if not isinstance(padding, str):
        values = integers("padding", padding, (1, axes, 2 * axes), least=0)
        if max(values) > LIMIT:
            raise ValueError(f"padding must be at most {LIMIT}, not {padding!r}")
        if len(values) == 2 * axes:  # from the last axis to the first
            return list(zip(values[-2::-2], values[::-2], strict=True))
        return [(pad, pad) for pad in values] * (axes // len(values))

    name = padding.lower()
    if name not in ("valid", "same", "real same"):
        raise ValueError(f'padding must be "valid", "same", "real same" or ints, not {padding!r}')

    def split(axis: int) -> Pair:
        length, stride = size[axis], window.stride[axis]
        outputs = length if name == "real same" else -(-length // stride)
        total = max(0, (outputs - 1) * stride + window.extent(axis) - length)
        return (0, 0) if name == "valid" else (total // 2, total - total // 2)

    return list(map(split, range(axes)))


def geometry(
    x: jt.Var, kernel: Size, stride: Size, padding: Padding, dilation: Size, ceil: bool = False
) -> Geometry:
    """Check a window's settings, and return its geometry over a batch of images or volumes.

    With `ceil`, a last window that overhangs is kept if it starts before the end of the map.
    """
    size = tuple(x.shape)[2:]
    named, axes = {"kernel_size": kernel, "stride": stride, "dilation": dilation}, range(len(size))
    window = Window(*(sizes(name, value, len(size)) for name, value in named.items()))
    areas = {
        "kernel_size at this dilation": math.prod(map(window.extent, axes)),
        "stride": math.prod(window.stride),
    }
    for name, area in areas.items():
        if area > AREA_LIMIT:
            raise ValueError(f"{name} covers {area:,} pixels, and the limit is {AREA_LIMIT:,}")
    return fitted(size, window, sides(padding, size, window), ceil)


def fitted(
    size: Sequence[int], window: Window, pads: Sequence[Pair], ceil: bool = False
) -> Geometry:
    """Return the geometry of a checked window over a map with this (before, after) padding."""
    padded = [n + sum(ends) for n, ends in zip(size, pads, strict=True)]

    def outputs(axis: int) -> int:
        step = window.stride[axis]
        count = (padded[axis] - window.extent(axis)) // step + 1
        overhangs = (count - 1) * step + window.extent(axis) < padded[axis]
        if ceil and overhangs and count * step < size[axis] + pads[axis][0]:
            count += 1
        if count < 1:
            raise ValueError(
                f"kernel_size {window.kernel} at dilation {window.dilation} is larger than the "
                f"padded input, {' x '.join(map(str, padded))}. Use a larger input or more padding."
            )
        return count

    before = tuple(ends[0] for ends in pads)
    return Geometry(window._replace(pad=before), tuple(map(outputs, range(len(size)))))


def along_a_row(padding: Padding, **settings: Size) -> tuple[Any, ...]:
    """Check a 1-D window's padding and other settings, and return them for an image of one row."""
    if not isinstance(padding, str):
        ends = integers("padding", padding, (1, 2), least=0)
        padding = (ends[0], ends[-1], 0, 0)
    return padding, *((1, *integers(name, value, (1,), 1)) for name, value in settings.items())


def check_var(name: str, value: Any, layout: str) -> None:
    """Require a float Var with one axis for each comma-separated part of `layout`."""
    if not isinstance(value, jt.Var):
        raise TypeError(
            f"{name} must be a jt.Var, not {type(value).__name__}; use jt.array({name})"
        )
    if value.ndim != len(layout.split(",")):
        raise ValueError(f"{name} must have shape ({layout}), not {tuple(value.shape)}")
    if str(value.dtype) not in FLOATS:
        raise TypeError(f"{name} must be one of {', '.join(FLOATS)}, not {value.dtype}")
    first_sized = 1 if layout.startswith("N") else 0
    if any(length < 1 for length in tuple(value.shape)[first_sized:]):
        raise ValueError(f"{name} has an empty axis: ({layout}) is {tuple(value.shape)}")


def check_parameter(name: str, value: Any, layout: str, x: jt.Var) -> None:
    """Require a weight or bias in the dtype of `x`, or in the dtype that `x` is computed in."""
    check_var(name, value, layout)
    if str(value.dtype) not in (str(x.dtype), FLOATS[str(x.dtype)][1]):
        raise TypeError(f"{name} is {value.dtype} but x is {x.dtype}; cast one to the other")
