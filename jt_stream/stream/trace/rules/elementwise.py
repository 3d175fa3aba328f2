"""Streaming rules for Jittor's elementwise primitives, from which activations are written.

The commonest calls (a clamp, a sum of two maps, a scale or shift per channel) go to our kernels,
where they can merge with a convolution. All others are replayed by Jittor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jittor as jt

from ....intercept.interceptor import primitives
from ....ops.function import float32_value
from ...ir import ops
from ..dispatch import rule
from ..origins import ELEMENTWISE, held
from ..planes import FLOATS, kernel_value, planes
from ..pointwise import align, record_aligned, record_pointwise
from ..proxy import Proxy, is_map, is_proxy
from ..record import as_var, constant, rearranged
from ..recording import Value, recording
from ..spread import aligned, spread_to
from .convolutions import affine

rule(*primitives(*ELEMENTWISE), jt.isnan, jt.isinf, jt.isfinite)(record_pointwise)


@rule(*primitives("unary", "cast", "bool", "int32", "float32", "float64"))
def _cast(function: Any, x: Proxy, *args: Any, **kwargs: Any) -> Proxy:
    """To its own dtype, Jittor returns the Var itself."""
    wanted = next(iter((*args, *kwargs.values())), function)
    if str(getattr(wanted, "__name__", wanted)) == x.value.dtype:
        return x.copy_handle()
    return record_pointwise(function, x, *args, **kwargs)


class Factors(NamedTuple):
    """The note of a product that is larger than either factor. A sum over it need not form it."""

    first: Any
    second: Any


def suits_kernels(x: Any) -> bool:
    """Beyond images, a replay goes on where it has begun."""
    if not is_map(x) or x.value.dtype not in FLOATS:
        return False
    return x.ndim == 2 + recording().rank or not x.value.is_replayed


def on_planes(x: Proxy, op: ops.Op, constants: Sequence[Value | None] = ()) -> Proxy:
    """For an operation that treats all planes alike."""
    return Proxy(kernel_value(op, [planes(x)], constants), x.layout)


def _per_plane(x: Any, operand: Any, role: str) -> Proxy | None:
    """x times a "scale" or plus a "shift", if that is the same all over each plane."""
    if not suits_kernels(x) or is_map(operand) or operand.dtype != x.dtype:
        return None
    lead, shape = x.layout.lead, aligned(operand.shape, x.ndim)
    if any(own not in (1, n) for own, n in zip(shape, lead, strict=True)):
        return None
    value = planes(x)
    first = next((dim for dim, n in enumerate(shape) if n > 1), len(shape))
    if not is_proxy(operand) and operand.numel() == value.shape[1] == math.prod(lead[first:]):
        parts = (operand, None) if role == "scale" else (None, operand)
        return Proxy(affine(value, *parts), x.layout)
    if operand.numel() == 1 and not is_proxy(operand):
        return None

    def per_plane(v: jt.Var) -> jt.Var:
        return v.reshape(shape).broadcast(lead).reshape(value.shape[:2])

    if shape[:2] != value.shape[:2] or shape != lead:
        operand = rearranged(operand, per_plane)
    return on_planes(
        x, ops.Scale(), [constant(operand) if own == role else None for own in ops.Scale.roles]
    )


def _either_way(function: Any, x: Any, y: Any, role: str) -> Proxy:
    x, y = as_var(x), as_var(y)
    if not (isinstance(x, jt.Var) and isinstance(y, jt.Var)):
        return record_pointwise(function, x, y)
    (a, b), layout = align([x, y])
    alike = all(suits_kernels(own) and own.layout == layout for own in (a, b))
    if role == "shift" and alike and a.dtype == b.dtype:
        first = planes(a)
        return Proxy(kernel_value(ops.Add(), [first, planes(b, first.shape[:2])]), layout)
    for one, other in ((a, b), (b, a)):
        if (
            is_map(one)
            and one.layout == layout
            and (found := _per_plane(one, other, role)) is not None
        ):
            return found
    result = record_aligned(function, [a, b], layout, ((x, y), {}))
    grew = all(
        math.prod(layout.lead) > (math.prod(own.layout.lead) if is_map(own) else 0)
        for own in (a, b)
    )
    if role == "scale" and grew and a.dtype == b.dtype and result.value.dtype in FLOATS:
        result.note = None if result.value.stopped else Factors(held(x), held(y))
    return result


@rule(*primitives("add", "__add__", "__radd__"))
def _add(function: Any, x: Any, y: Any) -> Proxy:
    return _either_way(function, x, y, "shift")


@rule(*primitives("multiply", "mul", "__mul__", "__rmul__"))
def _multiply(function: Any, x: Any, y: Any) -> Proxy:
    return _either_way(function, x, y, "scale")


def _clamp(x: Proxy, low: float = -math.inf, high: float = math.inf) -> Proxy:
    return on_planes(x, ops.Clamp((float32_value(low), float32_value(high))))


@rule(jt.clamp, summaries=True)
def _clamp_both(function: Any, *args: Any, **kwargs: Any) -> Any:
    """It has a rule so that selections can take it: it asks for their length."""
    return function(*args, **kwargs)


def _clamp_rule(name: str, bound: str) -> None:
    # At a tie Jittor gives the gradient to the second operand, so the map must be the first.
    @rule(*primitives(name))
    def _bounded(function: Any, x: Any, y: Any) -> Proxy:
        if suits_kernels(x) and type(y) in (int, float) and math.isfinite(y):
            return _clamp(x, **{bound: y})
        return record_pointwise(function, x, y)


_clamp_rule("maximum", "low")
_clamp_rule("minimum", "high")


class Positive(NamedTuple):
    """The note of `x > 0.0`."""

    x: Proxy


@rule(*primitives("__gt__"))
def _greater(function: Any, x: Any, y: Any) -> Proxy:
    result = record_pointwise(function, x, y)
    if type(y) is float and y == 0:
        result.note = Positive(x.copy_handle())
    return result


@rule(*primitives("ternary"), jt.ternary_out_hint)
def _choose(function: Any, cond: Any, x: Any, y: Any) -> Proxy:
    """Finds ReLU, in which the condition is a Var of its own."""
    is_zero = type(y) in (int, float) and y == 0
    if is_zero and is_map(cond) and isinstance(cond.note, Positive) and suits_kernels(x):
        tested = cond.note.x
        if tested.value is x.value and tested.layout == x.layout and tested.order is x.order:
            return _clamp(x, low=0)
    return record_pointwise(function, cond, x, y)


@rule(jt.zeros_like, jt.ones_like, jt.full_like)
def _filled(function: Any, x: Proxy, *args: Any, **kwargs: Any) -> Proxy:
    return spread_to(function(jt.empty([1], x.dtype), *args, **kwargs).stop_grad(), x.layout)
