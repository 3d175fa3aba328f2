"""Images computed from others as they are read. No pixel depends on the rectangle it is in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base import Image


def share_grid(image: Image, grid: Image) -> None:
    """Give an image the resolution and position of another of the same size."""
    image._spacing, image._bounds, image._dataset = grid._spacing, grid._bounds, grid._dataset
    image._to_file, image._origin = grid._to_file, grid._origin


class Derived(Image):
    """An image that is computed from a source, whose grid and coding it starts with."""

    def __init__(self, source: Image, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(source.path, shape, dtype)
        share_grid(self, source)
        self._source, self._cache_bytes = source, source._cache_bytes
        self._coding, self._is_labels = source._coding, source._is_labels

    def _follow(self, marks: Image) -> Image:
        """Carry a boolean image over from the source: true wherever a true pixel contributes."""
        return marks


class Mapped(Derived):
    """A pointwise function of an image, and of any `others` of its size. All arrays are CHW."""

    def __init__(self, source: Image, function: Callable[..., NDArray[Any]], *others: Any) -> None:
        self._sources, self._function = (source, *others), function
        sample = function(*(np.zeros((own.shape[0], 1, 1), own.dtype) for own in self._sources))
        super().__init__(source, (len(sample), *source.shape[1:]), sample.dtype)
        self._numbers = None if others else source._numbers or source

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return self._function(*(own.read(top, left, height, width) for own in self._sources))


class Cropped(Derived):
    def __init__(self, source: Image, corner: Sequence[int], size: Sequence[int]) -> None:
        super().__init__(source, (source.shape[0], *size), source.dtype)
        top, left = self._corner = corner
        self._to_file = source._to_file @ [[1, 0, left], [0, 1, top], [0, 0, 1]]
        self._bounds = source._bounds and ((0, 1), (0, 1))

    def _follow(self, marks: Image) -> Image:
        return Cropped(marks, self._corner, self.shape[1:])

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return self._source.read(self._corner[0] + top, self._corner[1] + left, height, width)


class Turned(Derived):
    """An image that is optionally transposed, and then flipped along its rows or columns."""

    def __init__(self, source: Image, transposed: bool, flips: tuple[bool, bool]) -> None:
        step = -1 if transposed else 1
        super().__init__(source, (source.shape[0], *source.shape[1:][::step]), source.dtype)
        self._transposed, self._flips = transposed, flips
        self._numbers = source._numbers and Turned(source._numbers, transposed, flips)
        (down, across), (_, height, width) = flips, self.shape
        back = [[1 - 2 * across, 0, across * width], [0, 1 - 2 * down, down * height]]
        self._to_file = source._to_file @ [*back[::step], [0, 0, 1]]
        if transposed and source._spacing:
            self._spacing = source._spacing[::-1]
        if source._bounds:
            spans = zip(source._bounds[::step], flips, strict=True)
            self._bounds = tuple((1 - b, 1 - a) if flip else (a, b) for (a, b), flip in spans)

    def _follow(self, marks: Image) -> Image:
        return Turned(marks, self._transposed, self._flips)

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        down, across = self._flips
        top = self.shape[1] - top - height if down else top
        left = self.shape[2] - left - width if across else left
        if self._transposed:
            pixels = self._source.read(left, top, width, height).transpose(0, 2, 1)
        else:
            pixels = self._source.read(top, left, height, width)
        return np.ascontiguousarray(pixels[:, :: -1 if down else 1, :: -1 if across else 1])
