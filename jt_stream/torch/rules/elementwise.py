"""Rules for arithmetic, comparisons, casts and constants, as expressions of one pixel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ...expressions.functions import is_true, maximum, minimum, stopped
from ...expressions.tree import Expr, call, number, where
from ...stream.trace import proxy
from ...stream.trace.expressions import EXACT_INTEGERS
from ...stream.trace.planes import floats
from ...stream.trace.pointwise import record_tree
from ...stream.trace.recording import recording, refuse
from ...stream.trace.spread import map_layout, spread, spread_to
from ..registry import VALUES, Body, Call, as_tensor, is_map, rewrite, rule, var


def map_dtype(dtype: torch.dtype) -> str:
    """Return the dtype of a map that holds such a tensor. All floats have the trace's precision."""
    if dtype.is_floating_point:
        return recording().dtype
    return "bool" if dtype == torch.bool else "int32"


def per_pixel(result: Call, build: Callable[..., Expr], *operands: Any) -> Any:
    """Record `build(*operands)`, in which tensors and numbers have become expressions."""
    values = [var(own) for own in operands if isinstance(own, torch.Tensor)]
    for i, own in enumerate(values):
        if proxy.is_map(own) and own.value.is_replayed:  # a kernel reads floats
            values[i] = proxy.Proxy(floats(own.value), own.layout, own.order)
    if not any(map(proxy.is_map, values)):  # the result is as large as a map
        layout = map_layout(tuple(result.shape), False)
        assert layout
        values[0] = spread(values[0], layout)
    dtype = map_dtype(result.dtype)
    is_large = any(type(own) is int and abs(own) > EXACT_INTEGERS for own in operands)
    if is_large and dtype == "int32" and recording().dtype == "float32":
        refuse(f"computes with integers beyond {EXACT_INTEGERS:,}, which a float32 tile rounds.")

    def on_leaves(*leaves: Expr) -> Expr:
        given = iter(leaves)

        def leaf(operand: Any) -> Expr | None:
            if isinstance(operand, torch.Tensor):
                return next(given)
            return None if operand is None else number(operand)

        return build(*map(leaf, operands))

    return record_tree(on_leaves, values, dtype)


def formula(names: str) -> Callable[[Body], Body]:
    """Register the function that builds these operations' expression from their arguments."""

    def register(build: Body) -> Body:
        @rule(names, grows=True)
        def record(result: Call, *args: Any, **kwargs: Any) -> Any:
            return per_pixel(result, build, *args, *kwargs.values())

        return build

    return register


def absolute(x: Expr) -> Expr:
    return call("abs", x, value=0.0)


def log1p(x: Expr) -> Expr:
    """Return log(1 + x), with the rounding of the sum divided out, as Kahan does."""
    plain, rounded = call("log", 1 + x), (1 + x) - 1
    exact = where(call("equal", rounded, 0), x, plain * (x / rounded))
    # The result has the second operand's value and the first one's gradient.
    return call("straight_through", plain, where(call("equal", rounded, x), plain, exact))


def _expm1(x: Expr) -> Expr:
    power = call("exp", x)
    exact = where(call("equal", power, 1), x, (power - 1) * (x / call("log", power)))
    return call("straight_through", power, where(absolute(x) < 0.5, exact, power - 1))


def _round(x: Expr) -> Expr:
    """Round halves to even."""
    is_half = call("equal", absolute(x - call("trunc", x)), 0.5)
    return where(is_half, 2 * call("round", x * 0.5), call("round", x))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = call("fmod", a, b)
    return where(is_true(rest) * call("not_equal", rest < 0, b < 0), rest + b, rest)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    """Divide as Python does, for which 0.3 // 0.1 is 2."""
    return where(is_true(b), call("round", (a - _remainder(a, b)) / b), stopped(a / b))


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    if low and high and "number" not in (low.op, high.op):  # equal bounds get no gradient below
        low = where(low < high, low, stopped(low))
    x = x if low is None else maximum(x, low, "first")
    return x if high is None else minimum(x, high, "first")


