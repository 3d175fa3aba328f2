"""Arrays in files, which take no lasting memory however much of them is read or written."""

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

from ..base import Image
from ..opened import Opened, slices_of, windows
from ..readers.array import ArrayImage
from ..transforms.resample import Nearest, Resampled
from ..volumes.arrays import ArrayVolume

#: The longest side of a pyramid's coarsest level.
TOP_SIDE = 256


class Paged(np.ndarray):
    """A memory map that releases its pages whenever it, or a view of it, is indexed."""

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
    """Map an array at an open file's position. A writable file grows to hold it."""
    start, count = file.tell(), math.prod(shape)
    if file.writable():  # or a full disk would kill the process with SIGBUS
        os.posix_fallocate(file.fileno(), start, count * np.dtype(dtype).itemsize)
    access = mmap.ACCESS_WRITE if file.writable() else mmap.ACCESS_READ
    mapping = mmap.mmap(file.fileno(), 0, access=access)
    array = np.frombuffer(mapping, dtype, count, start).reshape(shape).view(Paged)
    array.mapping = mapping
    return array


def scratch_array(shape: Sequence[int], dtype: DTypeLike, folder: str | None) -> Paged:
    """Return an array of zeros in an unnamed temporary file."""
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            return paged(file, shape, dtype)
        except OSError as error:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            raise OSError(
                f"cannot keep {size / 1e9:.3g} GB of scratch in {folder or tempfile.gettempdir()} "
                f"({error}). Free some space, or point scratch= or TMPDIR at a larger disk."
            ) from error


def zero_in_bands(array: NDArray[Any], axis: int) -> None:
    """Set an array to zero, a band along `axis` at a time, so that a memory map can page out."""
    step, lines = max(2**20 // math.prod(array.shape[axis + 1 :]), 1), array.swapaxes(0, axis)
    for start in range(0, len(lines), step):
        lines[start : start + step] = 0


def as_opened(path: Path, array: NDArray[Any]) -> Opened:
    """Wrap a (C, H, W) array as an image, or a (C, D, H, W) array as a volume."""
    if array.ndim == 4:
        return ArrayVolume(path, array.view, "CZYX", None)
    return ArrayImage(path, array.view)


def pyramid_sizes(size: tuple[int, int]) -> list[tuple[int, int]]:
    """Return a size and its successive halvings."""
    half = -(-size[0] // 2), -(-size[1] // 2)
    return [size, *pyramid_sizes(half)] if max(size) > TOP_SIDE else [size]


def pyramid_of(image: Image, blend: bool, folder: str | None) -> list[Image]:
    """Return the image and its successive halvings, which are kept in scratch files."""
    levels = [image]
    for height, width in pyramid_sizes(image.shape[1:])[1:]:
        source = (Resampled if blend else Nearest)(levels[-1], (height, width))
        array = scratch_array(source.shape, source.dtype, folder)
        for corner, size in windows((height, width)):
            array[:, *slices_of((corner, size))] = source.read(*corner, *size)
        levels.append(ArrayImage(image.path, array.view))
    image._coarser = levels[1:]
    return levels
