"""From each plane's mean and variance to the scale and shift of a norm, in float64 on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from .function import FirstOrder, Grads, from_numpy

Array = NDArray[np.float64]


class Grouping(NamedTuple):
    """Which planes share statistics: the channels of a group, and perhaps all samples."""

    groups: int
    across_samples: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return (0, 2) if self.across_samples else (2,)

    def split(self, planes: NDArray[Any]) -> Array:
        """(N, C) as (N, groups, C / groups)."""
        return planes.astype(np.float64).reshape(len(planes), self.groups, -1)

    def merge(self, moments: Array) -> tuple[Array, Array]:
        """The mean and variance of each set of planes."""
        means, variances = map(self.split, moments)
        mean = means.mean(self.axes, keepdims=True)
        return mean, (variances + (means - mean) ** 2).mean(self.axes, keepdims=True)


class Coefficients(FirstOrder):
    """`(moments, weight, bias)` to the `(scale, shift, centre)` of `(x - centre) * scale + shift`.

    The centre is the mean, rounded to `dtype` and taken as a constant. Subtracting it first keeps a
    small spread around a large mean accurate, in both passes.
    """

    def __init__(self, grouping: Grouping, eps: float, dtype: str) -> None:
        self.grouping, self.eps, self.dtype = grouping, eps, dtype

    def execute(self, moments: jt.Var, weight: jt.Var, bias: jt.Var) -> list[jt.Var]:
        self.forms = [(tuple(var.shape), str(var.dtype)) for var in (moments, weight, bias)]
        values, split = moments.numpy(), self.grouping.split
        mean, variance = self.grouping.merge(values)
        centre = mean.astype(self.dtype)
        self.offsets, self.rest = split(values[0]) - mean, mean - centre
        self.inverse = 1 / np.sqrt(variance + self.eps)
        self.scale = split(weight.numpy().reshape(1, -1)) * self.inverse
        shift = split(bias.numpy().reshape(1, -1)) - self.rest * self.scale
        parts = (np.broadcast_to(part, self.offsets.shape) for part in (self.scale, shift, centre))
        return [from_numpy(part.reshape(values[0].shape), self.dtype) for part in parts]

    def backward(self, upstream: Grads) -> Grads:
        grouping, offsets = self.grouping, self.offsets
        dscale, dshift = (
            np.zeros_like(offsets) if grad is None else grouping.split(grad.numpy())
            for grad in upstream[:2]
        )
        dscale -= self.rest * dshift
        dmean = -(dshift * self.scale).mean(grouping.axes, keepdims=True)
        dvariance = (dscale * self.scale).mean(grouping.axes, keepdims=True) * self.inverse**2 / -2
        dmoments = np.stack(np.broadcast_arrays(dmean + 2 * dvariance * offsets, dvariance))
        grads = dmoments, (dscale * self.inverse).sum(0), dshift.sum(0)
        return [
            from_numpy(grad.reshape(shape), dtype) if wanted else None
            for grad, (shape, dtype), wanted in zip(grads, self.forms, self.wanted, strict=True)
        ]
