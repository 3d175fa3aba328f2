"""Nearest and linear interpolation along any number of axes, at PyTorch's coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from .function import from_numpy


def taps(
    old: int, new: int, linear: bool, align_corners: bool
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the positions that each output reads, and their weights, both as (outputs, taps)."""
    steps = np.arange(new)[:, None]
    if not linear:
        return steps * old // new, np.ones((new, 1))
    if align_corners:
        at = steps * (old - 1) / max(new - 1, 1)
    else:
        at = np.maximum((steps + 0.5) * old / new - 0.5, 0)
    first = at.astype(np.int64)
    return np.minimum(first + np.arange(2), old - 1), np.hstack([1 - (at - first), at - first])


def interpolate(x: jt.Var, size: Sequence[int], linear: bool, align_corners: bool) -> jt.Var:
    """Resize the axes after the channels to `size`. The caller has checked the arguments."""
    for dim, new in enumerate(size, 2):
        if new != x.shape[dim]:
            x = _along(x, dim, *taps(x.shape[dim], new, linear, align_corners))
    return x


def _along(x: jt.Var, dim: int, places: NDArray[Any], weights: NDArray[Any]) -> jt.Var:
    shape, indexes = list(x.shape), [f"i{own}" for own in range(x.ndim)]
    shape[dim], indexes[dim] = len(places), f"@e0(i{dim})"
    terms = []
    for place, weight in zip(places.T, weights.T, strict=True):
        factors = from_numpy(weight.reshape(-1, *[1] * (x.ndim - 1 - dim)), str(x.dtype))
        picked = x.reindex(shape, indexes, extras=[jt.array(place.astype(np.int32))])
        terms.append(picked * factors.stop_grad())
    return sum(terms[1:], terms[0])
