"""Read and write NIfTI through nibabel. Its i, j and k are the columns, rows and slices."""

from __future__ import annotations

import functools
import gzip
import itertools
import math
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..base import damaged
from ..extra import library
from .base import Array, Box, Volume
from .chunks import CHUNK_BYTES, Chunks

GZIP = b"\x1f\x8b"
#: The approximate memory of a compressed file's index and its reader's buffers.
READER_BYTES = 32_000_000
#: Millimetres per unit, by the header's codes for metres and micrometres.
_MILLIMETRES = {1: 1e3, 3: 1e-3}
#: The fields of a header that say where its voxels lie, besides their sizes and unit.
_PLACE = "qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d"
_PLACE_BY_AXIS = "qoffset", "srow"
#: The compressed files whose checksum was right, with the time of their last change.
_CHECKED: set[tuple[Path, int]] = set()


def _header_class(start: bytes) -> str:
    if start[344:348] == b"n+1\0":
        return "Nifti1Header"
    return "Nifti2Header" if start[4:8] == b"n+2\0" else ""


def is_nifti(start: bytes) -> bool:
    """Return whether the first few thousand bytes of a file are NIfTI, compressed or not."""
    try:
        plain = zlib.decompressobj(31).decompress(start, 540) if start.startswith(GZIP) else start
    except zlib.error:
        return False
    return bool(_header_class(plain))


class Nifti(Volume):
    def __init__(self, path: Path) -> None:
        nibabel = library("nibabel", path)
        with path.open("rb") as file:
            is_compressed = file.read(2) == GZIP
        try:
            with gzip.open(path) if is_compressed else path.open("rb") as file:
                kind = getattr(nibabel, _header_class(file.read(540)))
                file.seek(0)
                header = kind.from_fileobj(file)
            shape, self._stored = header.get_data_shape(), header.get_data_dtype()
            affine, (slope, intercept) = header.get_best_affine(), header.get_slope_inter()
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
        self.header, self._is_complete = header, self._stored.kind != "f"
        self._offset = max(header.get_data_offset(), header.single_vox_offset)
        self._rescale, self._compressed = (slope or 1, intercept or 0), None
        if is_compressed:
            self._compressed = _Compressed(path, self._offset, self.shape, self._stored)
            self._cache_bytes = READER_BYTES + self._compressed.chunks.memory_bytes
        elif path.stat().st_size < self._offset + math.prod(shape) * self._stored.itemsize:
            raise damaged(path, "its voxels end early")

    def _read(self, box: Box) -> Array:
        if self._compressed:
            values = self._compressed.read(box)
        else:
            values = np.memmap(self.path, self._stored, "r", self._offset, self.shape)[:, *box]
        slope, intercept = self._rescale
        return values if (slope, intercept) == (1, 0) else values * np.float64(slope) + intercept


class _Compressed:
    """The voxels of a .nii.gz file, which are inflated in chunks of whole slices."""

    def __init__(
        self, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._path, self._offset, self._shape, self._dtype = path, offset, shape, dtype
        self._depth = max(CHUNK_BYTES // (math.prod(shape[2:]) * dtype.itemsize), 1)
        # Given a name, indexed_gzip opens the file for each read, and so holds nothing open.
        indexed = library("indexed_gzip", path).IndexedGzipFile(
            str(path), buffer_size=2**16, readbuf_size=2**18, spacing=2**20
        )
        decode = functools.partial(_inflated, indexed, offset, shape, dtype)
        self.chunks = Chunks(shape, (1, self._depth, *shape[2:]), dtype, decode)
        self._lock, self._version = threading.Lock(), (path, path.stat().st_ctime_ns)

    def read(self, box: Box) -> Array:
        try:
            with self._lock:
                if self._version not in _CHECKED:
                    self._verify_checksum()
            return self.chunks.read(box)
        except (OSError, ValueError, EOFError, zlib.error) as error:
            raise damaged(self._path, "its compressed voxels cannot be read") from error

    def _verify_checksum(self) -> None:
        """Read the whole file once, as a reader that seeks never tests gzip's checksum."""
        channels, depth = self._shape[:2]
        with gzip.open(self._path) as file:
            for channel, front in itertools.product(range(channels), range(0, depth, self._depth)):
                box = slice(channel, channel + 1), slice(front, min(front + self._depth, depth))
                values = _inflated(file, self._offset, self._shape, self._dtype, box)
                self.chunks.keep((channel, front // self._depth, 0, 0), values)
            while file.read(CHUNK_BYTES):
                pass
        _CHECKED.add(self._version)


def _inflated(
    file: Any, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], box: Box
) -> Array:
    """Read the whole slices of the one channel that a box names."""
    size, (channel, slices) = math.prod(shape[2:]) * dtype.itemsize, box[:2]
    file.seek(offset + (channel.start * shape[1] + slices.start) * size)
    count = slices.stop - slices.start
    return np.frombuffer(file.read(count * size), dtype).reshape(1, count, *shape[2:])


def write_nifti(
    file: IO[bytes],
    path: Path,
    channels: int,
    dtype: np.dtype[Any],
    like: Volume,
    pieces: Iterable[Array],
) -> None:
    """Write each channel's slabs in turn with `like`'s geometry, gzipped if `path` ends in .gz."""
    given = like.header if isinstance(like, Nifti) else None
    header = library("nibabel", path).Nifti1Header() if given is None else type(given)()
    header.set_data_shape((*like.shape[:0:-1], channels)[: 3 + (channels > 1)])
    header.set_data_dtype(dtype)
    if given is None:
        header.set_xyzt_units("mm")
        header.set_qform(like.affine, "scanner")
        header.set_sform(like.affine, "scanner")
    else:
        for name in (*_PLACE, *(f"{own}_{axis}" for own in _PLACE_BY_AXIS for axis in "xyz")):
            header[name] = given[name]
        header["pixdim"][:4], header["xyzt_units"] = given["pixdim"][:4], given["xyzt_units"] & 7
    is_compressed = path.suffix.lower() == ".gz"
    with gzip.GzipFile("", "wb", 1, file, mtime=0) if is_compressed else file as target:
        header.write_to(target)
        target.write(bytes(header.get_data_offset() - target.tell()))
        for piece in pieces:
            target.write(np.ascontiguousarray(piece, dtype).data)
