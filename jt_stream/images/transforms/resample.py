"""Resample an image to another size or resolution."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base import Image, rectangles, rounded
from .views import Derived, Mapped

#: A pyramid level within this fraction of the wanted resolution is used without resampling.
CLOSE_ENOUGH = 0.01
MOST_ENLARGEMENT = 16
#: The most values of the source that are in memory at once.
SOURCE_VALUES = 2**22


def triangle_taps(
    start: int, count: int, scale: float, length: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each output's source positions and their weights, both of shape (taps, count)."""
    radius, centres = max(scale, 1), (np.arange(start, start + count) + 0.5) * scale - 0.5
    first = np.floor(centres - radius).astype(np.int64) + 1
    places = first + np.arange(math.ceil(2 * radius))[:, None]
    weights = np.maximum(1 - np.abs(places - centres) / radius, 0)
    weights *= (places >= 0) & (places < length)
    # A tap without weight must not reach a NaN.
    places = np.where(weights > 0, places, places[weights.argmax(0), np.arange(count)])
    return places.clip(0, length - 1), (weights / sum(weights)).astype(np.float32)


def nearest_positions(start: int, count: int, old: int, new: int) -> NDArray[Any]:
    """Return the source position under each output's centre, for an axis resized to `new`."""
    return (2 * np.arange(start, start + count) + 1) * old // (2 * new)


def filtered(pixels: NDArray[Any], places: NDArray[Any], weights: NDArray[Any], axis: int) -> Any:
    """Filter one axis tap by tap. A matrix product's rounding would depend on the rectangle."""
    shaped = weights.reshape(*weights.shape, *[1] * (pixels.ndim - 1 - axis))
    total = pixels.take(places[0], axis) * shaped[0]
    for place, weight in zip(places[1:], shaped[1:], strict=True):
        total += pixels.take(place, axis) * weight
    return total


class _Scaled(Derived):
    def __init__(self, source: Image, size: tuple[int, int]) -> None:
        super().__init__(source, (source.shape[0], *size), source.dtype)
        self._scales = source.shape[1] / size[0], source.shape[2] / size[1]
        self._to_file = source._to_file @ np.diag([*self._scales[::-1], 1])
        if source._spacing:
            down, across = source._spacing
            self._spacing = down * self._scales[0], across * self._scales[1]

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        result = np.empty((self.shape[0], height, width), self.dtype)
        side = max(int(math.sqrt(SOURCE_VALUES / self.shape[0]) / max(*self._scales, 1)), 1)
        for y, x, rows, columns in rectangles(height, width, side):
            result[:, y : y + rows, x : x + columns] = self._part(top + y, left + x, rows, columns)
        return result

    @abstractmethod
    def _part(self, top: int, left: int, height: int, width: int) -> NDArray[Any]: ...


class Nearest(_Scaled):
    """An image resized by taking the source pixel under each pixel's centre."""

    def __init__(self, source: Image, size: tuple[int, int]) -> None:
        super().__init__(source, size)
        self._numbers = source._numbers and Nearest(source._numbers, size)

    def _follow(self, marks: Image) -> Image:
        return Nearest(marks, self.shape[1:])

    def _part(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        rows = nearest_positions(top, height, self._source.shape[1], self.shape[1])
        columns = nearest_positions(left, width, self._source.shape[2], self.shape[2])
        top, left = rows[0], columns[0]
        pixels = self._source.read(top, left, rows[-1] + 1 - top, columns[-1] + 1 - left)
        return pixels.take(rows - top, 1).take(columns - left, 2)


class Resampled(_Scaled):
    """An image resized by a triangle filter as wide as the larger of the two pixel sizes."""

    def __init__(self, source: Image, size: tuple[int, int]) -> None:
        super().__init__(source, size)
        self._numbers = Nearest(source._numbers or source, size)

    def _follow(self, marks: Image) -> Image:
        shares = Resampled(Mapped(marks, lambda own: own.astype(np.float32)), self.shape[1:])
        return Mapped(shares, lambda own: own > 0)

    def _part(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        rows, down = triangle_taps(top, height, self._scales[0], self._source.shape[1])
        columns, across = triangle_taps(left, width, self._scales[1], self._source.shape[2])
        top, left = rows.min(), columns.min()
        pixels = self._source.read(top, left, rows.max() + 1 - top, columns.max() + 1 - left)
        pixels = filtered(filtered(pixels, rows - top, down, 1), columns - left, across, 2)
        return rounded(pixels, self.dtype)


def resized(image: Image, size: tuple[int, int], slack: float = 0.0) -> Image:
    """Resize an image, starting from the coarsest level of its pyramid that is fine enough."""
    levels = [image, *image._coarser]

    def excess(level: Image) -> list[float]:
        return [have / wanted - 1 for have, wanted in zip(level.shape[1:], size, strict=True)]

    source = next((level for level in levels[::-1] if min(excess(level)) >= -slack), image)
    result = source if max(map(abs, excess(source))) <= slack else Resampled(source, size)
    result._coarser = levels[levels.index(source) + 1 :]
    return result


def at_resolution(image: Image, mpp: float) -> Image:
    if image._spacing is None:
        raise ValueError(
            f"{image.path} does not say how large its pixels are, so it cannot be brought to {mpp} "
            "micrometres per pixel. Save it with its resolution, give that in a table's column "
            "mpp, or choose a level in place of mpp."
        )
    if max(image._spacing) / mpp > MOST_ENLARGEMENT:
        raise ValueError(
            f"{image.path} has {image.mpp:.3g} micrometres per pixel, and {mpp} would enlarge it "
            f"more than {MOST_ENLARGEMENT} times. Check both figures."
        )
    return scaled(image, np.divide(image._spacing, mpp))


def scaled(image: Image, factors: Any) -> Image:
    """Resize an image by a factor for its rows and one for its columns."""
    height, width = (max(round(n), 1) for n in np.multiply(image.shape[1:], factors).tolist())
    result = resized(image, (height, width), CLOSE_ENOUGH)
    if result is image:
        return image
    # The levels of a pyramid are often averages, so labels come from the finest.
    if image._is_labels:
        return Nearest(image, result.shape[1:])
    result._numbers = Nearest(image._numbers or image, result.shape[1:])
    return result


def size_within(size: Sequence[int], side: int) -> tuple[int, int]:
    """Reduce a height and a width in proportion, until neither is longer than `side`."""
    scale = min(side / max(size), 1)
    height, width = (max(round(length * scale), 1) for length in size)
    return height, width


def thumbnail(image: Image, side: int) -> NDArray[Any]:
    """Return the whole image as a CHW array with no side longer than `side`."""
    height, width = size_within(image.shape[1:], side)
    return resized(image, (height, width)).read(0, 0, height, width)
