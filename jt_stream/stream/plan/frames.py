"""Frames: the dense buffers in which tiles hold the maps that cuDNN reads and writes.

A cell is a box within its margins, and cuDNN copies any map that is not dense. So cuDNN is called
on a *window* of whole buffer rows, starting wherever the cell needs. What it computes beyond the
cell is wrong, and is overwritten by seams or zeros. A map's *frame*, the region that its buffer
covers, must therefore meet three conditions:

- Along the inner axes, the frames of a family have one length, times each map's scale.
- A window's rows may run on into the next row, so there is one spare row at each end.
- A frame is zero outside the held region, which serves as the padding after the map.

cuDNN takes milliseconds to plan each new shape, so lengths are rounded up to a few `LEVELS`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import ops
from ..ir.library_calls import Families, links_of
from ..ir.tables import Array
from .grid import Grid
from .regions import Boxes, is_filled
from .stages import Stage

#: The lengths that frames may have, as fractions of the greatest length in any tile.
LEVELS = np.array([1, 2, 4, *range(8, 65, 8)]) / 64


def _rounded(lengths: Array, greatest: Array) -> Array:
    """Round each row of `lengths` up to the `LEVELS` of that row's `greatest`."""
    levels = np.ceil(greatest[:, None] * LEVELS).astype(np.int64)
    reached = levels[:, None, :] >= lengths[..., None]
    assert reached[..., -1].all()
    return np.take_along_axis(levels, reached.argmax(-1), 1)


