"""Places each buffer of a tile program in the *arena*, the one block of memory that it works in.

Places are computed once for each phase and direction, from the largest regions that any tile has.
Buffers whose lifetimes do not overlap share memory.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...ir import ops
from ...ir.spec import ITEMSIZES
from ..frames import Frames
from ..grid import Grid, seam_part
from ..phases import Phase
from ..stages import Stage

#: Buffers start on a cache line, and the strips of a seam on a GPU's widest access.
ALIGNMENT, STRIP_ALIGNMENT = 64, 16
#: Extra scratch bytes in every step, for the few scalars that kernels write and nobody reads.
SPARE = 4 * ALIGNMENT


class Name(NamedTuple):
    """The name of a buffer or a number, such as ("gradient", stage) or ("constant", stage, 1)."""

    kind: str
    of: int
    part: int = 0

    def __repr__(self) -> str:
        return f"{self.kind} {self.of}" + (f".{self.part}" if self.part else "")


class Place(NamedTuple):
    offset: int
    size: int


class ArenaLayout(NamedTuple):
    places: tuple[tuple[Name, Place], ...]
    size: int


class Envelope(NamedTuple):
    """One stage's largest shapes in any tile, and its largest seam area along each axis."""

    cell: tuple[int, ...]
    held: tuple[int, ...]
    frame: tuple[int, ...]
    seams: tuple[int, ...]


class _Lifetime(NamedTuple):
    """A buffer that is in use from the step `first` to the step `last`."""

    name: Name
    size: int
    first: int
    last: int


def aligned(size: int, to: int = ALIGNMENT) -> int:
    return size + -size % to


def envelopes(grid: Grid, frames: Frames) -> list[Envelope]:
    found, axes = [], range(len(grid.axes))
    lengths = np.stack([axis.lengths().max(-1) for axis in grid.axes], -1).swapaxes(0, 1).tolist()
    sides = np.stack([own.max(-1) for own in frames.lengths], -1).tolist()
    for most, frame in zip(lengths, sides, strict=True):
        seams = (math.prod(most[seam_part(axis, along)][axis] for axis in axes) for along in axes)
        found.append(Envelope(tuple(most[0]), tuple(most[2]), tuple(frame), tuple(seams)))
    return found


def code_itemsize(op: ops.MaxPool) -> int:
    """Return the bytes of the code in which a max-pool records each window's argmax."""
    return 1 if math.prod(op.window.kernel) <= 256 else 4


