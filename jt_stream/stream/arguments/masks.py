"""Reads the `mask=` argument of a streamed call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.base import Image
from ...images.opened import Opened
from ...images.readers.array import ArrayImage
from ...images.regions.masks import NothingKept, placed, require_proportion
from ...images.regions.shape_files import has_shapes
from ...images.regions.shapes import shapes_mask
from ...images.regions.tissue import find_tissue
from ...images.volumes.base import Volume, is_placed, marked
from ...images.volumes.views import laid_over
from ...images.warp import mask_over
from ..plan.mask import Mask
from ..storage.source import shape_of

TISSUE, VALID = "tissue", "valid"


def given_mask(mask: Any, image: Any) -> Any:
    """Return the user's mask, or None for "valid", since every call leaves missing pixels out."""
    if not (isinstance(mask, str) and mask == VALID):
        return mask
    if not (isinstance(image, Opened) or np.ma.isMaskedArray(image)):
        raise TypeError(
            f'mask="{VALID}" needs an image from js.open_image or js.open_volume. For an array, '
            "pass np.ma.masked_invalid(array)."
        )
    return None


def mask_from(mask: Any, image: Any) -> Mask:
    """Turn the `mask=` argument into a `Mask` over an image that has already been checked."""
    if isinstance(mask, Mask):  # of our own packages, which have checked it
        return mask
    if len(size := shape_of(image)[2:]) != 2:
        return Mask(np.atleast_2d(_over(mask, image, size)))
    if isinstance(mask, str) and mask == TISSUE:
        mask = _opened(image)
        pixels, name = find_tissue(mask), "the tissue mask"
    elif has_shapes(mask) and isinstance(image, Image):
        pixels, name, mask = shapes_mask(Path(mask), image), f"the mask {mask}", image
    elif isinstance(mask, Image):
        return Mask(mask_over(mask, image))
    elif isinstance(mask, np.ndarray | jt.Var):
        pixels, name = _plane(mask, 2), "the mask"
    else:
        raise TypeError(
            f'mask must be "{TISSUE}", "{VALID}", an array, the result of js.open_image or, for '
            f"such an image, a .geojson file, not {mask!r}"
        )
    return Mask(placed(pixels, mask, image, name))


def _opened(image: Any) -> Image:
    if isinstance(image, Image):
        return image
    if image.shape[0] != 1:
        raise ValueError("all images of a call share one mask. To find tissue, pass them singly.")
    pixels = image.numpy() if isinstance(image, jt.Var) else image
    return ArrayImage(Path("the image"), lambda: pixels[0])


def _over(mask: Any, image: Any, size: Sequence[int]) -> NDArray[np.bool_]:
    """Return the positions that a mask keeps of a volume or a signal."""
    if isinstance(mask, Volume) and len(size) == 3:
        pixels = marked(laid_over(mask, image))
    elif isinstance(mask, np.ndarray | jt.Var):
        pixels = _plane(mask, len(size))
    else:
        opened = ", or the result of js.open_volume" * (len(size) == 3)
        raise TypeError(f"this mask must be an array{opened}, not {mask!r}")
    if not (is_placed(mask) and is_placed(image)):
        require_proportion(pixels.shape, size, "the mask")
    if not pixels.any():
        raise NothingKept("the mask is zero everywhere")
    return pixels


def _plane(mask: Any, ndim: int) -> NDArray[np.bool_]:
    array = mask.numpy() if isinstance(mask, jt.Var) else np.ma.filled(mask, 0)
    if array.ndim < ndim or not array.size or array.size != math.prod(array.shape[-ndim:]):
        axes = "length" if ndim == 1 else "slices, " * (ndim == 3) + "rows, columns"
        raise ValueError(
            f"a mask has shape ({axes}), not {array.shape}. All images of a call share it."
        )
    if array.dtype.kind not in "buif" or (
        array.dtype.kind == "f" and ((array != 0) & (array != 1)).any()
    ):
        raise ValueError(
            "a mask is true or false at each pixel. Compare it with a threshold first."
        )
    kept: NDArray[np.bool_] = array.reshape(array.shape[-ndim:]) != 0
    return kept
