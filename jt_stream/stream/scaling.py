"""Keeps gradients within the range of float16, by a power of two chosen anew for each phase."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

#: The largest gradient that enters a phase is brought to about 2^6. Float16 then has room for it to
#: grow a thousandfold, and keeps all digits of one a million times smaller.
ENTRY_BITS = 6
RETREAT_BITS, TRIES = 5, 5


def gains(sizes: Sequence[float]) -> list[float]:
    """The factors to try in turn, for entering gradients of at most these sizes."""
    if not all(map(math.isfinite, sizes)) or not max(sizes):
        return [1.0]
    first = min(ENTRY_BITS - math.frexp(max(sizes))[1], 100)  # a gain is a float32
    return [2.0 ** (first - RETREAT_BITS * k) for k in range(TRIES)]


def largest_half(values: NDArray[np.float16]) -> float:
    """The greatest magnitude, or infinity if there is a NaN. As integers, they compare quickly."""
    bits = min(int((values.view(np.uint16) & 0x7FFF).max()), 0x7C00)
    return float(np.uint16(bits).view(np.float16))
