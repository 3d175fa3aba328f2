"""Arrays that wait in a file. It has no name, so it is gone however the process ends."""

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


class Receipt(NamedTuple):
    """An array's place in a file, which stays open for as long as it has a receipt."""

    file: ScratchFile
    offset: int
    nbytes: int

    def read(self, into: NDArray[Any]) -> None:
        assert into.nbytes == self.nbytes
        self.file.read(self.offset, into)

    def mapped(self) -> NDArray[np.uint8]:
        """Its bytes, of which only those that are touched are read."""
        return np.memmap(self.file.stream, np.uint8, "r", self.offset, (self.nbytes,))


class ScratchFile:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        with self._explained():
            self.stream = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (it lives as we do)
        self.close = weakref.finalize(self, _discard, self.stream)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot write scratch to {self._folder}: {error}. {DISK_REMEDY}"
            ) from error

    def put(self, array: NDArray[Any]) -> Receipt:
        with self._explained():
            offset = self.stream.seek(0, os.SEEK_END)
            self.stream.write(np.ascontiguousarray(array).data)
            self.stream.flush()
        COUNTS["bytes on disk"] += array.nbytes
        return Receipt(self, offset, array.nbytes)

    def read(self, offset: int, into: NDArray[Any]) -> None:
        self.stream.seek(offset)
        if self.stream.readinto(into.data) != into.nbytes:
            raise OSError(f"a scratch file in {self._folder} was cut short while in use")


def _discard(file: Any) -> None:
    with contextlib.suppress(OSError):  # closing tries again to write what a full disk refused
        file.close()
