"""NIfTI files, through nibabel. Their i, j and k are the columns, the rows and the slices."""

from __future__ import annotations

import functools
import gzip
import math
import threading
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..base import damaged
from ..extra import library
from .base import Array, Box, Volume

GZIP = b"\x1f\x8b"
#: What the index of a compressed file and its reader's buffers take, about.
READER_BYTES = 32_000_000
#: By the code of a header's unit of length: metres and micrometres.
_MILLIMETRES = {1: 1e3, 3: 1e-3}


def _header_class(start: bytes) -> str:
    if start[344:348] == b"n+1\0":
        return "Nifti1Header"
    return "Nifti2Header" if start[4:8] == b"n+2\0" else ""


def is_nifti(start: bytes) -> bool:
    """From a file's first few thousand bytes."""
    try:
        plain = zlib.decompressobj(31).decompress(start, 540) if start.startswith(GZIP) else start
    except zlib.error:
        return False
    return bool(_header_class(plain))


class Nifti(Volume):
    def __init__(self, path: Path) -> None:
        nibabel = library("nibabel", path)
        with path.open("rb") as file:
            is_packed = file.read(2) == GZIP
        self._lock, self._cache_bytes = threading.Lock(), READER_BYTES * is_packed
        # It opens the file for each read, and so holds nothing open.
        self._packed: Any = is_packed and library("indexed_gzip", path).IndexedGzipFile(
            str(path), buffer_size=2**16, readbuf_size=2**18, spacing=2**20
        )
        try:
            with gzip.open(path) if is_packed else path.open("rb") as file:
                kind = getattr(nibabel, _header_class(file.read(540)))
                file.seek(0)
                header = kind.from_fileobj(file)
            shape, self._stored = header.get_data_shape(), header.get_data_dtype()
            affine, (slope, level) = header.get_best_affine(), header.get_slope_inter()
        except (OSError, EOFError, zlib.error, nibabel.spatialimages.HeaderDataError) as error:
            raise damaged(path, error) from error
        if len(shape) < 3 or sum(n > 1 for n in shape[3:]) > 1 or self._stored.kind not in "uif":
            raise ValueError(
                f"{path} holds {self._stored} of shape {shape}. A volume is real numbers along "
                "three axes, and perhaps one more for its channels."
            )
        affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1)
        is_placed = bool(header["sform_code"] or header["qform_code"])
        super().__init__(path, (math.prod(shape[3:]), *shape[2::-1]), affine, is_placed)
        self._offset = max(header.get_data_offset(), header.single_vox_offset)
        self._line, self._is_checked = (slope or 1, level or 0), False
        end = self._offset + math.prod(shape) * self._stored.itemsize
        if not is_packed and path.stat().st_size < end:
            raise damaged(path, "its voxels end early")

    def _read(self, box: Box) -> Array:
        if self._packed:
            with self._lock:
                values = self._inflated(box)
        else:
            values = np.memmap(self.path, self._stored, "r", self._offset, self.shape)[:, *box]
        slope, level = self._line
        return values if (slope, level) == (1, 0) else values * np.float64(slope) + level

    def _inflated(self, box: Box) -> Array:
        """Whole slices, one after the other, as a seek would inflate what it skips anyway."""
        channels, depth, height, width = self.shape
        size, slices = height * width * self._stored.itemsize, range(depth)[box[0]]
        values = np.empty((channels, *(own.stop - own.start for own in box)), self._stored)
        try:
            if not self._is_checked:
                _verify(self.path, self.path.stat().st_ctime_ns)
                self._is_checked = True
            for channel in range(channels):
                self._packed.seek(self._offset + (channel * depth + slices.start) * size)
                for into in values[channel]:
                    whole = np.frombuffer(self._packed.read(size), self._stored)
                    into[...] = whole.reshape(height, width)[box[1:]]
        except (OSError, ValueError, EOFError, zlib.error) as error:
            raise damaged(self.path, "its compressed voxels cannot be read") from error
        return values


@functools.lru_cache(2**16)
def _verify(path: Path, changed: int) -> None:
    """gzip's checksum is of the whole file, so a reader that seeks never tests it."""
    with gzip.open(path) as file:
        while file.read(2**22):
            pass


def write_nifti(
    file: IO[bytes],
    path: Path,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    affine: Array,
    pieces: Iterable[Array],
) -> None:
    """A volume (C, D, H, W) from the slabs of each channel in turn, compressed if `path` is."""
    header = library("nibabel", path).Nifti1Header()
    header.set_data_shape(tuple(shape[shape[0] == 1 :])[::-1])
    header.set_data_dtype(dtype)
    header.set_xyzt_units("mm")
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    is_packed = path.suffix.lower() == ".gz"
    with gzip.GzipFile("", "wb", 1, file, mtime=0) if is_packed else file as target:
        header.write_to(target)
        target.write(bytes(header.get_data_offset() - target.tell()))
        for piece in pieces:
            target.write(np.ascontiguousarray(piece, dtype).data)
