"""Notices a maximum that the caller takes over a returned map whose ties rounding has broken.

Inside the module such a maximum keeps its layers direct. Outside, it shows only in the gradient.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....kernels import libraries, winograd

#: Values this near a plane's extreme, as a share of its largest magnitude, may have been ties.
NEAR = 1e-5
#: Fewer of them are chance, and not a flat region.
LEAST_TIES = 8
ADVICE = (
    "the loss takes the maximum or minimum of a streamed map over a flat region. Each tie gets the "
    "whole gradient, and fast convolution rounds equal positions apart, so this gradient differs "
    "from the whole image's. Take the maximum inside the streamed module, or set "
    f"{winograd.SWITCH}=0, or on a GPU {libraries.SWITCH}=0, in the environment."
)


class NearTies:
    def __init__(self, values: NDArray[Any]) -> None:
        """`values` is (N, C, *size), and is not kept."""
        #: A doubtful plane, with the packed bits of the positions at its extreme and near it.
        self._doubts: list[tuple[tuple[int, ...], NDArray[np.uint8]]] = []
        axes = tuple(range(2, values.ndim))
        extremes = values.max(axes, keepdims=True), values.min(axes, keepdims=True)
        margin = NEAR * np.maximum(*map(np.abs, extremes))
        for extreme, is_max in zip(extremes, (True, False), strict=True):
            with np.errstate(invalid="ignore"):
                near = values > extreme - margin if is_max else values < extreme + margin
            for plane in map(tuple, np.argwhere(np.count_nonzero(near, axes) >= LEAST_TIES)):
                tied = values[plane] == extreme[plane]
                if (missed := near[plane] & ~tied).any():
                    self._doubts.append((plane, np.packbits([tied, missed], -1)))

    def warn_if_taken(self, upstream: NDArray[Any]) -> None:
        """An extreme gives its ties one gradient, and what just missed them another."""
        for plane, bits in self._doubts:
            places = np.unpackbits(bits, -1, upstream.shape[-1]).view(bool)
            tied, missed = (upstream[plane][own] for own in places)
            gap = abs(tied[0] - missed[0])
            if gap > 0.1 * abs(tied[0]) and gap > 1000 * (np.ptp(tied) + np.ptp(missed)):
                warnings.warn(ADVICE, stacklevel=1)
                return
