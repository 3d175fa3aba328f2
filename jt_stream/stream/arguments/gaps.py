"""What a call does about the missing pixels of its images and of its target."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...images.opened import Opened, read_middle, slices_of, windows
from ...images.regions.gaps import Valid, find_valid
from ...images.regions.masks import PackedMask
from ..plan.mask import Mask
from ..plan.regions import Region

#: The most pixels of an image whose gaps are masked at full resolution.
MOST_EXACT = 2**30
#: An opened image is searched once, however many calls it is in.
_SEARCHED = weakref.WeakKeyDictionary[Any, Valid | None]()


def valid_pixels(image: Any) -> Valid | None:
    """Return the valid pixels of an opened image or a masked array, or None if it has no gaps."""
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
    if valid and valid.coarse.is_empty:
        raise ValueError(f"{getattr(image, 'path', 'the array')} has only nodata or NaN")
    return valid


def without_gaps(mask: Mask | None, gaps: Sequence[Valid], to_file: bool) -> Mask | None:
    """Return the positions that the user's mask keeps, and at which no image lacks a pixel.

    A map that goes `to_file` gets its nodata from the gaps themselves, so its mask may be coarse.
    """
    planes = [*(_plane(own, to_file) for own in gaps), *([mask.pixels] if mask else [])]
    if len(planes) < 2:
        return mask or (Mask(planes[0]) if planes else None)
    kept = np.ones(size := max((own.shape for own in planes), key=math.prod), bool)
    for plane, window in itertools.product(planes, windows(size)):
        part = slices_of(window)
        kept[part] &= (
            plane[part] if plane.shape == size else Mask(plane).kept(size, Region.at(*window))
        )
    if not kept.any():
        raise ValueError("no position is left that the mask keeps and that every image has")
    return Mask(kept)


def _plane(valid: Valid, may_be_coarse: bool) -> NDArray[np.bool_]:
    is_large = (count := math.prod(valid.shape)) > MOST_EXACT
    if not valid.blocks or (is_large and may_be_coarse):
        return valid.coarse.array()
    if is_large:
        raise ValueError(
            f"an image has missing pixels, which are left out of up to {MOST_EXACT:,} in one "
            f"call, and it has {count:,}. Use jt-stream train, or open it at a coarser level, or "
            'with nodata="none" and pass a mask of your own.'
        )
    return read_middle(valid.open(Path()), max(valid.shape))[0].view(bool)
