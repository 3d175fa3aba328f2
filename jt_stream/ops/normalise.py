"""The differentiable step from each plane's mean and variance to a norm's scale and shift."""

from __future__ import annotations

import jittor as jt

from ..kernels.statistics import norms
from .function import FirstOrder, Grads, cast


class Coefficients(FirstOrder):
    """Computes the coefficients of `(x - centre) * scale + shift` from moments, weight and bias.

    The centre is the mean, rounded to `dtype` and taken as a constant. Subtracting it first keeps a
    small spread around a large mean accurate, in both passes.
    """

    def __init__(self, grouping: norms.Grouping, eps: float, dtype: str) -> None:
        self.grouping, self.eps, self.dtype = grouping, eps, dtype

    def execute(self, moments: jt.Var, weight: jt.Var, bias: jt.Var) -> list[jt.Var]:
        self.forms = [(list(var.shape), str(var.dtype)) for var in (moments, weight, bias)]
        self.moments, self.weight = moments, weight
        *results, self.saved = norms.forward(
            moments, self.grouping, weight, bias, self.eps, self.dtype
        )
        jt.sync([*results, self.saved], False, False)
        return results

    def backward(self, upstream: Grads) -> Grads:
        planes = list(self.moments.shape)[1:]
        given = [
            jt.zeros(planes, self.dtype) if grad is None else cast(grad, self.dtype)
            for grad in upstream[:2]
        ]
        grads = norms.backward(self.moments, self.grouping, self.weight, self.saved, given)
        jt.sync(grads, False, False)
        return [
            cast(grad, dtype).reshape(shape) if wanted else None
            for grad, (shape, dtype), wanted in zip(grads, self.forms, self.wanted, strict=True)
        ]
