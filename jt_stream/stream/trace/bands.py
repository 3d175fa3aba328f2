"""Expresses Jittor's resizing as band matrices, with the same float32 rounding of coordinates."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ..ir import ops
from ..ir.tables import Array, BandMatrix
from .planes import floats, kernel_value, moved
from .recording import Value, refuse

MODES = ("nearest", "bilinear", "bicubic", "area")
#: The slope of Keys' cubic at 1.
CUBIC = -0.75


def _line(steps: Array, slope: float, offset: float = 0) -> Array:
    """Return `steps * slope + offset` with no rounding between, as a fused multiply-add does."""
    return steps * float(np.float32(slope)) + float(np.float32(offset))


def _coordinates(old: int, new: int, mode: str, align_corners: bool, tf_mode: bool) -> Array:
    steps, ratio = np.arange(new, dtype=np.float64), old / new
    if align_corners:
        return _line(steps, (old - 1) / max(1, new - 1))
    if mode == "bicubic":
        return _line(steps + 0.5, ratio, -0.5)
    if mode == "nearest":
        return _line(steps, ratio)
    found = _line(steps, ratio, 0 if tf_mode else ratio * 0.5 - 0.5)
    return found.clip(0, old - 1) if new > old else found


def _cubic(distance: Array) -> Array:
    near = ((CUBIC + 2) * distance - (CUBIC + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * CUBIC)


@functools.lru_cache(256)
def resizing(old: int, new: int, mode: str, align_corners: bool, tf_mode: bool) -> BandMatrix:
    """Return the matrix that resizes one axis from `old` to `new` positions."""
    if mode == "area":
        # Jittor's compiled kernel multiplies by the reciprocal, so some bins get one pixel more.
        ends = (np.arange(new + 1)[:, None] * old).astype(np.float32) * np.float32(1 / new)
        starts, stops = np.floor(ends[:-1]).astype(int), np.ceil(ends[1:]).astype(int)
        taps = starts + np.arange((stops - starts).max())
        return BandMatrix.of(old, np.where(taps < stops, taps, -1), 1 / (stops - starts))
    coordinates = _coordinates(old, new, mode, align_corners, tf_mode)[:, None]
    whole = np.floor(rounded := coordinates.astype(np.float32))
    first, part = whole.astype(np.int64), rounded - whole
    if mode == "nearest":
        return BandMatrix.of(old, first)
    if mode == "bilinear":
        return BandMatrix.of(old, first + np.arange(2), np.hstack([1 - part, part]))
    offsets, part = np.arange(-1, 3), coordinates - whole  # Jittor's kernel fuses that step too
    return BandMatrix.of(old, (first + offsets).clip(0, old - 1), _cubic(np.abs(offsets - part)))


@functools.lru_cache(64)
def averaging(length: int, kernel: int, stride: int) -> BandMatrix:
    """Return the matrix that takes the mean of each window along one axis."""
    starts = np.arange(0, length - kernel + 1, stride)
    return BandMatrix.of(length, starts[:, None] + np.arange(kernel), 1 / kernel)


@functools.lru_cache(64)
def repeating(length: int) -> BandMatrix:
    """Return the matrix that copies a single position to `length` positions."""
    return BandMatrix.of(1, np.zeros((length, 1), np.int64))


def resampled(value: Value, bands: Sequence[BandMatrix | None]) -> Value:
    """Apply one matrix per axis to a map. The matrices must only move values, not mix them."""
    size = [len(own) if own else n for own, n in zip(bands, value.size, strict=True)]
    return moved(ops.Resample(tuple(bands)), value, size) if any(bands) else value


def resize(
    value: Value,
    size: Sequence[int],
    mode: str = "nearest",
    align_corners: bool = False,
    tf_mode: bool = False,
) -> Value:
    """Record `jt.nn.resize` on a planar value."""
    if mode not in MODES or (mode == "area" and align_corners):
        refuse(
            f"resizes with mode={mode!r} and align_corners={align_corners}, which Jittor does not "
            "have. Use nearest, bilinear or bicubic, or area without align_corners."
        )
    sides = [(old, int(new)) for old, new in zip(value.size, size, strict=True)]
    if min(size) < 1 or (mode == "area" and any(new > old for old, new in sides)):
        refuse(f"resizes {value.size} to {tuple(size)}, which {mode} resizing cannot do.")
    settings = mode, bool(align_corners), bool(tf_mode)
    bands = tuple(None if old == new else resizing(old, new, *settings) for old, new in sides)
    if not any(bands):
        return value.alias()
    if mode == "nearest":
        return resampled(value, bands)
    return kernel_value(ops.Resample(bands), [floats(value)], size=[new for _, new in sides])
