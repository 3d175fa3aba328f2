"""Arrays that wait in a file. It has no name, so it is gone however the process ends."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..plan.report import format_bytes

MEND = "Free some space, or point scratch= or TMPDIR at a larger disk."


def require_room(folder: str, size: float, advice: str = "") -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise OSError(
            f"this pass keeps {format_bytes(size)} of scratch files in {folder}, which has "
            f"{format_bytes(free)} free. {MEND}{advice}"
        )


class Receipt(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class ScratchFile:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        with self._explained():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (it lives as we do)
        self.close = weakref.finalize(self, _discard, self._file)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"cannot write scratch to {self._folder}: {error}. {MEND}") from error

    def put(self, array: NDArray[Any]) -> Receipt:
        with self._explained():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        return Receipt(offset, array.shape, array.dtype)

    def get(self, receipt: Receipt, into: NDArray[Any] | None = None) -> NDArray[Any]:
        array = np.empty(receipt.shape, receipt.dtype) if into is None else into
        self._file.seek(receipt.offset)
        if self._file.readinto(array.data) != array.nbytes:
            raise OSError(f"a scratch file in {self._folder} was cut short while in use")
        return array


def _discard(file: Any) -> None:
    with contextlib.suppress(OSError):  # closing tries again to write what a full disk refused
        file.close()
