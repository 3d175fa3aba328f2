"""Ends that are statistics of the whole image. Their parts are merged in float64, on the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....kernels import planes
from ....kernels.operands import UNBOUNDED, View
from ....ops.function import from_numpy
from ...plan.axis_maps import Region
from ..lowering.base import Epilogues, State, write_grad
from ..process_group import ProcessGroup
from ..tile_buffer import TileBuffer
from .outputs import Kept, Reducer

Array = NDArray[np.float64]


class Form(NamedTuple):
    """How one number per plane becomes a result: planes have the shape `lead`, of which `axes` are
    reduced as well, and what is left takes `shape` and `dtype`."""

    lead: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str

    def reduce(self, function: Any, per_plane: Array) -> Array:
        reduced: Array = function(per_plane.reshape(self.lead), self.axes, keepdims=True)
        return reduced

    def spread(self, reduced: Array) -> Array:
        """One number per plane again."""
        kept = [1 if axis in self.axes else n for axis, n in enumerate(self.lead)]
        return np.broadcast_to(reduced.reshape(kept), self.lead).reshape(1, -1)


class _Line(NamedTuple):
    """A gradient of the form `(x - centre) * slope + level`, per plane."""

    slope: jt.Var
    level: jt.Var | None
    centre: jt.Var | None = None
    matches: bool = False


class Statistic(Reducer):
    def measure(self, cells: Sequence[View]) -> Any:
        """Of one cell of each input."""
        raise NotImplementedError

    def join(self, first: Any, second: Any) -> Any:
        """The measure of two parts together."""
        raise NotImplementedError

    def gather(self, state: State, cells: Sequence[TileBuffer], kept: Kept) -> None:
        new = self._measure_kept(cells, kept)
        state.memo = new if state.memo is None else self.join(state.memo, new)

    def _measure_kept(self, cells: Sequence[TileBuffer], kept: Kept) -> Any:
        return self.measure([(x if kept is None else x.compacted(kept)).view for x in cells])

    def share(
        self, state: State, group: ProcessGroup, owners: Iterable[tuple[Region, int]]
    ) -> None:
        state.memo = functools.reduce(self.join, filter(None, group.gather(state.memo)))

    def scatter(
        self, prepared: Any, inputs: Sequence[TileBuffer], cell: Region, epilogues: Epilogues
    ) -> None:
        slope, level, centre, matches = prepared
        x = inputs[0].crop(cell).view
        write_grad(
            inputs[0],
            cell,
            epilogues(0),
            lambda to: planes.apply(x, slope, level, centre, to, matches),
        )


def _numbers(var: jt.Var) -> Array:
    numbers: Array = var.numpy().astype(np.float64)
    return numbers


@dataclass(frozen=True, eq=False)
class Sum(Statistic):
    """Or the `mean` of the positions that are gathered."""

    form: Form
    mean: bool

    def measure(self, cells: Sequence[View]) -> Any:
        return planes.sums(cells[0])[0].numpy(), cells[0].height * cells[0].width

    def join(self, first: Any, second: Any) -> Any:
        return first[0] + second[0], first[1] + second[1]

    def result(self, state: State) -> tuple[Any, Any]:
        sums, count = state.memo
        factor = (
            1 / (count * math.prod(self.form.lead[axis] for axis in self.form.axes))
            if self.mean
            else 1
        )
        total = self.form.reduce(np.sum, sums) * factor
        if self.form.dtype == "int32" and np.abs(total).max() >= 2**31:
            raise OverflowError("a sum over the image passes int32. Cast the map to float first.")
        return from_numpy(total.reshape(self.form.shape), self.form.dtype), factor

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        return float(np.abs(_numbers(upstream)).max() * found)

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        level = self.form.spread(_numbers(upstream)) * (found * gain)
        return _Line(from_numpy(np.zeros_like(level), dtype), from_numpy(level, dtype))


class _Peak(NamedTuple):
    """Each plane's largest value, and the number of positions that share its gradient."""

    largest: Array
    ties: Any


