"""What a call does about an opened image's missing pixels."""

from __future__ import annotations

import math
from typing import Any

from ..images.gaps import Valid, find_valid
from ..images.geodata import is_geodata
from ..images.opened import Opened, read_middle
from .plan.mask import Mask
from .storage.source import Source

VALID = "valid"
#: The most pixels of a mask that has one for each of the image's.
MOST_EXACT = 2**30


def leave_out_gaps(
    source: Source, image: Any, mask: Any, to_file: bool
) -> tuple[Any, Valid | None]:
    """Fills the source's gaps if they are to be left out, and gives the call's mask then.

    They are masked where the mask is "valid", and by default in floating-point geodata, whose NaN
    would spread to every result. They are filled also where the result goes `to_file`.
    """
    is_asked = isinstance(mask, str) and mask == VALID
    if is_asked and not isinstance(image, Opened):
        raise TypeError(
            f'mask="{VALID}" needs an image from js.open_image or js.open_volume. For an array, '
            "pass np.isfinite(array).all(1)."
        )
    by_default = mask is None and is_geodata(image) and image.dtype.kind == "f"
    if not (is_asked or by_default or to_file) or not (valid := find_valid(image)):
        return None if is_asked else mask, None
    if not valid.coarse.array().any():
        raise ValueError(f"{image.path} has only nodata or NaN")
    source.fill_gaps(valid)
    if not (is_asked or by_default):  # the file gets its nodata from `valid` itself
        return mask, valid
    if (count := math.prod(valid.shape)) > MOST_EXACT:
        raise ValueError(
            f"{image.path} has missing pixels, which are left out of up to {MOST_EXACT:,} in one "
            f"call, and it has {count:,}. Open it at a coarser level, or use jt-stream train."
        )
    return Mask(read_middle(valid.open(image.path), max(valid.shape))[0] > 0), valid
