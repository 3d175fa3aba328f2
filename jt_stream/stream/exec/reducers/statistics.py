"""Reducers that are sums or maxima over the whole image or its bins, kept on the device.

The host reads them only to merge ranks, to give an integer result, and to choose a loss scale.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....kernels.device.memory import download, upload, uses_gpu_memory, zeros
from ....kernels.movement.copy import narrow
from ....kernels.statistics import running_statistics
from ....ops.function import cast
from ...ir import ops
from ...plan.regions import Region
from ..process_group import ProcessGroup
from .base import HostReducer, Seed, as_float64


def _seed(upstream: jt.Var, tables: list[jt.Var]) -> Seed:
    """Seed every cell, unless the gradient is zero. Asking a GPU that would stall the host."""
    some = uses_gpu_memory() or bool(download(upstream).any())
    return Seed(lambda _: some, tables)


class Statistic(HostReducer):
    running: jt.Var

    def start(self, selected: bool, group: ProcessGroup) -> None:
        batch, groups = self.source.batch, self._plane_groups()
        self.running = zeros((batch, self._entries() // batch, 3), "float64")
        self._groups = upload(groups, "int32")

    def _entries(self) -> int:
        return math.prod(getattr(self.op, "lead", [self.source.planes]))

    def _plane_groups(self) -> NDArray[Any]:
        """Return the planes that are merged into each result, or a dummy if each stands alone."""
        axes = getattr(self.op, "axes", ())
        if (terms := math.prod(self.op.lead[axis] for axis in axes)) == 1:
            return np.zeros((1, 1))
        planes = np.arange(self._entries()).reshape(self.op.lead)
        return np.moveaxis(planes, axes, range(-len(axes), 0)).reshape(-1, terms)

    def _figures(self) -> NDArray[np.float64]:
        """Return the three arrays of the running statistic: weights, values and extras."""
        return np.moveaxis(as_float64(self.running), -1, 0)

    def merge_ranks(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        shares = group.gather(as_float64(self.running))
        self.running = zeros(tuple(self.running.shape), "float64")
        for share in shares:
            running_statistics.join(self.op.kind, upload(share, "float64"), 0, self.running)

    def result(self) -> jt.Var:
        dtype, sign = self.spec.dtype, getattr(self.op, "sign", 1)
        is_float = dtype in ("float32", "float64")
        given = self.op.kind, self.running, self._groups, dtype if is_float else "float64", sign
        result = running_statistics.result(*given)
        if is_float:
            return result.reshape(list(self.spec.shape)).sync(False, False)
        total = as_float64(result)
        if dtype == "int32" and np.abs(total).max() >= 2**31:
            raise OverflowError("a sum over the image passes int32. Cast the map to float first.")
        return upload(total.reshape(self.spec.shape), dtype)

    def magnitude(self, upstream: jt.Var) -> float:
        if self.op.kind != "mean":
            return super().magnitude(upstream)
        counts = self._figures()[0] * self._groups.shape[1]
        return super().magnitude(upstream) / float(counts.min(where=counts > 0, initial=math.inf))

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        given = self.running, self._groups, upstream, loss_scale, self.wide
        shared = getattr(self.op, "ties", "") == "share"
        return _seed(upstream, running_statistics.seed(self.op.kind, *given, shared))


class Bins(Statistic):
    """A pool with few windows. A window that a mask leaves empty gives 0."""

    def _entries(self) -> int:
        return math.prod(self.spec.shape)

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        seed = super().seed(upstream, loss_scale)
        if uses_gpu_memory():
            return seed
        some = download(upstream).reshape(self.spec.shape).any((0, 1))

        def reaches(cell: Region) -> bool:
            axes = zip(cell, self.op.kernel, self.op.stride, strict=True)
            met = (slice(max((a - k) // n + 1, 0), (b - 1) // n + 1) for (a, b), k, n in axes)
            return bool(some[tuple(met)].any())

        return seed._replace(reaches=reaches)


class Extreme(Statistic):
    """The maximum or minimum of whole planes. On a CPU, only cells that hold one are seeded."""

    def start(self, selected: bool, group: ProcessGroup) -> None:
        super().start(selected, group)
        self._before = np.zeros((self._entries(), 2))
        #: For each cell that ever held a running extreme: in which planes, and the values.
        self._leads: dict[Region, tuple[NDArray[Any], NDArray[Any]]] = {}

    def cell_added(self, cell: Region) -> None:
        if uses_gpu_memory():
            return
        now = as_float64(self.running).reshape(-1, 3)[:, :2]
        values, (low, high) = now[:, 1] * self.op.sign, ops.bounds_of(self.source.op)
        shut = (values <= low) | (values >= high)  # a clamp passes no gradient on at its bounds
        if (leads := np.flatnonzero((now != self._before).any(1) & ~shut)).size:
            self._leads[cell] = leads, now[leads, 1]
        self._before = now

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        seed = super().seed(upstream, loss_scale)
        if uses_gpu_memory():
            return seed
        peaks, grads = self._figures()[1].ravel(), download(seed.tables[1]).ravel()
        held = {
            cell
            for cell, (leads, own) in self._leads.items()
            if grads[leads[~(own < peaks[leads])]].any()
        }
        return seed._replace(reaches=held.__contains__)


class Moments(Statistic):
    def magnitude(self, upstream: jt.Var) -> float:
        (of_mean, of_variance), (count, _, squares) = np.abs(as_float64(upstream)), self._figures()
        return float(((of_mean + 8 * of_variance * np.sqrt(squares / count)) / count).max())


class SoftmaxPool(Statistic):
    def magnitude(self, upstream: jt.Var) -> float:
        weights = self._figures()[0]
        grads = as_float64(upstream).reshape(weights.shape) / weights
        return float(np.linalg.norm(grads, axis=1).max())


class Product(HostReducer):
    running: jt.Var

    def start(self, selected: bool, group: ProcessGroup) -> None:
        self.running = zeros(self.spec.shape, "float64")

    def merge_ranks(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        self.running = group.summed(self.running, self.spec.shape)

    def result(self) -> jt.Var:
        return narrow(self.running, self.spec.dtype).clone().sync(False, False)

    def magnitude(self, upstream: jt.Var) -> float:
        """Estimate the size of a term from the sum, as if the terms had random signs."""
        largest = float(np.abs(as_float64(self.running)).max())
        return super().magnitude(upstream) * largest / math.sqrt(math.prod(self.source.size))

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        grad = cast(upstream, self.wide)
        return _seed(upstream, [grad if loss_scale == 1 else grad * loss_scale])
