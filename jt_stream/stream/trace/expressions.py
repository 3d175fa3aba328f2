"""Records Jittor's elementwise primitives as expression trees, with Jittor's gradient rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import jittor as jt
import numpy as np

from ...expressions import functions
from ...expressions.derivatives import SMOOTH
from ...expressions.tree import Expr, call, number, of_constant, of_map, where
from ...ops.function import float32_value
from ..ir import ops
from .planes import gathered, order_of, pointwise
from .proxy import Proxy, is_map
from .record import constant, rearranged, take_apart, try_out
from .recording import Value, recording
from .spread import aligned

Builder = Callable[..., Expr]
INTEGERS = ("int32", "int64")
#: Float32 holds every integer up to this.
EXACT_INTEGERS = 2**24


def _named(op: str, value: Any = None) -> Builder:
    return lambda *operands: call(op, *operands, value=value)


def _logical(combine: Builder) -> Builder:
    return lambda *operands: combine(*map(functions.is_true, operands))


_ARITHMETIC: dict[str, Builder] = {
    **{name: _named(name) for name in ("add", "subtract", "multiply", "divide", "pow", *SMOOTH)},
    "erf": _named("erf", float32_value(2 / math.sqrt(math.pi))),
    "safe_clip": lambda x, low, high: call(
        "straight_through", x, functions.minimum(functions.maximum(x, low), high)
    ),
}
#: Operations that are exact on integers that are held in floats.
_EXACT: dict[str, Builder] = {
    **{name: _named(name) for name in ("negative", "floor", "ceil", "round")},
    "abs": _named("abs", 1.0),
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "ternary": where,
}
_TESTS: dict[str, Builder] = {
    **{name: _named(name) for name in ("less", "less_equal", "equal", "not_equal")},
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "logical_not": lambda a: call("equal", a, 0),
    "logical_and": _logical(lambda a, b: a * b),
    "logical_or": _logical(functions.maximum),
    "logical_xor": _logical(_named("not_equal")),
    "isnan": lambda a: call("not_equal", a, a),
    "isinf": lambda a: call("equal", call("abs", a, value=0.0), math.inf),
    "isfinite": lambda a: call("abs", a, value=0.0) < math.inf,
    "ternary": where,
}
_CASTS = ("cast", "bool", "float32", "float64", *INTEGERS)
#: Jittor's other names for operations. Bitwise ones count only where the result is a truth value.
_SYNONYMS = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "truediv": "divide"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal", "neg": "negative", "ternary_out_hint": "ternary"},
    **{
        f"{kind}{own}": f"logical_{own}"
        for own in ("and", "or", "xor")
        for kind in ("", "bitwise_")
    },
    **{f"arc{own}{h}": f"a{own}{h}" for own in ("sin", "cos", "tan") for h in ("", "h")},
    **{f"{own}_int": own for own in ("floor", "ceil", "round")},
}


def _name_and_operands(function: Any, args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    name = function.__name__
    if name in ("unary", "binary"):
        name, args = str(args[-1]), args[:-1]
    elif name.startswith("__r"):
        name, args = name[3:], args[::-1]
    name = name.strip("_")
    return _SYNONYMS.get(name, name), args[:1] if name == "cast" else args


def _cast(old: str, new: str) -> Builder | None:
    if new == "bool":
        return functions.is_true
    if new in INTEGERS and "float" in old:
        return _named("trunc")
    return (lambda x: x) if new in (*INTEGERS, recording().dtype) or old == "bool" else None


def _builder(name: str, operands: Sequence[Any], dtype: str) -> Builder | None:
    """Return the builder of a call's expression, or None if the trace's dtype cannot compute it."""
    if name in _CASTS:
        return _cast(str(operands[0].dtype), dtype)
    if dtype == recording().dtype:
        return _EXACT.get(name) or _ARITHMETIC.get(name)
    if dtype == "bool":
        return _TESTS.get(name)
    is_small = all(is_map(x) or (isinstance(x, int) and abs(x) <= EXACT_INTEGERS) for x in operands)
    return _EXACT.get(name) if dtype in INTEGERS and is_small else None


def is_held_exactly(x: Any) -> bool:
    """Whether a kernel can read an operand without loss. Other dtypes are left to a replay."""
    if not isinstance(x, jt.Var):
        return isinstance(x, Real)
    dtype, wide = str(x.dtype), recording().dtype
    if is_map(x) and x.value.is_replayed:
        return dtype == wide
    return dtype in (wide, "float32") or "float" not in dtype


def record_expression(function: Any, args: Sequence[Any], lead: Sequence[int]) -> Value | None:
    """Record a primitive as an expression, or return None if no expression computes it.

    The Vars among the arguments must be aligned. They broadcast to pixels of the shape `lead`.
    """
    name, operands = _name_and_operands(function, args)
    if not all(map(is_held_exactly, operands)):
        return None
    dtypes, dtype = {str(x.dtype) for x in operands if isinstance(x, jt.Var)}, recording().dtype
    if name not in _ARITHMETIC or dtypes != {dtype}:
        trial = take_apart(function, args, {})
        dtype = try_out(trial, [jt.empty([1], x.dtype) for x in trial.maps]).dtype
    if name in ("add", "multiply"):  # with the map first, as the folding of weights expects
        operands = sorted(operands, key=lambda x: not is_map(x))
    build = _builder(name, operands, dtype)
    return build and record_built(build, operands, tuple(lead), dtype)


def record_built(
    build: Builder, operands: Sequence[Any], lead: tuple[int, ...], dtype: str
) -> Value:
    """Record an expression, with `lead` cut into the samples and channels that copy the least."""
    shapes = [
        x.layout.lead if is_map(x) else aligned(getattr(x, "shape", ()), len(lead))
        for x in operands
    ]

    def fitting(x: Any, shape: tuple[int, ...], front: tuple[int, int], cut: int) -> Any:
        """Return an operand's samples and channels, or None if it must first be repeated."""
        if shape == lead or math.prod(shape) == 1:
            own = front if shape == lead else (1, 1)
        else:
            own = math.prod(shape[:cut]), math.prod(shape[cut:])
        fits = own[0] in (front[0], front[0] if is_map(x) else 1) and own[1] in (1, front[1])
        return (
            own if fits and (math.prod(lead[:cut]) == front[0] or own in (front, (1, 1))) else None
        )

    def copies(choice: tuple[tuple[int, int], int]) -> float:
        found = (fitting(x, shape, *choice) for x, shape in zip(operands, shapes, strict=True))
        pairs = zip(operands, found, strict=True)
        return sum(
            own != x.value.shape[:2] if is_map(x) else 0.1 * (own is None) for x, own in pairs
        )

    cuts = sorted(range(len(lead) + 1), key=lambda cut: abs(cut - 1))
    choices = [((math.prod(lead[:cut]), math.prod(lead[cut:])), cut) for cut in cuts]
    whole = (
        x.value.shape for x in operands if is_map(x) and x.value.spec.planes == math.prod(lead)
    )
    front, cut = min([*choices, *(((n, c), 0) for n, c, *_ in whole)], key=copies)
    maps: list[Value] = []
    constants: list[Value] = []

    def repeated(v: jt.Var) -> jt.Var:
        return v.reshape(aligned(v.shape, len(lead))).broadcast(lead).clone()

    def leaf(x: Any, shape: tuple[int, ...]) -> Expr:
        if not isinstance(x, jt.Var):
            return number(x if isinstance(x, int) and abs(x) < 2**31 else float32_value(x))
        own = fitting(x, shape, front, cut)
        if not is_map(x):
            constants.append(constant(x if own else rearranged(x, repeated)))
            return of_constant(len(constants) - 1, (own or front)[1])
        order = x.order if own else np.broadcast_to(order_of(x), lead)
        if (value := gathered(x.value, order, own or front)) not in maps:
            maps.append(value)
        return of_map(maps.index(value), value.shape[1])

    return pointwise(ops.Pointwise(build(*map(leaf, operands, shapes))), maps, constants, dtype)


def record_over_channels(
    x: Proxy, dims: Sequence[int], reduce: Callable[[Expr, int], Expr], dtype: str
) -> Value:
    """Record a reduction over non-spatial `dims`. The remaining planes keep their order."""
    order = np.moveaxis(order_of(x), dims, range(-len(dims), 0))
    count = math.prod(x.layout.lead[dim] for dim in dims)
    value = gathered(x.value, order, (order.size // count, count))
    return pointwise(ops.Pointwise(reduce(of_map(0, count), count)), [value], (), dtype)
