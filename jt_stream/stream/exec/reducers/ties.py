"""Notices a maximum that the caller takes over a returned map, where Winograd has broken its ties.

Inside the module such a maximum keeps its layers direct. Outside, it shows only in the gradient.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....kernels.winograd import SWITCH

#: Values this near a plane's largest, as a share of it, may have been equal to it.
NEAR = 1e-5
#: Fewer of them are chance, and not a flat region.
LEAST_TIES = 8


class NearTies:
    def __init__(self, values: NDArray[Any]) -> None:
        """`values` has the spatial axes last, and is not kept."""
        #: For each doubtful plane, the bits of the positions that have its maximum.
        self._peaks: dict[tuple[int, ...], NDArray[np.uint8]] = {}
        peaks = values.max((-2, -1), keepdims=True)
        with np.errstate(invalid="ignore"):
            near = np.count_nonzero(values >= peaks - NEAR * np.abs(peaks), (-2, -1))
        for plane in map(tuple, np.argwhere((near >= LEAST_TIES) & (peaks[..., 0, 0] != 0))):
            ties = values[plane] == peaks[plane]
            if np.count_nonzero(ties) < near[plane]:
                self._peaks[plane] = np.packbits(ties)

    def warn_if_taken(self, upstream: NDArray[Any]) -> None:
        for plane, ties in self._peaks.items():
            if np.array_equal(np.packbits(upstream[plane] != 0), ties):
                warnings.warn(
                    "the loss takes the maximum of a streamed map over a flat region. Each tie "
                    "gets the whole gradient, and fast convolution rounds equal positions apart, "
                    "so this gradient differs from the whole image's. Take the maximum inside "
                    f"the streamed module, or set {SWITCH}=0 in the environment.",
                    stacklevel=1,
                )
                return
