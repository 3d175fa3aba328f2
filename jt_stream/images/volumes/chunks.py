"""Decode each chunk of a volume once, in whatever order tiles cross it.

A row of tiles meets every slice, so all decoded chunks are kept: in memory if they are few, and
otherwise in an unnamed temporary file.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import numpy as np

from ..readers.blocks import CACHE_BYTES, overlaps
from .base import Array, Box

#: The most that one volume takes of the free disk, as a fraction and in bytes.
DISK_SHARE, DISK_BYTES = 1 / 16, 16_000_000_000
#: This many volumes keep their spill files: enough for all files of the scans that training crops.
OPEN_FILES = 48
#: Readers join a file's own chunks up to this size, as each read has a fixed cost.
CHUNK_BYTES = 2**21
#: A chunk's index along each of C, D, H and W.
Index = tuple[int, ...]


class _SpillFile:
    """A temporary file of chunks of up to `size` bytes, which evicts the least recently used."""

    def __init__(self, size: int) -> None:
        room = min(int(shutil.disk_usage(tempfile.gettempdir()).free * DISK_SHARE), DISK_BYTES)
        self._unused = iter(range(0, room - size + 1, size))
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (the finalizer closes it)
        weakref.finalize(self, self._file.close)
        self._kept = OrderedDict[Index, tuple[int, tuple[int, ...], np.dtype[Any]]]()

    def get(self, index: Index) -> Array | None:
        if index not in self._kept:
            return None
        self._kept.move_to_end(index)
        offset, shape, dtype = self._kept[index]
        return np.memmap(self._file, dtype, "r", offset, shape)

    def __setitem__(self, index: Index, values: Array) -> None:
        if (offset := next(self._unused, None)) is None and self._kept:
            offset = self._kept.popitem(last=False)[1][0]
        data = np.ascontiguousarray(values)
        if offset is not None and os.pwrite(self._file.fileno(), data.data, offset) == data.nbytes:
            self._kept[index] = offset, data.shape, data.dtype


#: The files of the volumes that were read last. A forked process must not write to its parent's.
_FILES, _FILES_LOCK = cachetools.LRUCache[object, _SpillFile](OPEN_FILES), threading.RLock()
os.register_at_fork(after_in_child=_FILES.clear)


def _forget(key: object) -> None:
    with _FILES_LOCK:
        _FILES.pop(key, None)


class Chunks:
    """A cache of a volume's chunks. `decode(box)` returns the chunk within four slices."""

    def __init__(
        self,
        shape: Sequence[int],
        chunk: Sequence[int],
        dtype: np.dtype[Any],
        decode: Callable[[Box], Array],
    ) -> None:
        self._shape, self._chunk = shape, [min(pair) for pair in zip(chunk, shape, strict=True)]
        self._dtype, self._decode, self._lock = dtype, decode, threading.Lock()
        total = math.prod(shape) * dtype.itemsize
        self._in_memory = dict[Index, Array]() if total <= CACHE_BYTES else None
        self.memory_bytes = min(total, CACHE_BYTES)
        self._key = object()
        weakref.finalize(self, _forget, self._key)

    def _store(self) -> dict[Index, Array] | _SpillFile:
        if self._in_memory is not None:
            return self._in_memory
        with _FILES_LOCK:
            if (file := _FILES.get(self._key)) is None:
                file = _FILES[self._key] = _SpillFile(math.prod(self._chunk) * self._dtype.itemsize)
        return file

    def read(self, box: Box) -> Array:
        """Return all channels of a box."""
        spans = (0, self._shape[0]), *((own.start, own.stop) for own in box)
        result = np.empty([stop - start for start, stop in spans], self._dtype)
        for index, inside, target in overlaps(spans, self._chunk):
            with self._lock:
                result[target] = self._values(index)[inside]
        return result

    def _values(self, index: Index) -> Array:
        with contextlib.suppress(OSError):
            if (values := self._store().get(index)) is not None:
                return values
        sides = zip(index, self._chunk, self._shape, strict=True)
        values = self._decode(tuple(slice(i * own, min((i + 1) * own, n)) for i, own, n in sides))
        self.keep(index, values)
        return values

    def keep(self, index: Index, values: Array) -> None:
        """Store a decoded chunk. If the disk refuses it, it is decoded again when needed."""
        with contextlib.suppress(OSError):
            self._store()[index] = values
