"""`Store`: buffers that wait for a later tile or phase, in host memory or in scratch files."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, KeysView
from typing import Any

from numpy.typing import NDArray

from ..plan.memory.waiting import Waiting
from ..plan.regions import Tile
from .scratch import Receipt, ScratchFile


class Store:
    """Arrays by the tile that will read them and a key: a seam's axis, or a map's stage."""

    def __init__(self, file_for: Callable[[Tile, int], ScratchFile | None]) -> None:
        self._file_for = file_for
        self._items: dict[Tile, dict[int, NDArray[Any] | Receipt]] = {}

    def put(self, tile: Tile, key: int, values: NDArray[Any]) -> None:
        """Keeps a copy."""
        file = self._file_for(tile, key)
        self._items.setdefault(tile, {})[key] = file.put(values) if file else values.copy()

    def keys(self, tile: Tile) -> KeysView[int]:
        return self._items.get(tile, {}).keys()

    def nbytes(self, tile: Tile, key: int) -> int:
        """The size of an array, or 0 if there is none."""
        return self._items[tile][key].nbytes if key in self.keys(tile) else 0

    def read(self, tile: Tile, key: int, into: NDArray[Any]) -> None:
        item = self._items[tile][key]
        if isinstance(item, Receipt):
            item.read(into)
        else:
            into[...] = item

    def drop(self, tile: Tile) -> None:
        self._items.pop(tile, None)


class Stores:
    """Makes the stores of one call, each where `waiting` says. A file goes with its last array."""

    def __init__(self, waiting: Waiting, folder: str) -> None:
        self.waiting, self._folder = waiting, folder
        self._files: weakref.WeakSet[ScratchFile] = weakref.WeakSet()
        self._seam_file = self._file() if waiting.seams_on_disk else None

    def _file(self) -> ScratchFile:
        self._files.add(file := ScratchFile(self._folder))
        return file

    def maps(self) -> Store:
        """For maps, or their gradients, between phases."""
        file = self._file() if self.waiting.maps_on_disk else None
        return Store(lambda *_: file)

    def lasting_seams(self, apart: bool = False) -> Store:
        """For the backward pass. Those `apart` give their disk back when they are dropped."""
        file = self._file() if apart and self._seam_file else self._seam_file
        return Store(lambda *_: file)

    def passing_seams(self) -> Store:
        """For the next tiles. A file holds the seams for one row of tiles."""
        files: weakref.WeakValueDictionary[int, ScratchFile] = weakref.WeakValueDictionary()

        def file_for(tile: Tile, axis: int) -> ScratchFile | None:
            if axis or not self.waiting.rows_on_disk:
                return None
            file = files[tile[0]] = files.get(tile[0]) or self._file()
            return file

        return Store(file_for)

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """After an error or Ctrl-C the disk is freed at once, though a traceback refers to us."""
        try:
            yield
        except BaseException:
            for file in list(self._files):
                file.close()
            raise
