"""Reducers that are sums over the whole image. Their values never leave the device.

The host looks at them only for other ranks, for an integer result, and for a loss scale.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....kernels import statistics
from ....kernels.copy import narrow
from ....kernels.memory import download, on_card, upload, zeros
from ....ops.function import cast
from ...plan.regions import Region
from ..process_group import ProcessGroup
from .base import HostReducer, Seed, numbers


def _seed(upstream: jt.Var, tables: list[jt.Var]) -> Seed:
    """A card is not asked whether the gradient is zero, as the host would wait for the answer."""
    some = on_card() or bool(download(upstream).any())
    return Seed(lambda _: some, tables)


class Statistic(HostReducer):
    running: jt.Var

    def start(self, selected: bool, group: ProcessGroup) -> None:
        self.running = zeros((self.source.batch, self.source.channels, 3), "float64")
        self._groups = upload(self._plane_groups(), "int32")

    def _plane_groups(self) -> NDArray[Any]:
        return np.arange(self.source.planes)[:, None]

    def _figures(self) -> NDArray[np.float64]:
        """The weights, values and extras."""
        return np.moveaxis(numbers(self.running), -1, 0)

    def share(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        shares = group.gather(numbers(self.running))
        self.start(True, group)
        for share in shares:
            statistics.join(self.op.kind, [upload(share, "float64")], 0, self.running)

    def result(self) -> jt.Var:
        values = statistics.result(self.op.kind, self.running, self._groups, self.spec.dtype)
        return values.reshape(list(self.spec.shape)).sync(False, False)

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        given = self.running, self._groups, upstream, loss_scale
        return _seed(upstream, statistics.seed(self.op.kind, *given, self.wide))


class Sum(Statistic):
    """Or the mean of the positions that are gathered."""

    def _plane_groups(self) -> NDArray[Any]:
        planes, axes = np.arange(self.source.planes).reshape(self.op.lead), self.op.axes
        terms = math.prod(self.op.lead[axis] for axis in axes)
        return np.moveaxis(planes, axes, range(-len(axes), 0)).reshape(-1, terms)

    def result(self) -> jt.Var:
        if self.spec.dtype in ("float32", "float64"):
            return super().result()
        total = numbers(statistics.result(self.op.kind, self.running, self._groups, "float64"))
        if self.spec.dtype == "int32" and np.abs(total).max() >= 2**31:
            raise OverflowError("a sum over the image passes int32. Cast the map to float first.")
        return upload(total.reshape(self.spec.shape), self.spec.dtype)

    def magnitude(self, upstream: jt.Var) -> float:
        count = float(self._figures()[0].max()) * self._groups.shape[1]
        return float(super().magnitude(upstream) / (count if self.op.kind == "mean" else 1))


class Moments(Statistic):
    def magnitude(self, upstream: jt.Var) -> float:
        (of_mean, of_variance), (count, _, squares) = np.abs(numbers(upstream)), self._figures()
        return float(((of_mean + 8 * of_variance * np.sqrt(squares / count)) / count).max())


class SoftmaxPool(Statistic):
    def magnitude(self, upstream: jt.Var) -> float:
        weights = self._figures()[0]
        grads = numbers(upstream).reshape(weights.shape) / weights
        return float(np.linalg.norm(grads, axis=1).max())


class Product(HostReducer):
    running: jt.Var

    def start(self, selected: bool, group: ProcessGroup) -> None:
        self.running = zeros(self.spec.shape, "float64")

    def share(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        self.running = group.summed(self.running, self.spec.shape)

    def result(self) -> jt.Var:
        return narrow(self.running, self.spec.dtype).clone().sync(False, False)

    def magnitude(self, upstream: jt.Var) -> float:
        """A term is no larger than it would be if the terms had random signs."""
        largest = float(np.abs(numbers(self.running)).max())
        return super().magnitude(upstream) * largest / math.sqrt(math.prod(self.source.size))

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        grad = cast(upstream, self.wide)
        return _seed(upstream, [grad if loss_scale == 1 else grad * loss_scale])
