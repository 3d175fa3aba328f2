"""Turn stored numbers into a picture: palettes, bit depths, white as zero, and transparency."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base import Coding, Image, full_scale, rounded
from ..transforms.views import Mapped
from .calibration import calibrate


def as_picture(image: Image) -> Image:
    """Return the colours or measurements that an image's stored numbers stand for."""
    coding = image._coding
    if coding.problem:
        raise ValueError(f"{image.path} {coding.problem}")
    if coding.calibration:
        return Mapped(image, functools.partial(_measured, coding))
    flattens = has_transparency(coding) and not coding.keeps_alpha
    if not (flattens or rescales(coding) or coding.inverted):
        return image
    return Mapped(image, functools.partial(_colours, coding))


def rescales(coding: Coding) -> bool:
    """Return whether the picture has other units than the stored numbers."""
    return coding.palette is not None or bool(coding.bits and coding.stretched)


def _measured(coding: Coding, pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Return the calibrated values, with NaN for nodata."""
    assert coding.calibration
    values = calibrate(coding.calibration, pixels)
    if coding.nodata is not None:
        values[:, is_missing(coding, pixels)] = np.nan
    return values


def has_transparency(coding: Coding) -> bool:
    by_palette = coding.palette is not None and len(coding.palette) == 4
    return coding.alpha or by_palette or coding.transparent is not None


def colour_bands(coding: Coding, pixels: NDArray[Any]) -> NDArray[Any]:
    return pixels[:-1] if coding.alpha else pixels


def is_visible(coding: Coding, pixels: NDArray[Any]) -> NDArray[np.bool_]:
    """Return for each pixel whether it is not wholly transparent."""
    opacity = _opacity(coding, pixels)
    return np.ones(pixels.shape[1:], bool) if opacity is None else opacity > 0


def is_missing(coding: Coding, pixels: NDArray[Any]) -> NDArray[np.bool_]:
    """Return for each pixel of stored numbers whether it is NaN, nodata or transparent."""
    missing = np.zeros(pixels.shape[1:], bool)
    if pixels.dtype.kind == "f":
        missing |= ~np.isfinite(pixels).all(0)
    if coding.nodata is not None:
        nodata = pixels.dtype.type(coding.nodata) if pixels.dtype.kind == "f" else coding.nodata
        if abs(nodata) > 1e38:  # files round float32's extremes in many ways
            return missing | (np.abs(pixels) > 1e38).any(0)
        # In a single band, 0 or any 8-bit value may be part of a colour.
        may_be_real = nodata == 0 or pixels.dtype.itemsize == 1
        missing |= (np.all if may_be_real else np.any)(pixels == nodata, 0)
    if coding.alpha and coding.keeps_alpha:
        missing |= pixels[-1] == 0
    return missing


def _opacity(coding: Coding, pixels: NDArray[Any]) -> NDArray[np.float32] | None:
    if coding.alpha:
        return pixels[-1] / np.float32(stored_white(coding, pixels.dtype))
    if coding.transparent is not None:
        return (pixels != np.reshape(coding.transparent, (-1, 1, 1))).any(0).astype(np.float32)
    if coding.palette is not None and len(coding.palette) == 4:
        return coding.palette[3].take(pixels[0]) / np.float32(255)
    return None


def stored_white(coding: Coding, dtype: np.dtype[Any]) -> float:
    return 2**coding.bits - 1 if coding.bits else full_scale(dtype)


def _colours(coding: Coding, pixels: NDArray[Any]) -> NDArray[Any]:
    opacity = None if coding.keeps_alpha else _opacity(coding, pixels)
    colours = pixels if coding.keeps_alpha else colour_bands(coding, pixels)
    if coding.palette is not None:
        colours = coding.palette[:3].take(colours[0], 1)
    elif coding.bits and coding.stretched:
        dtype = np.promote_types(colours.dtype, np.uint8)
        colours = rounded(colours * (full_scale(dtype) / stored_white(coding, dtype)), dtype)
    white = full_scale(colours.dtype) if rescales(coding) else stored_white(coding, colours.dtype)
    if coding.inverted:
        colours = colours.dtype.type(white) - colours
    if opacity is None:
        return colours
    shown = colours if coding.premultiplied else colours * opacity
    return rounded(shown + white * (1 - opacity), colours.dtype)


def from_ycbcr(pixels: NDArray[Any]) -> NDArray[Any]:
    """Convert YCbCr to RGB by JPEG's formula."""
    luma, blue, red = pixels.astype(np.float32)
    blue, red = blue - 128, red - 128
    green = luma - 0.344136 * blue - 0.714136 * red
    return rounded(np.stack([luma + 1.402 * red, green, luma + 1.772 * blue]), pixels.dtype)
