"""Loss scaling: keeps gradients within float16's range, by a power of two for each phase."""

from __future__ import annotations

import math
from collections.abc import Sequence

#: The largest gradient that enters a phase is brought to about 2^6. Float16 then has room for it to
#: grow a thousandfold, and keeps all digits of one a million times smaller.
ENTRY_BITS = 6
RETREAT_BITS, TRIES = 5, 5


def loss_scales(sizes: Sequence[float]) -> list[float]:
    """Return the scales to try in turn, given the magnitudes of the incoming gradients."""
    if not all(map(math.isfinite, sizes)) or not max(sizes):
        return [1.0]
    first = min(ENTRY_BITS - math.frexp(max(sizes))[1], 100)  # a loss scale is a float32
    return [2.0 ** (first - RETREAT_BITS * k) for k in range(TRIES)]
