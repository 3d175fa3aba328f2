"""Lookup tables that are attributes of operations, and so are compared and hashed by value."""

from __future__ import annotations

import hashlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class _ByValue:
    def __init__(self, size: int, *arrays: Array) -> None:
        #: The number of input positions or planes.
        self.size = size
        digest = hashlib.blake2b(repr((size, [a.shape for a in arrays])).encode(), digest_size=16)
        for array in arrays:
            digest.update(array.tobytes())
        self._digest = digest.digest()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._digest == self._digest

    def __hash__(self) -> int:
        return hash(self._digest)


class BandMatrix(_ByValue):
    """A banded matrix: output i is the dot product of `weights[i]` and `x[starts[i]:stops[i]]`.

    `starts` and `stops` never decrease, which is what allows streaming.
    """

    def __init__(self, size: int, starts: Array, stops: Array, weights: Array) -> None:
        self.starts, self.stops = starts.astype(np.int32), stops.astype(np.int32)
        self.weights = weights.astype(np.float64)
        assert (np.diff([self.starts, self.stops]) >= 0).all() and self.stops[-1] <= size
        super().__init__(size, self.starts, self.stops, self.weights)

    @classmethod
    def of(cls, size: int, taps: Array, weights: Any = 1.0) -> BandMatrix:
        """Build the matrix from input positions of shape (outputs, taps). Those outside add 0."""
        inside = (taps >= 0) & (taps < size)
        stops = np.maximum.accumulate(np.where(inside, taps + 1, 0).max(1))
        starts = np.where(inside, taps, stops[:, None]).min(1)
        table = np.zeros((len(taps), max((stops - starts).max(), 1)))
        rows = np.nonzero(inside)[0]
        values = np.broadcast_to(weights, taps.shape)[inside]
        np.add.at(table, (rows, taps[inside] - starts[rows]), values)
        return cls(size, starts, stops, table)

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def spans(self) -> Array:
        return np.stack([self.starts, self.stops], 1)

    @cached_property
    def transposed(self) -> BandMatrix:
        """The transposed matrix, which maps the outputs' gradients to the inputs'."""
        inputs = np.arange(self.size)
        starts, stops = (np.searchsorted(own, inputs, "right") for own in (self.stops, self.starts))
        width = max((stops - starts).max(), 1)
        outputs = (starts[:, None] + np.arange(width)).clip(0, len(self) - 1)
        taps = (inputs[:, None] - self.starts[outputs]).clip(0, self.weights.shape[1] - 1)
        return BandMatrix(len(self), starts, stops, self.weights[outputs, taps])

    def __str__(self) -> str:
        return f"{self.size}->{len(self)}"


class Picks(_ByValue):
    """Plane i of the output is the sum of the planes `sources[ends[i] : ends[i + 1]]`."""

    def __init__(self, size: int, ends: Array, sources: Array) -> None:
        self.ends, self.sources = ends.astype(np.int32), np.append(sources, 0).astype(np.int32)
        super().__init__(size, self.ends, self.sources)

    @classmethod
    def of(cls, size: int, planes: Array) -> Picks:
        """Build the table whose output i is input plane `planes[i]`, or zero where that is -1."""
        planes = planes.ravel()
        return cls(size, np.append(0, np.cumsum(planes >= 0)), planes[planes >= 0])

    @cached_property
    def transposed(self) -> Picks:
        count, sources = len(self.ends) - 1, self.sources[:-1]
        outputs = np.repeat(np.arange(count), np.diff(self.ends))
        ends = np.append(0, np.bincount(sources, minlength=self.size).cumsum())
        return Picks(count, ends, outputs[np.argsort(sources, kind="stable")])

    def __str__(self) -> str:
        return f"{self.size}->{len(self.ends) - 1}"
