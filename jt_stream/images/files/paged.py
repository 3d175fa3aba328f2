"""Arrays in files that take no memory, however much of them is read or written."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..base import Image, rectangles
from ..opened import Opened
from ..readers.array import ArrayImage
from ..transforms.resample import Nearest, Resampled
from ..volumes.arrays import ArrayVolume

#: The side of the pieces in which a level is made, and the longest side of a pyramid's top.
PIECE, TOP_SIDE = 1024, 256


class Paged(np.ndarray):
    """A memory map that gives its pages back whenever it, or a view of it, is indexed."""

    mapping: mmap.mmap | None = None

    def __array_finalize__(self, parent: Any) -> None:
        self.mapping = getattr(parent, "mapping", None)

    def __getitem__(self, key: Any) -> Any:
        self.release()
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self.release()

    def release(self) -> None:
        if self.mapping is not None:
            self.mapping.madvise(mmap.MADV_DONTNEED)


def paged(file: IO[bytes], shape: Sequence[int], dtype: DTypeLike) -> Paged:
    """The array that fills an open file from its position. A writable file grows to hold it."""
    start, count = file.tell(), math.prod(shape)
    if file.writable():  # or a full disk would kill us
        os.posix_fallocate(file.fileno(), start, count * np.dtype(dtype).itemsize)
    access = mmap.ACCESS_WRITE if file.writable() else mmap.ACCESS_READ
    mapping = mmap.mmap(file.fileno(), 0, access=access)
    array = np.frombuffer(mapping, dtype, count, start).reshape(shape).view(Paged)
    array.mapping = mapping
    return array


def scratch_array(shape: Sequence[int], dtype: DTypeLike, folder: str | None) -> Paged:
    """Zeros, in a file without a name."""
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            return paged(file, shape, dtype)
        except OSError as error:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            raise OSError(
                f"cannot keep {size / 1e9:.3g} GB of scratch in {folder or tempfile.gettempdir()} "
                f"({error}). Free some space, or point scratch= or TMPDIR at a larger disk."
            ) from error


def as_opened(path: Path, array: NDArray[Any]) -> Opened:
    """The image of an array (C, H, W), or the volume of one (C, D, H, W)."""
    if array.ndim == 4:
        return ArrayVolume(path, array.view, "CZYX", None)
    return ArrayImage(path, array.view)


def pyramid_of(image: Image, blend: bool, folder: str | None) -> list[Image]:
    """The image and its halvings, each made from the one before and kept in scratch."""
    levels = [image]
    while max(levels[-1].shape[1:]) > TOP_SIDE:
        height, width = (-(-n // 2) for n in levels[-1].shape[1:])
        source = (Resampled if blend else Nearest)(levels[-1], (height, width))
        array = scratch_array(source.shape, source.dtype, folder)
        for top, left, rows, columns in rectangles(height, width, PIECE):
            array[:, top : top + rows, left : left + columns] = source.read(
                top, left, rows, columns
            )
        levels.append(ArrayImage(image.path, array.view))
    image._coarser = levels[1:]
    return levels
