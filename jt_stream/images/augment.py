"""Random augmentations, applied as an image is read, and so the same in every pass."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from .augment_values import recoloured, with_gamma, with_noise
from .opened import Extent, Opened, cropped
from .transforms.rotation import Rotated, Rotation
from .transforms.views import Turned
from .volumes import views as volume_views
from .volumes.base import Volume

KINDS = ("flips", "turns", "colour", "stain", "rotation", "scaling", "gamma", "noise")
DEFAULT = ("flips", "turns", "colour")
#: The names of a volume's axes. An image has the last two.
AXES = ("slices", "rows", "columns")
#: The share of draws that have each of these kinds. The others apply to every draw.
CHANCES = {"rotation": 0.3, "scaling": 0.3, "gamma": 0.3, "noise": 0.15}
#: The largest angle in each plane, in degrees, and the largest factor of scaling.
ANGLE, SCALE = 15, 1.2
#: A plane whose two spacings differ by more than this factor is not rotated.
ANISOTROPY = 3


def augment(
    image: Opened,
    seed: int | Sequence[int],
    kinds: Collection[str] = DEFAULT,
    *,
    flip_axes: Collection[str] = AXES,
    spacing: Sequence[float] | None = None,
    window: Extent | None = None,
) -> Opened:
    """Return an opened image or volume with random changes that follow from `seed`.

    The `kinds` are "flips", quarter "turns", "rotation" and "scaling", which move pixels; and
    "colour", "gamma", "noise" and, for 8-bit RGB, H&E "stain", which labels never get. The same
    arguments move any two images of one size alike, so a mask can follow its image. A volume is
    never turned, and its "colour" is a gain.

    Only the `flip_axes`, among "slices", "rows" and "columns", are ever reversed. Rotation takes
    voxels for cubes, unless it is given their `spacing`. A `window`, which is a corner and a size,
    crops the image, and rotation and scaling then draw on what lies around it.
    """
    check_kinds(kinds, image)
    check_axes(flip_axes)
    ndim, rng = len(image.shape) - 1, np.random.default_rng(seed)
    turn = _orientation(rng, kinds, ndim, flip_axes)
    matrix = _matrix(seed, kinds, np.ones(ndim) if spacing is None else np.array(spacing))
    if matrix is not None:
        image = _rotated(image, Rotation(matrix, *(window or ((0,) * ndim, image.shape[1:]))))
    elif window:
        image = cropped(image, window)
    if isinstance(image, Volume):
        image = volume_views.Flipped(image, turn) if "flips" in kinds else image
    elif any(turn):
        image = Turned(image, turn[0], (turn[1], turn[2]))
    if image._is_labels:
        return image
    image = recoloured(image, rng, kinds)
    for kind, change in (("gamma", with_gamma), ("noise", with_noise)):
        if own := _drawn(seed, kind, kinds):
            image = change(image, own)
    return image


def _drawn(
    seed: int | Sequence[int], kind: str, kinds: Collection[str]
) -> np.random.Generator | None:
    """Return a kind's own generator, or None if this draw does without the kind."""
    rng = np.random.default_rng([*np.atleast_1d(seed), 0, KINDS.index(kind)])
    return rng if kind in kinds and rng.random() < CHANCES[kind] else None


def _orientation(
    rng: np.random.Generator, kinds: Collection[str], ndim: int, axes: Collection[str]
) -> list[bool]:
    """Draw three flips for a volume, or a transposition and two flips for an image."""
    free = [name in axes for name in AXES[-ndim:]]
    if ndim == 3:
        return (rng.integers(2, size=3) * free > 0).tolist() if "flips" in kinds else [False] * 3
    flips = rng.integers(2, size=2) * free * ("flips" in kinds)
    quarters = rng.integers(4) * ("turns" in kinds and all(free))
    down, across = bool(flips[0]) ^ (quarters in (1, 2)), bool(flips[1]) ^ (quarters in (2, 3))
    return [bool(quarters % 2), down, across]


def _matrix(
    seed: int | Sequence[int], kinds: Collection[str], spacing: NDArray[np.float64]
) -> NDArray[np.float64] | None:
    """Draw a rotation and a scaling in space, and return them in pixels, or None for neither."""
    turning, scaling = (_drawn(seed, kind, kinds) for kind in ("rotation", "scaling"))
    if not (turning or scaling):
        return None
    matrix = np.eye(len(spacing)) * SCALE ** (scaling.uniform(-1, 1) if scaling else 0)
    for plane in map(list, itertools.combinations(range(len(spacing)), 2)):
        if turning and spacing[plane].max() <= ANISOTROPY * spacing[plane].min():
            angle = np.radians(turning.uniform(-ANGLE, ANGLE))
            cosine, sine = np.cos(angle), np.sin(angle)
            matrix[plane] = [[cosine, -sine], [sine, cosine]] @ matrix[plane]
    return matrix * spacing / spacing[:, None]


def _rotated(image: Opened, rotation: Rotation) -> Opened:
    if isinstance(image, Volume):
        return volume_views.Rotated(image, rotation, image._is_labels)
    return Rotated(image, rotation, image._is_labels)


def variant(
    seed: Sequence[int], kinds: Collection[str], ndim: int, flip_axes: Collection[str] = AXES
) -> list[bool] | None:
    """Return the flips and turns that a seed gives, or None if its other kinds never repeat."""
    if not set(kinds) <= {"flips", "turns"}:
        return None
    return _orientation(np.random.default_rng(seed), kinds, ndim, flip_axes)


def check_axes(axes: Collection[str]) -> None:
    if isinstance(axes, str) or not set(axes) <= set(AXES):
        raise ValueError(f"the axes to flip are a list from {', '.join(AXES)}, not {axes!r}")


def names_in(text: str) -> tuple[str, ...]:
    """Parse a flag's list of augmentations or axes, such as "flips,turns" or "none"."""
    kinds = text.lower().replace("color", "colour").replace(",", " ").split()
    return () if kinds == ["none"] else tuple(kinds)


def check_kinds(kinds: Collection[str], image: Opened | None = None) -> None:
    if isinstance(kinds, str) or not set(kinds) <= set(KINDS):
        raise ValueError(f"augmentations are a list from {', '.join(KINDS)}, not {kinds!r}")
    if "stain" not in kinds or not image or image._is_labels:
        return
    if (image.shape[0], image.dtype) != (3, np.uint8):
        raise ValueError(f"stain augmentation needs 8-bit RGB, which {image.path} is not")
