"""Random changes of an image's values: stain, colour, gamma and noise."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import Image, full_scale, rounded
from .opened import Opened, computed, read_middle
from .transforms.views import Mapped
from .volumes import views as volume_views
from .volumes.base import Volume

#: The optical densities of haematoxylin and eosin in R, G and B (Ruifrok and Johnston, 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
#: The most by which each random factor differs from 1.
BRIGHTNESS, CONTRAST, SATURATION, BALANCE, STAIN = 0.1, 0.1, 0.2, 0.03, 0.2
#: The largest exponent, and the largest deviation of noise as a share of the image's own.
GAMMA, NOISE = 1.5, 0.1
#: By the number of axes: the side of the middle part by which gamma and noise are scaled, and the
#: size of the block of noise that repeats over an image.
MIDDLE_SIDES, NOISE_SIZES = {2: 512, 3: 64}, {2: (251, 257), 3: (37, 41, 43)}
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def recoloured(image: Opened, rng: np.random.Generator, kinds: Collection[str]) -> Opened:
    """Vary "stain" and "colour", if they are among the `kinds`. A volume's colour is a gain."""
    if "stain" not in kinds and "colour" not in kinds:
        return image
    if isinstance(image, Volume):
        gain = np.float32(1 + rng.uniform(-BRIGHTNESS, BRIGHTNESS))
        return volume_views.Mapped(image, lambda values: values * gain)
    stain = _stain_matrix(rng) if "stain" in kinds else None
    colour = _colour_change(rng, image) if "colour" in kinds else None
    return Mapped(image, functools.partial(_recolour, stain, colour))


def with_gamma(image: Opened, rng: np.random.Generator) -> Opened:
    """Bend each channel's values by a random exponent, and keep their mean and deviation."""
    usual, exponent = _middle_values(image), np.float32(GAMMA ** rng.uniform(-1, 1))
    low, span = usual.min(1, keepdims=True), np.ptp(usual, 1, keepdims=True).clip(1e-30)

    def bent(values: NDArray[Any]) -> NDArray[Any]:
        shares = (values - low).clip(0, span) / span  # values beyond the range keep their slope
        return np.asarray(values + span * (shares**exponent - shares))

    before, after = (own.astype(np.float64) for own in (usual, bent(usual)))
    gain = before.std(1, keepdims=True).clip(1e-30) / after.std(1, keepdims=True).clip(1e-30)
    shift = (before - after * gain).mean(1, keepdims=True)

    def change(values: NDArray[Any]) -> NDArray[Any]:
        changed = bent(values.reshape(len(values), -1)) * gain + shift
        return rounded(changed.reshape(values.shape), image.dtype)

    return _mapped(image, change)


def with_noise(image: Opened, rng: np.random.Generator) -> Opened:
    """Add Gaussian noise, which depends on a pixel's position alone."""
    size = np.minimum(NOISE_SIZES[len(image.shape) - 1], image.shape[1:])
    deviations = _middle_values(image).std(1, np.float64) * rng.uniform(0, NOISE)
    block = (rng.standard_normal((*size, image.shape[0]), np.float32) * deviations).astype("f")

    def repeated(spans: Sequence[range]) -> NDArray[Any]:
        return np.moveaxis(block[np.ix_(*map(np.remainder, spans, size))], -1, 0)

    noise = computed(image.path, image.shape, np.float32, repeated)
    return _mapped(image, lambda values, added: rounded(values + added, image.dtype), noise)


def _middle_values(image: Opened) -> NDArray[Any]:
    """Return the finite pixels in an image's middle as (C, count), or one of zeros."""
    values = read_middle(image, MIDDLE_SIDES[len(image.shape) - 1]).reshape(image.shape[0], -1)
    values = values[:, np.isfinite(values).all(0)].astype(np.result_type(image.dtype, np.float32))
    return values if values.size else np.zeros((len(values), 1), values.dtype)


def _mapped(image: Opened, function: Any, *others: Opened) -> Opened:
    if isinstance(image, Volume):
        return volume_views.Mapped(image, function, *others)
    result = Mapped(image, function, *others)
    result._numbers = image._numbers or image
    return result


def _stain_matrix(rng: np.random.Generator) -> NDArray[np.float32]:
    """Draw a matrix on optical densities that scales each stain and keeps the residual."""
    basis = np.vstack([STAINS, np.cross(*STAINS)]).T
    amounts = np.diag([*(1 + rng.uniform(-STAIN, STAIN, 2)), 1])
    return (basis @ amounts @ np.linalg.inv(basis)).astype(np.float32)


def _colour_change(rng: np.random.Generator, image: Image) -> tuple[NDArray[Any], float]:
    """Draw a colour matrix for 8-bit RGB, or else a gain per channel, and an offset."""
    channels = image.shape[0]
    gains = 1 + rng.uniform(-BRIGHTNESS, BRIGHTNESS) + rng.uniform(-BALANCE, BALANCE, channels)
    if (channels, image.dtype) != (3, np.uint8):
        return gains.astype(np.float32), 0.0
    contrast, saturation = 1 + rng.uniform(-1, 1, 2) * (CONTRAST, SATURATION)
    mix = saturation * np.eye(3) + (1 - saturation) / 3
    offset = (1 - contrast) * full_scale(image.dtype) / 2
    return (contrast * gains[:, None] * mix).astype(np.float32), float(offset)


def _mix(matrix: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Mix channels term by term. A matrix product's rounding would depend on the rectangle."""
    if matrix.ndim == 1:
        return values * matrix[:, None, None]
    return np.stack([a * values[0] + b * values[1] + c * values[2] for a, b, c in matrix])


def _recolour(stain: Any, colour: Any, pixels: NDArray[Any]) -> NDArray[Any]:
    result, rows = np.empty_like(pixels), max(2**15 // pixels.shape[2], 1)
    for top in range(0, pixels.shape[1], rows):  # a few rows at a time stay in the CPU cache
        band = pixels[:, top : top + rows]
        if stain is None:
            values = band.astype(np.result_type(band.dtype, np.float32))
        else:
            values = np.exp(_mix(-stain, _DENSITY.take(band))) * 256 - 1
        if colour is not None:
            values = _mix(colour[0], values) + colour[1]
        result[:, top : top + rows] = rounded(values, pixels.dtype)
    return result
