"""Read PNG and JPEG files. Neither format can be read in pieces, so both are decoded whole."""

from __future__ import annotations

import logging
import struct
import zlib
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from ..base import (
    TO_TILED_TIFF,
    Choices,
    Coding,
    Raster,
    channels_first,
    damaged,
    spacing_from_density,
)
from .array import ArrayImage

#: The limit on a side is libpng's.
MAX_PIXELS, MAX_SIDE = 2**30, 1_000_000
COPIES_WHILE_DECODING = 5
PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
#: The samples of a pixel, by a PNG's colour type.
SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# libpng warns of harmless things, such as interlacing or a colour profile, which is not used here.
logging.getLogger("imagecodecs").addFilter(lambda record: "PNG warning" not in record.getMessage())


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
            raise ValueError(f"{path} is an unsupported JPEG. {TO_TILED_TIFF}") from error
        raise damaged(path, error) from error
    image = ArrayImage(path, pixels.view)
    image._cache_bytes = COPIES_WHILE_DECODING * pixels.nbytes
    return Raster([image], coding, spacing, orientation)


def _orientation(file: PIL.Image.Image) -> int:
    try:
        return int(PIL.Image.Image.getexif(file).get(Base.Orientation, 1))
    except (
        OSError,
        SyntaxError,
        ValueError,
        TypeError,
        struct.error,
    ):  # as viewers do
        return 1


def _decode(path: Path, file: Any, choices: Choices) -> tuple[NDArray[Any], Coding]:
    size = f"{path} is {file.width} x {file.height}. A {file.format} must be decoded whole"
    if file.width * file.height > MAX_PIXELS or max(file.size) > MAX_SIDE:
        limit = f"{MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side"
        raise ValueError(f"{size}, and the limit is {limit}. {TO_TILED_TIFF}")
    try:
        if isinstance(file, PngImageFile):
            return _png(path, file, choices)
        return _jpeg(path, file), Coding(lossy=True)
    except MemoryError:
        raise MemoryError(f"{size}, and there is not enough memory. {TO_TILED_TIFF}") from None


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
    bits, kind = data[24:26]
    # libpng refuses data that ends early, where Pillow would leave the missing rows black.
    pixels = np.atleast_3d(imagecodecs.png_decode(data)).transpose(2, 0, 1)[: SAMPLES[kind]]
    if file.n_frames > 1:
        choices.doubt(f"{path} has {file.n_frames} frames. Save the one that you mean.")
    if bits < 16:  # Only Pillow keeps palette indices and late EXIF, but it drops bits beyond 8.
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