def _is_nan(x: Expr) -> Expr:
    return call("not_equal", x, x)


def _named(name: str) -> Callable[..., Expr]:
    return lambda *operands: call(name, *operands)


_SAME_NAMES = "exp log sqrt sin cos tan sinh cosh asin acos atan asinh acosh atanh floor ceil trunc"
#: A key is one or more of ATen's names. A formula gets each argument as an expression, or None.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: _named(name) for name in (*_SAME_NAMES.split(), "sigmoid", "tanh")},
    "neg": _named("negative"),
    "abs": absolute,
    "sign sgn": lambda x: (x > 0) - (x < 0),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "exp2": lambda x: call("exp", x * math.log(2)),
    "expm1": _expm1,
    "log1p": log1p,
    "log2": lambda x: call("log", x) * (1 / math.log(2)),
    "log10": lambda x: call("log", x) * (1 / math.log(10)),
    "erf": lambda x: call("erf", x, value=2 / math.sqrt(math.pi)),
    "round.default": _round,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _named("fmod"),
    "maximum": lambda a, b: maximum(a, b, "share"),
    "minimum": lambda a, b: minimum(a, b, "share"),
    "clamp clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "where.self": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "addcmul": lambda x, a, b, scale=None: x + (a * b if scale is None else a * b * scale),
    "addcdiv": lambda x, a, b, scale=None: x + (a / b if scale is None else a / b * scale),
    "xlogy": lambda x, y: x * call("log", where(call("equal", x, 0) * (y <= 0), 1, y)),
    "eq": _named("equal"),
    "ne": _named("not_equal"),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": _is_nan,
    "isinf": lambda x: call("equal", absolute(x), math.inf),
}
_LOGIC: dict[str, Callable[..., Expr]] = {
    "not": lambda a: call("equal", a, 0),
    "and": lambda a, b: is_true(a) * is_true(b),
    "or": lambda a, b: maximum(is_true(a), is_true(b)),
    "xor": lambda a, b: call("not_equal", is_true(a), is_true(b)),
}
for _names, _build in (*_FORMULAS.items(), *((f"logical_{k}", v) for k, v in _LOGIC.items())):
    formula(_names)(_build)


@rule("bitwise_not bitwise_and bitwise_or bitwise_xor", grows=True)
def _bitwise(result: Call, *operands: Any) -> Any:
    if result.dtype != torch.bool:
        refuse("takes bits from a map of integers. Compare it with numbers, or call .bool().")
    return per_pixel(result, _LOGIC[result.op.overloadpacket.__name__.split("_")[1]], *operands)


def _map_first(a: Any, b: Any) -> tuple[Any, Any]:
    """Order two operands as the folding of scales and sums into convolutions expects."""
    return (b, a) if is_map(b) and not is_map(a) else (a, b)


