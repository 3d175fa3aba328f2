"""What all phases of one streamed call share: the grid, the sources and the scratch files."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from ..ir.graph import Graph
from ..plan.axis_maps import Region
from ..plan.grid import Grid, Tile
from ..plan.mask import Mask
from ..plan.memory.resources import fitted
from ..plan.report import Plan
from ..plan.selection import Selection, boxes_of
from ..plan.shares import region_of, share_out
from ..storage.scratch import ScratchFile
from ..storage.seams import Seams
from ..storage.source import Source
from .process_group import ProcessGroup
from .reducers.outputs import Reducer
from .tile_buffer import TileBuffer

PROGRESS_DELAY = 2.0  # seconds before a call shows its bars


class Job:
    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        sources: Sequence[Source],
        folder: str,
        mask: Mask | None,
        group: ProcessGroup,
    ) -> None:
        self.links, self.dtype, self.sources = graph.links, graph.dtype, sources
        self.phases, self.mask, self.group = plan._phases, mask, group
        #: Whether this process leaves positions of the ends out.
        self.partial = bool(mask) or group.size > 1
        self._whole = self.grid = plan._grid
        if self.partial:
            blocks = share_out(mask.pixels if mask else None, plan._layers[0].size, group.size)
            self._blocks = group.gather(blocks)[0]  # so that no rank rounds differently
            self.grid = self._select(plan)
        share = len(self.grid.tiles()) / math.prod(plan.tiles)
        self.waiting = fitted(plan, graph.trains, folder, share)
        self._folder, self._worked = folder, 0.0
        self._files: weakref.WeakSet[ScratchFile] = weakref.WeakSet()
        self._seam_file = self._file() if self.waiting.seams_on_disk else None

    def _select(self, plan: Plan) -> Grid:
        def box(index: int, cell: Region) -> Region:
            size = layers[index].size
            own = cell.overlap(region_of(self._blocks[self.group.rank], size))
            return self.mask.box(size, own) if self.mask else own

        layers = plan._layers
        ends = {
            index: boxes_of(plan._grid, layers, index, functools.partial(box, index))
            for index, link in enumerate(self.links)
            if isinstance(link.node, Reducer)
        }
        return Selection(plan._grid, layers, ends)

    def kept(self, end: int, cell: Region) -> NDArray[np.bool_] | None:
        """The positions that count in a cell that has some, or None for all."""
        kept = self.mask.kept(self.links[end].layer.size, cell) if self.mask else True
        return None if isinstance(kept, bool) else kept

    def owners(self, end: int) -> Iterator[tuple[Region, int]]:
        """An end in parts no larger than its cells, each with the rank that computes it."""
        for rank, block in enumerate(self._blocks):
            own = region_of(block, self.links[end].layer.size)
            parts = (self._whole.cell(end, tile).overlap(own) for tile in self._whole.tiles())
            yield from ((part, rank) for part in parts if part.area)

    def _file(self) -> ScratchFile:
        self._files.add(file := ScratchFile(self._folder))
        return file

    def map_file(self) -> ScratchFile | None:
        return self._file() if self.waiting.maps_on_disk else None

    def lasting_seams(self, apart: bool = False) -> Seams:
        """For the backward pass. Those `apart` give their disk back when they are dropped."""
        file = self._file() if apart and self._seam_file else self._seam_file
        return Seams(lambda *_: file, lasting=True)

    def passing_seams(self, sparse: bool = False) -> Seams:
        """For the next tiles. A file holds those for one row, and goes with the last of them."""
        files: weakref.WeakValueDictionary[int, ScratchFile] = weakref.WeakValueDictionary()

        def file_for(sender: Tile, receiver: Tile) -> ScratchFile | None:
            if sender[0] == receiver[0] or not self.waiting.rows_on_disk:
                return None
            file = files[receiver[0]] = files.get(receiver[0]) or self._file()
            return file

        return Seams(file_for, sparse=sparse)

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """After an error or Ctrl-C the disk is freed at once, though a traceback refers to us."""
        try:
            yield
        except BaseException:
            for file in list(self._files):
                file.close()
            raise

    def visit(
        self,
        tiles: Sequence[Tile],
        direction: str,
        phase: int,
        sources: Collection[int],
        wanted: Callable[[Tile], bool] = lambda _: True,
    ) -> Iterator[tuple[Tile, dict[int, TileBuffer]]]:
        """Each tile that is `wanted` when its turn comes, with what it holds of these sources."""
        name = direction if len(self.phases) == 1 else f"{direction} {phase + 1}/{len(self.phases)}"
        delay, start = max(PROGRESS_DELAY - self._worked, 0), time.monotonic()
        hidden = True if self.group.rank else None  # None shows the bar on a terminal only
        with contextlib.ExitStack() as stack:
            readers = {
                index: stack.enter_context(self.sources[index].reader(self.links[index].dtype))
                for index in sources
            }
            bar = tqdm(tiles, name, unit="tile", leave=False, delay=delay, disable=hidden)
            for number, tile in enumerate(bar):
                if wanted(tile):
                    near = tiles[number : number + 2]
                    yield (
                        tile,
                        {
                            i: read(*(self.grid.held(i, t) for t in near))
                            for i, read in readers.items()
                        },
                    )
        self._worked += time.monotonic() - start
