"""Streaming rules for Jittor's primitives, from which activations and the like are written.

The commonest calls (a clamp, a sum of two maps, a scale or shift per channel, a concatenation) go
to our kernels, where they can merge with a convolution. All others are replayed by Jittor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jittor as jt

from .nodes import POINT, Concatenation, Convolution
from .pointwise import Step
from .record import GLOBAL_MEND, record_node, record_step
from .rules_layers import float32_value, record_affine, record_subsample
from .symbol import (
    ARITHMETIC,
    COMPARISONS,
    UNKNOWN_MEND,
    VAR_ATTRIBUTES,
    Symbol,
    is_symbol,
    leaves,
    refuse,
    rule,
)

PER_PIXEL = """
    unary cast bool int8 int16 int32 int64 uint8 float32 float64 abs negative logical_not
    bitwise_not log exp sqrt round floor ceil round_int floor_int ceil_int sin asin arcsin sinh
    asinh arcsinh tan atan arctan tanh atanh arctanh cos acos arccos cosh acosh arccosh sigmoid erf
    erfinv safe_clip binary subtract sub divide div floor_divide mod pow less less_equal greater
    greater_equal equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or
    bitwise_xor broadcast_var transpose fuse_transpose reduce max min sum mean prod product
    reduce_maximum reduce_minimum reduce_add reduce_multiply all_ any_ __neg__ __abs__
