"""Images made from others as they are read. No pixel depends on the rectangle it is read in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base import Image


def share_grid(image: Image, grid: Image) -> None:
    """Give an image the resolution and the place of another, of its own size."""
    image._spacing, image._bounds, image._dataset = grid._spacing, grid._bounds, grid._dataset
    image._to_file, image._origin = grid._to_file, grid._origin


class View(Image):
    def __init__(self, source: Image, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(source.path, shape, dtype)
        share_grid(self, source)
        self._source, self._cache_bytes = source, source._cache_bytes
        self._coding, self._is_labels = source._coding, source._is_labels

    def _follow(self, marks: Image) -> Image:
        """For true or false on the source's pixels, true on those that are made from a true one."""
        return marks


class Mapped(View):
    """`function` takes and gives CHW arrays, and treats each pixel alone."""

    def __init__(self, source: Image, function: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        sample = function(np.zeros((source.shape[0], 1, 1), source.dtype))
        super().__init__(source, (len(sample), *source.shape[1:]), sample.dtype)
        self._function, self._numbers = function, source._numbers or source

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return self._function(self._source.read(top, left, height, width))


class Combined(View):
    """`function` takes a CHW array from each image of one size, and treats each pixel alone."""

    def __init__(self, sources: Sequence[Any], function: Callable[..., NDArray[Any]]) -> None:
        sample = function(*(np.zeros((own.shape[0], 1, 1), own.dtype) for own in sources))
        super().__init__(sources[0], (len(sample), *sources[0].shape[1:]), sample.dtype)
        self._sources, self._function = sources, function

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return self._function(*(own.read(top, left, height, width) for own in self._sources))


class Cropped(View):
    def __init__(self, source: Image, corner: Sequence[int], size: Sequence[int]) -> None:
        super().__init__(source, (source.shape[0], *size), source.dtype)
        top, left = self._corner = corner
        self._to_file = source._to_file @ [[1, 0, left], [0, 1, top], [0, 0, 1]]
        self._bounds = source._bounds and ((0, 1), (0, 1))

    def _follow(self, marks: Image) -> Image:
        return Cropped(marks, self._corner, self.shape[1:])

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return self._source.read(self._corner[0] + top, self._corner[1] + left, height, width)


class Turned(View):
    """The source, perhaps `transposed`, and then with its rows or columns in reverse."""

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
