"""Reducers whose result is a whole map: assembled as a Var, or written to the user's array."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....kernels.memory import Draft, download
from ....ops.function import cast
from ....ops.ranks import broadcast
from ...plan.regions import Region
from ..process_group import ProcessGroup
from .base import Cell, HostReducer, Seed
from .ties import NearTies

#: The positions of an array's plane that are cleared at a time.
BAND = 2**20


def _put(values: NDArray[Any], cell: Cell, part: NDArray[Any]) -> None:
    """Write a cell's values, with 0 where a mask leaves them out."""
    kept = values if cell.kept is None else np.where(cell.kept, values, 0)
    part[...] = kept.reshape(part.shape)


class Assembled(HostReducer):
    """It is put together on the host."""

    def __init__(self, watches_ties: bool, *parts: Any) -> None:
        super().__init__(*parts)
        self._watches_ties = watches_ties
        self._ties: NearTies | None = None

    def start(self, selected: bool, group: ProcessGroup) -> None:
        self._draft: Any = Draft(self.spec.shape, self.wide, zeroed=selected)

    def gather(self, measures: Sequence[NDArray[Any]], cell: Cell) -> None:
        _put(measures[0], cell, self._draft.array[cell.region.slices])

    def share(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        group.add_up(self._draft.array)

    def result(self) -> jt.Var:
        draft, self._draft = self._draft, None
        if self._watches_ties:
            self._ties = NearTies(draft.array)
        return draft.finish()

    def magnitude(self, upstream: jt.Var) -> float:
        return float(upstream.abs().max().item())

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        values = download(cast(upstream, self.wide))
        if self._ties:
            self._ties.warn_if_taken(values)

        def fill(cell: Cell, into: NDArray[Any]) -> None:
            _put(values[cell.region.slices], cell, into)
            if loss_scale != 1:
                into *= loss_scale

        return Seed(functools.cache(lambda cell: bool(values[cell.slices].any())), fill=fill)


class Written(HostReducer):
    def __init__(self, array: NDArray[Any], *parts: Any) -> None:
        """`array` is viewed with its rows and columns last."""
        super().__init__(*parts)
        self._array = array

    def start(self, selected: bool, group: ProcessGroup) -> None:
        if selected:
            rows, width = self._array.shape[-2:]
            step = max(BAND // width, 1)  # for a memory map that gives pages back
            for top in range(0, rows, step):
                self._array[..., top : top + step, :] = 0
            group.gather(None)  # ranks may share the file

    def gather(self, measures: Sequence[NDArray[Any]], cell: Cell) -> None:
        _put(measures[0], cell, self._array[cell.region.slices])

    def share(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        for cell, owner in owners:
            part = self._array[cell.slices]
            part[...] = broadcast(np.asarray(part), owner)

    def result(self) -> None:
        return None
