"""Read whole-slide images, through OpenSlide wherever it gives the stored pixels."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import PIL.Image
from numpy.typing import NDArray

from ..base import Choices, Image, Raster, channels_first, damaged
from ..transforms.views import Mapped
from .blocks import CACHE_BYTES, BlockImage
from .dicom_slides import stated_spacings
from .tiff import SIGNATURES, raster_of, reading
from .tiff_pages import Pages

#: Above level 0, OpenSlide's pixels depend on where a read starts, so reads keep to one grid.
BLOCK = 512
UINT8 = np.dtype(np.uint8)
Size = tuple[int, int]


def _failure(path: Path, error: Exception) -> ValueError:
    if any(word in str(error).lower() for word in ("unsupported", "not supported")):
        return ValueError(
            f"{path} is a kind of slide that OpenSlide does not read ({error}). Export it from "
            "its scanner's software as a tiled TIFF."
        )
    return damaged(path, error)


def _region(
    path: Path, slide: openslide.OpenSlide, level: int, corner: Size, size: Size
) -> NDArray[Any]:
    """Read a region as RGB. Areas that the scanner left out have the background colour."""
    try:
        region = slide.read_region(corner[::-1], level, size[::-1])
    except openslide.OpenSlideError as error:
        raise _failure(path, error) from error
    colour = slide.properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")
    flat = PIL.Image.new("RGB", region.size, f"#{colour}")
    flat.paste(region, mask=region)
    return channels_first(flat)


class _Finest(Image):
    _cache_bytes = CACHE_BYTES  # the size of OpenSlide's own cache

    def __init__(self, path: Path, slide: openslide.OpenSlide) -> None:
        super().__init__(path, (3, *slide.dimensions[::-1]), UINT8)
        self._slide = slide

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return _region(self.path, self._slide, 0, (top, left), (height, width))


def _block(
    path: Path, slide: openslide.OpenSlide, level: int, size: tuple[int, int], *place: int
) -> NDArray[Any]:
    top, left = (
        round(index * side * slide.level_downsamples[level])
        for index, side in zip(place[1:], size, strict=True)
    )
    return _region(path, slide, level, (top, left), size)


def open_slide(path: Path, start: bytes, choices: Choices) -> Raster | None:
    """Open a slide, or return None if OpenSlide would reduce a TIFF's bands to 8-bit RGB."""
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor in (None, "generic-tiff"):
        return None
    pages: list[Pages] = []
    if start.startswith(SIGNATURES) and vendor != "hamamatsu":
        with reading(path) as file:
            tiled = [page for own in file.pages if (page := own.aspage()).is_tiled]
            key = max(tiled, key=lambda page: page.size)
            is_rgb = key.bitspersample == 8 and key.dtype == UINT8 and key.samplesperpixel in (1, 3)
            if vendor == "aperio":
                pages = [Pages(path, [page], 1) for page in tiled]
            if pages and not is_rgb:
                return raster_of(pages, _aperio_spacing(key.description), choices)
        if not is_rgb:
            return None
    try:
        slide = openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        raise _failure(path, error) from error
    sizes = [own[::-1] for own in slide.level_dimensions]
    if vendor == "dicom" and len(sizes) > 1 and not choices.raw:
        sizes = _unpadded(sizes, stated_spacings(path))
    levels = [_Finest(path, slide)] + [
        _level(path, slide, level, sizes[level], pages) for level in range(1, len(sizes))
    ]
    x, y = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    for image in levels:
        image._bounds, image._origin = _bounds(slide), (x, y)
    names = openslide.PROPERTY_NAME_MPP_Y, openslide.PROPERTY_NAME_MPP_X
    down, across = (float(slide.properties.get(name, 0)) for name in names)
    return Raster(levels, spacing=(down, across) if down > 0 and across > 0 else None)


def _unpadded(sizes: list[Size], spacings: Mapping[Size, float]) -> list[Size]:
    """Return each level's size without the padding to whole tiles that DICOM scanners add."""
    if not all(map(spacings.get, sizes)):
        return sizes
    wanted = (np.multiply(sizes[0], spacings[sizes[0]] / spacings[own]) for own in sizes)
    return [
        own if np.abs(exact - own).max() <= 1 else (round(exact[0]), round(exact[1]))
        for own, exact in zip(sizes, wanted, strict=True)
    ]


def _level(
    path: Path, slide: openslide.OpenSlide, level: int, size: Size, pages: list[Pages]
) -> Image:
    """Open a coarser level, from its TIFF page if `pages` has it.

    OpenSlide takes positions in level 0, and blurs a level in which they fall between pixels.
    """
    block = functools.partial(_block, path, slide, level)
    stored = next((own for own in pages if own.shape[1:] == size), None)
    if stored is None:
        return BlockImage(
            path, (3, *size), UINT8, (3, BLOCK, BLOCK), functools.partial(block, (BLOCK, BLOCK))
        )
    tile, bands = (stored.key.tilelength, stored.key.tilewidth), stored.shape[0]
    image = stored.image(lambda *place: block(tile, *place)[:bands])
    return image if bands == 3 else Mapped(image, lambda pixels: pixels.repeat(3, 0))


def _bounds(slide: openslide.OpenSlide) -> tuple[tuple[float, float], ...] | None:
    spans = []
    for axis, side, length in zip("yx", ("height", "width"), slide.dimensions[::-1], strict=True):
        first = int(slide.properties.get(f"openslide.bounds-{axis}", 0))
        stop = first + int(slide.properties.get(f"openslide.bounds-{side}", length))
        spans.append((max(first / length, 0), min(stop / length, 1)))
    return None if spans == [(0, 1), (0, 1)] else tuple(spans)


def _aperio_spacing(description: str) -> tuple[float, float] | None:
    fields = (field.partition("=") for field in description.split("|"))
    stated = next((value for name, _, value in fields if name.strip() == "MPP"), "0")
    mpp = float(stated.replace(",", "."))
    return (mpp, mpp) if mpp > 0 else None
