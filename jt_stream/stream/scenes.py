"""What a call does about the missing pixels of its images and of its target."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..images.gaps import Valid, find_valid
from ..images.masks import PackedMask
from ..images.opened import Opened, read_middle
from .plan.mask import Mask

VALID = "valid"
#: The most pixels of a mask that has one for each of the image's.
MOST_EXACT = 2**30
#: An opened image is searched once, however many calls it is in.
_SEARCHED = weakref.WeakKeyDictionary[Any, Valid | None]()


def valid_pixels(image: Any) -> Valid | None:
    """The pixels of an opened image or a masked array that are not missing, unless all are."""
    if np.ma.is_masked(image):
        missing = np.ma.getmaskarray(image).any(1)
        if (missing != missing[:1]).any():
            raise ValueError(
                "the samples of this masked array have different masks, and all images of a call "
                "share one. Pass them singly."
            )
        kept = np.atleast_2d(~missing[0])
        valid: Valid | None = Valid(kept.shape, {}, PackedMask.of(kept))
    elif isinstance(image, Opened):
        if image not in _SEARCHED:
            _SEARCHED[image] = find_valid(image)
        valid = _SEARCHED[image]
    else:
        return None
    if valid and not valid.coarse.array().any():
        raise ValueError(f"{getattr(image, 'path', 'the array')} has only nodata or NaN")
    return valid


def without_gaps(mask: Mask | None, gaps: Sequence[Valid]) -> Mask | None:
    """The positions that the user's mask keeps, and at which no image lacks a pixel."""
    planes = [*map(_exactly, gaps), *([mask.pixels] if mask else [])]
    if len(planes) < 2:
        return mask or (Mask(planes[0]) if planes else None)
    size = max((own.shape for own in planes), key=math.prod)
    if not (
        kept := functools.reduce(np.logical_and, (Mask(own).over(size) for own in planes))
    ).any():
        raise ValueError("no position is left that the mask keeps and that every image has")
    return Mask(kept)


def _exactly(valid: Valid) -> NDArray[np.bool_]:
    if not valid.blocks:
        return valid.coarse.array()
    if (count := math.prod(valid.shape)) > MOST_EXACT:
        raise ValueError(
            f"an image has missing pixels, which are left out of up to {MOST_EXACT:,} in one "
            f"call, and it has {count:,}. Open it at a coarser level, or use jt-stream train."
        )
    return read_middle(valid.open(Path()), max(valid.shape))[0] > 0
