"""Small RGB pictures of images and volumes of any kind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..images.base import Image
from ..images.opened import Opened, nearest
from ..images.regions.gaps import gaps_of
from ..images.transforms.resample import size_within, thumbnail

OVERVIEW_SIDE = 384
#: The opacity of the class colours in an overlay.
OPACITY = 0.55


def _as_rgb(pixels: NDArray[Any], valid: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Convert to (H, W, 3). Unless 8-bit RGB, up to 3 channels are stretched. Gaps are black."""
    if pixels.shape[0] != 3 or pixels.dtype != np.uint8:
        bands = (pixels[:3] if len(pixels) >= 3 else pixels[[0, 0, 0]]).astype(float)
        valid = valid & np.isfinite(bands).all(0)
        seen = bands[:, valid] if valid.any() else np.zeros((3, 1))
        low, high = np.percentile(seen, (0.5, 99.5), 1)[..., None, None]
        pixels = np.nan_to_num((bands - low) / np.where(high > low, high - low, 1)).clip(0, 1) * 255
    return np.ascontiguousarray((pixels * valid).astype(np.uint8).transpose(1, 2, 0))


def displayable(image: Image, side: int) -> NDArray[np.uint8]:
    """Return an (H, W, 3) thumbnail of an image, at most `side` pixels long."""
    if not (gaps := gaps_of(image)):
        return _as_rgb(pixels := thumbnail(image, side), np.ones(pixels.shape[1:], bool))
    size = size_within(image.shape[1:], side)  # nodata must not be blended
    return _as_rgb(plane(image, size), ~plane(gaps, size)[0])


def plane(opened: Opened, size: Sequence[int], depth: int = 0) -> NDArray[Any]:
    """Resize an image, or a volume's slice at `depth`, to (C, *size) by nearest neighbours."""
    if isinstance(opened, Image):
        return nearest(opened, size).read(0, 0, *size)
    return nearest(opened, (opened.shape[1], *size)).read(depth, 0, 0, 1, *size)[:, 0]


def overview(opened: Opened, depth: int | None = None) -> NDArray[np.uint8]:
    """Return an (H, W, 3) thumbnail. A volume shows one slice, by default the middle one."""
    if isinstance(opened, Image):
        return displayable(opened, OVERVIEW_SIDE)
    size = size_within(opened.shape[-2:], OVERVIEW_SIDE)
    pixels = plane(opened, size, opened.shape[1] // 2 if depth is None else depth)
    return _as_rgb(pixels, np.ones(size, bool))


def overlays(image: Opened, maps: Sequence[Opened], palette: NDArray[Any]) -> NDArray[np.uint8]:
    """Return a thumbnail beside an overlay of each class map: the labels and a prediction.

    A black class is not drawn, nor is a number past the palette. A volume shows the slice with the
    most errors.
    """
    depth, colours = 0, np.zeros((256, 3))
    if not isinstance(image, Image):
        pairs = ([plane(own, image.shape[2:], z) for own in maps] for z in range(image.shape[1]))
        depth = int(np.argmax([((a != b) & (a < len(palette))).sum() for a, b in pairs]))
    colours[: len(palette)] = palette
    panels = [picture := overview(image, depth)]
    for own in maps:
        tint = colours[plane(own, picture.shape[:2], depth)[0].astype(np.uint8)]
        share = OPACITY * tint.any(2, keepdims=True)
        panels += [np.full((len(picture), 4, 3), 255), share * tint + (1 - share) * picture]
    return np.hstack(panels).astype(np.uint8)


def colour_maps(
    image: Opened, maps: Sequence[Opened], low: float, high: float
) -> NDArray[np.uint8]:
    """Return a thumbnail beside each map of numbers, in colours from `low` to `high`."""
    from matplotlib import colormaps  # slow to import

    depth = 0 if isinstance(image, Image) else image.shape[1] // 2
    panels = [picture := overview(image, depth)]
    for own in maps:
        shares = (plane(own, picture.shape[:2], depth)[0] - low) / (high - low)
        colours = colormaps["viridis"](shares, bytes=True)[..., :3]
        panels += [np.full((len(picture), 4, 3), 255, np.uint8), colours]
    return np.hstack(panels)
