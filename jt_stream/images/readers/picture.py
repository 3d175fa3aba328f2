"""PNG and JPEG, through Pillow. Neither format can be read in pieces."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from ..base import Choices, Coding, Raster, channels_first, damaged, spacing_from_density
from .array import ArrayImage

MAX_PIXELS = 2**30
COPIES_WHILE_DECODING = 5
PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
TO_TIFF = "Convert it to a tiled TIFF, for example with `vips tiffsave IN OUT.tif --tile`."
#: The samples of a pixel, by a PNG's colour type.
SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
#: The first row and column of each pass of an interlaced PNG, and their steps.
ADAM7 = [
    (0, 0, 8, 8),
    (0, 4, 8, 8),
    (4, 0, 8, 4),
    (0, 2, 4, 4),
    (2, 0, 4, 2),
    (0, 1, 2, 2),
    (1, 0, 2, 1),
]


def open_picture(path: Path, start: bytes, choices: Choices) -> Raster | None:
    if not start.startswith((PNG, JPEG)):
        return None
    try:  # not by PIL.Image.open, whose limit on size is a global setting and too low for our users
        with (PngImageFile if start.startswith(PNG) else JpegImageFile)(path) as file:
            pixels, coding = _decode(path, file, choices)
            spacing = spacing_from_density(file.info.get("dpi", (0, 0)), 25_400)
            orientation = _orientation(file)
    except (OSError, SyntaxError, EOFError, zlib.error, imagecodecs.PngError) as error:
        if "cannot handle" in str(error):  # such as 12 bits
            raise ValueError(f"{path} is a kind of JPEG that is not read. {TO_TIFF}") from error
        raise damaged(path, error) from error
    image = ArrayImage(path, pixels.view)
    image._cache_bytes = COPIES_WHILE_DECODING * pixels.nbytes
    return Raster([image], coding, spacing, orientation)


def _orientation(file: PIL.Image.Image) -> int:
    try:
        return int(PIL.Image.Image.getexif(file).get(Base.Orientation, 1))
    except (OSError, SyntaxError, ValueError, TypeError, struct.error):  # viewers pass it over too
        return 1


def _decode(path: Path, file: Any, choices: Choices) -> tuple[NDArray[Any], Coding]:
    size = f"{path} is {file.width} x {file.height}. A {file.format} must be decoded whole"
    if file.width * file.height > MAX_PIXELS:
        raise ValueError(f"{size}, and the limit is {MAX_PIXELS:,} pixels. {TO_TIFF}")
    try:
        if isinstance(file, PngImageFile):
            return _png(path, file, choices)
        return _jpeg(path, file), Coding(lossy=True)
    except MemoryError:
        raise MemoryError(f"{size}, and there is not enough memory. {TO_TIFF}") from None


def _jpeg(path: Path, file: JpegImageFile) -> NDArray[Any]:
    decoder, _, _, arguments = file.tile[0]
    file.load()
    # libjpeg makes up for missing data with grey. Without the end mark, it would wait for more.
    corner = np.asarray(file.crop((file.width - 1, file.height - 1, *file.size)))
    if (np.abs(corner - 127.5) < 1).all() and not file.info.get("progressive"):
        data = path.read_bytes().removesuffix(b"\xff\xd9") + bytes(8)
        try:
            PIL.Image.frombytes(file.mode, file.size, data, decoder, arguments)
        except ValueError as error:
            raise EOFError("its data ends early") from error
    return channels_first(file if file.mode in ("L", "RGB") else file.convert("RGB"))


def _png(path: Path, file: PngImageFile, choices: Choices) -> tuple[NDArray[Any], Coding]:
    data, transparency = path.read_bytes(), choices.alpha is not False
    bits, kind, _, _, interlaced = data[24:29]
    if _count_png_bytes(data) < _png_bytes(*file.size, bits * SAMPLES[kind], bool(interlaced)):
        raise EOFError("its data ends early")
    if file.n_frames > 1:
        choices.doubt(f"{path} has {file.n_frames} frames. Save the one that you mean.")
    if bits == 16:  # Pillow would keep 8
        pixels = np.atleast_3d(imagecodecs.png_decode(data)).transpose(2, 0, 1)[: SAMPLES[kind]]
    else:
        pixels = channels_first(file.convert("L") if file.mode == "1" else file)
    key = file.info.get("transparency") if transparency else None
    if file.mode == "P":
        return pixels, Coding(palette=_palette(file, key))
    if bits < 8:
        pixels //= 255 // (2**bits - 1)
        key = key and min(key, 2**bits - 1)
    return pixels, Coding(
        bits=bits if bits < 8 else None,
        alpha=transparency and len(pixels) in (2, 4),
        transparent=None if key is None else tuple(np.ravel(key)),
    )


def _palette(file: PngImageFile, transparency: int | bytes | None) -> NDArray[np.uint8]:
    table, colours = np.zeros((256, 4), np.uint8), np.reshape(file.getpalette() or (), (-1, 3))
    table[: len(colours), :3], table[:, 3] = colours, 255
    if isinstance(transparency, bytes):
        table[: len(transparency), 3] = list(transparency)
    elif transparency is not None:
        table[transparency, 3] = 0
    return table.T[: 3 if transparency is None else 4]


def _png_bytes(width: int, height: int, bits: int, interlaced: bool) -> int:
    """The length of a PNG's data, once inflated. Each row starts with a byte for its filter."""
    passes = (
        (len(range(top, height, down)), len(range(left, width, across)))
        for top, left, down, across in (ADAM7 if interlaced else [(0, 0, 1, 1)])
    )
    return sum(rows * (1 + (columns * bits + 7) // 8) for rows, columns in passes if columns)


def _count_png_bytes(data: bytes) -> int:
    """Pillow leaves the rows black that a PNG has no data for."""
    inflater = zlib.decompressobj()
    return sum(len(inflater.decompress(piece)) for piece in _png_data(memoryview(data)))


def _png_data(data: memoryview) -> Iterator[memoryview]:
    """In pieces that inflate to a few megabytes at most."""
    at = len(PNG)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk, at = data[at + 8 : at + 8 + length], at + length + 12
        if kind == b"IDAT":
            yield from (chunk[start : start + 8192] for start in range(0, len(chunk), 8192))
