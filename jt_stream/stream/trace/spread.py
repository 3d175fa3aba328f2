"""Turns constants and summaries into maps, where they vary or must be repeated over space."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

from ...intercept.nests import substitute
from ...ops.function import cast
from ...ops.threads import grad_is_off
from ..ir import ops
from ..ir.spec import TensorSpec
from . import bands, views
from .exact_products import exact
from .factors import Factors, Place
from .origins import ELEMENTWISE, RESHAPES, Origin, in_shape, name_of, note_call, note_of
from .planes import arrangement, as_dtype, front_of, reordered, size_of, view
from .proxy import Proxy, is_proxy
from .record import Invocation, constant, record_summary, reshaped, summary, with_rule
from .recording import Value, recording, refuse

#: A summary that is resized to more pixels than this becomes a map.
LARGEST_SUMMARY = 1024


class Uniform(NamedTuple):
    """Marks a map that repeats `small`, a constant or summary of the same ndim, over space."""

    small: Any


def aligned(shape: Sequence[int], ndim: int) -> tuple[int, ...]:
    return (1,) * (ndim - len(shape)) + tuple(shape)


def broadcast_together(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """Return the broadcast shape, or None. NumPy's function overflows on very large shapes."""
    ndim = max(map(len, shapes))
    lengths = [set(own) - {1} for own in zip(*(aligned(s, ndim) for s in shapes), strict=True)]
    if any(len(own) > 1 for own in lengths):
        return None
    return tuple(max(own, default=1) for own in lengths)


def varies(operand: Any, layout: Factors) -> bool:
    """Whether a constant or summary is longer than 1 along a spatial axis of the layout."""
    shape = aligned(operand.shape, len(layout.shape))
    return any(shape[dim] > 1 for dim in layout.dims)


def spread(operand: Any, layout: Factors) -> Proxy:
    """Turn a constant or summary into a map with the layout's spatial axes."""
    shape = aligned(operand.shape, len(layout.shape))
    layout, origin = layout.with_lead(shape), note_of(operand)
    own = layout.reshape(tuple(operand.shape)) if shape == layout.shape else None
    if own and own.places and isinstance(origin, Origin):
        if (key := (own, grad_is_off())) not in origin.spread:
            origin.spread[key] = _repeated(origin, own)
        if (found := origin.spread[key]) is not None:
            result = view(found, layout, found.order)
            if isinstance(found.note, Uniform):
                small = found.note.small
                small = reshaped(small, aligned(small.shape, len(shape)))
                result.note = Uniform(small.stop_grad() if operand.is_stop_grad() else small)
            result.value.stopped |= operand.is_stop_grad()
            return result
    return _read(operand, shape, layout)


def _read(operand: Any, shape: tuple[int, ...], layout: Factors) -> Proxy:
    """Turn an operand into a map by holding it whole and reading it tile by tile."""
    own = Factors.of(shape, (place for place in layout.places if shape[place.dim] > 1))
    value = _source(operand, own, (*front_of(own.lead), *size_of(own)))
    sides = zip(size_of(own), size_of(layout), strict=True)
    stretch = [None if stored == size else bands.repeating(size) for stored, size in sides]
    value = as_dtype(bands.resampled(value, stretch), str(operand.dtype))
    order = np.broadcast_to(np.arange(value.spec.planes).reshape(own.lead), layout.lead)
    return Proxy(value, layout, order, None if own.places else Uniform(reshaped(operand, shape)))


def _source(operand: Any, layout: Factors, shape: tuple[int, ...]) -> Value:
    wide = recording().dtype

    def as_planes(_: Any, given: Sequence[jt.Var]) -> jt.Var:
        (v,) = given
        if wide == "float32" and v.dtype in ("int32", "int64") and np.abs(v.numpy()).max() > 2**24:
            raise OverflowError(
                "a constant that varies over space has integers beyond 2^24, which a float32 tile "
                "would round. Make it of smaller parts, such as a row and a column."
            )
        return cast(reordered(v, *arrangement(layout), shape), wide)

    call = Invocation(as_planes, "as_planes(<constant 0>)", (constant(operand),))
    whole = summary(call, shape, wide).value
    return Value(ops.Input("constant", wide), TensorSpec(wide, shape, True), (), (whole,))


