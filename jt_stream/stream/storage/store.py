"""`Store`: buffers that wait for a later tile or phase, on the card, on the host or in files."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, KeysView, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.bus import CardMemory
from ...kernels.memory import Arena, CardArena
from ...kernels.operands import Buffer
from ..plan.grid import Grid
from ..plan.memory.waiting import Waiting
from ..plan.regions import Region, Tile
from .scratch import Receipt, ScratchFile

#: The bytes on the card for each kind of store, of all calls whose backward pass is still to come.
_ON_CARD: Counter[str] = Counter()


def bytes_on_card() -> int:
    return _ON_CARD.total()


class _Item:
    """One that is on its way to the host has no `values` yet."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.copy: CardMemory | None = None
        self.values: NDArray[Any] | Receipt | None = None

    def settle(self, file: ScratchFile | None, arrays: Sequence[NDArray[Any]]) -> None:
        self.values = file.put(arrays[0]) if file else np.require(arrays[0], requirements="O")
        self.copy = None


class Store:
    """Buffers by the tile that will read them and a key: a seam's axis, or a map's stage."""

    def __init__(
        self, file_for: Callable[[Tile, int], ScratchFile | None], kind: str, room: int
    ) -> None:
        """Stores of this `kind` have `room` bytes on a card."""
        self._file_for, self._kind, self._room = file_for, kind, room
        self._items: dict[Tile, dict[int, _Item]] = {}

    def put(
        self, tile: Tile, key: int, arena: Arena, buffer: Buffer, in_parts: bool = False
    ) -> None:
        """One that will be read `in_parts` leaves the card."""
        item = self._items.setdefault(tile, {})[key] = _Item(buffer.nbytes)
        if isinstance(arena, CardArena) and not in_parts:
            stays = _ON_CARD[self._kind] + item.nbytes <= self._room
            if stays or self._kind != "maps":  # the next tile must not wait for its seam
                item.copy = arena.copy_out(buffer)
            if stays:
                _ON_CARD[self._kind] += item.nbytes
                weakref.finalize(item, _ON_CARD.subtract, {self._kind: item.nbytes})
                return
        file = self._file_for(tile, key)
        arena.read([buffer], lambda arrays: item.settle(file, arrays))

    def copy_from(self, other: Store, tile: Tile, key: int) -> None:
        """Take in another store's seam, if it has one."""
        if not (item := other._items.get(tile, {}).get(key)):
            return
        if not item.copy:
            seam, item = item.values, _Item(item.nbytes)
            if isinstance(seam, Receipt):
                receipt, seam = seam, np.empty(item.nbytes, np.uint8)
                receipt.read(seam)
            item.settle(self._file_for(tile, key), [np.asarray(seam)])
        self._items.setdefault(tile, {})[key] = item

    def keys(self, tile: Tile) -> KeysView[int]:
        return self._items.get(tile, {}).keys()

    def nbytes(self, tile: Tile, key: int) -> int:
        """The size of a buffer, or 0 if there is none."""
        return self._items[tile][key].nbytes if key in self.keys(tile) else 0

    def read(self, tile: Tile, key: int, arena: Arena, buffer: Buffer) -> None:
        """A map is read in a later pass than it was put, and so has arrived."""
        item = self._items[tile][key]
        assert item.nbytes == buffer.nbytes
        if item.copy:
            if not isinstance(arena, CardArena):
                raise RuntimeError(
                    "use_cuda was switched off between a forward and a backward pass"
                )
            arena.copy_in(buffer, item.copy)
        elif isinstance(item.values, Receipt):
            with arena.writing(buffer) as into:
                item.values.read(into)
        else:
            assert item.values is not None
            arena.write(buffer, item.values)

    def tiles_with(self, key: int, grid: Grid, region: Region) -> list[Tile]:
        """Those that have put a part of this region of a map."""
        tiles = (tile for tile in grid.tiles_over(key, region) if key in self.keys(tile))
        return [tile for tile in tiles if grid.cell(key, tile).overlap(region).area]

    def assemble(
        self, key: int, grid: Grid, part: Region, held: Region, into: NDArray[Any]
    ) -> None:
        """Fill an array for the region `held` with a `part` of the tiles' cells, and with zeros."""
        pieces = {t: grid.cell(key, t).overlap(part) for t in self.tiles_with(key, grid, part)}
        if sum(piece.area for piece in pieces.values()) < held.area:
            into[...] = 0
        for tile, piece in pieces.items():
            values, theirs = self._items[tile][key].values, grid.held(key, tile)
            values = values.mapped() if isinstance(values, Receipt) else np.asarray(values)
            array = values.view(into.dtype).reshape(*into.shape[:2], *theirs.shape)
            into[piece.within(held).slices] = array[piece.within(theirs).slices]

    def drop(self, tile: Tile) -> None:
        self._items.pop(tile, None)


class Stores:
    """Makes the stores of one call, each where `waiting` says. A file goes with its last array."""

    def __init__(self, waiting: Waiting, folder: str) -> None:
        self.waiting, self._folder = waiting, folder
        self._room = _ON_CARD + Counter(waiting.card._asdict())
        self._files: weakref.WeakSet[ScratchFile] = weakref.WeakSet()
        self._seam_file = self._file() if waiting.seams_on_disk else None

    def _file(self) -> ScratchFile:
        self._files.add(file := ScratchFile(self._folder))
        return file

    def maps(self) -> Store:
        """For maps, or their gradients, between phases."""
        file = self._file() if self.waiting.maps_on_disk else None
        return Store(lambda *_: file, "maps", self._room["maps"])

    def lasting_seams(self, apart: bool = False) -> Store:
        """For the backward pass. Those `apart` give their disk back when they are dropped."""
        file = self._file() if apart and self._seam_file else self._seam_file
        return Store(lambda *_: file, "seams", self._room["seams"])

    def passing_seams(self) -> Store:
        """For the next tiles. A file holds the seams for one row of tiles."""
        files: weakref.WeakValueDictionary[int, ScratchFile] = weakref.WeakValueDictionary()

        def file_for(tile: Tile, axis: int) -> ScratchFile | None:
            if axis != self.waiting.outer or not self.waiting.rows_on_disk:
                return None
            file = files[tile[axis]] = files.get(tile[axis]) or self._file()
            return file

        return Store(file_for, "rows", self._room["rows"])

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """After an error or Ctrl-C the disk is freed at once, though a traceback refers to us."""
        try:
            yield
        except BaseException:
            for file in list(self._files):
                file.close()
            raise
