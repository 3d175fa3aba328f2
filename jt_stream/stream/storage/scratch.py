"""`ScratchFile`: arrays spilled to an unnamed file, which is gone however the process ends."""

from __future__ import annotations

import contextlib
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..counters import COUNTS
from ..plan.memory.policy import DISK_REMEDY


class SpilledArray(NamedTuple):
    """An array's place in a scratch file, which stays open while any of these refers to it."""

    file: ScratchFile
    offset: int
    nbytes: int

    def read(self, into: NDArray[Any]) -> None:
        assert into.nbytes == self.nbytes
        self.file.stream.seek(self.offset)
        if self.file.stream.readinto(into.data) != into.nbytes:
            raise OSError(f"a scratch file in {self.file.folder} was cut short while in use")

    def mapped(self) -> NDArray[np.uint8]:
        """Return the bytes as a memory map, so that only those that are touched are read."""
        return np.memmap(self.file.stream, np.uint8, "r", self.offset, (self.nbytes,))


class ScratchFile:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        with self._explained():
            self.stream = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (`close` ends it)
        self.close = weakref.finalize(self, _discard, self.stream)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot write scratch to {self.folder}: {error}. {DISK_REMEDY}"
            raise OSError(message) from error

    def put(self, array: NDArray[Any]) -> SpilledArray:
        with self._explained():
            offset = self.stream.seek(0, os.SEEK_END)
            self.stream.write(np.ascontiguousarray(array).data)
            self.stream.flush()
        COUNTS["bytes on disk"] += array.nbytes
        return SpilledArray(self, offset, array.nbytes)


def _discard(file: Any) -> None:
    with contextlib.suppress(OSError):  # closing tries again to write what a full disk refused
        file.close()
