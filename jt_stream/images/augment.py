"""Random augmentations, applied as an image is read, and so the same in every pass."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import Image, full_scale, rounded
from .opened import Opened
from .transforms.views import Mapped, Turned
from .volumes import views as volume_views
from .volumes.base import Volume

KINDS = ("flips", "turns", "colour", "stain")
DEFAULT = ("flips", "turns", "colour")
#: The optical densities of haematoxylin and eosin in R, G and B (Ruifrok and Johnston, 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
#: The most by which each random factor differs from 1.
BRIGHTNESS, CONTRAST, SATURATION, BALANCE, STAIN = 0.1, 0.1, 0.2, 0.03, 0.2
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def augment(image: Opened, seed: int | Sequence[int], kinds: Collection[str] = DEFAULT) -> Opened:
    """Return an opened image or volume with random changes that follow from `seed`.

    The `kinds` are "flips", quarter "turns", "colour" and, for 8-bit RGB, H&E "stain". One seed
    flips and turns any two images alike, so a mask can follow its image. Labels are only flipped
    and turned. A volume is flipped along three axes and never turned, and its "colour" is a gain.
    """
    check_kinds(kinds, image)
    rng = np.random.default_rng(seed)
    turn = _orientation(rng, kinds, isinstance(image, Volume))
    if isinstance(image, Volume):
        return _augment_volume(image, turn, rng, kinds)
    if any(turn):
        image = Turned(image, turn[0], (turn[1], turn[2]))
    if image._is_labels or ("stain" not in kinds and "colour" not in kinds):
        return image
    stain = _stain_matrix(rng) if "stain" in kinds else None
    colour = _colour_change(rng, image) if "colour" in kinds else None
    return Mapped(image, functools.partial(_recolour, stain, colour))


def _orientation(rng: np.random.Generator, kinds: Collection[str], is_volume: bool) -> list[bool]:
    """Draw three flips for a volume, or a transposition and two flips for an image."""
    if is_volume:
        return [bool(n) for n in rng.integers(2, size=3)] if "flips" in kinds else [False] * 3
    flips = rng.integers(2, size=2) * ("flips" in kinds)
    quarters = rng.integers(4) * ("turns" in kinds)
    down, across = bool(flips[0]) ^ (quarters in (1, 2)), bool(flips[1]) ^ (quarters in (2, 3))
    return [bool(quarters % 2), down, across]


def variant(seed: Sequence[int], kinds: Collection[str], is_volume: bool) -> list[bool] | None:
    """Return the flips and turns that a seed gives, or None if colours make each draw unique."""
    if not set(kinds) <= {"flips", "turns"}:
        return None
    return _orientation(np.random.default_rng(seed), kinds, is_volume)


def _augment_volume(
    volume: Volume, flips: list[bool], rng: np.random.Generator, kinds: Collection[str]
) -> Volume:
    if "flips" in kinds:
        volume = volume_views.Flipped(volume, flips)
    if "colour" not in kinds or volume._is_labels:
        return volume
    gain = np.float32(1 + rng.uniform(-BRIGHTNESS, BRIGHTNESS))
    return volume_views.Mapped(volume, lambda values: values * gain)


def kinds_in(text: str) -> tuple[str, ...]:
    """Parse a flag's list of augmentations, such as "flips,turns" or "none"."""
    kinds = text.lower().replace("color", "colour").replace(",", " ").split()
    return () if kinds == ["none"] else tuple(kinds)


def check_kinds(kinds: Collection[str], image: Opened | None = None) -> None:
    if isinstance(kinds, str) or not set(kinds) <= set(KINDS):
        raise ValueError(f"augmentations are a list from {', '.join(KINDS)}, not {kinds!r}")
    if "stain" not in kinds or not image or image._is_labels:
        return
    if (image.shape[0], image.dtype) != (3, np.uint8):
        raise ValueError(f"stain augmentation needs 8-bit RGB, which {image.path} is not")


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