def broadcast(x: Any, shape: Sequence[int], dims: Sequence[int] = ()) -> tuple[Any, Any]:
    """Return the shape in which `jt.broadcast` sees x, and the shape of its result."""
    ndim = max(len(shape), x.ndim + len(dims))
    kept = [dim for dim in range(ndim) if dim not in [own % ndim for own in dims]][-x.ndim :]
    own = tuple(x.shape[kept.index(dim)] if dim in kept else 1 for dim in range(ndim))
    if not (whole := broadcast_together([own, shape])):
        refuse(f"broadcasts shape {tuple(x.shape)} to {tuple(shape)}, which it does not fit.")
    return own, whole


def spread_to(operand: Any, layout: Factors) -> Proxy:
    """Turn a constant or summary into a map of the layout's whole shape."""
    found = spread(operand, layout)
    result = views.expand(found, layout.shape)
    result.note = found.note
    return result


def _repeated(origin: Origin, layout: Factors) -> Proxy | None:
    """Repeat an origin's call on maps of its operands, or return None if that is impossible."""
    name, args, kwargs = name_of(origin.function), origin.args, origin.kwargs
    if name in ELEMENTWISE:
        args, kwargs = substitute((args, kwargs), lambda x: spread(x, layout) if is_proxy(x) else x)
        result: Proxy = with_rule(origin.function)(*args, **kwargs)
        return result
    if name == "empty":
        dtype = args[1] if len(args) > 1 else kwargs.get("dtype", "float32")
        return spread_to(jt.zeros([1], dtype).stop_grad(), layout)
    if name == "index":
        return _counting(origin, layout)
    if not args:
        return None
    x, *rest = args
    if name == "concat":
        if (rest[0] if rest else kwargs.get("dim", 0)) % len(layout.shape) in layout.dims:
            return None
        result = with_rule(origin.function)([spread(own, layout) for own in x], *rest, **kwargs)
        return result
    if not is_proxy(x):
        return None
    if name == "resize":
        if layout != Factors.planar(layout.shape):
            return None
        return Proxy(
            bands.resize(views.planar(spread(x, Factors.planar(x.shape))), *rest, **kwargs)
        )
    if name in RESHAPES:
        own = layout.reshape(x.layout.shape)
        found = spread(x, own) if own else None
        return None if found is None else view(found, layout, found.order)
    if name == "transpose":
        dims = [dim % x.ndim for dim in (rest and rest[0]) or range(x.ndim)[::-1]]
        return views.permute(spread(x, layout.permute(np.argsort(dims).tolist())), dims)
    own, _ = broadcast(x, layout.shape, rest[1] if len(rest) > 1 else kwargs.get("dims", ()))
    return spread_to(in_shape(x, own), layout)


def _counting(origin: Origin, layout: Factors) -> Proxy | None:
    """Return the map of `jt.index(shape)` or `jt.index(shape, dim)`, or None for other forms."""
    _, *rest = origin.args or [None]
    if origin.kwargs or len(rest) > 1 or not all(type(dim) is int for dim in rest):
        return None
    dim = (rest[0] if rest else origin.part) % len(layout.shape)
    shape = [n if own == dim else 1 for own, n in enumerate(layout.shape)]
    return spread_to(jt.index(shape, dim), layout)


def on_summaries(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call on summaries. A result that has grown to the size of a map becomes one."""
    result = record_summary(exact(function), *args, **kwargs)
    note_call(function, args, kwargs, result)
    if is_proxy(result) and isinstance(result.note, Origin):
        layout = map_layout(result.layout.shape, function.__name__ == "resize")
        return spread(result, layout) if layout else result
    return result


def map_layout(shape: tuple[int, ...], is_resized: bool) -> Factors | None:
    """Return the layout of a shape that clearly has rows and columns, or else None."""
    size, known = shape[2:], recording().sizes
    most = LARGEST_SUMMARY if is_resized else math.inf if shape[1:-1] in known else 256 * 256
    axes = recording().axes
    if len(size) == axes and min(size) > 1 and (size in known or math.prod(size) > most):
        return Factors.planar(shape)
    for size in sorted(own for own in known if math.prod(own) > 4 * LARGEST_SUMMARY):
        for dim, length in enumerate(shape):
            if shape[dim : dim + axes] == size:
                return Factors.of(shape, (Place(a, dim + a, 1, n) for a, n in enumerate(size)))
            if length == math.prod(size):
                places = (Place(a, dim, math.prod(size[:a]), n) for a, n in enumerate(size))
                return Factors.of(shape, places)
    return None
