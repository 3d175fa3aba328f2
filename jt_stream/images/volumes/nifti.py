"""NIfTI files, through nibabel. Their i, j and k are the columns, the rows and the slices."""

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
#: What the index of a compressed file and its reader's buffers take, about.
READER_BYTES = 32_000_000
#: By the code of a header's unit of length: metres and micrometres.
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
        self.header, self._is_complete = header, self._stored.kind != "f"
        self._offset = max(header.get_data_offset(), header.single_vox_offset)
        self._line, self._packed = (slope or 1, level or 0), None
        if is_packed:
            self._packed = _Packed(path, self._offset, self.shape, self._stored)
            self._cache_bytes = READER_BYTES + self._packed.chunks.memory_bytes
        elif path.stat().st_size < self._offset + math.prod(shape) * self._stored.itemsize:
            raise damaged(path, "its voxels end early")

    def _read(self, box: Box) -> Array:
        if self._packed:
            values = self._packed.read(box)
        else:
            values = np.memmap(self.path, self._stored, "r", self._offset, self.shape)[:, *box]
        slope, level = self._line
        return values if (slope, level) == (1, 0) else values * np.float64(slope) + level


class _Packed:
    """The voxels of a compressed file. They are inflated in chunks of whole slices."""

    def __init__(
        self, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._path, self._offset, self._shape, self._dtype = path, offset, shape, dtype
        self._depth = max(CHUNK_BYTES // (math.prod(shape[2:]) * dtype.itemsize), 1)
        # It opens the file for each read, and so holds nothing open.
        indexed = library("indexed_gzip", path).IndexedGzipFile(
            str(path), buffer_size=2**16, readbuf_size=2**18, spacing=2**20
        )
        decode = functools.partial(_inflated, indexed, offset, shape, dtype)
        self.chunks = Chunks(shape, (1, self._depth, *shape[2:]), dtype, decode)
        self._lock, self._is_checked = threading.Lock(), False

    def read(self, box: Box) -> Array:
        try:
            with self._lock:
                if not self._is_checked:
                    self._check()
                    self._is_checked = True
            return self.chunks.read(box)
        except (OSError, ValueError, EOFError, zlib.error) as error:
            raise damaged(self._path, "its compressed voxels cannot be read") from error

    def _check(self) -> None:
        """gzip's checksum is of the whole file, so a reader that seeks never tests it."""
        if (version := (self._path, self._path.stat().st_ctime_ns)) in _CHECKED:
            return
        channels, depth = self._shape[:2]
        with gzip.open(self._path) as file:
            for channel, front in itertools.product(range(channels), range(0, depth, self._depth)):
                box = slice(channel, channel + 1), slice(front, min(front + self._depth, depth))
                values = _inflated(file, self._offset, self._shape, self._dtype, box)
                self.chunks.keep((channel, front // self._depth, 0, 0), values)
            while file.read(CHUNK_BYTES):
                pass
        _CHECKED.add(version)


def _inflated(
    file: Any, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], box: Box
) -> Array:
    """The whole slices of one channel that a box names."""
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
    """Write the slabs of each channel in turn where `like` lies, compressed if `path` is."""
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
    is_packed = path.suffix.lower() == ".gz"
    with gzip.GzipFile("", "wb", 1, file, mtime=0) if is_packed else file as target:
        header.write_to(target)
        target.write(bytes(header.get_data_offset() - target.tell()))
        for piece in pieces:
            target.write(np.ascontiguousarray(piece, dtype).data)
