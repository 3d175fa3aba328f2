"""The dense buffers in which tiles hold the maps that cuDNN reads and writes.

A cell is a box within its margins, and cuDNN copies any map that is not dense. So it is called on a
*window*: whole rows of each buffer, from wherever the cell needs them to start. What it computes
beyond the cell is wrong, and is overwritten by seams or zeros. That asks three things of a map's
*frame*, which is the region that its buffer stands for:

- Along the inner axes, the frames of a family are one length, times each map's scale.
- A window's rows may run on into the next row, so there is one spare row at each end.
- All that a frame has outside the held region is zero, and serves as the padding after the map.

Planning a shape takes cuDNN milliseconds, so lengths are rounded up to a few `LEVELS`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ir import ops
from ..ir.library_calls import Families, links_of
from .grid import Grid
from .regions import Boxes, is_filled
from .stages import Stage

Array = NDArray[Any]
#: As shares of the greatest length in any tile.
LEVELS = np.array([1, 2, 4, *range(8, 65, 8)]) / 64


def _rounded(lengths: Array, greatest: Array) -> Array:
    """Each row of lengths at the levels of its own greatest."""
    levels = np.ceil(greatest[:, None] * LEVELS).astype(np.int64)
    reached = levels[:, None, :] >= lengths[..., None]
    assert reached[..., -1].all()
    return np.take_along_axis(levels, reached.argmax(-1), 1)


class _Axis:
    """Frames along one axis. Spans are arrays of (stage or call, tile, start and stop)."""

    def __init__(
        self, stages: Sequence[Stage], calls: Array, families: Families, axis: int
    ) -> None:
        own: list[Any] = [stages[index].op for index in calls]
        self._calls, self._sources = calls, np.array([stages[i].inputs[0] for i in calls])
        self._spreads = np.array([[isinstance(op, ops.TransposedConvolution)] for op in own])
        kernel, self._stride, dilation, self._pad = np.array([op.window for op in own]).T[axis][
            ..., None
        ]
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
        #: By family: whether this is its outermost axis whose frames have more than one position.
        outer = []
        for number, members in enumerate(families):
            scales = [families.scales[index][axis] for index in members]
            common = math.lcm(*(scale.denominator for scale in scales))
            whole = np.array([int(scale * common) for scale in scales])
            self._family[members], self._scales[members] = number, whole // np.gcd.reduce(whole)
            longest = np.max([stages[index].size for index in members], 0)
            strided = [
                len(set(own)) > 1 for own in zip(*map(families.scales.get, members), strict=True)
            ]
            outer.append(axis == np.argmax((longest > 1) | strided))
        self._count = len(outer)
        self.is_outer = np.zeros(len(stages), bool)
        self.is_outer[self._members] = np.array(outer)[self._family[self._members]]
        self._coarse = np.where(self._spreads[:, 0], self._sources, calls)
        self._greatest: tuple[Array, Array] | None = None

    def _wanted(self, cells: Array, held: Array) -> tuple[Array, Array]:
        """Where each call's window must start and stop on its coarse side. Both are 0 for none."""
        step, pad, extent, spreads = self._stride, self._pad, self._extent, self._spreads
        start, stop = np.moveaxis(cells[self._calls], -1, 0)
        first = np.where(spreads, (start + pad - extent) // step + 1, start * step - pad).clip(0)
        end = np.where(spreads, (stop - 1 + pad) // step + 1, (stop - 1) * step - pad + extent)
        last = np.minimum(end, self._size)
        # So that the padding after the map is in the input's frame, or else beyond the window.
        pads = (end > self._size) & ~self.is_outer[self._calls, None]
        lowest = np.where(pads, held[self._sources, :, 0], first)
        fine = np.where(spreads, start, lowest), np.where(spreads, stop, last)
        coarse = np.where(spreads, lowest, start), np.where(spreads, last, stop)
        works = (start < stop) & (first < last)
        ends = np.minimum(coarse[0], fine[0] // step), np.maximum(coarse[1], -(-fine[1] // step))
        return ends[0] * works, ends[1] * works

    def of(self, cells: Array, held: Array) -> tuple[Array, Array]:
        """The frames, without their spare rows, and each call's window on its coarse side.

        The first call must have all tiles, which sets the greatest lengths.
        """
        (start, stop), members = self._wanted(cells, held), self._members
        family, scales = self._family, self._scales[:, None]
        units = np.zeros((self._count, held.shape[1]), np.int64)
        np.maximum.at(units, family[members], -(-np.diff(held[members])[..., 0] // scales[members]))
        np.maximum.at(units, family[self._calls], -(-(stop - start) // scales[self._coarse]))
        self._greatest = self._greatest or (units.max(1), (stop - start).max(1))
        lengths = _rounded(units, self._greatest[0])[family] * scales
        own = _rounded(stop - start, self._greatest[1])
        own = np.where(self.is_outer[self._calls, None], own, lengths[self._coarse]) * (
            start < stop
        )
        windows, frames = np.stack([start, start + own], -1), held.copy()
        inner = members[~self.is_outer[members]]
        frames[inner, :, 1] = held[inner, :, 0] + lengths[inner]
        used, spans = self._used, self._spans(held, windows)
        outer = self.is_outer[used]
        np.minimum.at(frames[..., 0], used[outer], spans[outer, :, 0])
        np.maximum.at(frames[..., 1], used[outer], spans[outer, :, 1])
        return frames, windows

    def _spans(self, held: Array, windows: Array) -> Array:
        """For each use of a map, the call's window in it, or without one, what is held."""
        spans = windows[self._users] * self._use_scales[:, None, None]
        return np.where(spans[..., :1] < spans[..., 1:], spans, held[self._used])

    def shifted(self, held: Array, windows: Array) -> Array:
        """The maps in which some window's rows do not start where the frame's do."""
        differs = (self._spans(held, windows)[..., 0] != held[self._used, :, 0]).any(1)
        return self._used[differs & ~self.is_outer[self._used]]


class Frames:
    """A map that no call of cuDNN reads or writes has the held region as its frame.

    If tiles may be `selected`, the bounds also hold for any part of their regions.
    """

    def __init__(self, stages: Sequence[Stage], grid: Grid, selected: bool) -> None:
        self.calls = np.array(
            [i for i, stage in enumerate(stages) if ops.by_library(stage.op)], int
        )
        #: For each axis, the most that each stage's frame takes in each tile.
        self.lengths = [axis.lengths()[2] for axis in grid.axes]
        if not self.calls.size:
            return
        families = Families()
        for link in (
            own for index in self.calls.tolist() for own in links_of(index, stages[index])
        ):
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
        """Every stage's frame in one tile, and its call's window on the coarse side, if any."""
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
