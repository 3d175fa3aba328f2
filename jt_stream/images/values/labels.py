"""Read stored numbers as labels, which are never scaled, recoloured or blended."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base import Coding, Image, rectangles
from ..transforms.views import Mapped
from .colours import colour_bands, is_visible, rescales

#: The side of the pieces in which an image is searched.
PIECE = 1024
#: JPEG's ringing in the black beside a white mark stays below this value.
RINGING = 64


def as_labels(image: Image) -> Image:
    """Return the stored numbers or palette indices of an opened image.

    Transparent pixels are 0. In an image that has only black on transparency, black is 1.
    """
    numbers, coding = image._numbers or image, image._coding
    if image._is_labels:
        return image
    if coding.alpha and _is_black_on_clear(numbers):
        return Mapped(numbers, lambda pixels: is_visible(coding, pixels)[None].astype(np.uint8))
    if coding.alpha:
        return Mapped(numbers, lambda pixels: pixels[:-1] * is_visible(coding, pixels))
    if numbers.dtype.kind == "b":
        return Mapped(numbers, lambda pixels: pixels.astype(np.uint8))
    return numbers


def as_classes(image: Image) -> Image:
    """Return an image's labels, in one band if it is grey that was saved as RGB."""
    labels = as_labels(image)
    if labels.shape[0] == 3 and not _occurs(labels, is_coloured):
        return Mapped(labels, lambda pixels: pixels[:1])
    return labels


def has_other_units(image: Image) -> bool:
    """Return whether an image's pixels are on another scale than its labels would be."""
    coding = image._coding
    changes = rescales(coding) or coding.inverted or coding.alpha or coding.calibration
    return bool(changes) and not image._is_labels


def require_same_orientation(drawn: Any, image: Any) -> None:
    """Refuse labels or a mask that may have been drawn on the image as viewers turn it."""
    turns = [
        own._coding.unsettled_turn if isinstance(own, Image) else None for own in (drawn, image)
    ]
    if turns[0] != turns[1]:
        raise ValueError(
            f"viewers show {(drawn if turns[0] else image).path} {turns[0] or turns[1]}, so it is "
            "unclear how labels and masks lie on the image. Pass orient=True (--orient) if they "
            "were drawn on what viewers show, or False (--no-orient) if on the stored pixels."
        )


def is_marked(coding: Coding, pixels: NDArray[Any]) -> NDArray[np.bool_]:
    """Return for each pixel whether it is nonzero, and neither nodata nor transparent."""
    bands = colour_bands(coding, pixels)
    is_set = bands >= RINGING if coding.lossy else (bands != 0) & (bands == bands)
    marked: NDArray[np.bool_] = is_set.any(0)
    if coding.nodata is not None:
        marked &= (bands != coding.nodata).any(0)
    return marked & is_visible(coding, pixels)


def is_coloured(pixels: NDArray[Any]) -> NDArray[np.bool_]:
    return (pixels != pixels[:1]).any(0)


def _is_black_on_clear(numbers: Image) -> bool:
    coding = numbers._coding
    return not _occurs(numbers, functools.partial(is_marked, coding)) and _occurs(
        numbers, lambda pixels: ~is_visible(coding, pixels)
    )


def _occurs(image: Image, test: Callable[[NDArray[Any]], NDArray[Any]]) -> bool:
    return any(test(image.read(*part)).any() for part in rectangles(*image.shape[1:], PIECE))
