"""Reducers whose result is a whole map: assembled as a Var, or written to the user's array."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....images.files.paged import zero_in_bands
from ....kernels.calls.launch import allocate
from ....kernels.device.memory import download, uses_gpu_memory, zeros
from ....ops.function import cast
from ....ops.ranks import broadcast
from ...plan.regions import Region
from ..process_group import ProcessGroup
from .base import HostReducer, Seed
from .ties import NearTies


class Assembled(HostReducer):
    """An output map whose cells the programs write into one Var on the device."""

    def __init__(self, watches_ties: bool, *parts: Any) -> None:
        super().__init__(*parts)
        self._watches_ties = watches_ties
        self._ties: NearTies | None = None

    def start(self, selected: bool, group: ProcessGroup) -> None:
        self.running = (zeros if selected else allocate)(self.spec.shape, self.wide)

    def merge_ranks(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        self.running = group.summed(self.running, self.spec.shape)

    def result(self) -> jt.Var:
        whole, self.running = self.running, None
        if self._watches_ties:
            self._ties = NearTies(whole)
        return whole

    def magnitude(self, upstream: jt.Var) -> float:
        return float(upstream.abs().max().item())

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        grad = cast(upstream, self.wide)
        if self._ties:
            self._ties.refuse_if_taken(grad)
        tables = [grad if loss_scale == 1 else grad * loss_scale]
        if uses_gpu_memory():  # asking a GPU where the gradient is zero would stall the host
            return Seed(lambda _: True, tables)
        values = download(tables[0])
        return Seed(functools.cache(lambda cell: bool(values[cell.slices].any())), tables)


class Written(HostReducer):
    def __init__(self, array: NDArray[Any], *parts: Any) -> None:
        """`array` is a view of the user's array with the rows and columns last."""
        super().__init__(*parts)
        self._array = array

    def start(self, selected: bool, group: ProcessGroup) -> None:
        if selected:
            zero_in_bands(self._array, -2)
            group.gather(None)  # a barrier, since ranks may share the file

    def write(self, values: NDArray[Any], cell: Region) -> None:
        part = self._array[cell.slices]
        part[...] = values.reshape(part.shape)

    def merge_ranks(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        for cell, owner in owners:
            part = self._array[cell.slices]
            part[...] = broadcast(np.asarray(part), owner)

    def result(self) -> None:
        return None
