"""Reducers that are statistics of the whole image. Their parts are merged in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....ops.function import from_numpy
from ...ir import ops
from ...plan.regions import Region
from ..process_group import ProcessGroup
from .base import Cell, HostReducer, Seed, numbers

Array = NDArray[Any]


class Statistic(HostReducer):
    #: The measure of all cells so far.
    whole: Any = None

    def measure(self, measures: Sequence[Array], cell: Cell) -> Any:
        """The measure of one cell, from what its program saved."""
        raise NotImplementedError

    def join(self, first: Any, second: Any) -> Any:
        """The measure of two parts together."""
        raise NotImplementedError

    def gather(self, measures: Sequence[Array], cell: Cell) -> None:
        new = self.measure(measures, cell)
        self.whole = new if self.whole is None else self.join(self.whole, new)

    def share(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        self.whole = functools.reduce(self.join, filter(None, group.gather(self.whole)))

    def _result(self, values: Array) -> jt.Var:
        return from_numpy(values.reshape(self.spec.shape), self.spec.dtype)

    def _reduced(self, function: Any, per_plane: Array) -> Array:
        """Over the axes that the operation reduces besides the spatial ones."""
        reduced: Array = function(per_plane.reshape(self.op.lead), self.op.axes, keepdims=True)
        return reduced

    def _per_plane(self, reduced: Array) -> Array:
        kept = [1 if axis in self.op.axes else n for axis, n in enumerate(self.op.lead)]
        return np.broadcast_to(reduced.reshape(kept), self.op.lead).ravel()

    def _seed(self, upstream: jt.Var, *tables: Array, reaches: Any = None) -> Seed:
        some = bool(numbers(upstream).any())
        rows = [from_numpy(table.reshape(self.source.batch, -1), self.wide) for table in tables]
        return Seed(reaches or (lambda _: some), rows)


class _Total(Statistic):
    """A measure is sums, and the number of positions in them."""

    def measure(self, measures: Sequence[Array], cell: Cell) -> Any:
        return measures[0].copy(), cell.count

    def join(self, first: Any, second: Any) -> Any:
        return first[0] + second[0], first[1] + second[1]


class Sum(_Total):
    """Or the mean of the positions that are gathered."""

    @property
    def _factor(self) -> float:
        count = self.whole[1] * math.prod(self.op.lead[axis] for axis in self.op.axes)
        return 1 / count if isinstance(self.op, ops.Mean) else 1

    def result(self) -> jt.Var:
        total = self._reduced(np.sum, self.whole[0]) * self._factor
        if self.spec.dtype == "int32" and np.abs(total).max() >= 2**31:
            raise OverflowError("a sum over the image passes int32. Cast the map to float first.")
        return self._result(total)

    def magnitude(self, upstream: jt.Var) -> float:
        return super().magnitude(upstream) * self._factor

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        """The tables are the slope, level and centre of `(x - centre) * slope + level`."""
        level = self._per_plane(numbers(upstream)) * (self._factor * loss_scale)
        return self._seed(upstream, np.zeros_like(level), level, np.zeros_like(level))


class _Peak(NamedTuple):
    """Each plane's largest value, and the number of positions that share its gradient."""

    largest: Array
    ties: Any = 1