class Arenas:
    """Lays out the arenas of a schedule. `wide` is the itemsize of the arithmetic dtype.

    A forward program has one step for each stage that its phase computes. A backward program takes
    those steps again, and then each once more in reverse. Loaded buffers live from the program's
    first step, and saved buffers until its last.
    """

    def __init__(self, stages: Sequence[Stage], sizes: Sequence[Envelope], wide: int) -> None:
        self._stages, self._sizes, self._wide = stages, sizes, wide

    def layout(self, phase: Phase, backward: bool, retained: Collection[int]) -> ArenaLayout:
        """Return the layout of a phase's forward or backward programs, without retained maps."""
        outside = {Name(kind, index) for index in retained for kind in ("map", "codes")}
        return _pack([own for own in self._lifetimes(phase, backward) if own.name not in outside])

    def _bytes(self, index: int, shape: Sequence[int], itemsize: int = 0) -> int:
        stage = self._stages[index]
        size = stage.stored_planes * (itemsize or ITEMSIZES[stage.dtype])
        return aligned(size * max(math.prod(shape), 1))

    def _held(self, index: int, itemsize: int = 0) -> int:
        return self._bytes(index, self._sizes[index].frame, itemsize)

    def _lifetimes(self, phase: Phase, backward: bool) -> Iterator[_Lifetime]:
        stages, end = self._stages, len(phase.steps) - 1
        made = {index: step for step, index in enumerate(phase.steps)}
        readers: dict[int, list[int]] = {index: [] for index in phase.stages}
        for index, step in made.items():
            for source in stages[index].inputs:
                readers[source].append(step)
        scratch = [SPARE + self._scratch(index, False) for index in phase.steps]
        if backward:
            scratch += [SPARE + self._scratch(index, True) for index in reversed(phase.steps)]

        def back(step: int) -> int:
            return 2 * end + 1 - step

        for axis in range(len(stages[0].size)):
            strips = (stages[i].pixel_bytes * self._sizes[i].seams[axis] for i in phase.steps)
            size = sum(aligned(strip, STRIP_ALIGNMENT) for strip in strips)
            yield _Lifetime(Name("seams in", axis), size, 0, end)
            if backward:
                yield _Lifetime(Name("seam gradients in", axis), size, 0, back(0))
                yield _Lifetime(Name("seam gradients out", axis), size, back(end), back(0))
            else:
                yield _Lifetime(Name("seams out", axis), size, 0, end)
        reader_counts = dict(zip(phase.stores, phase.reader_counts, strict=True))
        for index, reads in readers.items():
            stage, first = stages[index], made[index] if index in made else reads[0]
            op, size = stage.op, self._held(index)
            if isinstance(op, ops.Output) and op.array is not None and not backward:
                cell = self._bytes(stage.inputs[0], self._sizes[index].cell, self._wide)
                yield _Lifetime(Name("result", index), cell, first, end)
            if isinstance(op, ops.Reducer):
                continue
            is_loaded = index in phase.loads or (backward and index in reader_counts)
            last = end if index in reader_counts else max(reads, default=first)
            if backward:
                last = back(first if stage.gates_itself or not reads else reads[0])
            yield _Lifetime(Name("map", index), size, 0 if is_loaded else first, last)
            if not backward or (isinstance(op, ops.Input) and not stage.requires_grad):
                continue
            start = 0 if index in reader_counts else back(max(reads, default=first))
            last = back(0 if index in phase.loads else first)
            yield _Lifetime(Name("gradient", index), size, start, last)
            for part in range(1, reader_counts.get(index, 0) + (stages[0].dtype == "float16")):
                yield _Lifetime(Name("gradient", index, part), size, 0, 0)
            if isinstance(op, ops.Input):
                size = self._held(index, self._wide)
                yield _Lifetime(Name("result", index), size, back(first), back(0))
            if isinstance(op, ops.MaxPool) and index in made:
                size = self._bytes(index, self._sizes[index].cell, code_itemsize(op))
                yield _Lifetime(Name("codes", index), size, first, back(first))
        for step, size in enumerate(scratch):
            yield _Lifetime(Name("scratch", step), size, step, step)

    def _scratch(self, index: int, backward: bool) -> int:
        """Return the bytes of the temporary buffers between the kernels of one step."""
        stage, cell, wide = self._stages[index], self._sizes[index].cell, self._wide
        op = stage.op
        if isinstance(op, ops.Product):  # the cells in the arithmetic dtype, and their gradients
            return sum(self._bytes(source, cell, wide) for source in stage.inputs) * (1 + backward)
        if isinstance(op, ops.Resample):  # the maps between its passes
            between, size = list(self._sizes[stage.inputs[0]].held), 0
            for (axis,) in op.passes[:-1]:
                between[axis] = cell[axis]
                size += self._bytes(index, between, wide)
            return size
        if isinstance(op, ops.Replay):
            narrow = [i for i in stage.inputs if ITEMSIZES[self._stages[i].dtype] < wide]
            return sum(self._held(i, wide) for i in narrow)
        if isinstance(op, ops.Sum):
            return aligned(8 * stage.batch * op.expression.channels)
        if ops.by_library(op):  # an unused bias gradient for each sample's call
            widest = max(stage.channels, self._stages[stage.inputs[0]].channels)
            return aligned(8 * widest) * stage.batch
        return 0


def _pack(lifetimes: Sequence[_Lifetime]) -> ArenaLayout:
    """Place buffers in order of first use, each in the lowest gap that holds it."""
    taken: list[tuple[int, int, int]] = []  # start, stop and last step
    places, top = [], ALIGNMENT
    for name, size, first, last in sorted(lifetimes, key=lambda life: (life.first, -life.last)):
        taken, size, offset = [part for part in taken if part[2] >= first], aligned(size), 0
        for start, stop, _ in taken:
            if start - offset >= size:
                break
            offset = stop
        bisect.insort(taken, (offset, offset + size, last))
        places.append((name, Place(offset, size)))
        top = max(top, offset + size)
    return ArenaLayout(tuple(places), top)