@dataclass(frozen=True, eq=False)
class Extreme(Statistic):
    """The maximum, or with `sign` -1 the minimum. As in Jittor, all ties get the gradient.

    `gate` has the bounds of the clamp before it. A value at one of them passes no gradient on.
    """

    form: Form
    sign: int
    gate: tuple[float, float] = UNBOUNDED

    def measure(self, cells: Sequence[View]) -> Any:
        return _Peak(planes.largest(cells[0], self.sign).numpy(), 1)

    def join(self, first: Any, second: Any) -> Any:
        return _Peak(np.maximum(first.largest, second.largest), 1)

    def gather(self, state: State, cells: Sequence[TileBuffer], kept: Kept) -> None:
        new = self._measure_kept(cells, kept)
        state.memo = new if state.memo is None else self.join(state.memo, new)
        values = new.largest * self.sign
        shut = (values <= self.gate[0]) | (values >= self.gate[1])
        if (leads := np.flatnonzero(~(new.largest < state.memo.largest) & ~shut)).size:
            state.marks[cells[0].region] = leads, values.ravel()[leads]

    def result(self, state: State) -> tuple[Any, Any]:
        extreme = self.form.reduce(np.max, state.memo.largest) * self.sign
        found = self.form.spread(extreme), np.maximum(state.memo.ties, 1), state.marks
        return from_numpy(extreme.reshape(self.form.shape), self.form.dtype), found

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        return float(np.abs(_numbers(upstream)).max())

    def reach(self, found: Any, upstream: jt.Var) -> Callable[[Region], bool]:
        (extreme,), _, marks = found
        (wanted,) = self.form.spread(_numbers(upstream)) != 0
        return {
            cell
            for cell, (leads, values) in marks.items()
            if (wanted[leads] & ((values == extreme[leads]) | np.isnan(values))).any()
        }.__contains__

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        extreme, ties, _ = found
        slope = self.form.spread(_numbers(upstream)) * gain / np.ravel(ties)
        return _Line(from_numpy(slope, dtype), None, from_numpy(extreme, dtype), matches=True)


class SharedMax(Extreme):
    """The maximum of each plane, whose ties share its gradient."""

    def measure(self, cells: Sequence[View]) -> Any:
        return _Peak(*jt.fetch_sync(planes.largest_and_ties(cells[0])))

    def join(self, first: Any, second: Any) -> Any:
        top = np.maximum(first.largest, second.largest)
        return _Peak(top, sum(part.ties * (part.largest == top) for part in (first, second)))


class _Spread(NamedTuple):
    positions: int
    mean: Array
    #: The sum of squared differences from the mean.
    squares: Array


class Moments(Statistic):
    """The mean and the variance of each plane, as float64 of shape (2, N, C)."""

    def measure(self, cells: Sequence[View]) -> Any:
        sums, squares = jt.fetch_sync(planes.sums(cells[0], squares=True))
        count = cells[0].height * cells[0].width
        return _Spread(count, sums / count, squares)

    def join(self, first: Any, second: Any) -> Any:
        """As Chan, Golub and LeVeque do."""
        count = first.positions + second.positions
        gap, share = second.mean - first.mean, second.positions / count
        squares = first.squares + second.squares + gap**2 * (first.positions * share)
        return _Spread(count, first.mean + gap * share, squares)

    def result(self, state: State) -> tuple[Any, Any]:
        count, mean, squares = state.memo
        return from_numpy(np.stack([mean, squares / count]), "float64"), state.memo

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        of_mean, of_variance = np.abs(_numbers(upstream))
        deviation = np.sqrt(found.squares / found.positions)
        return float((of_mean + 8 * of_variance * deviation).max() / found.positions)

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        of_mean, of_variance = _numbers(upstream) * (gain / found.positions)
        centre, slope = found.mean.astype(dtype), 2 * of_variance
        level = of_mean + slope * (centre - found.mean)
        return _Line(*(from_numpy(part, dtype) for part in (slope, level, centre)))


class _Softmax(NamedTuple):
    """Sums of weights and of weighted values, relative to the largest score."""

    largest: Array
    weights: Array
    weighted: Array


@dataclass(frozen=True, eq=False)
class Attention(Statistic):
    """The mean of the first input, (N, C), under the softmax of the second over all pixels."""

    dtype: str

    def measure(self, cells: Sequence[View]) -> Any:
        largest, *sums = jt.fetch_sync(planes.softmax_sums(cells[0], cells[1]))
        # A cell whose scores are all -inf adds nothing.
        return _Softmax(largest, *(np.where(largest == -math.inf, 0, part) for part in sums))

    def join(self, first: Any, second: Any) -> Any:
        top = np.maximum(first.largest, second.largest)
        floor = np.where(top == -math.inf, 0, top)
        old, new = np.exp(first.largest - floor), np.exp(second.largest - floor)
        return _Softmax(
            top, *(a * old + b * new for a, b in zip(first[1:], second[1:], strict=True))
        )

    def result(self, state: State) -> tuple[Any, Any]:
        return from_numpy(state.memo.weighted / state.memo.weights, self.dtype), state.memo

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        return float(np.linalg.norm(_numbers(upstream) / found.weights, axis=1).max())

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        grad = _numbers(upstream) * gain / found.weights
        overlap = (grad * found.weighted / found.weights).sum(1, keepdims=True)
        return from_numpy(np.hstack([found.largest, overlap, grad]), dtype)

    def scatter(
        self, prepared: Any, inputs: Sequence[TileBuffer], cell: Region, epilogues: Epilogues
    ) -> None:
        x, scores = (piece.crop(cell).view for piece in inputs)
        for index, source in enumerate(inputs):
            write = functools.partial(planes.attention_grad, x, scores, prepared, bool(index))
            write_grad(source, cell, epilogues(index), write)
