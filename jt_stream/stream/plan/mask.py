"""`Mask`: the positions of each map that count, which are those that overlap a true pixel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .regions import NOTHING, Region, Span


class Mask:
    """A boolean image that is stretched over each map, as adaptive max-pooling would."""

    def __init__(self, pixels: NDArray[np.bool_]) -> None:
        self.pixels = pixels

    def kept(self, size: Sequence[int], cell: Region) -> NDArray[np.bool_] | bool:
        """Return which positions of a cell of a map of `size` are kept, or a bool if all agree."""
        spans = [
            (start * have // length, -(-stop * have // length))
            for (start, stop), have, length in zip(cell, self.pixels.shape, size, strict=True)
        ]
        part = self.pixels[Region.of(spans).slices]
        if not (cell.area and part.any()) or part.all():
            return bool(cell.area and part.any())
        for axis in range(len(size)):
            have, length, places = self.pixels.shape[axis], size[axis], np.arange(*cell[axis])
            first, stop = places * have // length, -(-(places + 1) * have // length)
            before, offset = np.insert(part.cumsum(axis, np.int32), 0, 0, axis), spans[axis][0]
            part = before.take(stop - offset, axis) > before.take(first - offset, axis)
        return True if part.all() else part

    def over(self, size: Sequence[int], cell: Region | None = None) -> NDArray[np.bool_]:
        """Return the kept positions as an array, for one cell or for the whole map."""
        cell = cell or Region.at([0] * len(size), size)
        return np.broadcast_to(self.kept(size, cell), cell.shape)

    def box(self, size: Sequence[int], cell: Region) -> Region:
        """Return the bounding box of the kept positions within a cell."""
        kept = self.kept(size, cell)
        if isinstance(kept, bool):
            return cell if kept else Region([NOTHING] * len(cell))
        axes = set(range(kept.ndim))
        found = (np.flatnonzero(kept.any(tuple(axes - {a}))) + cell[a].start for a in sorted(axes))
        return Region(Span(int(places[0]), int(places[-1]) + 1) for places in found)