class _Axis:
    """The frames along one axis. Spans are arrays of the shape (stages or calls, tiles, 2)."""

    def __init__(
        self, stages: Sequence[Stage], calls: Array, families: Families, axis: int
    ) -> None:
        own: list[Any] = [stages[index].op for index in calls]
        self._calls, self._sources = calls, np.array([stages[i].inputs[0] for i in calls])
        self._is_transposed = np.array([[isinstance(op, ops.TransposedConvolution)] for op in own])
        windows = np.array([op.window for op in own]).T[axis]
        kernel, self._stride, dilation, self._pad = windows[..., None]
        self._extent = (kernel - 1) * dilation + 1
        self._size = np.array([[stages[index].size[axis]] for index in self._sources])
        #: Each map that a call reads or writes, the call's number, and the map's scale in it.
        uses = [
            (index, number, stride[axis] if index == fine else 1)
            for number, call in enumerate(calls)
            for fine, coarse, stride in links_of(call, stages[call])
            for index in (fine, coarse)
        ]
        self._used, self._users, self._use_scales = np.array(uses).T
        self._members = np.array(sorted(families.members))
        self._family, self._scales = np.zeros((2, len(stages)), np.int64)
        #: For each family: whether this is its outermost axis with more than one position.
        outer = []
        for number, members in enumerate(families):
            scales = [families.scales[index][axis] for index in members]
            common = math.lcm(*(scale.denominator for scale in scales))
            whole = np.array([int(scale * common) for scale in scales])
            self._family[members], self._scales[members] = number, whole // np.gcd.reduce(whole)
            longest = np.max([stages[index].size for index in members], 0)
            by_axis = zip(*map(families.scales.get, members), strict=True)
            strided = [len(set(own)) > 1 for own in by_axis]
            outer.append(axis == np.argmax((longest > 1) | strided))
        self._count = len(outer)
        self.is_outer = np.zeros(len(stages), bool)
        self.is_outer[self._members] = np.array(outer)[self._family[self._members]]
        self._coarse = np.where(self._is_transposed[:, 0], self._sources, calls)
        self._greatest: tuple[Array, Array] | None = None

    def _wanted(self, cells: Array, held: Array) -> tuple[Array, Array]:
        """Return the start and stop that each call's window needs on its coarse side, or zeros."""
        step, pad, extent, transposed = self._stride, self._pad, self._extent, self._is_transposed
        start, stop = np.moveaxis(cells[self._calls], -1, 0)
        first = np.where(transposed, (start + pad - extent) // step + 1, start * step - pad).clip(0)
        end = np.where(transposed, (stop - 1 + pad) // step + 1, (stop - 1) * step - pad + extent)
        last = np.minimum(end, self._size)
        # The padding after the map must lie in the input's frame, or else beyond the window.
        pads = (end > self._size) & ~self.is_outer[self._calls, None]
        lowest = np.where(pads, held[self._sources, :, 0], first)
        fine = np.where(transposed, start, lowest), np.where(transposed, stop, last)
        coarse = np.where(transposed, lowest, start), np.where(transposed, last, stop)
        works = (start < stop) & (first < last)
        ends = np.minimum(coarse[0], fine[0] // step), np.maximum(coarse[1], -(-fine[1] // step))
        return ends[0] * works, ends[1] * works

    def of(self, cells: Array, held: Array) -> tuple[Array, Array]:
        """Return the frames, without their spare rows, and each call's window on its coarse side.

        The first call must be given all tiles, because it sets the greatest lengths.
        """
        (start, stop), members = self._wanted(cells, held), self._members
        family, scales = self._family, self._scales[:, None]
        units = np.zeros((self._count, held.shape[1]), np.int64)
        np.maximum.at(units, family[members], -(-np.diff(held[members])[..., 0] // scales[members]))
        np.maximum.at(units, family[self._calls], -(-(stop - start) // scales[self._coarse]))
        self._greatest = self._greatest or (units.max(1), (stop - start).max(1))
        lengths = _rounded(units, self._greatest[0])[family] * scales
        own = _rounded(stop - start, self._greatest[1])
        own = np.where(self.is_outer[self._calls, None], own, lengths[self._coarse])
        own *= start < stop
        windows, frames = np.stack([start, start + own], -1), held.copy()
        inner = members[~self.is_outer[members]]
        frames[inner, :, 1] = held[inner, :, 0] + lengths[inner]
        used, spans = self._used, self._spans(held, windows)
        outer = self.is_outer[used]
        np.minimum.at(frames[..., 0], used[outer], spans[outer, :, 0])
        np.maximum.at(frames[..., 1], used[outer], spans[outer, :, 1])
        return frames, windows

    def _spans(self, held: Array, windows: Array) -> Array:
        """Return, for each use of a map, the call's window in it, or else the held span."""
        spans = windows[self._users] * self._use_scales[:, None, None]
        return np.where(spans[..., :1] < spans[..., 1:], spans, held[self._used])

    def shifted(self, held: Array, windows: Array) -> Array:
        """Return the maps in which the rows of some window do not start where the frame's do."""
        differs = (self._spans(held, windows)[..., 0] != held[self._used, :, 0]).any(1)
        return self._used[differs & ~self.is_outer[self._used]]


class Frames:
    """The frames of all stages. A map that cuDNN does not touch has its held region as its frame.

    With `selected`, the bounds in `lengths` also hold for the smaller regions of a `Selection`.
    """

    def __init__(self, stages: Sequence[Stage], grid: Grid, selected: bool) -> None:
        self.calls = np.flatnonzero([ops.by_library(stage.op) for stage in stages])
        #: For each axis, a bound on the length of each stage's frame in each tile.
        self.lengths = [axis.lengths()[2] for axis in grid.axes]
        if not self.calls.size:
            return
        families = Families()
        for index in self.calls.tolist():
            for link in links_of(index, stages[index]):
                families.join(*link)
        self._axes = [_Axis(stages, self.calls, families, axis) for axis in range(len(grid.axes))]
        self._spare = np.zeros(len(stages), np.int64)
        self._spare[list(families.members)] = selected
        for number, (own, axis) in enumerate(zip(self._axes, grid.axes, strict=True)):
            frames, windows = own.of(axis.cells, axis.held)
            self.lengths[number] = np.diff(frames)[..., 0]
            self._spare[own.shifted(axis.held, windows)] = 1
        strides = np.array([stages[index].op.window.stride for index in self.calls])
        for own, lengths, stride in zip(self._axes, self.lengths, strides.max(0), strict=True):
            # A part of a window may be rounded up by one level past the whole's end.
            level = (lengths.max(1) // 8 + stride) * selected
            lengths += (own.is_outer * (2 * self._spare + level))[:, None]

    def of(self, cells: Boxes, held: Boxes) -> tuple[Boxes, Boxes]:
        """Return every stage's frame in one tile, and its cuDNN window on the coarse side."""
        windows = np.zeros_like(held)
        if not self.calls.size:
            return held, windows
        frames, filled = held.copy(), is_filled(held)[:, None, None]
        cells, held = cells * is_filled(cells)[:, None, None], held * filled
        for axis, own in enumerate(self._axes):
            spans, calls = own.of(cells[:, None, axis], held[:, None, axis])
            frames[:, axis] = spans[:, 0] + (own.is_outer * self._spare)[:, None] * [-1, 1]
            windows[self.calls, axis] = calls[:, 0]
        return frames * filled, windows * is_filled(windows)[:, None, None]
