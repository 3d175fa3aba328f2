"""Which positions of a map a mask keeps: those that overlap any of its true pixels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .regions import NOTHING, Region, Span


class Mask:
    """A mask is stretched over the whole of each map, as adaptive max-pooling would stretch it."""

    def __init__(self, pixels: NDArray[np.bool_]) -> None:
        self.pixels = pixels

    def kept(self, size: Sequence[int], cell: Region) -> NDArray[np.bool_] | bool:
        """For each position of a cell of a map of this size, or for all at once if they agree."""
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
            before = np.insert(part.cumsum(axis, np.int32), 0, 0, axis)
            part = before.take(stop - spans[axis][0], axis) > before.take(
                first - spans[axis][0], axis
            )
        return True if part.all() else part

    def over(self, size: Sequence[int], cell: Region | None = None) -> NDArray[np.bool_]:
        """`kept` as an array, by default for the whole map."""
        cell = cell or Region.at([0] * len(size), size)
        return np.broadcast_to(self.kept(size, cell), cell.shape)

    def box(self, size: Sequence[int], cell: Region) -> Region:
        """The smallest part of the cell with all that is kept."""
        kept = self.kept(size, cell)
        if isinstance(kept, bool):
            return cell if kept else Region([NOTHING] * len(cell))
        axes = set(range(kept.ndim))
        found = (np.flatnonzero(kept.any(tuple(axes - {a}))) + cell[a].start for a in sorted(axes))
        return Region(Span(int(places[0]), int(places[-1]) + 1) for places in found)