@rule("add", grows=True)
def _add(result: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    if result.dtype == torch.bool:
        return per_pixel(result, _LOGIC["or"], a, b)
    if alpha == 1:
        return per_pixel(result, _named("add"), *_map_first(a, b))
    return per_pixel(result, lambda a, b, alpha: a + b * alpha, a, b, alpha)


@rule("sub rsub", grows=True)
def _subtract(result: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    a, b = (b, a) if result.op.overloadpacket is torch.ops.aten.rsub else (a, b)
    if alpha == 1:
        return per_pixel(result, _named("subtract"), a, b)
    return per_pixel(result, lambda a, b, alpha: a - b * alpha, a, b, alpha)


@rule("mul", grows=True)
def _multiply(result: Call, a: Any, b: Any) -> Any:
    return per_pixel(result, _named("multiply"), *_map_first(a, b))


@rule("div", grows=True)
def _divide(result: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return per_pixel(result, lambda a, b: call("trunc", a / b), a, b)
    return per_pixel(result, _floor_divide if rounding_mode else _named("divide"), a, b)


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    -1: lambda x: 1 / x,
    -0.5: _FORMULAS["rsqrt"],
    0: lambda x: where(_is_nan(x), 1, 1),
    0.5: _named("sqrt"),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def _power(x: Expr, y: Expr) -> Expr:
    """Return x to the power y. At x = 0 the exponent gets no gradient, as in PyTorch."""
    is_zero = call("equal", x, 0)
    return where(is_zero, call("pow", x, stopped(y)), call("pow", where(is_zero, 1, x), y))


@rule("pow", grows=True)
def _pow(result: Call, x: Any, y: Any) -> Any:
    if not isinstance(y, torch.Tensor) and y in _POWERS:
        return per_pixel(result, _POWERS[y], x)
    power = _power if isinstance(y, torch.Tensor) else _named("pow")
    is_exact = not result.dtype.is_floating_point
    return per_pixel(
        result, lambda x, y: call("round", power(x, y)) if is_exact else power(x, y), x, y
    )


@rule("nan_to_num")
def _nan_to_num(result: Call, x: torch.Tensor, nan: Any, high: Any, low: Any) -> Any:
    def build(x: Expr, nan: Expr, high: Expr, low: Expr) -> Expr:
        finite = where(x < 0, low, high)
        return where(_is_nan(x), nan, where(absolute(x) < math.inf, x, finite))

    most = torch.finfo(x.dtype).max if x.is_floating_point() else 0
    ends = most if high is None else high, -most if low is None else low
    return per_pixel(result, build, x, nan or 0, *ends)


@rule("_to_copy")
def _cast(result: Call, x: torch.Tensor, **_: Any) -> Any:
    old, new = x.dtype, result.dtype
    if new in (torch.uint8, torch.int8, torch.int16) and old != torch.bool:
        refuse(f"casts a map to {new}, in which values would wrap round. Use .long() or .float().")
    if str(var(x).dtype) == map_dtype(new):
        return var(x).clone()
    if new == torch.bool:
        return per_pixel(result, is_true, x)
    truncates = old.is_floating_point and not new.is_floating_point
    return per_pixel(result, _named("trunc") if truncates else lambda x: x, x)


@rewrite("copy")
def _copy(_: Any, x: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> Any:
    if not VALUES.get().is_traced(x) and not VALUES.get().is_traced(source):
        return NotImplemented
    source = source.to(x.dtype)
    while source.ndim > x.ndim:
        source = source.squeeze(0)
    return source if source.shape == x.shape else source.expand(x.shape)


def _uniform(value: Any, dtype: torch.dtype, layout: Any) -> Any:
    """Return a map that has one value everywhere."""
    held = getattr(torch, map_dtype(dtype))
    one = torch.tensor([value], dtype=held if dtype.is_floating_point else dtype)
    return spread_to(var(one.to(held)), layout)


@rule("full zeros ones empty", grows=True)
def _full(result: Call, size: Any, value: Any = None, **_: Any) -> Any:
    value = int(result.op.overloadpacket is torch.ops.aten.ones) if value is None else value
    return _uniform(value, result.dtype, map_layout(tuple(size), False))


@rewrite("full_like zeros_like ones_like empty_like zero fill.Scalar")
def _full_like(op: Any, x: torch.Tensor, value: Any = None, **options: Any) -> Any:
    if not VALUES.get().is_traced(x):
        return NotImplemented
    value = int(op.overloadpacket is torch.ops.aten.ones_like) if value is None else value
    dtype = options.get("dtype") or x.dtype
    if not is_map(x):
        return torch.full(x.shape, value, dtype=dtype, device=x.device)
    return as_tensor(_uniform(value, dtype, var(x).layout), dtype)


@rewrite("new_full new_zeros new_ones new_empty")
def _new_full(op: Any, x: torch.Tensor, size: Any, value: Any = None, **options: Any) -> Any:
    value = int(op.overloadpacket is torch.ops.aten.new_ones) if value is None else value
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    return torch.full(size, value, dtype=dtype, device=device)


@rewrite("fill.Tensor")
def _fill(_: Any, x: torch.Tensor, value: torch.Tensor) -> Any:
    return value.to(x.dtype).expand(x.shape).clone()
