"""Whole-slide images, through OpenSlide."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
import openslide
from numpy.typing import NDArray

from .base import Image, channels_first, damaged, flatten
from .blocks import CACHE_BYTES, BlockImage

#: Above level 0, OpenSlide's pixels depend on where a read starts, so reads keep to one grid.
BLOCK = 512
UINT8 = np.dtype(np.uint8)


def _region(
    path: Path,
    slide: openslide.OpenSlide,
    level: int,
    corner: tuple[int, int],
    size: tuple[int, int],
) -> NDArray[Any]:
    """As RGB. Areas that the scanner left out have the slide's background colour."""
    try:
        region = slide.read_region(corner[::-1], level, size[::-1])
    except openslide.OpenSlideError as error:
        raise damaged(path, error) from error
    colour = slide.properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")
    return channels_first(flatten(region, f"#{colour}"))


class _Finest(Image):
    _cache_bytes = CACHE_BYTES  # OpenSlide's own

    def __init__(self, path: Path, slide: openslide.OpenSlide) -> None:
        super().__init__(path, (3, *slide.dimensions[::-1]), UINT8)
        self._slide = slide

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return _region(self.path, self._slide, 0, (top, left), (height, width))


def _block(
    path: Path, slide: openslide.OpenSlide, level: int, _: int, row: int, column: int
) -> NDArray[Any]:
    step = BLOCK * slide.level_downsamples[level]
    return _region(path, slide, level, (round(row * step), round(column * step)), (BLOCK, BLOCK))


def open_slide(path: Path) -> list[Image]:
    """Nothing for a plain tiled TIFF, of which OpenSlide would keep 8 bits of three channels."""
    if openslide.OpenSlide.detect_format(path) in (None, "generic-tiff"):
        return []
    try:
        slide = openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        raise damaged(path, error) from error
    levels: list[Image] = [_Finest(path, slide)]
    for level, size in list(enumerate(slide.level_dimensions))[1:]:
        decode = functools.partial(_block, path, slide, level)
        levels.append(BlockImage(path, (3, *size[::-1]), UINT8, (3, BLOCK, BLOCK), decode))
    names = openslide.PROPERTY_NAME_MPP_Y, openslide.PROPERTY_NAME_MPP_X
    down, across = (float(slide.properties.get(name, 0)) for name in names)
    for image in levels:
        image._place_in(levels[0], (down, across) if down > 0 and across > 0 else None)
    return levels
