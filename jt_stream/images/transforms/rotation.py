"""Rotate and scale a window of an image or a volume about its centre, as it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # its submodules load when first used
from numpy.typing import NDArray

from ..base import Image, rounded
from .views import Derived, Mapped

#: The most pixels whose coordinates are in memory at once.
PIECE = 2**20


class Rotation(NamedTuple):
    """A window of a source, and the matrix that takes offsets from its centre to the source's."""

    matrix: NDArray[np.float64]
    corner: Sequence[int]
    size: Sequence[int]

    def read(self, source: Any, corner: Sequence[int], size: Sequence[int], nearest: bool) -> Any:
        """Return a part of the window. Beyond the source, its nearest edge continues."""
        if math.prod(size) > PIECE:
            half = np.eye(len(size), dtype=int)[axis := int(np.argmax(size))] * (max(size) // 2)
            parts: Any = (corner, np.where(half, half, size)), (corner + half, size - half)
            return np.concatenate([self.read(source, a, n, nearest) for a, n in parts], 1 + axis)
        places = self._places(corner, size, source.shape[1:])
        places = np.floor(places + 0.5) if nearest else places
        flat = places.reshape(len(size), -1)
        first = flat.min(1).astype(int)
        values = source.read(*first, *(np.ceil(flat.max(1)).astype(int) + 1 - first))
        flat -= first[:, None]  # which is exact, so no pixel depends on the part that it is in
        if nearest:
            return values[:, *places.astype(np.intp)]
        wide = np.result_type(values.dtype, np.float32)
        blended = [
            scipy.ndimage.map_coordinates(band, places, order=1, mode="nearest")
            for band in np.nan_to_num(values.astype(wide))
        ]
        result = np.stack(blended)
        if (gaps := ~np.isfinite(values).all(0)).any():  # a tap without weight must not count
            shares = scipy.ndimage.map_coordinates(gaps, places, float, order=1, mode="nearest")
            result[:, shares > 0] = np.nan
        return rounded(result, source.dtype)

    def _places(self, corner: Sequence[int], size: Sequence[int], limits: Sequence[int]) -> Any:
        middle = (np.array(self.size) - 1) / 2
        spans = zip(corner, size, middle, strict=True)
        offsets = np.ix_(*(np.arange(start, start + n) - centre for start, n, centre in spans))
        rows = zip(self.matrix, middle + self.corner, limits, strict=True)
        # Term by term, since a matrix product's rounding would depend on the part.
        return np.stack(
            [sum(map(np.multiply, row, offsets), at).clip(0, n - 1) for row, at, n in rows]
        )


class Rotated(Derived):
    """A rotated and scaled window of an image. Labels take the nearest pixel, and others blend."""

    def __init__(self, source: Image, rotation: Rotation, nearest: bool) -> None:
        super().__init__(source, (source.shape[0], *rotation.size), source.dtype)
        self._rotation, self._nearest = rotation, nearest
        if source._numbers or not nearest:
            self._numbers = Rotated(source._numbers or source, rotation, nearest=True)
        half, matrix = np.divide(rotation.size, 2)[::-1], rotation.matrix[::-1, ::-1]
        back = np.column_stack([matrix, half + rotation.corner[::-1] - matrix @ half])
        self._to_file = source._to_file @ [*back, [0, 0, 1]]
        self._bounds = source._bounds and ((0, 1), (0, 1))

    def _follow(self, marks: Image) -> Image:
        shares = Mapped(marks, lambda own: own.astype(np.float32))
        return Mapped(Rotated(shares, self._rotation, self._nearest), lambda own: own > 0)

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return np.asarray(
            self._rotation.read(self._source, (top, left), (height, width), self._nearest)
        )
