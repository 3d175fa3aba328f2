"""Spans, regions and boxes: rectangular parts of a map, in any number of dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: A tile's number along each axis.
Tile = tuple[int, ...]
#: Many regions, as an array whose last two axes are (spatial axis, start and stop).
Boxes = NDArray[Any]


class Span(NamedTuple):
    """The half-open range [start, stop), with start <= stop."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def clamp(self, position: int) -> int:
        return min(max(position, self.start), self.stop)


NOTHING = Span(0, 0)


def hull(spans: Iterable[Span]) -> Span:
    filled = [span for span in spans if span.size]
    return Span(min(s.start for s in filled), max(s.stop for s in filled)) if filled else NOTHING


class Region(tuple[Span, ...]):
    """One span for each spatial axis."""

    @classmethod
    def of(cls, box: Iterable[Iterable[int]]) -> Region:
        return cls(Span(*map(int, span)) for span in box)

    @classmethod
    def at(cls, corner: Iterable[int], shape: Iterable[int]) -> Region:
        return cls(Span(start, start + n) for start, n in zip(corner, shape, strict=True))

    @property
    def corner(self) -> tuple[int, ...]:
        return tuple(span.start for span in self)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.size for span in self)

    @property
    def area(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[Any, ...]:
        """The index of this region in an array whose last axes are the spatial ones."""
        return ..., *(slice(*span) for span in self)

    def within(self, other: Region) -> Region:
        """Return this region in coordinates that start at the corner of `other`."""
        return Region(Span(a - b, c - b) for (a, c), b in zip(self, other.corner, strict=True))

    def overlap(self, other: Region) -> Region:
        return Region(Span(*map(a.clamp, b)) for a, b in zip(self, other, strict=True))


def is_filled(boxes: Boxes) -> NDArray[np.bool_]:
    filled: NDArray[np.bool_] = (boxes[..., 0] < boxes[..., 1]).all(-1)
    return filled


def overlap(a: Boxes, b: Boxes) -> Boxes:
    """Intersect boxes. Where two do not meet, the result's stop may lie before its start."""
    return np.stack([np.maximum(a[..., 0], b[..., 0]), np.minimum(a[..., 1], b[..., 1])], -1)


def neighbour(tile: Tile, axis: int, step: int) -> Tile:
    return *tile[:axis], tile[axis] + step, *tile[axis + 1 :]
