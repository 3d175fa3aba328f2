"""Converts between proxies in any layout and the planar values that kernels and replays read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jittor as jt
import numpy as np

from ...kernels.device.memory import upload
from ...ops.function import cast, derived
from ..ir import ops
from ..ir.spec import TensorSpec
from ..ir.tables import Array, Picks
from .factors import Factors
from .proxy import Proxy
from .record import Invocation, constant, record_reducer, record_summary
from .recording import GLOBAL_REMEDY, Value, recording, refuse

#: The most values that one pixel of a map may have.
MAX_PLANES = 2**22
FLOATS = ("float32", "float64")

#: The samples and channels into which a value's planes are divided.
Front = tuple[int, ...]


def order_of(x: Proxy) -> Array:
    """Return the plane number of each element of one pixel of a map."""
    return np.arange(x.value.spec.planes).reshape(x.layout.lead) if x.order is None else x.order


def require_few_planes(layout: Factors) -> None:
    if math.prod(layout.lead) > MAX_PLANES:
        refuse(
            f"makes a map of shape {layout}, with {math.prod(layout.lead):,} values a pixel, "
            f"where the limit is {MAX_PLANES:,}. {GLOBAL_REMEDY}"
        )


def view(x: Proxy, layout: Factors, order: Array | None) -> Proxy:
    """Return a proxy that shows the planes of x in another layout and order, without a copy."""
    require_few_planes(layout)
    order = None if order is None else order.reshape(layout.lead)
    return Proxy(x.value.alias(), layout, order)


def front_of(lead: Sequence[int]) -> Front:
    """Split the shape of one pixel into samples and channels."""
    return lead[0], math.prod(lead[1:])


def replayed(call: Invocation, inputs: Sequence[Value], front: Front, dtype: str) -> Value:
    """Record a per-pixel call that Jittor replays on each tile, with the spatial axes last."""
    function, dtypes = call.function, [value.dtype for value in inputs]

    def run(maps: Sequence[jt.Var], constants: Sequence[jt.Var]) -> Any:
        """Cast each tile to its map's dtype first, since tiles are always stored as floats."""
        pairs = zip(maps, dtypes, strict=True)
        return function([v if v.dtype == own else v.cast(own) for v, own in pairs], constants)

    spec = TensorSpec(dtype, (*front, *inputs[0].size), True)
    return Value(ops.Opaque(recording().keep(run), call.text), spec, tuple(inputs), call.constants)


def pointwise(
    op: ops.Pointwise, inputs: Sequence[Value], constants: Sequence[Value] = (), dtype: str = ""
) -> Value:
    """Record a pointwise operation. By default the result has the first input's dtype."""
    first = inputs[0]
    shape = first.shape[0], op.expression.channels, *first.size
    return Value(op, TensorSpec(dtype or first.dtype, shape, True), tuple(inputs), tuple(constants))


def size_of(layout: Factors) -> tuple[int, ...]:
    return layout.size(recording().axes)


def shaped(v: jt.Var, planes: Sequence[int], axes: int) -> jt.Var:
    """Give a tile's planes a shape, but skip a needless reshape, which ends Jittor's fusion."""
    shape = [*planes, *list(v.shape)[-axes:]]
    return v if list(v.shape) == shape else v.reshape(shape)


def as_dtype(value: Value, dtype: str) -> Value:
    if value.dtype == dtype:
        return value
    if not value.is_replayed:  # a tile's floats already hold the values of the new dtype
        return pointwise(ops.Pointwise.copy(value.shape[1]), [value], (), dtype)
    call = Invocation(lambda maps, _: maps[0].cast(dtype), f"cast(<map 0>, {dtype})", ())
    return replayed(call, [value], value.shape[:2], dtype)


def floats(value: Value) -> Value:
    """Return a map in a float dtype, which is what kernels take."""
    return value if value.dtype in FLOATS else as_dtype(value, recording().dtype)


def gathered(value: Value, order: Array | None, front: Front | None = None) -> Value:
    """Return a value with the planes listed in `order`, split as `front` if that is given."""
    if isinstance(value.root.op, ops.Winners):
        refuse(
            "uses a pool's indices for more than unpooling. Pass them to MaxUnpool2d as they are."
        )
    every = np.arange(count := value.spec.planes)
    same = order is None or np.array_equal(order.ravel(), every)
    if same and front in (None, value.shape[:2]):
        return value
    order = every if order is None else order
    front, picks = front or front_of(order.shape), Picks.of(count, order)
    if (key := (value, front, picks)) not in recording().gathered:
        if value.is_replayed:  # staying in the replay keeps its dtype and precision
            call = _regroup() if same else _pick(order.reshape(front), count, len(value.size))
            result = replayed(call, [value], front, value.dtype)
        else:
            spec = value.spec._replace(shape=(*front, *value.size))
            result = Value(ops.Gather(picks), spec, (value,))
        result.stopped = False  # it may first be asked for under `no_grad`
        recording().gathered[key] = result
    return recording().gathered[key]


