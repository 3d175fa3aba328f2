"""Read the stored numbers of TIFF pages, decoding only the tiles or strips that are needed."""

from __future__ import annotations

import functools
import io
import math
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import TiffImagePlugin
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF

from ..base import TO_TILED_TIFF, Image, beyond_limits, channels_first, damaged
from ..values.colours import from_ycbcr
from .blocks import BlockImage

#: The limit on a tile or strip, which must be decoded at once.
MAX_BLOCK_BYTES = 2**30
#: Uncompressed strips are read in blocks of this side, whatever their own size.
RAW_SIDE = 512
FAX = COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4
#: FillOrder, T4Options and T6Options.
FAX_TAGS = 266, 292, 293
#: How a JPEG 2000 codestream starts, and the place of its second component's horizontal step.
CODESTREAM, CHROMA_STEP = b"\xff\x4f\xff\x51", 46

Decode = Callable[[int, int, int], NDArray[Any]]


class Unsupported(ValueError):
    """An undamaged file that cannot be read as one flat image."""


def _lacks_codec(key: Any, cause: object = "") -> str:
    return (
        f"is stored with {getattr(key.compression, 'name', key.compression)} compression, in a "
        f"form that the installed decoders do not read{cause and f' ({cause})'}. Save it with "
        "deflate or LZW."
    )


