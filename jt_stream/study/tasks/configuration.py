"""The rules that derive a crop, a network, a budget and the axes to flip from a dataset.

They follow nnU-Net's (Isensee et al., 2021) where whole-image prediction allows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: By the number of axes, the pixels of a crop. Images of up to `WHOLE` crops are not cropped.
CROP_PIXELS, WHOLE = {2: 256**2, 3: 128**3}, 2
#: A side that is cut is a multiple of this.
CROP_MULTIPLE = 16
#: An axis is halved while that leaves this many voxels, and at most `MOST_HALVINGS` times.
LEAST_SIDE, MOST_HALVINGS = 4, 5
#: Along an axis that is this much coarser than the finest, a level neither filters nor strides.
COARSE = 2
#: A dataset with fewer voxels than this gets half the usual channels, and more steps in its time.
SMALL, WIDTH = 16 * 128**3, 32
#: The fewest and the most steps in an epoch. Twenty of the longest are nnU-Net's 250,000 steps.
LEAST_STEPS, MOST_STEPS = 100, 12_500
#: An image is repeated if it has a class that is in less than this share of the draws.
COMMON = 0.5
#: An axis is not flipped if something lies to one side in this share of the images.
CONSISTENT = 0.9


def crop_for(sizes: NDArray[Any], spacing: Sequence[float]) -> tuple[int, ...] | None:
    """Return the size of crops for images of these `sizes`, or None to train on them whole.

    The median size is cut along whichever axis is longest in space, until it is small enough.
    """
    most = CROP_PIXELS[sizes.shape[1]]
    if sizes.prod(1, float).max() <= WHOLE * most:
        return None
    crop = np.ceil(np.median(sizes, 0)).astype(int).clip(max=most // CROP_MULTIPLE)
    while crop.prod(dtype=float) > most:
        axis = np.argmax(crop * spacing * (crop > CROP_MULTIPLE))
        crop[axis] = (crop[axis] - 1) // CROP_MULTIPLE * CROP_MULTIPLE
    return tuple(crop.tolist())


def levels_for(size: Sequence[float], spacing: Sequence[float]) -> dict[str, list[list[int]]]:
    """Return a U-Net's `strides` between its levels, and each level's `filters`.

    Thick slices are left alone until halving has made the other axes about as coarse.
    """
    sides, steps = np.array(size, float), np.array(spacing, float)
    strides, filters = list[list[int]](), []
    spread = np.zeros(len(sides), bool)
    while True:
        spread |= steps < COARSE * steps.min()
        filters.append(np.where(spread, 3, 1).tolist())
        is_long = sides >= 2 * LEAST_SIDE
        halved = is_long & (steps < COARSE * steps.min(where=is_long, initial=np.inf))
        # One long axis among short ones is not worth a level, unless it is the first.
        if len(strides) == MOST_HALVINGS or (is_long.sum() < 2 and strides):
            return {"strides": strides, "filters": filters}
        strides.append(stride := (1 + halved).tolist())
        sides, steps = np.ceil(sides / stride), steps * stride


def width_for(sizes: NDArray[Any]) -> int:
    """Return the channels of a U-Net's first level, for scans of these `sizes`."""
    return WIDTH // 2 if sizes.prod(1, float).sum() < SMALL else WIDTH


def epoch_steps_for(draws: int, batch: int, size: Sequence[float]) -> int:
    """Return an epoch's steps: enough for `draws` images or crops of a `size`, within the limits.

    A step on a large image counts as several.
    """
    least = LEAST_STEPS * min(WHOLE * CROP_PIXELS[len(size)] / math.prod(size), 1)
    return min(math.ceil(max(draws / batch, least)), MOST_STEPS)


def repeats_for(has_class: NDArray[np.bool_], draws: NDArray[Any]) -> NDArray[np.float64]:
    """Return how much more often each image (a row) is drawn, for the rarest class that it has.

    The root keeps a few images from taking over, as in Gupta, Dollar and Girshick (2019).
    """
    shares = np.maximum(draws @ has_class / draws.sum(), 1e-9)
    return np.asarray((np.sqrt(COMMON / shares) * has_class).max(1, initial=1))


def sided_axes(images: Sequence[NDArray[Any]]) -> list[int]:
    """Return the axes along which classes differ by their side, so that a flip would mislead.

    Each image has the pixels of each class in a grid of cells. A class has a side if it nearly
    always lies to that side of another class or of the middle, by more than its own deviation.
    """
    found = []
    for axis in range(images[0].ndim - 1):
        centres, spreads = np.stack([_moments(image, axis) for image in images], 1)
        for one, other in itertools.combinations(range(centres.shape[1]), 2):
            gaps = centres[:, one] - centres[:, other]
            gaps = (gaps / np.maximum(spreads[:, one], spreads[:, other]))[np.isfinite(gaps)]
            if gaps.size and max((gaps > 1).mean(), (gaps < -1).mean()) >= CONSISTENT:
                found.append(axis)
                break
    return found


def _moments(image: NDArray[Any], axis: int) -> NDArray[np.float64]:
    """Return each class's centre and deviation along an axis, in cells, and then the middle's."""
    along = np.moveaxis(image, axis + 1, 1).reshape(len(image), image.shape[axis + 1], -1).sum(2)
    places = np.arange(along.shape[1]) - (along.shape[1] - 1) / 2
    with np.errstate(invalid="ignore"):  # a class may be absent
        shares = along / along.sum(1, keepdims=True)
    centres = shares @ places
    spreads = np.sqrt((shares * (places - centres[:, None]) ** 2).sum(1) + 1 / 12)
    return np.array([[*centres, 0], [*spreads, 0]])
