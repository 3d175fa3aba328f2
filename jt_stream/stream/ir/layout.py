"""`Layout`: where a map's rows and columns are among its dimensions, and `TensorSpec`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

#: Of the last spatial axes.
AXIS_NAMES = "dhw"
ITEMSIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


class Factor(NamedTuple):
    """A part of a dimension: the spatial axis `axis`, or with None, samples and channels."""

    size: int
    axis: int | None = None


@dataclass(frozen=True)
class Layout:
    """Each dimension as a product of factors, outermost first: `(n, c, h, w)`, `(n, h*w, c)`."""

    dims: tuple[tuple[Factor, ...], ...]

    @classmethod
    def of(cls, shape: Sequence[int], spatial: Sequence[int] = ()) -> Layout:
        """With the spatial axes as these dimensions."""
        axes = {dim: axis for axis, dim in enumerate(spatial)}
        return cls(tuple((Factor(int(n), axes.get(dim)),) for dim, n in enumerate(shape)))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.size for factor in dim) for dim in self.dims)

    @cached_property
    def _places(self) -> list[tuple[int, int, int]]:
        """For each spatial axis: its dimension, the elements before it, and its size."""
        found, before = {}, 1
        for dim, factors in enumerate(self.dims):
            for size, axis in factors:
                if axis is not None:
                    found[axis] = dim, before, size
                before *= size
        return [found[axis] for axis in sorted(found)]

    @cached_property
    def spatial(self) -> tuple[int, ...]:
        """The dimension of each spatial axis. A summary has none."""
        return tuple(dim for dim, _, _ in self._places)

    @cached_property
    def size(self) -> tuple[int, ...]:
        """The length of each spatial axis."""
        return tuple(size for _, _, size in self._places)

    @property
    def is_apart(self) -> bool:
        """Whether each spatial axis is a dimension of its own."""
        return all(len(self.dims[dim]) == 1 for dim in self.spatial)

    @property
    def is_flattened(self) -> bool:
        """Whether one dimension is all spatial axes and nothing else."""
        return len(set(self.spatial)) == 1 and len(self.dims[self.spatial[0]]) == len(self.size) > 1

    @property
    def is_planar(self) -> bool:
        """Whether it is (samples, channels, *size), as kernels take it."""
        return self.is_apart and self.spatial == tuple(range(2, len(self.dims))) != ()

    @property
    def values_per_pixel(self) -> int:
        return math.prod(self.shape) // math.prod(self.size)

    def permute(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.dims[dim] for dim in order))

    def reshape(self, shape: Sequence[int]) -> Layout | None:
        """The layout of the same elements in a new shape, or None if that splits a spatial axis."""
        starts = [1, *itertools.accumulate(shape, operator.mul)]

        def holds(dim: int, before: int, size: int) -> bool:
            return not before % starts[dim] and not starts[dim + 1] % (before * size)

        homes: list[int] = []
        for old, before, size in self._places:
            fits = [dim for dim in range(len(shape)) if holds(dim, before, size)]
            if not fits:
                return None
            # An axis of length 1 fits in several places. It takes a dimension of its own, as far
            # from the end as it was, or else joins the other spatial axes.
            distance = len(self.dims) - old
            if own := [dim for dim in fits if shape[dim] == size and dim not in homes]:
                homes.append(min(own, key=lambda dim: abs(len(shape) - dim - distance)))
            else:
                homes.append(max(fits, key=lambda d: sum(holds(d, *p[1:]) for p in self._places)))
        dims = []
        for dim, length in enumerate(shape):
            factors, done = [], starts[dim]
            inside = [(*self._places[a][1:], a) for a, home in enumerate(homes) if home == dim]
            for before, size, axis in sorted(inside):
                factors += [Factor(before // done)] * (before > done) + [Factor(size, axis)]
                done = before * size
            rest = starts[dim] * length // done
            dims.append((*factors, Factor(rest)) if rest > 1 or not factors else tuple(factors))
        return Layout(tuple(dims))

    def __str__(self) -> str:
        def text(factor: Factor) -> str:
            size, axis = factor
            return str(size) if axis is None else f"{AXIS_NAMES[axis - len(self.size)]}={size}"

        return "[" + ", ".join("*".join(map(text, dim)) for dim in self.dims) + "]"


class TensorSpec(NamedTuple):
    """The type of a map, which has spatial axes, or of a constant or summary, which has none."""

    dtype: str
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def is_map(self) -> bool:
        return bool(self.layout.spatial)

    def __str__(self) -> str:
        return f"{self.dtype}{self.layout}"
