"""Streaming rules for Jittor's primitives, from which activations and the like are written.

The commonest calls (a clamp, a sum of two maps, a scale or shift per channel, a concatenation) go
to our kernels, where they can merge with a convolution. All others are replayed by Jittor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jittor as jt

from ....intercept.interceptor import primitives
from ....intercept.nests import leaves
from ....ops.function import float32_value
from ...ir import ops
from ...ir.graph import ancestry
from ..proxy import ARITHMETIC, COMPARISONS, RULES, Proxy, is_map, is_proxy
from ..record import (
    constant,
    record_node,
    record_pointwise,
    record_summary,
    rule,
)
from ..recording import GLOBAL_MEND, UNKNOWN_MEND, Value, refuse
from .layers import record_affine, record_subsample
from .layout import CHANNELS_LAST, channels_last, on_planes, planar

PER_PIXEL = """
    unary cast bool int8 int16 int32 int64 uint8 float32 float64 abs negative logical_not
    bitwise_not log exp sqrt round floor ceil round_int floor_int ceil_int sin asin arcsin sinh
    asinh arcsinh tan atan arctan atanh arctanh cos acos arccos cosh acosh arccosh erf erfinv
    safe_clip binary subtract sub divide div floor_divide mod pow less less_equal greater
    greater_equal equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or
    bitwise_xor broadcast_var fuse_transpose prod product reduce_multiply all_ any_ arg_reduce
    __neg__ __abs__
