"""The reducer that pools a map into a few bins. A bin that a mask leaves empty is 0."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jittor as jt
import numpy as np

from ....kernels.memory import upload
from ...ir.tables import Array
from ...plan.regions import Region
from ..process_group import ProcessGroup
from .base import Cell, HostReducer, Seed, numbers

Index = tuple[Any, ...]
NOWHERE = np.iinfo(np.int64).max


class Bins(HostReducer):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        #: Of a "max", by cell and part: its maxima, and the packed places of those in the lead.
        self._marks: dict[tuple[Region, int], tuple[Array, bytes]] = {}

    def start(self, selected: bool, group: ProcessGroup) -> None:
        self._adds = self.op.kind in ("sum", "mean")
        self._values = np.full(self.spec.shape, 0.0 if self._adds else -np.inf)
        self._counts = np.zeros(self.spec.shape[2:], np.int64)
        #: Of each "first" maximum, in the raster order of the map.
        self._places = np.full(self.spec.shape if self.op.kind == "first" else (), NOWHERE)
        #: Along the others, each position is a bin, and a cell's are taken together.
        self._axes = tuple(
            axis - len(self.op.kernel)
            for axis, sizes in enumerate(zip(self.op.kernel, self.op.stride, strict=True))
            if sizes != (1, 1) or self.op.kind == "first"
        )

    def _parts(self, cell: Region) -> Iterator[tuple[Index, Index]]:
        """The index of each bin that meets a cell, and that of its positions in the cell."""
        along = []
        axes = zip(cell, self.op.kernel, self.op.stride, self.spec.shape[2:], strict=True)
        for axis, ((start, stop), kernel, stride, count) in enumerate(axes, -len(cell)):
            if axis not in self._axes:
                along.append([(slice(start, stop), slice(None))])
                continue
            met = range(
                max((start - kernel) // stride + 1, 0), min((stop - 1) // stride + 1, count)
            )
            firsts = ((i, i * stride - start) for i in met)
            along.append([(slice(i, i + 1), slice(max(at, 0), at + kernel)) for i, at in firsts])
        for pairs in itertools.product(*along):
            bins, inside = zip(*pairs, strict=True)
            yield (..., *bins), (..., *inside)

    def gather(self, measures: Sequence[Array], cell: Cell) -> None:
        values, kept = measures[0], np.ones(cell.region.shape, bool)
        if cell.kept is not None:
            values, kept = np.where(cell.kept, values, 0 if self._adds else -np.inf), cell.kept
        for number, (bins, inside) in enumerate(self._parts(cell.region)):
            part, places = values[inside], None
            if self._adds:
                found = part.sum(self._axes, np.float64, keepdims=True)
            else:
                found = part.max(self._axes, keepdims=True)
            if self.op.kind == "max" and (leads := found >= self._values[bins]).any():
                marks = np.packbits((part == found) & leads)
                self._marks[cell.region, number] = found, zlib.compress(marks.data, 1)
            if self.op.kind == "first":  # NaN counts as the greatest value
                first = np.unravel_index(
                    part.reshape(*found.shape[:2], -1).argmax(2), part.shape[2:]
                )
                corners = zip(first, inside[1:], cell.region.corner, strict=True)
                where = tuple(own + span.start + corner for own, span, corner in corners)
                places = np.ravel_multi_index(where, self.source.size).reshape(found.shape)
            self._merge(bins, found, kept[inside].sum(self._axes, keepdims=True), places)

    def _merge(self, bins: Index, values: Array, counts: Array, places: Any) -> None:
        self._counts[bins] += counts
        old = self._values[bins]
        if self.op.kind == "first":
            ours, theirs = (np.where(np.isnan(own), np.inf, own) for own in (old, values))
            wins = (theirs > ours) | ((theirs == ours) & (places < self._places[bins]))
            np.copyto(self._places[bins], places, where=wins)
        (np.add if self._adds else np.maximum)(old, values, out=old)

    def share(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        shares = group.gather((self._values, self._counts, self._places))
        self.start(True, group)
        for share in shares:
            self._merge((...,), *share)

    @property
    def _factors(self) -> Array:
        return 1 / np.maximum(self._counts, 1) if self.op.kind == "mean" else np.ones(())

    def result(self) -> jt.Var:
        return upload(np.where(self._counts, self._values * self._factors, 0), self.spec.dtype)

    def magnitude(self, upstream: jt.Var) -> float:
        return float(np.abs(numbers(upstream) * self._factors).max())

    def _ties(self, cell: Region, number: int, bins: Index, shape: tuple[int, ...]) -> Any:
        """The positions of a cell's part that hold the maximum of their bin."""
        if (cell, number) not in self._marks:
            return False
        found, packed = self._marks[cell, number]
        marks = np.unpackbits(np.frombuffer(zlib.decompress(packed), "u1"), count=np.prod(shape))
        return marks.view(bool).reshape(shape) & (found == self._values[bins])

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        grad = (numbers(upstream) * self._factors * loss_scale).astype(self.wide)

        def fill(cell: Cell, into: Array) -> None:
            into[...] = 0
            if self.op.kind == "first":
                raster = np.ravel_multi_index(
                    tuple(np.mgrid[cell.region.slices[1:]]), self.source.size
                )
            for number, (bins, inside) in enumerate(self._parts(cell.region)):
                takes: Any = True
                if self.op.kind == "first":
                    takes = raster[inside] == self._places[bins]
                elif self.op.kind == "max":
                    takes = self._ties(cell.region, number, bins, into[inside].shape)
                np.add(into[inside], grad[bins], out=into[inside], where=takes)
            if cell.kept is not None:
                np.copyto(into, 0, where=~cell.kept)

        return Seed(lambda cell: any(grad[bins].any() for bins, _ in self._parts(cell)), fill=fill)
