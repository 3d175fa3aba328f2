"""The data that waits for a later tile or phase, and where: on a GPU, in memory or on disk."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.ops import Input
from ..frames import Frames
from ..grid import Grid, seam_part
from ..phases import StoredMaps
from ..stages import Stage, made_by


class Kept(NamedTuple):
    """The bytes that may stay on a GPU, or on a CPU in memory instead of on disk.

    `rows` are seams for the next tiles, `seams` are those for the backward pass, `maps` are stored
    between phases, and `pixels` are raw input.
    """

    rows: int = 0
    seams: int = 0
    maps: int = 0
    pixels: int = 0


class Waiting(NamedTuple):
    """The bytes that wait for a later tile or phase.

    A *row* is all tiles with the same index along the `outer` axis, which comes first in `tiles`.
    """

    #: The bytes of all seams that a pass sends. Training keeps them for the backward pass.
    seams: int
    training: bool
    maps: int
    tiles: tuple[int, ...]
    #: Maps go to disk beyond this many bytes. Seams cost less to move, and go beyond an eighth.
    limit: int
    #: If not 0, only the seams that enter each block of this many rows are kept, as checkpoints.
    #: The backward pass recomputes the other seams of a block by sweeping it forwards again.
    block: int = 0
    spills_rows: bool = True
    kept: Kept = Kept()
    outer: int = 0
    #: The bytes of raw pixels that more than one pass reads.
    pixels: int = 0

    def on_gpu(self, room: float) -> Waiting:
        """Keep on the GPU what fits in `room` bytes. A kind of seam stays whole or not at all."""
        sizes = []
        for size in (2 * self._row, self.seams * self.training):
            # Strips are aligned, and Jittor gives a seam of a few megabytes up to twice its size.
            padded = size + min(size, 10**7 * math.prod(self.tiles)) + 2**16
            sizes.append(padded if size and padded <= room else 0)
            room -= sizes[-1]
        sizes.append(int(max(min(self.maps, room), 0)))
        # Pixels can be read again, so they leave room for retained maps and for further calls.
        sizes.append(int(max(min(self.pixels, (room - sizes[-1]) / 2), 0)))
        return self._replace(kept=Kept(*sizes))

    def off_disk(self, room: float) -> Waiting:
        """Keep in memory what fits in `room` bytes and would otherwise go to disk."""
        if room <= 0:
            return self
        sizes = []
        for size in (2 * self._row * self.rows_on_disk, self.seams * self.seams_on_disk):
            sizes.append(size * (size <= room))
            room -= sizes[-1]
        sizes.append(int(min(self.maps, room)) * self.maps_on_disk)
        return self._replace(kept=Kept(*sizes))

    @property
    def _row(self) -> int:
        return self.seams // self.tiles[0]

    @property
    def _lasting(self) -> int:
        rows = -(-self.tiles[0] // self.block) + self.block if self.block else 0
        return (self._row * rows or self.seams) * self.training

    @property
    def seams_on_disk(self) -> bool:
        return self.training and not self.kept.seams and self.seams > self.limit // 8

    @property
    def rows_on_disk(self) -> bool:
        """Whether seams, or their gradients, wait on disk for the next row of tiles."""
        return self.spills_rows and not self.kept.rows and self._row > self.limit // 8

    @property
    def maps_on_disk(self) -> bool:
        return self.maps - self.kept.maps > self.limit

    @property
    def on_disk(self) -> int:
        seams = self._lasting * self.seams_on_disk + 2 * self._row * self.rows_on_disk
        return seams + (self.maps - self.kept.maps) * self.maps_on_disk

    @property
    def _resident_seams(self) -> int:
        if self.training and not self.seams_on_disk and not self.kept.seams:
            return self.seams
        if self.kept.rows:
            return 0
        if self.rows_on_disk:
            return min(3 * self._row // math.prod(self.tiles[1:2]), self._row)
        return self._row

    @property
    def decoded(self) -> int:
        """The host's room for caching decoded pixels that do not fit on the GPU."""
        return max(self.limit - self.resident, 0) * (self.pixels > self.kept.pixels)

    @property
    def resident(self) -> int:
        """The bytes of seams and maps that wait in the host's memory."""
        return self._resident_seams + (0 if self.maps_on_disk else self.maps - self.kept.maps)


def waiting_for(
    stages: Sequence[Stage],
    grid: Grid,
    frames: Frames,
    stored_maps: Sequence[StoredMaps],
    training: bool,
    limit: int,
) -> Waiting:
    """Count the bytes of seams, stored maps and pixels that wait during a pass.

    In training every stored map waits to the end, and its gradient until the phase that made it.
    """
    # For each axis, the summed lengths of cells, margins and what is held, of each stage.
    totals = [axis.lengths().sum(-1).tolist() for axis in grid.axes]
    framed = [lengths.sum(-1).tolist() for lengths in frames.lengths]
    seams = sum(
        stage.pixel_bytes * math.prod(t[seam_part(k, along)][i] for k, t in enumerate(totals))
        for i, stage in enumerate(stages)
        for along in range(len(totals))
    )

    def stored(maps: Iterable[int]) -> int:
        return sum(stages[i].pixel_bytes * math.prod(t[i] for t in framed) for i in maps)

    kept: dict[int, tuple[int, set[int]]] = {}
    for maker, reader, maps in stored_maps:  # the last reader comes last
        kept[maker] = reader, kept.get(maker, (0, set()))[1] | {made_by(stages, i) for i in maps}
    if training:
        total = sum(stored(maps) for _, maps in kept.values())
        total += _most_at_once([(h.maker, h.reader, stored(h.maps)) for h in stored_maps])
    else:
        total = _most_at_once([(maker, last, stored(maps)) for maker, (last, maps) in kept.items()])
    pixels = sum(
        stage.planes * np.dtype(stage.op.read_as).itemsize * math.prod(t[2][i] for t in totals)
        for i, stage in enumerate(stages)
        if isinstance(stage.op, Input)
        and (training or len({own.phase for own in stages if i in own.inputs}) > 1)
    )
    counts = tuple(grid.counts[axis] for axis in grid.order)
    return Waiting(seams, training, total, counts, limit, outer=grid.order[0], pixels=pixels)


def _most_at_once(stays: Sequence[tuple[int, int, int]]) -> int:
    """Return the peak total size of items given as (first phase, last phase, size)."""
    sums = (sum(size for a, b, size in stays if a <= now <= b) for now, _, _ in stays)
    return max(sums, default=0)
