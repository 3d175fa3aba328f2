"""TIFF in all its layouts, through tifffile. Only the tiles or strips needed are decoded."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from .base import Image, beyond_limits, damaged, full_scale, on_white, spacing_from_density
from .blocks import BlockImage
from .views import Mapped

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
#: Of the largest piece that must be decoded at once.
MAX_BLOCK_BYTES = 2**30
#: Uncompressed strips are read in blocks of this side, whatever their own size.
RAW_SIDE = 512
MICROMETRES = {
    "nm": 1e-3,
    "µm": 1,
    "μm": 1,
    "um": 1,
    "micron": 1,
    "\\u00B5m": 1,
    "mm": 1e3,
    "cm": 1e4,
}


class Unsupported(ValueError):
    """A sound file that is not one flat image."""


def open_tiff(path: Path, start: bytes, raw: bool) -> list[Image]:
    if start[:4] not in SIGNATURES:
        return []
    try:
        with tifffile.TiffFile(path) as file:
            # A label or an overview may come before the scan.
            number = int(np.argmax([series.size for series in file.series]))
            levels = [_level(path, file, series, raw) for series in file.series[number].levels]
            spacing = _spacing(file, number)
    except Unsupported as error:
        raise ValueError(f"{path} {error}") from None
    except Exception as error:  # a damaged header fails in any number of ways
        raise damaged(path, error) from error
    for level in levels:
        level._place_in(levels[0], spacing)
    return levels


def _level(path: Path, file: tifffile.TiffFile, series: Any, raw: bool) -> Image:
    key, pages = series.keyframe, list(series.pages)
    lengths = zip(series.axes, series.shape, strict=True)
    if stacked := [axis for axis, n in lengths if n > 1 and axis not in "YXSCQI"]:
        raise Unsupported(f"is a stack along {' and '.join(stacked)}. Save one plane of it.")
    if any(page is None or page.parent is not file for page in pages):
        raise Unsupported("lacks some of its planes, or keeps them in other files. Save it as one.")
    if len(pages) * key.size != series.size or key.imagedepth > 1 or key.dtype.kind == "c":
        raise Unsupported("is not a flat image of real numbers. Save it as a tiled TIFF.")
    for page in pages:
        end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        if end > file.filehandle.size:
            raise EOFError(f"it has {file.filehandle.size:,} bytes, and needs {end:,}")
    planes, _, height, width, samples = key.shaped
    shape = len(pages) * planes * samples, height, width
    if problem := beyond_limits(*shape):
        raise Unsupported(problem)
    if all(page.is_contiguous for page in pages) and key.is_final and key.dtype.kind != "b":
        block = samples, min(RAW_SIDE, height), min(RAW_SIDE, width)
        decode: Callable[..., Any] = functools.partial(_raw_block, path, pages, file.byteorder)
    else:
        block = (
            samples,
            *((key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, width)),
        )
        decode = _Decoder(path, pages, block)
    if (size := shape[0] * block[1] * block[2] * key.dtype.itemsize) > MAX_BLOCK_BYTES:
        raise Unsupported(
            f"must be decoded {size:,} bytes at a time, and the limit is {MAX_BLOCK_BYTES:,}. "
            "Convert it to a tiled TIFF, for example with `vips tiffsave IN OUT.tif --tile`."
        )
    image = BlockImage(path, shape, key.dtype, block, decode)
    if not raw:
        return _in_plain_colours(image, key, file.is_geotiff)
    return (
        Mapped(image, lambda pixels: pixels[:-1] * (pixels[-1] > 0))
        if _alpha(image, key)
        else image
    )


def _raw_block(
    path: Path, pages: Sequence[Any], byteorder: str, plane: int, row: int, column: int
) -> NDArray[Any]:
    key = pages[0].keyframe
    page, plane = divmod(plane, key.shaped[0])
    dtype, start = key.dtype.newbyteorder(byteorder), pages[page].dataoffsets[0]
    try:
        stored = np.memmap(path, dtype, "r", start, key.shaped)[plane, 0]
    except ValueError as error:
        raise damaged(path, error) from error
    rows, columns = (slice(i * RAW_SIDE, (i + 1) * RAW_SIDE) for i in (row, column))
    return np.array(stored[rows, columns].transpose(2, 0, 1), key.dtype, order="C")


class _Decoder:
    def __init__(self, path: Path, pages: Sequence[Any], block: tuple[int, int, int]) -> None:
        self._path, self._pages, self._block = path, pages, block
        self._key = key = pages[0].keyframe
        self._decode = functools.partial(key.decode, jpegheader=key.jpegheader)
        self._grid = -(-key.imagelength // block[1]), -(-key.imagewidth // block[2])
        if len(key.dataoffsets) < key.shaped[0] * math.prod(self._grid):
            raise EOFError("it lists fewer tiles or strips than its size needs")
        is_slide = key.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and not key.is_geotiff
        self._blank = full_scale(key.dtype) if is_slide else key.nodata
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __call__(self, plane: int, row: int, column: int) -> NDArray[Any]:
        number, plane = divmod(plane, self._key.shaped[0])
        page, index = self._pages[number], (plane * self._grid[0] + row) * self._grid[1] + column
        if not page.databytecounts[index]:  # a sparse file leaves it out
            return np.full(self._block, self._blank, self._key.dtype)
        data = os.pread(self._descriptor, page.databytecounts[index], page.dataoffsets[index])
        try:
            block = self._decode(data, index, jpegtables=page.jpegtables)[0]
        except Exception as error:  # each codec has its own
            raise damaged(self._path, error) from error
        return np.ascontiguousarray(block[0].transpose(2, 0, 1))


def _in_plain_colours(image: Image, key: Any, keeps_all_bands: bool) -> Image:
    """GeoTIFFs often mark a fourth band, such as near infrared, as alpha."""
    kind = key.photometric
    if kind == PHOTOMETRIC.PALETTE and image.shape[0] == 1:
        table = (key.colormap >> (8 if key.colormap.max() > 255 else 0)).astype(np.uint8)
        return Mapped(image, lambda pixels: table.take(pixels[0], 1))
    decoded_to_rgb = kind == PHOTOMETRIC.YCBCR and key.compression == COMPRESSION.JPEG
    if kind > PHOTOMETRIC.RGB and not decoded_to_rgb:
        name = getattr(kind, "name", kind)
        raise Unsupported(f"has its colours as {name}. Save it as grey, RGB or separate bands.")
    if image.dtype.kind == "b":
        image = Mapped(image, lambda pixels: pixels * np.uint8(255))
    if kind == PHOTOMETRIC.MINISWHITE:
        white = image.dtype.type(full_scale(image.dtype))
        image = Mapped(image, lambda pixels: white - pixels)
    if (alpha := _alpha(image, key)) and not keeps_all_bands:
        premultiplied = alpha == EXTRASAMPLE.ASSOCALPHA
        image = Mapped(image, functools.partial(on_white, premultiplied=premultiplied))
    return image


def _alpha(image: Image, key: Any) -> int:
    """The kind of a picture's alpha channel, or 0."""
    is_picture = image.shape[0] == key.samplesperpixel in (2, 4) and len(key.extrasamples) == 1
    return int(key.extrasamples[0]) if is_picture else 0


def _spacing(file: tifffile.TiffFile, number: int) -> tuple[float, float] | None:
    """Micrometres from row to row and from column to column, if the file says."""
    if file.ome_metadata:
        described = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")
        stated = described[number].attrib if number < len(described) else {}
        down, across = (
            float(stated.get(f"PhysicalSize{axis}", 0))
            * MICROMETRES.get(stated.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "YX"
        )
        if down > 0 and across > 0:
            return down, across
    key = file.series[number].keyframe
    unit: dict[int, float] = {
        RESUNIT.INCH: 25_400,
        RESUNIT.CENTIMETER: 1e4,
        RESUNIT.MILLIMETER: 1e3,
        RESUNIT.MICROMETER: 1,
    }
    named = MICROMETRES.get((file.imagej_metadata or {}).get("unit", ""))
    return spacing_from_density(key.resolution, named or unit.get(key.resolutionunit, 0))
