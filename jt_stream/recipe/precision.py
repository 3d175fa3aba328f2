"""Runs a float32 model in a half type, with its gradients scaled to stay in range."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jittor as jt

from ..intercept.interceptor import layer_calls
from ..intercept.nests import leaves, substitute
from ..ops.function import FirstOrder, Grads, cast, derived, substituted
from .norms import BatchNorm

HALVES = ("float16", "bfloat16")
NORMS = jt.nn.BatchNorm, jt.nn.GroupNorm, jt.nn.InstanceNorm, jt.nn.LayerNorm


class _ScaledCast(FirstOrder):
    """A cast whose gradient is multiplied by `gain()`, in float32."""

    def __init__(self, dtype: str, gain: Callable[[], float]) -> None:
        self.dtype, self.gain = dtype, gain

    def execute(self, x: jt.Var) -> jt.Var:
        self.source = x.dtype
        return cast(x, self.dtype)

    def backward(self, upstream: Grads) -> Grads:
        return [cast(cast(upstream[0], "float32") * self.gain(), self.source)]


def _scaled_cast(var: Any, dtype: str, gain: Callable[[], float]) -> Any:
    if not (isinstance(var, jt.Var) and var.dtype.is_float()):
        return var
    return derived(_ScaledCast(dtype, gain)(var), var)


def _call_in_weight_dtype(call: Any, layer: jt.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a layer with its inputs cast to its weight's dtype, as Jittor's layers need."""
    weight = vars(layer).get("weight")
    if isinstance(weight, jt.Var) and not isinstance(layer, BatchNorm):
        args = tuple(
            cast(x, weight.dtype) if isinstance(x, jt.Var) and x.dtype.is_float() else x
            for x in args
        )
    return call(layer, *args, **kwargs)


def in_half(
    model: jt.Module, run: Callable[[jt.Var], Any], x: jt.Var, dtype: str, scale: float | None
) -> Any:
    """Call `run(x)` on half-precision copies of the weights, and return float32 results.

    Norms keep their float32 weights. Inside the model, gradients are multiplied by `scale`. Its
    default is about the number of samples and positions in the first output, which a mean loss
    divides by.
    """
    gains = [scale or 1.0]
    norms = [layer for layer in model.modules() if isinstance(layer, NORMS)]
    kept = {id(p) for norm in norms for p in norm.parameters()}
    held = [p for p in {id(p): p for p in model.parameters()}.values() if p.dtype.is_float()]
    held = [p for p in held if id(p) not in kept or not p.is_stop_grad()]
    dtypes = ((v, "float32" if id(v) in kept else dtype) for v in (x, *held))
    x, *copies = (_scaled_cast(v, own, lambda: 1 / gains[0]) for v, own in dtypes)
    with layer_calls(_call_in_weight_dtype), substituted(held, copies):
        result = run(x)
    shape = list(leaves(result)[0].shape)
    gains[0] = scale or 2.0 ** (shape[0] * math.prod(shape[2:])).bit_length()
    return substitute(result, lambda part: _scaled_cast(part, "float32", lambda: gains[0]))
