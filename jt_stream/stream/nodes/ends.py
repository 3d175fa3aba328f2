"""Nodes that make no map for other nodes: outputs, and statistics of the whole image.

An end takes in its cells one by one and has a result when its phase is over. Statistics are merged
across tiles in float64, on the host.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...kernels import planes
from ...kernels.copy import convert
from ...kernels.launch import FLOATS
from ...kernels.operands import Sink, View
from ...ops.function import cast, from_numpy
from ..geometry import Region, Span
from ..piece import Piece
from .base import Node, Sinks, State, pass_on, write_grad

Array = NDArray[np.float64]


class End(Node):
    def gather(self, state: State, cells: Sequence[Piece]) -> None:
        """Take in one cell of each input, in `state.memo`."""
        raise NotImplementedError

    def result(self, state: State) -> tuple[Any, Any]:
        """The result, and what the backward pass needs to know of the forward pass."""
        raise NotImplementedError

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        """About the largest gradient that `scatter` will write, before any gain."""
        raise NotImplementedError

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        """What `scatter` needs, in the compute dtype, for the gradient `upstream * gain`."""
        raise NotImplementedError

    def scatter(self, prepared: Any, inputs: Sequence[Piece], cell: Region, sinks: Sinks) -> None:
        """Write the gradient of one cell of each input."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Output(End):
    """Assembles an NCHW map."""

    shape: tuple[int, ...]

    @property
    def _whole(self) -> Region:
        return Region(Span(0, self.shape[2]), Span(0, self.shape[3]))

    def gather(self, state: State, cells: Sequence[Piece]) -> None:
        (x,) = cells
        state.memo = state.memo or x.like(self._whole, FLOATS[x.view.dtype][1])
        convert(x.view, Sink(state.memo.crop(x.region).view))

    def result(self, state: State) -> tuple[Any, Any]:
        return state.memo.view.var, None

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        return float(upstream.abs().max().item())

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        return Piece(View.of(cast(upstream, dtype)), self._whole), gain

    def scatter(self, prepared: Any, inputs: Sequence[Piece], cell: Region, sinks: Sinks) -> None:
        upstream, gain = prepared
        pass_on(upstream.crop(cell).cast(inputs[0].view.dtype, gain), inputs[0], sinks(0))


@dataclass(frozen=True, eq=False)
class Written(End):
    """Writes a map into the user's array, which is viewed with its rows and columns last."""

    array: NDArray[Any]

    def gather(self, state: State, cells: Sequence[Piece]) -> None:
        (x,) = cells
        wide = x.like(dtype=FLOATS[x.view.dtype][1])
        convert(x.view, Sink(wide.view))
        part = self.array[..., slice(*x.region.rows), slice(*x.region.columns)]
        part[...] = wide.view.var.numpy().reshape(part.shape)

    def result(self, state: State) -> tuple[Any, Any]:
        return None, None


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


class Statistic(End):
    def scatter(self, prepared: Any, inputs: Sequence[Piece], cell: Region, sinks: Sinks) -> None:
        slope, level, centre, matches = prepared
        x = inputs[0].crop(cell).view
        write_grad(
            inputs[0], cell, sinks(0), lambda to: planes.apply(x, slope, level, centre, to, matches)
        )


def _numbers(var: jt.Var) -> Array:
    numbers: Array = var.numpy().astype(np.float64)
    return numbers


@dataclass(frozen=True, eq=False)
class Sum(Statistic):
    """Times `factor`, which makes it a mean."""

    form: Form
    factor: float

    def gather(self, state: State, cells: Sequence[Piece]) -> None:
        sums = planes.sums(cells[0].view)[0].numpy()
        state.memo = sums if state.memo is None else state.memo + sums

    def result(self, state: State) -> tuple[Any, Any]:
        total = self.form.reduce(np.sum, state.memo) * self.factor
        if self.form.dtype == "int32" and np.abs(total).max() >= 2**31:
            raise OverflowError("a sum over the image passes int32. Cast the map to float first.")
        return from_numpy(total.reshape(self.form.shape), self.form.dtype), None

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        return float(np.abs(_numbers(upstream)).max() * self.factor)

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        level = self.form.spread(_numbers(upstream)) * (self.factor * gain)
        return _Line(from_numpy(np.zeros_like(level), dtype), from_numpy(level, dtype))