"""


def primitives(*names: str) -> list[Any]:
    """The C++ functions and Var methods of these names. Those in Python need no rule."""
    found = [home.get(name) for name in names for home in (vars(jt.ops), VAR_ATTRIBUTES)]
    return [function for function in found if function and not hasattr(function, "__code__")]


_OPERATORS = [f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r")]
rule(*primitives(*PER_PIXEL.split(), *_OPERATORS, *(f"__{name}__" for name in COMPARISONS)))(
    record_step
)
rule(jt.zeros_like, jt.ones_like, jt.full_like)(record_step)


def _is_plain_map(x: Any) -> bool:
    return is_symbol(x) and x.value.is_nchw and x.value.dtype in ("float32", "float64")


def _is_per_channel(constant: Any, x: Symbol) -> bool:
    if is_symbol(constant) or not isinstance(constant, jt.Var) or constant.dtype != x.dtype:
        return False
    return tuple(constant.shape) in ((x.shape[1], 1, 1), (1, x.shape[1], 1, 1))


def _alike(*maps: Any) -> bool:
    """Whether these are plain maps that differ in their channels at most."""
    if not all(map(_is_plain_map, maps)):
        return False
    return len({(x.value.shape[0], x.value.size, x.value.dtype) for x in maps}) == 1


@rule(*primitives("add", "__add__", "__radd__"))
def _add(function: Any, x: Any, y: Any) -> Symbol:
    if _alike(x, y) and x.value.shape == y.value.shape:
        return record_node(Convolution(POINT), [x, y])
    for a, b in ((x, y), (y, x)):
        if _is_plain_map(a) and _is_per_channel(b, a):
            return record_affine(a, None, b)
    return record_step(function, x, y)


@rule(*primitives("multiply", "mul", "__mul__", "__rmul__"))
def _multiply(function: Any, x: Any, y: Any) -> Symbol:
    for a, b in ((x, y), (y, x)):
        if _is_plain_map(a) and _is_per_channel(b, a):
            return record_affine(a, b, None)
    return record_step(function, x, y)


def _clamp(x: Symbol, low: float = -math.inf, high: float = math.inf) -> Symbol:
    return record_node(Convolution(POINT, bounds=(float32_value(low), float32_value(high))), [x])


def _clamp_rule(name: str, bound: str) -> None:
    # At a tie Jittor gives the gradient to the second operand, so the map must be the first.
    @rule(*primitives(name))
    def _bounded(function: Any, x: Any, y: Any) -> Symbol:
        if _is_plain_map(x) and type(y) in (int, float) and math.isfinite(y):
            return _clamp(x, **{bound: y})
        return record_step(function, x, y)


_clamp_rule("maximum", "low")
_clamp_rule("minimum", "high")


class _IsPositive:
    """The step `x > 0`, in a form that `_choose` can recognise."""

    def __call__(self, maps: Sequence[jt.Var], constants: Sequence[jt.Var]) -> jt.Var:
        return maps[0] > 0.0


@rule(*primitives("__gt__"))
def _greater(function: Any, x: Any, y: Any) -> Symbol:
    result = record_step(function, x, y)
    if type(y) is float and y == 0:
        result.value.maker = Step(_IsPositive(), ())
    return result


@rule(*primitives("ternary"), jt.ternary_out_hint)
def _choose(function: Any, cond: Any, x: Any, y: Any) -> Symbol:
    """Finds ReLU, which modules hold on to by closure and so cannot be given a rule itself."""
    if is_symbol(cond) and _is_plain_map(x) and type(y) in (int, float) and y == 0:
        test = cond.value.maker
        positive = isinstance(test, Step) and isinstance(test.function, _IsPositive)
        if positive and cond.value.inputs == (x.value,):
            return _clamp(x, low=0)
    return record_step(function, cond, x, y)


@rule(*primitives("clone", "copy"))
def _clone(function: Any, x: Symbol) -> Symbol:
    return record_node(Convolution(POINT), [x]) if _is_plain_map(x) else record_step(function, x)


@rule(jt.concat)
def _concat(function: Any, arr: Sequence[Any], dim: int = 0) -> Symbol:
    if dim in (1, -3) and _alike(*arr):
        return record_node(Concatenation(), arr, sum(x.shape[1] for x in arr))
    return record_step(function, list(arr), dim)


def _sized_like(
    shape: Sequence[int], axes: Sequence[int], x: jt.Var, own: Sequence[int]
) -> list[int]:
    """`shape` with its `axes` as long as the `own` axes of x."""
    lengths = list(shape)
    lengths[axes[0]], lengths[axes[1]] = x.shape[own[0]], x.shape[own[1]]
    return lengths


@rule(*primitives("reshape"))
def _reshape(function: Any, x: Symbol, shape: Sequence[int]) -> Symbol:
    old, own = x.value.shape, x.value.axes
    known = math.prod(length for length in shape if length != -1)
    new = [math.prod(old) // max(known, 1) if length == -1 else int(length) for length in shape]
    if math.prod(new) != math.prod(old):
        refuse(f"reshapes {old} to {tuple(shape)}, which has another number of elements.")

    # An axis survives where as many elements lie before it and it is as long. Axes of length 1 can
    # match in several places, so try its old distance from the end first.
    axes: list[int] = []
    for axis in own:
        fits = [
            (abs(len(new) - k - (len(old) - axis)), k)
            for k in range(len(new))
            if k not in axes and (new[k], math.prod(new[:k])) == (old[axis], math.prod(old[:axis]))
        ]
        if not fits:
            refuse(
                f"reshapes {old} to {tuple(new)}, which merges or splits the rows or columns. "
                f"Leave those two axes whole. Otherwise: {GLOBAL_MEND}"
            )
        axes.append(min(fits)[1])
    return record_step(lambda v: function(v, _sized_like(new, axes, v, own)), x)


@rule(*primitives("broadcast"))
def _broadcast(function: Any, x: Any, shape: Any, dims: Sequence[int] = ()) -> Symbol:
    if isinstance(shape, jt.Var):
        return record_step(function, x, shape, dims)
    shape, own = list(shape), x.value.axes
    rank = max(len(shape), x.ndim + len(dims))
    shape = [1] * (rank - len(shape)) + shape
    kept = [axis for axis in range(rank) if axis not in [dim % rank for dim in dims]][-x.ndim :]
    axes = kept[own[0]], kept[own[1]]
    if any(shape[axis] not in (1, length) for axis, length in zip(axes, x.value.size, strict=True)):
        refuse(f"spreads a map of shape {x.value.shape} over more pixels. {GLOBAL_MEND}")
    return record_step(lambda v: function(v, _sized_like(shape, axes, v, own), dims), x)


@rule(*primitives("getitem"))
def _getitem(function: Any, x: Any, slices: Any, return_x: int | None = None) -> Any:
    if return_x is not None:  # how `split` calls it
        return _getitem(function, x, slices), x
    entries = list(slices) if type(slices) is tuple else [slices]
    if not is_symbol(x) or any(map(is_symbol, leaves(entries))):
        refuse(f"indexes with values from the image. {UNKNOWN_MEND}")
    missing = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    entries[at : at + 1] = [slice(None)] * missing
    places = [i for i, entry in enumerate(entries) if entry is not None]

    picked = []
    for axis, length in zip(x.value.axes, x.value.size, strict=True):
        entry = entries[places[axis]]
        if not isinstance(entry, slice):
            refuse(f"picks rows or columns by index. Use slices. Otherwise: {GLOBAL_MEND}")
        picked.append(range(length)[entry])
        entries[places[axis]] = slice(None)
    if picked != [range(length) for length in x.value.size]:
        x = record_subsample(x, *picked)
    if all(type(entry) is slice and entry == slice(None) for entry in entries):
        return x.clone()
    return record_step(function, x, tuple(entries))