class Extreme(Statistic):
    """The maximum or the minimum. Only the cells that reach it are differentiated."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._sign = -1 if isinstance(self.op, ops.Min) else 1
        #: For each cell that was ever in the lead: those planes, and its values there.
        self._leads: dict[Region, tuple[Array, Array]] = {}

    def measure(self, measures: Sequence[Array], cell: Cell) -> Any:
        return _Peak(*(part.copy() for part in measures))

    def join(self, first: Any, second: Any) -> Any:
        return _Peak(np.maximum(first.largest, second.largest))

    def gather(self, measures: Sequence[Array], cell: Cell) -> None:
        super().gather(measures, cell)
        values, (low, high) = measures[0] * self._sign, ops.bounds_of(self.source.op)
        shut = (values <= low) | (values >= high)  # a clamp passes no gradient on at its bounds
        if (leads := np.flatnonzero(~(measures[0] < self.whole.largest) & ~shut)).size:
            self._leads[cell.region] = leads, values.ravel()[leads]

    @property
    def _extreme(self) -> Array:
        return self._reduced(np.max, self.whole.largest) * self._sign

    def result(self) -> jt.Var:
        return self._result(self._extreme)

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        """The tables are the slope, an unused level, and the centre of `(x == centre) * slope`."""
        extreme, grad = self._per_plane(self._extreme), self._per_plane(numbers(upstream))
        reached = {
            cell
            for cell, (leads, values) in self._leads.items()
            if ((grad[leads] != 0) & ((values == extreme[leads]) | np.isnan(values))).any()
        }
        slope = grad * loss_scale / np.ravel(np.maximum(self.whole.ties, 1))
        return self._seed(upstream, slope, slope, extreme, reaches=reached.__contains__)


class SharedMax(Extreme):
    def join(self, first: Any, second: Any) -> Any:
        top = np.maximum(first.largest, second.largest)
        return _Peak(top, sum(part.ties * (part.largest == top) for part in (first, second)))


class Product(_Total):
    def result(self) -> jt.Var:
        return self._result(self.whole[0])

    def magnitude(self, upstream: jt.Var) -> float:
        """A term is no larger than it would be if the terms had random signs."""
        sums, count = self.whole
        return super().magnitude(upstream) * float(np.abs(sums).max()) / math.sqrt(count)

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        grad = numbers(upstream).reshape(self.whole[0].shape) * loss_scale
        some = bool(grad.any())
        return Seed(lambda _: some, [from_numpy(grad, self.wide)])


class _Spread(NamedTuple):
    positions: int
    mean: Array
    #: The sum of squared differences from the mean.
    squares: Array


class Moments(Statistic):
    def measure(self, measures: Sequence[Array], cell: Cell) -> Any:
        return _Spread(count := cell.count, measures[0] / count, measures[1].copy())

    def join(self, first: Any, second: Any) -> Any:
        """As Chan, Golub and LeVeque do."""
        count = first.positions + second.positions
        gap, share = second.mean - first.mean, second.positions / count
        squares = first.squares + second.squares + gap**2 * (first.positions * share)
        return _Spread(count, first.mean + gap * share, squares)

    def result(self) -> jt.Var:
        count, mean, squares = self.whole
        return self._result(np.stack([mean, squares / count]))

    def magnitude(self, upstream: jt.Var) -> float:
        (of_mean, of_variance), (count, _, squares) = np.abs(numbers(upstream)), self.whole
        return float((of_mean + 8 * of_variance * np.sqrt(squares / count)).max() / count)

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        of_mean, of_variance = numbers(upstream) * (loss_scale / self.whole.positions)
        centre, slope = self.whole.mean.astype(self.wide), 2 * of_variance
        return self._seed(upstream, slope, of_mean + slope * (centre - self.whole.mean), centre)


class _Softmax(NamedTuple):
    """Sums of weights and of weighted values, relative to the largest score."""

    largest: Array
    weights: Array
    weighted: Array


class SoftmaxPool(Statistic):
    def measure(self, measures: Sequence[Array], cell: Cell) -> Any:
        largest, *sums = measures
        # A cell whose scores are all -inf adds nothing.
        return _Softmax(largest.copy(), *(np.where(largest == -math.inf, 0, own) for own in sums))

    def join(self, first: Any, second: Any) -> Any:
        top = np.maximum(first.largest, second.largest)
        floor = np.where(top == -math.inf, 0, top)
        old, new = np.exp(first.largest - floor), np.exp(second.largest - floor)
        return _Softmax(
            top, *(a * old + b * new for a, b in zip(first[1:], second[1:], strict=True))
        )

    def result(self) -> jt.Var:
        return self._result(self.whole.weighted / self.whole.weights)

    def magnitude(self, upstream: jt.Var) -> float:
        return float(np.linalg.norm(numbers(upstream) / self.whole.weights, axis=1).max())

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        largest, weights, weighted = self.whole
        grad = numbers(upstream) * loss_scale / weights
        overlap = (grad * weighted / weights).sum(1, keepdims=True)
        return self._seed(upstream, np.hstack([largest, overlap, grad]))
