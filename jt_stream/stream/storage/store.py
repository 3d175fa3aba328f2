"""`Store`: buffers that wait for a later tile or phase, on the GPU, on the host or in files."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, KeysView

import numpy as np
from numpy.typing import NDArray

from ...kernels.device.memory import GpuMemory, HostMemory, Memory, Spot, uses_gpu_memory
from ..plan.memory.waiting import Waiting
from ..plan.regions import Tile
from .scratch import ScratchFile, SpilledArray

#: The bytes claimed by each kind of store, over all calls whose backward pass is still to come.
#: Every kind is on the device, except `DECODED`, which is pixels cached on the host.
_CLAIMED: Counter[str] = Counter()
DECODED = "decoded"


def bytes_kept() -> int:
    return _CLAIMED.total() - _CLAIMED[DECODED]


class Claim:
    """Counts `nbytes` against one kind of store for as long as this object lives."""

    def __init__(self, kind: str, nbytes: int) -> None:
        _CLAIMED[kind] += nbytes
        weakref.finalize(self, _CLAIMED.subtract, {kind: nbytes})


class _Item:
    """A stored buffer: in a `block` on a GPU, in `values` on the host, or both while it moves."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.block: GpuMemory | None = None
        self.claim: Claim | None = None
        self.values: NDArray[np.uint8] | SpilledArray | None = None

    def settle(self, file: ScratchFile | None, values: NDArray[np.uint8]) -> None:
        """Spill `values` to the file, or without a file, take ownership of the array."""
        self.values, self.block = file.put(values) if file else values, None


class Store:
    """Buffers, by the tile that will read them and a key: a seam's axis, or a map's stage.

    Programs write and read a buffer in place, unless it is spilled to disk or from GPU to host.
    """

    def __init__(
        self, file_for: Callable[[Tile, int], ScratchFile | None], kind: str, room: int
    ) -> None:
        """All stores of this `kind` share `room` bytes on the device."""
        self._file_for, self._kind, self._room = file_for, kind, room
        self._items: dict[Tile, dict[int, _Item]] = {}

    def open(self, tile: Tile, key: int, place: Spot) -> tuple[Spot, Callable[..., None]]:
        """Return where a program is to write a buffer, and the function that then stores it.

        `place` is the buffer's place in the arena. The function can be told to keep fewer bytes.
        """
        item, spot = _Item(place.buffer.nbytes), place
        stays = _CLAIMED[self._kind] + item.nbytes <= self._room
        file = None if stays else self._file_for(tile, key)
        item.claim = Claim(self._kind, item.nbytes) if stays else None
        # A seam gets a GPU block even if it is spilled, so that the next tile need not wait for it.
        if uses_gpu_memory() and (stays or self._kind != "maps"):
            item.block = GpuMemory(item.nbytes)
            spot = Spot(item.block, place.buffer._replace(offset=0))
        elif not (uses_gpu_memory() or file):
            spot = Spot(HostMemory(item.nbytes), place.buffer._replace(offset=0))

        def store(nbytes: int = item.nbytes) -> None:
            if nbytes:
                item.nbytes, self._items.setdefault(tile, {})[key] = nbytes, item
            if nbytes and not (stays and item.block):
                kept = spot.buffer._replace(shape=(nbytes,), dtype="uint8")
                spot.memory.read(kept, lambda values: item.settle(file, values))

        return spot, store

    def copy_from(self, other: Store, tile: Tile, key: int) -> None:
        """Copy a seam from another store, if that store has it."""
        if not (item := other._items.get(tile, {}).get(key)):
            return
        if not item.block:
            seam, item = other.bytes_of(tile, key), _Item(item.nbytes)
            item.settle(self._file_for(tile, key), np.array(seam))
        self._items.setdefault(tile, {})[key] = item

    def keys(self, tile: Tile) -> KeysView[int]:
        return self._items.get(tile, {}).keys()

    def nbytes(self, tile: Tile, key: int) -> int:
        """Return the size of a buffer, or 0 if there is none."""
        return self._items[tile][key].nbytes if key in self.keys(tile) else 0

    def memory_of(self, tile: Tile, key: int) -> Memory | None:
        """Return a buffer's own memory, or None unless that is on the device in use."""
        item = self._items[tile][key]
        if item.block and not uses_gpu_memory():
            raise RuntimeError("use_cuda was switched off between a forward and a backward pass")
        if item.block or uses_gpu_memory() or not isinstance(item.values, np.ndarray):
            return item.block
        return HostMemory(item.nbytes, item.values)

    def bytes_of(self, tile: Tile, key: int) -> NDArray[np.uint8]:
        """Return the bytes of a buffer on the host. From a file, only what is touched is read.

        A map is read in a later pass than the one that stored it, so its download has finished.
        """
        values = self._items[tile][key].values
        assert values is not None
        return values.mapped() if isinstance(values, SpilledArray) else values

    def fetch(self, tile: Tile, key: int, place: Spot) -> Spot:
        """Return where a program can read a buffer: its own memory, or else a copy in `place`."""
        item = self._items[tile][key]
        assert item.nbytes == place.buffer.nbytes
        if memory := self.memory_of(tile, key):
            return Spot(memory, place.buffer._replace(offset=0))
        if isinstance(item.values, SpilledArray):
            with place.memory.writing(place.buffer) as into:
                item.values.read(into)
        else:
            place.fill(self.bytes_of(tile, key))
        return place

    def drop(self, tile: Tile) -> None:
        self._items.pop(tile, None)


class Stores:
    """Makes one call's stores, where `waiting` puts them. A file closes with its last array."""

    def __init__(self, waiting: Waiting, folder: str) -> None:
        self.waiting, self._folder = waiting, folder
        self._room = _CLAIMED + Counter(waiting.kept._asdict())
        self._room[DECODED] = waiting.decoded
        self._files: weakref.WeakSet[ScratchFile] = weakref.WeakSet()
        self._seam_file = self._file() if waiting.seams_on_disk else None

    def _file(self) -> ScratchFile:
        self._files.add(file := ScratchFile(self._folder))
        return file

    def claim(self, kind: str, nbytes: int) -> Claim | None:
        """Claim room for "pixels" on the GPU or `DECODED` ones on the host, if any is left."""
        return Claim(kind, nbytes) if _CLAIMED[kind] + nbytes <= self._room[kind] else None

    def maps(self) -> Store:
        """Return a store for maps, or their gradients, between phases."""
        file = self._file() if self.waiting.maps_on_disk else None
        return Store(lambda *_: file, "maps", self._room["maps"])

    def lasting_seams(self, apart: bool = False) -> Store:
        """Return a store of seams for the backward pass. `apart` gives it a file of its own."""
        file = self._file() if apart and self._seam_file else self._seam_file
        return Store(lambda *_: file, "seams", self._room["seams"])

    def passing_seams(self) -> Store:
        """Return a store of seams for the next tiles, with one file for each row of tiles."""
        files: weakref.WeakValueDictionary[int, ScratchFile] = weakref.WeakValueDictionary()

        def file_for(tile: Tile, axis: int) -> ScratchFile | None:
            if axis != self.waiting.outer or not self.waiting.rows_on_disk:
                return None
            file = files[tile[axis]] = files.get(tile[axis]) or self._file()
            return file

        return Store(file_for, "rows", self._room["rows"])

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """Free the disk at once after an error or Ctrl-C, though a traceback holds the stores."""
        try:
            yield
        except BaseException:
            for file in list(self._files):
                file.close()
            raise
