"""Images made from others as they are read. No pixel depends on the rectangle it is read in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import Image


class View(Image):
    def __init__(self, source: Image, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(source.path, shape, dtype)
        self._source, self._spacing = source, source._spacing
        self._cache_bytes, self._bounds = source._cache_bytes, source._bounds
        self._coding, self._is_labels = source._coding, source._is_labels


class Mapped(View):
    """`function` takes and gives CHW arrays, and treats each pixel alone."""

    def __init__(self, source: Image, function: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        sample = function(np.zeros((source.shape[0], 1, 1), source.dtype))
        super().__init__(source, (len(sample), *source.shape[1:]), sample.dtype)
        self._function, self._numbers = function, source._numbers or source

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return self._function(self._source.read(top, left, height, width))


class Turned(View):
    """The source, perhaps `transposed`, and then with its rows or columns in reverse."""

    def __init__(self, source: Image, transposed: bool, flips: tuple[bool, bool]) -> None:
        step = -1 if transposed else 1
        super().__init__(source, (source.shape[0], *source.shape[1:][::step]), source.dtype)
        self._transposed, self._flips = transposed, flips
        self._numbers = source._numbers and Turned(source._numbers, transposed, flips)
        if transposed and source._spacing:
            self._spacing = source._spacing[::-1]
        if source._bounds:
            spans = zip(source._bounds[::step], flips, strict=True)
            self._bounds = tuple((1 - b, 1 - a) if flip else (a, b) for (a, b), flip in spans)

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        down, across = self._flips
        top = self.shape[1] - top - height if down else top
        left = self.shape[2] - left - width if across else left
        if self._transposed:
            pixels = self._source.read(left, top, width, height).transpose(0, 2, 1)
        else:
            pixels = self._source.read(top, left, height, width)
        return np.ascontiguousarray(pixels[:, :: -1 if down else 1, :: -1 if across else 1])
