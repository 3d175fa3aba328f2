"""Runs a float32 model in a half type, with its gradients scaled to stay in range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jittor as jt

from ...ops.function import FirstOrder, Grads, cast, derived, substituted
from ...stream.symbol import substitute

HALVES = ("float16", "bfloat16")


class _Crossing(FirstOrder):
    """A cast whose gradient is multiplied by `gain`, in float32."""

    def __init__(self, dtype: str, gain: float) -> None:
        self.dtype, self.gain = dtype, gain

    def execute(self, x: jt.Var) -> jt.Var:
        self.source = x.dtype
        return cast(x, self.dtype)

    def backward(self, upstream: Grads) -> Grads:
        return [cast(cast(upstream[0], "float32") * self.gain, self.source)]


def in_half(model: jt.Module, run: Callable[[jt.Var], Any], x: jt.Var, dtype: str) -> Any:
    """`run(x)`, as float32, with half copies in place of the weights. BatchNorm keeps its own.

    Inside, gradients are about those of the summed loss and not the mean, which float16 can hold.
    """
    gain = 2.0 ** int(x.shape[0]).bit_length()

    def crossed(var: Any, to: str, factor: float) -> Any:
        if not (isinstance(var, jt.Var) and var.dtype.is_float()):
            return var
        return derived(_Crossing(to, factor)(var), var)

    norms = [layer for layer in model.modules() if isinstance(layer, jt.nn.BatchNorm)]
    kept = {id(p) for norm in norms for p in norm.parameters()}
    held = [p for p in {id(p): p for p in model.parameters()}.values() if p.dtype.is_float()]
    held = [p for p in held if id(p) not in kept or not p.is_stop_grad()]
    copies = [crossed(p, "float32" if id(p) in kept else dtype, 1 / gain) for p in held]
    with substituted(held, copies):
        result = run(crossed(x, dtype, 1 / gain))
    return substitute(result, lambda part: _Crossing("float32", gain)(part))
