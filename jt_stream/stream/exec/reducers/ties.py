"""Refuses a maximum that the caller takes over a returned map whose ties rounding has broken.

Inside the module such a maximum keeps its layers direct. Outside, it shows only in the gradient.
Our own kernels keep the ties of flat regions, but not those of a pattern that repeats.
"""

from __future__ import annotations

from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....expressions.tree import number, of_constant, of_map
from ....kernels.calls.operands import Table, View
from ....kernels.convolution import cudnn_trials, winograd
from ....kernels.device.memory import download, upload, zeros
from ....kernels.generated.pointwise import Term, evaluate
from ....kernels.statistics.measures import measure

#: Values this near a plane's extreme, as a share of its largest magnitude, may have been ties.
NEAR = 1e-5
#: Fewer of them are chance, and not a flat region.
LEAST_TIES = 8
ADVICE = (
    "the loss takes the maximum or minimum of a streamed map over equal values. Each tie gets the "
    "whole gradient, and fast convolution rounds equal positions apart, so the gradient would "
    "differ from the whole image's. Take the maximum inside the streamed module, or set "
    f"{winograd.SWITCH}=0, or on a GPU {cudnn_trials.SWITCH}=0, in the environment."
)


def _count_above(view: View, sign: int, least: NDArray[Any]) -> NDArray[Any]:
    """How many values of each plane, times the sign, exceed its `least`."""
    channels, counts = view.channels, zeros(view.planes, "float64")
    above = of_map(0, channels) * number(sign) > of_constant(0, channels)
    term = Term(above, channels, Table.of(counts, channels))
    evaluate([view], [Table.of(upload(least, view.dtype), channels)], terms=[term])
    return download(counts)


class NearTies:
    def __init__(self, whole: jt.Var) -> None:
        """`whole` is (N, C, *size), and is not kept. Only doubtful planes leave the device."""
        #: A doubtful plane, with the packed bits of the positions at its extreme and near it.
        self._doubts: list[tuple[tuple[int, ...], NDArray[np.uint8]]] = []
        view = View.of(whole)
        peaks = {sign: zeros((*view.planes, 3), "float64") for sign in (1, -1)}
        for sign, running in peaks.items():
            measure("peak", view, running, sign=sign)
        found = {sign: download(running) for sign, running in peaks.items()}
        margin = NEAR * np.maximum(*(np.abs(own[..., 1]) for own in found.values()))
        for sign, (ties, peak, _) in (
            (sign, np.moveaxis(own, -1, 0)) for sign, own in found.items()
        ):
            with np.errstate(invalid="ignore"):
                least = (peak - margin).astype(view.dtype)
            near = _count_above(view, sign, least)
            # Near 0 and 1, an activation has clamped or saturated, and rounding broke no tie.
            is_inner = (np.abs(peak) > margin) & (np.abs(np.abs(peak) - 1) > NEAR)
            doubtful = (near >= LEAST_TIES) & (near > ties) & is_inner
            for plane in map(tuple, np.argwhere(doubtful).tolist()):
                values = sign * download(whole, plane)
                tied = values == peak[plane]
                self._doubts.append(
                    (plane, np.packbits([tied, (values > least[plane]) & ~tied], -1))
                )

    def refuse_if_taken(self, upstream: jt.Var) -> None:
        """An extreme gives its ties one gradient, and what just missed them another."""
        for plane, bits in self._doubts:
            places = np.unpackbits(bits, -1, upstream.shape[-1]).view(bool)
            tied, missed = map(download(upstream, plane).__getitem__, places)
            gap = abs(tied[0] - missed[0])
            if gap > 0.1 * abs(tied[0]) and gap > 1000 * (np.ptp(tied) + np.ptp(missed)):
                raise FloatingPointError(ADVICE)
