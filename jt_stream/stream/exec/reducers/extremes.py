"""The maximum or minimum of whole planes. The host records its cells, and only those get work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....kernels.memory import upload
from ...ir import ops
from ...plan.regions import Region
from ..process_group import ProcessGroup
from .base import Cell, HostReducer, Seed, numbers

Array = NDArray[Any]


class _Peak(NamedTuple):
    """The largest of each plane's values times the sign, and the number of its ties, if counted."""

    largest: Array
    ties: Array

    def join(self, other: _Peak) -> _Peak:
        top = np.maximum(self.largest, other.largest)
        return _Peak(top, self.ties * (self.largest == top) + other.ties * (other.largest == top))


class Extreme(HostReducer):
    def start(self, selected: bool, group: ProcessGroup) -> None:
        self._whole = _Peak(np.full(self.source.planes, -np.inf), np.zeros(self.source.planes))
        #: For each cell that was ever in the lead: those planes, and its peaks there.
        self._leads: dict[Region, tuple[Array, _Peak]] = {}

    def gather(self, measures: Sequence[Array], cell: Cell) -> None:
        largest = measures[0].ravel()
        own = _Peak(largest, measures[1].ravel() if len(measures) > 1 else np.ones(largest.size))
        self._whole = self._whole.join(own)
        values, (low, high) = largest * self.op.sign, ops.bounds_of(self.source.op)
        shut = (values <= low) | (values >= high)  # a clamp passes no gradient on at its bounds
        if (leads := np.flatnonzero(~(largest < self._whole.largest) & ~shut)).size:
            self._leads[cell.region] = leads, _Peak(largest[leads], own.ties[leads])

    def share(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        self._whole, *others = group.gather(self._whole)
        for other in others:
            self._whole = self._whole.join(other)

    @property
    def _largest(self) -> Array:
        """Over the axes that the operation reduces besides the spatial ones."""
        largest: Array = self._whole.largest.reshape(self.op.lead).max(self.op.axes, keepdims=True)
        return largest

    def result(self) -> jt.Var:
        return upload(self._largest.reshape(self.spec.shape) * self.op.sign, self.spec.dtype)

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        parts = self._largest, numbers(upstream).reshape(self._largest.shape) * loss_scale
        largest, grad = (np.broadcast_to(part, self.op.lead).ravel() for part in parts)
        #: The planes whose extreme a cell holds, and the gradient of each there.
        held: dict[Region, tuple[Array, Array]] = {}
        for region, (leads, peak) in self._leads.items():
            wins = (peak.largest == largest[leads]) | np.isnan(peak.largest)
            grads = np.where(wins, grad[leads], 0)
            if isinstance(self.op, ops.SharedMax):
                grads *= np.maximum(peak.ties, 1) / np.maximum(self._whole.ties[leads], 1)
            if grads.any():
                held[region] = leads, grads

        def fill(cell: Cell, into: Array) -> None:
            into[...] = 0
            np.put(into, *held[cell.region])

        return Seed(held.__contains__, fill=fill)