@dataclass(frozen=True, eq=False)
class Extreme(Statistic):
    """The maximum, or with `sign` -1 the minimum. As in Jittor, all ties get the gradient."""

    form: Form
    sign: int

    def gather(self, state: State, cells: Sequence[Piece]) -> None:
        largest = planes.largest(cells[0].view, self.sign).numpy()
        state.memo = largest if state.memo is None else np.maximum(state.memo, largest)

    def result(self, state: State) -> tuple[Any, Any]:
        extreme = self.form.reduce(np.max, state.memo) * self.sign
        return from_numpy(extreme.reshape(self.form.shape), self.form.dtype), extreme

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        return float(np.abs(_numbers(upstream)).max())

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        slope, extreme = self.form.spread(_numbers(upstream)) * gain, self.form.spread(found)
        return _Line(from_numpy(slope, dtype), None, from_numpy(extreme, dtype), matches=True)


class SharedMax(Extreme):
    """The maximum of each plane, whose ties share its gradient."""

    def gather(self, state: State, cells: Sequence[Piece]) -> None:
        largest, ties = jt.fetch_sync(planes.largest_and_ties(cells[0].view))
        before, earlier = state.memo or (largest, 0)
        top = np.maximum(before, largest)
        state.memo = top, earlier * (before == top) + ties * (largest == top)

    def result(self, state: State) -> tuple[Any, Any]:
        return from_numpy(state.memo[0], self.form.dtype), state.memo

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        slope = _numbers(upstream) * gain / np.maximum(found[1], 1)
        return _Line(from_numpy(slope, dtype), None, from_numpy(found[0], dtype), matches=True)


@dataclass
class _Spread:
    """Count, mean and sum of squared differences, merged as Chan, Golub and LeVeque do."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0

    def add(self, count: int, mean: Array, squares: Array) -> None:
        gap, share = mean - self.mean, count / (self.count + count)
        self.squares = self.squares + squares + gap**2 * (self.count * share)
        self.mean, self.count = self.mean + gap * share, self.count + count


class Moments(Statistic):
    """The mean and the variance of each plane, as float64 of shape (2, N, C)."""

    def gather(self, state: State, cells: Sequence[Piece]) -> None:
        sums, squares = jt.fetch_sync(planes.sums(cells[0].view, squares=True))
        state.memo, count = state.memo or _Spread(), cells[0].region.area
        state.memo.add(count, sums / count, squares)

    def result(self, state: State) -> tuple[Any, Any]:
        spread = state.memo
        return from_numpy(np.stack([spread.mean, spread.squares / spread.count]), "float64"), spread

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        of_mean, of_variance = np.abs(_numbers(upstream))
        deviation = np.sqrt(found.squares / found.count)
        return float((of_mean + 8 * of_variance * deviation).max() / found.count)

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        of_mean, of_variance = _numbers(upstream) * (gain / found.count)
        centre, slope = found.mean.astype(dtype), 2 * of_variance
        level = of_mean + slope * (centre - found.mean)
        return _Line(*(from_numpy(part, dtype) for part in (slope, level, centre)))


@dataclass
class _Softmax:
    """Sums of weights and of weighted values, relative to the largest score so far."""

    largest: Any = -math.inf
    weights: Any = 0.0
    weighted: Any = 0.0

    def add(self, largest: Array, weights: Array, weighted: Array) -> None:
        top = np.maximum(self.largest, largest)
        floor = np.where(top == -math.inf, 0, top)  # a tile whose scores are all -inf adds nothing
        old, new = np.exp(self.largest - floor), np.exp(largest - floor)
        self.weights = self.weights * old + np.where(new == 0, 0, weights) * new
        self.weighted = self.weighted * old + np.where(new == 0, 0, weighted) * new
        self.largest = top


@dataclass(frozen=True, eq=False)
class Attention(End):
    """The mean of the first input, (N, C), under the softmax of the second over all pixels."""

    dtype: str

    def gather(self, state: State, cells: Sequence[Piece]) -> None:
        state.memo = state.memo or _Softmax()
        state.memo.add(*jt.fetch_sync(planes.softmax_sums(cells[0].view, cells[1].view)))

    def result(self, state: State) -> tuple[Any, Any]:
        return from_numpy(state.memo.weighted / state.memo.weights, self.dtype), state.memo

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        return float(np.linalg.norm(_numbers(upstream) / found.weights, axis=1).max())

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        grad = _numbers(upstream) * gain / found.weights
        overlap = (grad * found.weighted / found.weights).sum(1, keepdims=True)
        return from_numpy(np.hstack([found.largest, overlap, grad]), dtype)

    def scatter(self, prepared: Any, inputs: Sequence[Piece], cell: Region, sinks: Sinks) -> None:
        x, scores = (piece.crop(cell).view for piece in inputs)
        for index, source in enumerate(inputs):
            write = functools.partial(planes.attention_grad, x, scores, prepared, bool(index))
            write_grad(source, cell, sinks(index), write)
