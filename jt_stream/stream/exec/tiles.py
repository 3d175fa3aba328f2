"""`Tiles`: the tiles that this process visits, given a mask and its share among the ranks."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from ..counters import COUNTS
from ..ir.ops import Reducer
from ..plan.mask import Mask
from ..plan.regions import Region, Tile
from ..plan.schedule import Schedule
from ..plan.selection import Selection
from ..plan.shares import region_of, share_out
from .process_group import ProcessGroup

PROGRESS_DELAY = 2.0  # seconds before a call shows its bars


class Tiles:
    def __init__(self, schedule: Schedule, mask: Mask | None, group: ProcessGroup) -> None:
        self._stages, self._mask, self._group = schedule.stages, mask, group
        self._whole = self.grid = schedule.grid
        self.frames = schedule.frames
        #: Whether this process leaves positions of the reducers out.
        self.selected = bool(mask) or group.size > 1
        if self.selected:
            blocks = share_out(mask.pixels if mask else None, self._stages[0].size, group.size)
            self._blocks = group.gather(blocks)[0]  # so that no rank rounds differently
            boxes = {
                index: functools.partial(self._box, stage.size)
                for index, stage in enumerate(self._stages)
                if isinstance(stage.op, Reducer)
            }
            self.grid = Selection(self._whole, self._stages, boxes)
        self._worked = 0.0

    def _box(self, size: Sequence[int], cell: Region) -> Region:
        own = cell.overlap(region_of(self._blocks[self._group.rank], size))
        return self._mask.box(size, own) if self._mask else own

    @property
    def share(self) -> float:
        """The fraction of all tiles that this process visits."""
        return len(self.grid.tiles()) / math.prod(self.grid.counts)

    def kept(self, reducer: int, cell: Region) -> NDArray[np.bool_] | None:
        """Return the positions that the mask keeps in a reducer's cell, or None if it keeps all."""
        kept = self._mask.kept(self._stages[reducer].size, cell) if self._mask else True
        return None if isinstance(kept, bool) else kept

    def owners(self, reducer: int) -> Iterator[tuple[Region, int]]:
        """Yield a reducer's map in parts no larger than cells, each with the rank that has it."""
        for rank, block in enumerate(self._blocks):
            own = region_of(block, self._stages[reducer].size)
            parts = (self._whole.cell(reducer, tile).overlap(own) for tile in self._whole.tiles())
            yield from ((part, rank) for part in parts if part.area)

    def frame(self, stage: int, tile: Tile) -> Region:
        """Return the region that a tile's buffer of a map covers."""
        grid, every = self.grid, slice(None)
        frames, _ = self.frames.of(grid.cell_boxes(every, tile), grid.held_boxes(every, tile))
        return Region.of(frames[stage])

    def visit(
        self, tiles: Sequence[Tile], title: str, wanted: Callable[[Tile], bool]
    ) -> Iterator[Sequence[Tile]]:
        """Yield each tile that is `wanted` at its turn, with the next, and show progress."""
        delay, start = max(PROGRESS_DELAY - self._worked, 0), time.monotonic()
        hidden = True if self._group.rank else None  # None shows the bar on a terminal only
        bar = tqdm(tiles, title, unit="tile", leave=False, delay=delay, disable=hidden)
        yield from (tiles[number : number + 2] for number, tile in enumerate(bar) if wanted(tile))
        self._worked += (seconds := time.monotonic() - start)
        COUNTS["tile seconds"] += seconds
