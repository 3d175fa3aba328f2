"""Whole-slide images, through OpenSlide."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import openslide
from numpy.typing import NDArray

from .base import Image, channels_first, flatten


class Slide(Image):
    """Level 0 as RGB. Areas that the scanner left out have the slide's background colour."""

    def __init__(self, path: Path, slide: openslide.OpenSlide) -> None:
        width, height = slide.dimensions
        super().__init__(path, (3, height, width), np.dtype(np.uint8))
        self._slide = slide
        colour = slide.properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")
        self._background = f"#{colour}"

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        try:
            region = self._slide.read_region((left, top), 0, (width, height))
        except openslide.OpenSlideError as error:
            raise _damaged(self.path, error) from error
        return channels_first(flatten(region, self._background))


def open_slide(path: Path) -> Slide | None:
    try:
        return Slide(path, openslide.OpenSlide(path))
    except openslide.OpenSlideUnsupportedFormatError:
        return None
    except openslide.OpenSlideError as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged or incomplete ({error}). Copy it again from its source.")