class Pages:
    """TIFF pages of one shape. With `as_rows`, a page is an image row and its columns are bands."""

    def __init__(self, path: Path, pages: Sequence[Any], count: int, as_rows: bool = False) -> None:
        """`count` exceeds the listed `pages` if the others follow the first in the file."""
        self._path, self._pages, self._as_rows = path, pages, as_rows
        self.key = key = pages[0].keyframe
        planes, _, height, width, samples = key.shaped
        self.shape = (count * planes * samples, height, width)
        if as_rows:
            self.shape = width, count, height
        if problem := beyond_limits(*self.shape):
            raise Unsupported(problem)
        if key.compression not in FAX and key.compression not in TIFF.DECOMPRESSORS:
            raise Unsupported(_lacks_codec(key))
        ends = [max(map(sum, zip(p.dataoffsets, p.databytecounts, strict=True))) for p in pages]
        self._starts = [page.dataoffsets[0] for page in pages]
        if count > len(pages):
            self._starts = [self._starts[0] + number * key.nbytes for number in range(count)]
            ends.append(self._starts[-1] + key.nbytes)
        if max(ends) > (size := key.parent.filehandle.size):
            raise EOFError(f"it has {size:,} bytes, and needs {max(ends):,}")
        self._is_raw = all(p.is_contiguous for p in pages) and key.is_final and key.dtype != bool
        self._decode = functools.partial(key.decode, jpegheader=key.jpegheader)  # reads the file
        # Programs other than Aperio's use this compression code for any JPEG 2000.
        self._is_ycbcr = key.compression == COMPRESSION.APERIO_JP2000_YCBC and (
            key.photometric == PHOTOMETRIC.YCBCR or key.parent.is_svs
        )
        self.is_sparse = not all(all(page.databytecounts) for page in pages)
        if self._is_raw:
            self._block = samples, min(RAW_SIDE, height), min(RAW_SIDE, width)
        else:
            tile = (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, width)
            self._block = samples, tile[0], tile[1]
        self._grid = -(-height // self._block[1]), -(-width // self._block[2])
        if not self._is_raw and len(key.dataoffsets) < planes * math.prod(self._grid):
            raise EOFError("it lists fewer tiles or strips than its size needs")

    def image(self, missing: Decode | float) -> Image:
        """Return the image. `missing` is the value, or the decoder, of a sparse file's holes."""
        block: Any
        block, decode = self._block, self._raw if self._is_raw else self._decoder(missing)
        if self._as_rows and self._is_raw and set(np.diff(self._starts)) == {self.key.nbytes}:
            block, decode = (
                (self.shape[0], *(min(RAW_SIDE, n) for n in self.shape[1:])),
                self._raw_rows,
            )
        elif self._as_rows:
            block, decode = (self.shape[0], 1, self.shape[2]), functools.partial(self._row, decode)
        elif self.key.photometric == PHOTOMETRIC.YCBCR and self.key.shaped[0] == 3:
            block, decode = (3, *block[1:]), functools.partial(_from_planes, decode)
        size = self.shape[0] * block[1] * block[2] * self.key.dtype.itemsize
        if size > MAX_BLOCK_BYTES:
            raise Unsupported(
                f"must be decoded {size:,} bytes at a time, and the limit is {MAX_BLOCK_BYTES:,}. "
                + TO_TILED_TIFF
            )
        return BlockImage(self._path, self.shape, self.key.dtype, block, decode)

    def _row(self, decode: Decode, _: int, row: int, __: int) -> NDArray[Any]:
        down, across = map(range, self._grid)
        page = np.block([[decode(row, y, x)[0] for x in across] for y in down])
        return page[: self.shape[2], : self.shape[0]].T[:, None]

    def _raw(self, plane: int, row: int, column: int) -> NDArray[Any]:
        page, plane = divmod(plane, self.key.shaped[0])
        return _square(self._mapped(page, self.key.shaped)[plane, 0], row, column)

    def _raw_rows(self, _: int, row: int, column: int) -> NDArray[Any]:
        return _square(self._mapped(0, (*self.shape[1:], self.shape[0])), row, column)

    def _mapped(self, page: int, shape: tuple[int, ...]) -> NDArray[Any]:
        dtype = self.key.dtype.newbyteorder(self.key.parent.byteorder)
        try:
            return np.memmap(self._path, dtype, "r", self._starts[page], shape)
        except ValueError as error:
            raise damaged(self._path, error) from error

    def _decoder(self, missing: Decode | float) -> Decode:
        key, descriptor = self.key, os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        unpack = self._fax if key.compression in FAX else self._unpack

        def decode(plane: int, row: int, column: int) -> NDArray[Any]:
            number, own = divmod(plane, key.shaped[0])
            page, index = self._pages[number], (own * self._grid[0] + row) * self._grid[1] + column
            if not page.databytecounts[index]:
                if callable(missing):
                    return missing(plane, row, column)
                return np.full(self._block, missing, key.dtype)
            data = os.pread(descriptor, page.databytecounts[index], page.dataoffsets[index])
            try:
                return unpack(data, page, index)
            except (ImportError, NotImplementedError) as error:
                raise ValueError(f"{self._path} {_lacks_codec(key, error)}") from error
            except MemoryError:
                raise
            except Exception as error:  # each codec has its own exception
                raise damaged(self._path, error) from error

        return decode

    def _unpack(self, data: bytes, page: Any, index: int) -> NDArray[Any]:
        if self.key.compression == COMPRESSION.JPEG and self.key.shaped[0] > 1:
            # tifffile would ask each grey plane for the colours of the whole.
            return np.asarray(imagecodecs.jpeg_decode(data, tables=page.jpegtables))[None]
        is_plain_float = self.key.dtype.kind == "f" and self.key.predictor == 1
        if self.key.compression == COMPRESSION.LERC and is_plain_float:
            return self._lerc(data)
        block = self._decode(data, index, jpegtables=page.jpegtables)[0]
        pixels = np.ascontiguousarray(block[0].transpose(2, 0, 1))
        # OpenJPEG turns YCbCr into RGB only where the chroma is subsampled.
        if self._is_ycbcr and len(pixels) == 3 and data.startswith(CODESTREAM):
            return from_ycbcr(pixels) if data[CHROMA_STEP] == 1 else pixels
        return pixels

    def _lerc(self, data: bytes) -> NDArray[Any]:
        """Decode floats with their NaN, which LERC stores as a mask that tifffile drops."""
        values, valid = imagecodecs.lerc_decode(data, masks=True)
        values = values.view(self.key.dtype.newbyteorder(self.key.parent.byteorder))
        pixels = values.reshape(-1, self._block[2], self._block[0]).transpose(2, 0, 1)
        kept = True if valid is None else np.reshape(valid, (-1, *pixels.shape[1:]))
        return np.ascontiguousarray(np.where(kept, pixels, np.nan), self.key.dtype)

    def _fax(self, data: bytes, _: Any, index: int) -> NDArray[Any]:
        """Decode a fax strip with Pillow, as a one-strip TIFF. imagecodecs needs NumPy 2 for it."""
        _, rows, columns = self._block
        if not self.key.is_tiled:
            rows = min(rows, self.key.imagelength - index % self._grid[0] * rows)
        tags = TiffImagePlugin.ImageFileDirectory_v2()
        tags.update({256: columns, 257: rows, 258: 1, 259: int(self.key.compression), 262: 1})
        tags.update({273: 0, 278: rows, 279: len(data)})  # the offset counts from the tags' end
        tags.update({n: int(self.key.tags[n].value) for n in FAX_TAGS if n in self.key.tags})
        tags.save(file := io.BytesIO())
        with TiffImagePlugin.TiffImageFile(io.BytesIO(file.getvalue() + data)) as strip:
            strip.im = PIL.Image.new("1", strip.size).im  # or Pillow's limit on size would apply
            return channels_first(strip.convert("L")) > 0


def _square(stored: NDArray[Any], row: int, column: int) -> NDArray[Any]:
    """Copy one block of an (H, W, C) array, as CHW in native byte order."""
    rows, columns = (slice(i * RAW_SIDE, (i + 1) * RAW_SIDE) for i in (row, column))
    dtype = stored.dtype.newbyteorder("=")
    return np.array(stored[rows, columns].transpose(2, 0, 1), dtype, order="C")


def _from_planes(decode: Decode, plane: int, row: int, column: int) -> NDArray[Any]:
    return from_ycbcr(np.concatenate([decode(3 * plane + i, row, column) for i in range(3)]))
