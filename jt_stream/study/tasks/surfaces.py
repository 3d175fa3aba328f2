"""Distances between the outlines of two class maps, in memory that no map's size affects.

A class's *surface* is its pixels that share a side with another class or with the map's border.
The measures are MONAI's: pixels stand for the surface, and are not weighted by area.
"""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import scipy  # its submodules load when first used
from numpy.typing import NDArray

from ...images.opened import Extent, Opened, windows
from ..data.legend import LEFT_OUT

#: The number that stands for what lies beyond a map. No class has it.
BEYOND = LEFT_OUT - 1
PERCENTILE = 95
#: Distances are counted with this many of float32's bits cleared, which is a share of 4e-6.
CLEARED_BITS = 5
#: The number of windows whose search trees stay in memory.
TREES = 32


class _Surface:
    """The pixels of one surface, which wait in a file, window by window."""

    def __init__(self, file: IO[bytes], spacing: Sequence[float]) -> None:
        self._file, self._spacing = file, np.array(spacing)
        self._parts: list[tuple[int, int]] = []
        #: The least and the greatest coordinates of each part.
        self.boxes: list[NDArray[np.float64]] = []
        self.count = 0

    def add(self, pixels: NDArray[Any]) -> None:
        if len(pixels):
            self._parts.append((self._file.seek(0, 2), self._file.write(pixels.astype("i4").data)))
            self.boxes.append(np.array([pixels.min(0), pixels.max(0)]) * self._spacing)
            self.count += len(pixels)

    def points(self, part: int) -> NDArray[np.float64]:
        start, length = self._parts[part]
        self._file.seek(start)
        pixels = np.frombuffer(self._file.read(length), "i4").reshape(-1, len(self._spacing))
        return np.asarray(pixels * self._spacing)

    def distances_to(self, other: _Surface) -> Iterator[NDArray[np.float64]]:
        """Yield, part by part, each pixel's distance to the nearest pixel of the other surface."""
        lows, highs = np.stack(other.boxes, 1)
        tree = functools.lru_cache(TREES)(lambda part: scipy.spatial.KDTree(other.points(part)))
        for number, (low, high) in enumerate(self.boxes):
            points = self.points(number)
            least, bounds = np.full(len(points), np.inf), _gaps(low, high, lows, highs)
            for part in np.lexsort((np.abs(lows + highs - low - high).sum(1), bounds)).tolist():
                if bounds[part] >= least.max():
                    break
                if (near := _gaps(points, points, lows[part], highs[part]) < least).any():
                    least[near] = np.minimum(least[near], tree(part).query(points[near])[0])
            yield least


def _gaps(low: Any, high: Any, other_low: Any, other_high: Any) -> NDArray[np.float64]:
    """Return the distances between boxes, which are given by their corners."""
    return np.asarray(
        np.linalg.norm(np.maximum(low - other_high, other_low - high).clip(0), axis=-1)
    )


def surface_measures(
    truth: Opened,
    found: Opened,
    regions: Sequence[Sequence[int]],
    spacing: Sequence[float],
    tolerance: float,
    scratch: str | None = None,
) -> NDArray[np.float64]:
    """Return a row for each region: the 95th-percentile Hausdorff distance, and the surface Dice.

    A region lists class numbers. If only one map has it, the distance is infinite and the Dice 0;
    if neither does, both are NaN. Pixels that either map leaves out make no surface.
    """
    members = np.array([np.isin(np.arange(LEFT_OUT + 1), region) for region in regions])
    with tempfile.TemporaryFile(dir=scratch) as file:
        pairs = [[_Surface(file, spacing) for _ in range(2)] for _ in regions]
        for window in windows(truth.shape[1:]):
            maps = [_with_margin(own, window) for own in (truth, found)]
            left_out = (maps[0] == LEFT_OUT) | (maps[1] == LEFT_OUT)
            for side, numbers in enumerate(maps):
                pixels, own, around = _edges(np.where(left_out, LEFT_OUT, numbers))
                for pair, member in zip(pairs, members, strict=True):
                    inside = np.flatnonzero(member[own])
                    beside = around[:, inside]
                    is_edge = (~member[beside] & (beside != LEFT_OUT)).any(0)
                    pair[side].add(pixels[inside[is_edge]] + window[0])
        return np.array([_compared(one, other, tolerance) for one, other in pairs]).reshape(-1, 2)


def _with_margin(numbers: Opened, window: Extent) -> NDArray[np.uint8]:
    start, stop = np.subtract(window[0], 1), np.add(*window) + 1
    first, last = start.clip(0), np.minimum(stop, numbers.shape[1:])
    values = numbers.read(*first, *(last - first))[0].astype(np.uint8)
    return np.pad(values, np.transpose([first - start, stop - last]), constant_values=BEYOND)


def _edges(numbers: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Return the inner pixels that differ from a neighbour, their numbers, and the neighbours'."""
    inner = [slice(1, -1)] * numbers.ndim
    neighbours = [
        numbers[*inner[:axis], shifted, *inner[axis + 1 :]]
        for axis in range(numbers.ndim)
        for shifted in (slice(-2), slice(2, None))
    ]
    own = numbers[*inner]
    differs = functools.reduce(np.logical_or, (own != other for other in neighbours))
    pixels = np.ascontiguousarray(np.argwhere(differs))
    return pixels, own[differs], np.array([other[differs] for other in neighbours])


def _compared(one: _Surface, other: _Surface, tolerance: float) -> tuple[float, float]:
    if not (one.count and other.count):
        return (math.inf, 0) if one.count or other.count else (math.nan, math.nan)
    near, furthest = 0, 0.0
    for start, end in ((one, other), (other, one)):
        values, counts = np.empty(0, np.float32), np.empty(0, int)
        for distances in start.distances_to(end):
            near += np.count_nonzero(distances <= tolerance * (1 + 1e-6))
            bits = distances.astype(np.float32).view(np.uint32) >> CLEARED_BITS << CLEARED_BITS
            distinct, often = np.unique(bits.view(np.float32), return_counts=True)
            values, places = np.unique(np.append(values, distinct), return_inverse=True)
            counts = np.bincount(places, np.append(counts, often))
        rank = (start.count - 1) * PERCENTILE / 100
        below, above = values[
            np.searchsorted(counts.cumsum(), [int(rank), math.ceil(rank)], "right")
        ]
        furthest = max(furthest, float(below + (above - below) * (rank % 1)))
    return furthest, near / (one.count + other.count)
