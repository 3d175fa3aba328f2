"""Detects a loss that takes the maximum of a returned map whose ties were broken by rounding.

A maximum inside the module keeps its convolutions direct. One outside shows only in the gradient.
Our own fast kernels keep the ties of flat regions, but not those of a repeating pattern.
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
#: Fewer near-ties than this are taken for chance, and not for a flat region.
LEAST_TIES = 8
ADVICE = (
    "the loss takes the maximum or minimum of a streamed map over equal values. Each tie gets the "
    "whole gradient, and fast convolution rounds equal positions apart, so the gradient would "
    "differ from the whole image's. Take the maximum inside the streamed module, or set "
    f"{winograd.SWITCH}=0, or on a GPU {cudnn_trials.SWITCH}=0, in the environment."
)


def _count_above(view: View, sign: int, least: NDArray[Any]) -> NDArray[Any]:
    """Count the values of each plane that, times `sign`, exceed that plane's `least`."""
    channels, counts = view.channels, zeros(view.planes, "float64")
    above = of_map(0, channels) * number(sign) > of_constant(0, channels)
    term = Term(above, channels, Table.of(counts, channels))
    evaluate([view], [Table.of(upload(least, view.dtype), channels)], terms=[term])
    return download(counts)


class NearTies:
    def __init__(self, whole: jt.Var) -> None:
        """Find the near-ties of a map (N, C, *size). Only suspect planes leave the device."""
        #: Each suspect plane, with packed bits for the positions at its extreme and near it.
        self._suspects: list[tuple[tuple[int, ...], NDArray[np.uint8]]] = []
        view = View.of(whole)
        peaks = {sign: zeros((*view.planes, 3), "float64") for sign in (1, -1)}
        for sign, running in peaks.items():
            measure("peak", view, running, sign=sign)
        found = {sign: download(running) for sign, running in peaks.items()}
        margin = NEAR * np.maximum(*(np.abs(own[..., 1]) for own in found.values()))
        for sign, figures in found.items():
            ties, peak, _ = np.moveaxis(figures, -1, 0)
            with np.errstate(invalid="ignore"):
                least = (peak - margin).astype(view.dtype)
            near = _count_above(view, sign, least)
            # Near 0 and 1, an activation has clamped or saturated, and rounding broke no tie.
            is_inner = (np.abs(peak) > margin) & (np.abs(np.abs(peak) - 1) > NEAR)
            is_suspect = (near >= LEAST_TIES) & (near > ties) & is_inner
            for plane in map(tuple, np.argwhere(is_suspect).tolist()):
                values = sign * download(whole, plane)
                tied = values == peak[plane]
                missed = (values > least[plane]) & ~tied
                self._suspects.append((plane, np.packbits([tied, missed], -1)))

    def refuse_if_taken(self, upstream: jt.Var) -> None:
        """Raise if exact ties got one gradient and near-ties another, as from a maximum."""
        for plane, bits in self._suspects:
            places = np.unpackbits(bits, -1, upstream.shape[-1]).view(bool)
            tied, missed = map(download(upstream, plane).__getitem__, places)
            gap = abs(tied[0] - missed[0])
            if gap > 0.1 * abs(tied[0]) and gap > 1000 * (np.ptp(tied) + np.ptp(missed)):
                raise FloatingPointError(ADVICE)