def _regroup() -> Invocation:
    return Invocation(lambda maps, _: maps[0].clone(), "reshape(<map 0>)", ())


def _pick(order: Array, count: int, axes: int) -> Invocation:
    def pick(maps: Sequence[jt.Var], constants: Sequence[jt.Var]) -> jt.Var:
        v = shaped(maps[0], [count], axes)
        indexes = ["@e0(i0, i1)", *(f"i{2 + axis}" for axis in range(axes))]
        return v.reindex([*order.shape, *list(v.shape)[1:]], indexes, extras=list(constants))

    numbers = constant(upload(order, "int32"), "planes")
    return Invocation(pick, "pick(<map 0>)", (numbers,))


def planes(x: Proxy, front: Front | None = None) -> Value:
    """Return the value of a map, with its planes in the order of its layout."""
    return gathered(x.value, x.order, front)


def kernel_value(
    op: ops.Op,
    inputs: Sequence[Value],
    constants: Sequence[Value | None] = (),
    channels: int | None = None,
    size: Sequence[int] | None = None,
) -> Value:
    """Record an operation. The result has the first input's channels and size by default."""
    first = inputs[0]
    shape = (first.shape[0], channels or first.shape[1], *(size or first.size))
    recording().sizes.add(shape[2:])
    return Value(
        op, first.spec._replace(shape=tuple(map(int, shape))), tuple(inputs), tuple(constants)
    )


def moved(op: ops.Op, value: Value, size: Sequence[int], channels: int | None = None) -> Value:
    """Record an operation that only moves values, and so serves a map of any dtype."""
    return as_dtype(kernel_value(op, [floats(value)], (), channels, size), value.dtype)


def on_channels(x: Proxy, dim: int, record: Callable[[Value], Value]) -> Proxy:
    """Apply `record` to x, with the non-spatial dimension `dim` taken as the channels."""
    order = np.moveaxis(order_of(x), dim, -1)
    *others, count = order.shape
    result = record(floats(gathered(x.value, order, (math.prod(others), count))))
    order = np.moveaxis(np.arange(result.spec.planes).reshape(*others, -1), -1, dim)
    return Proxy(result, x.layout.with_lead(order.shape), order)


def arrangement(layout: Factors) -> tuple[list[int], list[int]]:
    """Return a shape with each spatial axis on its own, and the order that moves those last."""
    factors = [factor for factor in layout.factors if factor.size > 1]
    order = sorted(
        range(len(factors)), key=lambda i: (factors[i].axis is not None, factors[i].axis or 0)
    )
    return [factor.size for factor in factors], order


def reordered(v: jt.Var, shape: Sequence[int], order: Sequence[int], new: Sequence[int]) -> jt.Var:
    """Return `v.reshape(shape).transpose(order).reshape(new)`, skipping needless steps."""
    if list(order) != sorted(order):
        v = v.reshape(list(shape)).transpose(list(order))
    return v if list(v.shape) == list(new) else v.reshape(list(new))


def unpacking(layout: Factors, dtype: str) -> Callable[[jt.Var], jt.Var]:
    """Return a function that turns a whole planar map into the Var that the module expects."""
    sizes, order = arrangement(layout)

    def unpack(v: jt.Var) -> jt.Var:
        whole = reordered(v, [sizes[i] for i in order], np.argsort(order).tolist(), layout.shape)
        return derived(cast(whole, dtype), v)

    return unpack


def assembled(x: Proxy) -> Any:
    """Record the assembly of a small map from its tiles, and return it as a summary."""
    if recording().masked and math.prod(x.value.size) > 1:
        refuse(
            f"needs the whole of a map of shape {x.layout}, of which the mask leaves parts out. "
            "Use adaptive pooling, or no mask."
        )
    value = floats(planes(x))
    whole = record_reducer(ops.Output(), [value], value.shape, recording().dtype)
    return record_summary(unpacking(x.layout, x.value.dtype), whole)
