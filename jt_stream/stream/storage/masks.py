"""Reads the `mask=` argument of a streamed call."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.array import ArrayImage
from ...images.base import Image
from ...images.masks import placed, read_mask
from ...images.tissue import find_tissue
from ..plan.mask import Mask

TISSUE = "tissue"


def mask_from(mask: Any, image: Any) -> Mask:
    """The mask that a user's argument means, for an image that has been checked."""
    if isinstance(mask, str) and mask == TISSUE:
        mask = _opened(image)
        pixels, name = find_tissue(mask), "the tissue mask"
    elif isinstance(mask, Image):
        pixels, name = read_mask(mask), f"the mask {mask.path}"
    elif isinstance(mask, np.ndarray | jt.Var):
        pixels, name = _plane(mask.numpy() if isinstance(mask, jt.Var) else mask), "the mask"
    else:
        raise TypeError(
            f'mask must be "{TISSUE}", an array, or the result of js.open_image, not {mask!r}'
        )
    return Mask(placed(pixels, mask, image, name))


def _opened(image: Any) -> Image:
    if isinstance(image, Image):
        return image
    if image.shape[0] != 1:
        raise ValueError("all images of a call share one mask. To find tissue, pass them singly.")
    pixels = image.numpy() if isinstance(image, jt.Var) else image
    return ArrayImage(Path("the image"), lambda: pixels[0])


def _plane(array: NDArray[Any]) -> NDArray[np.bool_]:
    if array.ndim < 2 or not array.size or array.size != array.shape[-2] * array.shape[-1]:
        raise ValueError(
            f"a mask has shape (rows, columns), not {array.shape}. All images of a call share it."
        )
    if array.dtype.kind not in "buif" or (
        array.dtype.kind == "f" and ((array != 0) & (array != 1)).any()
    ):
        raise ValueError(
            "a mask is true or false at each pixel. Compare it with a threshold first."
        )
    return array.reshape(array.shape[-2:]) != 0
