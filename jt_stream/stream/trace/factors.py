"""`Factors`: where a map's rows and columns are in the shape that a module sees.

Each dimension is a product of factors, outermost first, as in `[2, h=4*w=5, 6]`. A spatial axis is
one factor, and the others count the map's *planes*. Reshaping and permuting change only this.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Place(NamedTuple):
    """The position of a spatial axis in dimension `dim`, after factors that multiply to `outer`."""

    axis: int
    dim: int
    outer: int
    size: int


class Factor(NamedTuple):
    dim: int
    size: int
    #: The spatial axis, or None if the factor counts planes.
    axis: int | None = None


@dataclass(frozen=True)
class Factors:
    """A map's shape as the module sees it, with the place of each spatial axis."""

    shape: tuple[int, ...]
    #: Sorted by axis. An axis of length 1 could be anywhere, so `of` gives it no place.
    places: tuple[Place, ...] = ()

    @classmethod
    def of(cls, shape: Iterable[int], places: Iterable[Place]) -> Factors:
        return cls(tuple(map(int, shape)), tuple(sorted(p for p in places if p.size > 1)))

    @classmethod
    def planar(cls, shape: Sequence[int]) -> Factors:
        """Return the factors of a shape (samples, channels, *size)."""
        return cls.of(shape, (Place(axis, axis + 2, 1, n) for axis, n in enumerate(shape[2:])))

    @cached_property
    def dims(self) -> frozenset[int]:
        """The dimensions that hold a spatial axis."""
        return frozenset(place.dim for place in self.places)

    def size(self, ndim: int) -> tuple[int, ...]:
        """Return the lengths of the first `ndim` spatial axes."""
        sizes = {place.axis: place.size for place in self.places}
        return tuple(sizes.get(axis, 1) for axis in range(ndim))

    @cached_property
    def lead(self) -> tuple[int, ...]:
        """The shape of one pixel."""
        lengths = list(self.shape)
        for place in self.places:
            lengths[place.dim] //= place.size
        return tuple(lengths)

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """All factors in order. Each spatial axis lies between two plane factors, perhaps of 1."""
        found: list[Factor] = []
        for dim, length in enumerate(self.shape):
            done = 1
            for outer, size, axis in sorted((*p[2:], p.axis) for p in self.places if p.dim == dim):
                found += Factor(dim, outer // done), Factor(dim, size, axis)
                done = outer * size
            found.append(Factor(dim, length // done))
        return tuple(found)

    def position(self, axis: int) -> int:
        """Return the index of a spatial axis in `factors`."""
        return [factor.axis for factor in self.factors].index(axis)

    def is_apart(self, dim: int) -> bool:
        """Whether a dimension is one spatial axis and nothing else."""
        return any(p.dim == dim and p.size == self.shape[dim] for p in self.places)

    def agrees(self, other: Factors) -> bool:
        """Whether the same indices name the same pixel here and in `other`."""
        return self.places == other.places and all(
            self.shape[dim] == other.shape[dim] for dim in self.dims
        )

    def with_lead(self, shape: Sequence[int]) -> Factors:
        """Return a copy whose non-spatial dimensions have the lengths in `shape`."""
        lengths = (self.shape[dim] if dim in self.dims else n for dim, n in enumerate(shape))
        return Factors.of(lengths, self.places)

    def moved(self, shape: Iterable[int], dims: Sequence[int] | Mapping[int, int]) -> Factors:
        """Return the factors of a new shape in which dimension d has become `dims[d]`."""
        return Factors.of(shape, (place._replace(dim=dims[place.dim]) for place in self.places))

    def permute(self, order: Sequence[int]) -> Factors:
        return self.moved((self.shape[dim] for dim in order), {d: i for i, d in enumerate(order)})

    def _before(self, place: Place) -> int:
        return math.prod(self.shape[: place.dim]) * place.outer

    def reshape(self, shape: Sequence[int]) -> Factors | None:
        """Return the factors after a reshape, or None if the reshape cuts a spatial axis."""
        starts, places = [1, *itertools.accumulate(shape, operator.mul)], []
        for place in self.places:
            before = self._before(place)
            dim = sum(start <= before for start in starts) - 1
            if before % starts[dim] or starts[dim + 1] % (before * place.size):
                return None
            places.append(place._replace(dim=dim, outer=before // starts[dim]))
        return Factors.of(shape, places)

    def blocks_in(self, shape: Sequence[int]) -> dict[int, int]:
        """Return the block length of each spatial axis that a reshape would cut evenly."""
        blocks = {}
        for place in self.places:
            before = self._before(place)
            cut = next(n for n in itertools.accumulate(shape, operator.mul) if n > before)
            if cut < before * place.size and not before * place.size % cut:
                blocks[place.axis] = before * place.size // cut
        return blocks

    def coarser(self, blocks: Mapping[int, int]) -> Factors:
        """Return factors with one position per block, keeping places that become 1 long."""
        sizes = (p._replace(size=p.size // blocks.get(p.axis, 1)) for p in self.places)
        return Factors(self.shape, tuple(sizes))

    def finer(self, blocks: Mapping[int, int]) -> Factors:
        """Return factors in which blocks are pixels again: the reverse of `coarser`."""
        sizes = (p._replace(size=p.size * blocks.get(p.axis, 1)) for p in self.places)
        return Factors.of(self.shape, sizes)

    def __str__(self) -> str:
        axes = "dhw" if any(place.axis == 2 for place in self.places) else "hw"

        def text(dim: int) -> str:
            own = [f for f in self.factors if f.dim == dim and f.size > 1]
            names = (f"{f.size}" if f.axis is None else f"{axes[f.axis]}={f.size}" for f in own)
            return "*".join(names) or "1"

        return "[" + ", ".join(map(text, range(len(self.shape)))) + "]"
