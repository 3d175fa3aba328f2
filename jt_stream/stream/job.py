"""What all phases of one streamed call share: the grid, the sources and the scratch files."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Collection, Iterator, Sequence

from tqdm.auto import tqdm

from .cuts import Tile
from .graph import Graph
from .piece import Piece
from .plan import Plan, Waiting
from .scratch import ScratchFile
from .source import Source

PROGRESS_DELAY = 2.0  # seconds before a call shows its bars


class Job:
    def __init__(
        self, graph: Graph, plan: Plan, sources: Sequence[Source], waiting: Waiting, folder: str
    ) -> None:
        self.links, self.dtype, self.sources = graph.links, graph.dtype, sources
        self.grid, self.phases = plan._grid, plan._phases
        self._folder, self._maps_on_disk = folder, waiting.maps_on_disk
        self._files: weakref.WeakSet[ScratchFile] = weakref.WeakSet()
        self.seam_file = self._file() if waiting.seams_on_disk else None
        self._worked = 0.0

    def _file(self) -> ScratchFile:
        self._files.add(file := ScratchFile(self._folder))
        return file

    def map_file(self) -> ScratchFile | None:
        return self._file() if self._maps_on_disk else None

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """After an error or Ctrl-C the disk is freed at once, though a traceback refers to us."""
        try:
            yield
        except BaseException:
            for file in list(self._files):
                file.close()
            raise

    def tiles(
        self, direction: str, phase: int, sources: Collection[int]
    ) -> Iterator[tuple[Tile, dict[int, Piece]]]:
        """Each tile, with what it holds of these sources."""
        tiles = self.grid.tiles()[:: 1 if direction == "forward" else -1]
        name = direction if len(self.phases) == 1 else f"{direction} {phase + 1}/{len(self.phases)}"
        delay, start = max(PROGRESS_DELAY - self._worked, 0), time.monotonic()
        with contextlib.ExitStack() as stack:
            readers = {}
            for index in sources:
                regions = [self.grid.held(index, tile) for tile in tiles]
                pieces = self.sources[index].pieces(regions, self.links[index].dtype)
                readers[index] = stack.enter_context(contextlib.closing(pieces))
            # disable=None shows the bar on a terminal only.
            for tile in tqdm(tiles, name, unit="tile", leave=False, delay=delay, disable=None):
                yield tile, {index: next(reader) for index, reader in readers.items()}
        self._worked += time.monotonic() - start
