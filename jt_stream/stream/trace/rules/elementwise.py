"""Streaming rules for Jittor's elementwise primitives, from which activations are written.

Most become expressions. Arithmetic on integers, or in another float dtype, is replayed by Jittor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jittor as jt

from ....expressions.tree import Expr, of_map
from ....intercept.interceptor import primitives
from ....ops.function import float32_value
from ...ir import ops
from ..dispatch import rule
from ..expressions import is_held_exactly
from ..origins import ELEMENTWISE, held
from ..planes import FLOATS, planes, pointwise
from ..pointwise import align, record_aligned, record_pointwise
from ..proxy import Proxy, is_map
from ..record import as_var
from ..spread import spread_to

rule(*primitives(*ELEMENTWISE), jt.isnan, jt.isinf, jt.isfinite)(record_pointwise)


@rule(*primitives("unary", "cast", "bool", "int32", "float32", "float64"))
def _cast(function: Any, x: Proxy, *args: Any, **kwargs: Any) -> Proxy:
    """Record a cast. Like Jittor, return the same value if the dtype does not change."""
    wanted = next(iter((*args, *kwargs.values())), function)
    if str(getattr(wanted, "__name__", wanted)) == x.value.dtype:
        return x.copy_handle()
    return record_pointwise(function, x, *args, **kwargs)


class Multiplied(NamedTuple):
    """Marks a product that is larger than either factor. A sum over it need not form it."""

    first: Any
    second: Any


def suits_kernels(x: Any) -> bool:
    """Return whether x is a map of floats that a generated kernel can read as it is."""
    return is_map(x) and x.value.dtype in FLOATS and is_held_exactly(x)


def on_planes(x: Proxy, build: Callable[[Expr], Expr], bounds: ops.Bounds = ops.UNBOUNDED) -> Proxy:
    """Record an expression of one map that treats all planes alike."""
    value = planes(x)
    op = ops.Pointwise(build(of_map(0, value.shape[1])), bounds)
    return Proxy(pointwise(op, [value]), x.layout)


@rule(*primitives("multiply", "mul", "__mul__", "__rmul__"))
def _multiply(function: Any, x: Any, y: Any) -> Proxy:
    x, y = as_var(x), as_var(y)
    if not (isinstance(x, jt.Var) and isinstance(y, jt.Var)):
        return record_pointwise(function, x, y)
    (a, b), layout = align([x, y])
    result = record_aligned(function, [a, b], layout, ((x, y), {}))
    grew = all(math.prod(layout.lead) > math.prod(f.layout.lead) for f in (a, b) if is_map(f))
    if grew and a.dtype == b.dtype and result.value.dtype in FLOATS:
        result.note = None if result.value.stopped else Multiplied(held(x), held(y))
    return result


def _clamp(x: Proxy, low: float = -math.inf, high: float = math.inf) -> Proxy:
    return on_planes(x, lambda same: same, (float32_value(low), float32_value(high)))


@rule(jt.clamp, summaries=True)
def _clamp_both(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `jt.clamp` unchanged. Without a rule it would ask for a selection's length."""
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
    """Marks the result of `x > 0.0`."""

    x: Proxy


@rule(*primitives("__gt__"))
def _greater(function: Any, x: Any, y: Any) -> Proxy:
    result = record_pointwise(function, x, y)
    if type(y) is float and y == 0:
        result.note = Positive(x.copy_handle())
    return result


@rule(*primitives("ternary"), jt.ternary_out_hint)
def _choose(function: Any, cond: Any, x: Any, y: Any) -> Proxy:
    """Record `ternary`, and recognise Jittor's ReLU, which is `ternary(x > 0.0, x, 0)`."""
    is_zero = type(y) in (int, float) and y == 0
    if is_zero and is_map(cond) and isinstance(cond.note, Positive) and suits_kernels(x):
        tested = cond.note.x
        if tested.value is x.value and tested.layout == x.layout and tested.order is x.order:
            return _clamp(x, low=0)
    return record_pointwise(function, cond, x, y)


@rule(jt.zeros_like, jt.ones_like, jt.full_like)
def _filled(function: Any, x: Proxy, *args: Any, **kwargs: Any) -> Proxy:
    return spread_to(function(jt.empty([1], x.dtype), *args, **kwargs).stop_grad(), x.layout)
