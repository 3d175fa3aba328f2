"""Arrays that wait in a file. It has no name, so it is gone however the process ends."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .plan import format_bytes

MEND = "Free some space, point TMPDIR at a larger disk, or use a larger tile."


class Receipt(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class ScratchFile:
    def __init__(self, size: int) -> None:
        """Refuses at once if there is no room for `size` bytes."""
        self._folder = tempfile.gettempdir()
        free = shutil.disk_usage(self._folder).free
        if free < size:
            raise OSError(
                f"this pass keeps {format_bytes(size)} of seams in {self._folder}, which has "
                f"{format_bytes(free)} free. {MEND}"
            )
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as this object)
        weakref.finalize(self, self._file.close)

    def put(self, array: NDArray[Any]) -> Receipt:
        try:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(array.tobytes())
            self._file.flush()
        except OSError as error:
            raise OSError(f"cannot write seams to {self._folder}: {error}. {MEND}") from error
        return Receipt(offset, array.shape, array.dtype)

    def get(self, receipt: Receipt) -> NDArray[Any]:
        self._file.seek(receipt.offset)
        size = int(np.prod(receipt.shape)) * receipt.dtype.itemsize
        return np.frombuffer(self._file.read(size), receipt.dtype).reshape(receipt.shape)