"""


@RULES.default
def _for_summaries_only(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not any(map(is_map, leaves((args, kwargs)))):
        return record_summary(function, *args, **kwargs)
    refuse(f"calls {function.__name__}, which has no streaming rule. {UNKNOWN_MEND}")


@rule(*primitives("assign", "update", *(f"__i{name}__" for name in ARITHMETIC)), summaries=True)
def _assign(*_: Any) -> None:
    refuse(
        "stores something from the image in a Var that is not, as `total += x` does. Write "
        "`total = total + x`, or return the value and store it afterwards."
    )


_OPERATORS = [f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r")]
rule(*primitives(*PER_PIXEL.split(), *_OPERATORS, *(f"__{name}__" for name in COMPARISONS)))(
    record_pointwise
)
rule(jt.zeros_like, jt.ones_like, jt.full_like)(record_pointwise)


def _alike(*maps: Any) -> bool:
    """Whether our kernels can take these maps together: they differ in their channels at most."""
    if any(planar(x) is None for x in maps):
        return False
    return len({(x.shape[0], x.value.size, x.value.spatial, x.value.dtype) for x in maps}) == 1


def _per_plane(x: Any, operand: Any, role: str) -> Proxy | None:
    """x times a "scale" or plus a "shift", if that is the same all over each plane."""
    planes = planar(x)
    if planes is None or is_map(operand) or not isinstance(operand, jt.Var):
        return None
    if operand.dtype != x.dtype or operand.ndim > 4:
        return None
    lengths = [1] * (4 - operand.ndim) + list(operand.shape)
    samples, channels = lengths[0], lengths[1 if x.value.is_nchw else 3]
    wanted = list(planes.shape)[:2]
    if math.prod(lengths) != samples * channels or samples not in (1, wanted[0]):
        return None
    if not is_proxy(operand) and (samples, channels) == (1, wanted[1]):
        parts = (operand, None) if role == "scale" else (None, operand)
        return on_planes(x, lambda y: record_affine(y, *parts))
    if channels not in (1, wanted[1]) or (operand.numel() == 1 and not is_proxy(operand)):
        return None
    if [samples, channels] != wanted:
        stopped = operand.is_stop_grad()
        operand = operand.reshape([samples, channels]).broadcast(wanted)
        operand = operand.stop_grad() if stopped else operand
    constants = [constant(operand) if own == role else None for own in ops.Scale.roles]
    return on_planes(x, lambda y: record_node(ops.Scale(), [y], constants))


def _either_way(function: Any, x: Any, y: Any, role: str) -> Proxy:
    for a, b in ((x, y), (y, x)):
        if (result := _per_plane(a, b, role)) is not None:
            return result
    return record_pointwise(function, x, y)


@rule(*primitives("add", "__add__", "__radd__"))
def _add(function: Any, x: Any, y: Any) -> Proxy:
    if _alike(x, y) and x.value.shape == y.value.shape:
        return on_planes(x, lambda first: record_node(ops.Add(), [first, planar(y)]))
    return _either_way(function, x, y, "shift")


@rule(*primitives("multiply", "mul", "__mul__", "__rmul__"))
def _multiply(function: Any, x: Any, y: Any) -> Proxy:
    return _either_way(function, x, y, "scale")


def _clamp(x: Proxy, low: float = -math.inf, high: float = math.inf) -> Proxy:
    op = ops.Clamp((float32_value(low), float32_value(high)))
    return on_planes(x, lambda y: record_node(op, [y]))


def _clamp_rule(name: str, bound: str) -> None:
    # At a tie Jittor gives the gradient to the second operand, so the map must be the first.
    @rule(*primitives(name))
    def _bounded(function: Any, x: Any, y: Any) -> Proxy:
        if planar(x) is not None and type(y) in (int, float) and math.isfinite(y):
            return _clamp(x, **{bound: y})
        return record_pointwise(function, x, y)


_clamp_rule("maximum", "low")
_clamp_rule("minimum", "high")


def _is_positive(x: jt.Var) -> jt.Var:
    return x > 0.0


@rule(*primitives("__gt__"))
def _greater(function: Any, x: Any, y: Any) -> Proxy:
    """`x > 0.0` is recorded in a form that `_choose` can recognise."""
    if type(y) is float and y == 0:
        return record_pointwise(_is_positive, x)
    return record_pointwise(function, x, y)


@rule(*primitives("ternary"), jt.ternary_out_hint)
def _choose(function: Any, cond: Any, x: Any, y: Any) -> Proxy:
    """Finds ReLU, which modules hold on to by closure and so cannot be given a rule itself."""
    if is_map(cond) and planar(x) is not None and type(y) in (int, float) and y == 0:
        test = cond.value.op
        positive = isinstance(test, ops.PointwiseOp) and test.text == "is_positive(<map 0>)"
        if positive and cond.value.inputs == (x.value,):
            return _clamp(x, low=0)
    return record_pointwise(function, cond, x, y)


@rule(*primitives("where", "candidate"), summaries=True)
def _where(function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "where" and len(args) == 3:
        return jt.ternary(*args)
    refuse("selects by values from the image, so its shape is unknown. Multiply by the condition.")


@rule(jt.repeat, summaries=True)
def _repeat(function: Any, x: Proxy, *times: Any) -> Any:
    counts = list(times[0]) if len(times) == 1 and hasattr(times[0], "__len__") else list(times)
    if (
        is_map(x)
        or x.ndim != len(counts)
        or any(n > 1 < k for n, k in zip(x.shape, counts, strict=True))
    ):
        return function(x, *times)
    return x.broadcast([n * k for n, k in zip(x.shape, counts, strict=True)])


@rule(*primitives("clone", "copy"))
def _clone(function: Any, x: Proxy) -> Proxy:
    return record_pointwise(function, x) if planar(x) is None else _clamp(x)


@rule(*primitives("transpose"))
def _transpose(function: Any, x: Proxy, axes: Sequence[int] = ()) -> Proxy:
    planes, order = planar(x), tuple(axis % 4 for axis in axes)
    if planes is not None and x.value.is_nchw and order == CHANNELS_LAST:
        return channels_last(x)
    if planes is not None and not x.value.is_nchw and order == (0, 3, 1, 2):
        return _clamp(planes)
    return record_pointwise(function, x, axes)


@rule(jt.concat)
def _concat(function: Any, arr: Sequence[Any], dim: int = 0) -> Proxy:
    if dim in (1, -3) and _alike(*arr) and arr[0].value.is_nchw:
        return record_node(ops.Concat(), arr, channels=sum(x.shape[1] for x in arr))
    return record_pointwise(function, list(arr), dim)


def _sized_like(
    shape: Sequence[int], axes: Sequence[int], x: jt.Var, own: Sequence[int]
) -> list[int]:
    """`shape` with its `axes` as long as the `own` axes of x."""
    lengths = list(shape)
    lengths[axes[0]], lengths[axes[1]] = x.shape[own[0]], x.shape[own[1]]
    return lengths


@rule(*primitives("reshape"))
def _reshape(function: Any, x: Proxy, shape: Sequence[int]) -> Proxy:
    old, own = x.value.shape, x.value.spatial
    known = math.prod(length for length in shape if length != -1)
    new = [math.prod(old) // max(known, 1) if length == -1 else int(length) for length in shape]
    if math.prod(new) != math.prod(old):
        refuse(f"reshapes {old} to {tuple(shape)}, which has another number of elements.")
    layout = x.value.layout.reshape(new)
    if layout and layout.is_flattened:
        return Proxy(Value(None, x.value.spec._replace(layout=layout), (x.value,)))
    if not (layout and layout.is_apart):
        refuse(
            f"reshapes {old} to {tuple(new)}, which merges or splits the rows or columns. "
            "Leave those two axes whole: `(p * t).sum([1, 2, 3])` needs no flattening. "
            f"Otherwise: {GLOBAL_MEND}"
        )
    axes = layout.spatial

    def reshape(v: jt.Var) -> jt.Var:
        return function(v, _sized_like(new, axes, v, own))

    return record_pointwise(reshape, x)


@rule(*primitives("broadcast"), summaries=True)
def _broadcast(function: Any, x: Any, shape: Any, dims: Sequence[int] = ()) -> Any:
    if isinstance(shape, jt.Var):
        record = record_pointwise if is_map(x) or is_map(shape) else record_summary
        return record(function, x, shape, dims)
    if not is_map(x):
        return spread_summary(function, x, list(shape), dims)
    shape, own = list(shape), x.value.spatial
    rank = max(len(shape), x.ndim + len(dims))
    shape = [1] * (rank - len(shape)) + shape
    kept = [axis for axis in range(rank) if axis not in [dim % rank for dim in dims]][-x.ndim :]
    axes = kept[own[0]], kept[own[1]]
    if any(shape[axis] not in (1, length) for axis, length in zip(axes, x.value.size, strict=True)):
        refuse(f"spreads a map of shape {x.value.shape} over more pixels. {GLOBAL_MEND}")

    def broadcast(v: jt.Var) -> jt.Var:
        return function(v, _sized_like(shape, axes, v, own), dims)

    return record_pointwise(broadcast, x)


def spread_summary(function: Any, x: Proxy, shape: list[int], dims: Sequence[int] = ()) -> Any:
    """A broadcast gives a map if it is to the size of one that the summary came from."""

    def fits(value: Value) -> bool:
        if not value.spec.is_map or len(value.shape) != len(shape) or value.size == (1, 1):
            return False
        return tuple(shape[dim] for dim in value.spatial) == value.size

    model = next(filter(fits, reversed(ancestry([x.value], lambda value: value.operands))), None)
    if model is None:
        return record_summary(function, x, shape, dims)
    own = model.spatial

    def broadcast(v: jt.Var, like: jt.Var) -> jt.Var:
        return function(v, _sized_like(shape, own, like, own), dims)

    return record_pointwise(broadcast, x, Proxy(model))


@rule(*primitives("getitem"))
def _getitem(function: Any, x: Any, slices: Any, return_x: int | None = None) -> Any:
    if return_x is not None:  # how `split` calls it
        return _getitem(function, x, slices), x
    entries = list(slices) if type(slices) is tuple else [slices]
    if not is_map(x) or any(map(is_proxy, leaves(entries))):
        refuse(f"indexes with values from the image. {UNKNOWN_MEND}")
    missing = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    entries[at : at + 1] = [slice(None)] * missing
    places = [i for i, entry in enumerate(entries) if entry is not None]

    picked = []
    for axis, length in zip(x.value.spatial, x.value.size, strict=True):
        entry = entries[places[axis]]
        if not isinstance(entry, slice):
            refuse(f"picks rows or columns by index. Use slices. Otherwise: {GLOBAL_MEND}")
        picked.append(range(length)[entry])
        entries[places[axis]] = slice(None)
    if picked != [range(length) for length in x.value.size]:
        x = record_subsample(x, *picked)
    if all(type(entry) is slice and entry == slice(None) for entry in entries):
        return x.clone()
    return record_pointwise(function, x, tuple(entries))
