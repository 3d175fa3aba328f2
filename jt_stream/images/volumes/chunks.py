"""`Chunks`: decodes each chunk of a volume once, in whatever order tiles cross it.

A row of tiles meets every slice, so all decoded chunks are kept: in memory if they are few, and
otherwise in a nameless temporary file.
"""

from __future__ import annotations

import contextlib
import itertools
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

#: The most that one volume takes of the free disk, as a share and in bytes.
DISK_SHARE, DISK_BYTES = 1 / 16, 16_000_000_000
#: So many volumes keep their files: the scans that training takes crops from, and their labels.
OPEN_FILES = 16
#: Readers join a file's own chunks up to this size, as each read has a fixed cost.
CHUNK_BYTES = 2**21
#: A chunk's number along each of C, D, H and W.
Place = tuple[int, ...]


class _File:
    """Chunks of up to `size` bytes in a temporary file. The least recently used gives way."""

    def __init__(self, size: int) -> None:
        room = min(int(shutil.disk_usage(tempfile.gettempdir()).free * DISK_SHARE), DISK_BYTES)
        self._unused = iter(range(0, room - size + 1, size))
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lives as we do)
        weakref.finalize(self, self._file.close)
        self._kept = OrderedDict[Place, tuple[int, tuple[int, ...], np.dtype[Any]]]()

    def get(self, place: Place) -> Array | None:
        if place not in self._kept:
            return None
        self._kept.move_to_end(place)
        offset, shape, dtype = self._kept[place]
        return np.memmap(self._file, dtype, "r", offset, shape)

    def __setitem__(self, place: Place, values: Array) -> None:
        if (offset := next(self._unused, None)) is None and self._kept:
            offset = self._kept.popitem(last=False)[1][0]
        data = np.ascontiguousarray(values)
        if offset is not None and os.pwrite(self._file.fileno(), data.data, offset) == data.nbytes:
            self._kept[place] = offset, data.shape, data.dtype


#: The files of the volumes that were read last. A forked process must not write to its parent's.
_FILES, _FILES_LOCK = cachetools.LRUCache[object, _File](OPEN_FILES), threading.RLock()
os.register_at_fork(after_in_child=_FILES.clear)


def _forget(key: object) -> None:
    with _FILES_LOCK:
        _FILES.pop(key, None)


class Chunks:
    """`decode(box)` gives the values of one chunk, whose box has four slices."""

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
        self._in_memory = dict[Place, Array]() if total <= CACHE_BYTES else None
        self.memory_bytes = min(total, CACHE_BYTES)
        self._key = object()
        weakref.finalize(self, _forget, self._key)

    def _store(self) -> dict[Place, Array] | _File:
        if self._in_memory is not None:
            return self._in_memory
        with _FILES_LOCK:
            if (file := _FILES.get(self._key)) is None:
                file = _FILES[self._key] = _File(math.prod(self._chunk) * self._dtype.itemsize)
        return file

    def read(self, box: Box) -> Array:
        """All channels of a box."""
        spans = (0, self._shape[0]), *((own.start, own.stop) for own in box)
        result = np.empty([stop - start for start, stop in spans], self._dtype)
        for parts in itertools.product(*map(overlaps, spans, self._chunk)):
            place, inside, target = zip(*parts, strict=True)
            with self._lock:
                result[target] = self._values(place)[inside]
        return result

    def _values(self, place: Place) -> Array:
        with contextlib.suppress(OSError):
            if (values := self._store().get(place)) is not None:
                return values
        sides = zip(place, self._chunk, self._shape, strict=True)
        values = self._decode(tuple(slice(i * own, min((i + 1) * own, n)) for i, own, n in sides))
        self.keep(place, values)
        return values

    def keep(self, place: Place, values: Array) -> None:
        """Take in a decoded chunk. Where the disk refuses it, it is decoded again when needed."""
        with contextlib.suppress(OSError):
            self._store()[place] = values
