"""Find the tissue on a bright-field slide."""

from __future__ import annotations

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageFilter

from ..base import Image, full_scale
from ..transforms.resample import thumbnail

#: The longest side at which tissue is looked for.
TISSUE_SIDE = 2048
#: The thumbnail is at least this many times smaller than the image, along a side.
TISSUE_STEP = 16
#: Glass is as bright as the slide's 99th percentile, and at least DIMMEST_GLASS. Tissue is darker
#: by MARGIN in some channel. Pixels below BLACK were not scanned.
DIMMEST_GLASS, MARGIN, BLACK = 0.8, 0.08, 0.02


def find_tissue(image: Image) -> NDArray[np.bool_]:
    """Return a low-resolution mask of what is not glass on a bright-field slide."""
    if not isinstance(image, Image):
        raise TypeError(
            f"find_tissue takes the result of js.open_image, not {type(image).__name__}"
        )
    side = min(max(max(image.shape[1:]) // TISSUE_STEP, 64), TISSUE_SIDE)
    is_picture = image.shape[0] in (1, 3)
    pixels = thumbnail(image, side) / np.float32(full_scale(image.dtype)) if is_picture else None
    if pixels is None or not (pixels.min() >= 0 and pixels.max() <= 1.001):
        raise ValueError(
            f"find_tissue needs grey or RGB pixels between black and white, which {image.path} "
            "does not have. Pass a mask of your own."
        )
    darkest = pixels.min(0)
    glass = max(float(np.percentile(darkest, 99)), DIMMEST_GLASS)
    found = (darkest < glass - MARGIN) & (pixels.max(0) > BLACK)
    despeckled = PIL.Image.fromarray(found.astype(np.uint8)).filter(ImageFilter.MedianFilter(3))
    return np.asarray(despeckled.filter(ImageFilter.MaxFilter(3))) > 0  # grown by a pixel
