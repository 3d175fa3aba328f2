"""Streaming rules for assignment: to a whole Var, by a mask, to channels and to regions."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jittor as jt
import numpy as np

from ....intercept.interceptor import VAR_ATTRIBUTES, primitives
from ...ir.tables import BandMatrix
from .. import bands, views
from ..dispatch import rule
from ..factors import Factors, Place
from ..origins import Item, as_tuple, note_of
from ..planes import assembled, order_of, planes, size_of, view
from ..pointwise import as_map, broadcast_shape, conformed
from ..proxy import ARITHMETIC, Proxy, is_map, refuse_selection
from ..record import as_var, reshaped
from ..recording import UNKNOWN_REMEDY, recording, refuse
from ..selections import covering, is_selection, whole
from ..spread import aligned, on_summaries, spread, spread_to
from ..stores import store
from . import indexing
from .indexing import ALL
from .joining import Pieces, pieced


@rule(*primitives("assign", "update"), summaries=True)
def _assign(_: Any, target: Any, v: Any) -> Any:
    return store(target, v)


@rule(*primitives(*(f"__i{name}__" for name in ARITHMETIC)), summaries=True)
def _in_place(function: Any, target: Any, other: Any) -> Any:
    return store(target, Proxy.method(function.__name__.replace("i", "", 1))(target, other))


@rule(
    *primitives("numpy", "fetch_sync", "item", "detach", "stop_grad", "start_grad", "is_stop_grad"),
    summaries=True,
    selections=True,
)
def _of_adopted(function: Any, x: Proxy, *args: Any) -> Any:
    return getattr(x, function.__name__)(*args)


@rule(VAR_ATTRIBUTES["__setitem__"], summaries=True, selections=True)
def _assign_items(_: Any, x: Any, slices: Any, value: Any) -> Any:
    if isinstance(note_of(x), Item) and not indexing.is_mask(slices):
        refuse(
            "assigns to an item of an item, as `y[0][1] = ...` does, which Jittor only sometimes "
            "passes on to y. Write `y[0, 1] = ...`, or clone the item first."
        )
    return store(x, _setitem(None, x, slices, value))


@rule(*primitives("setitem"), summaries=True, selections=True)
def _setitem(function: Any, x: Any, slices: Any, y: Any, op: str = "void") -> Any:
    given, y = as_tuple(slices), as_var(y)
    if is_selection(x):
        refuse_selection()
    if indexing.selects(x, given):
        return _by_mask(x, given, y)
    if is_selection(y):
        refuse_selection()
    if not any(map(is_map, (x, y, *given))):
        return on_summaries(VAR_ATTRIBUTES["setitem"], x, slices, y, op)
    if str(op) != "void":
        refuse(f"scatters into a map with op={op!r}. {UNKNOWN_REMEDY}")
    entries = indexing.entries_of(slices, x.ndim)
    y = y if isinstance(y, jt.Var) else jt.array(y).stop_grad()
    while y.ndim > indexing.destinations(entries)[1] and y.ndim > 1 and y.shape[0] == 1:
        y = y.squeeze(0)
    if not is_map(x):
        if len(y.layout.places) < recording().spatial_ndim:
            return _setitem(function, x, slices, assembled(y))
        x = spread_to(x, _layout_around(x.shape, entries, y))
    return _replaced(x, entries, y)


def _by_mask(x: Any, given: Sequence[Any], y: Any) -> Any:
    """Record an assignment whose index has one boolean mask."""
    (at, mask), *more = [(i, entry) for i, entry in enumerate(given) if indexing.is_mask(entry)]
    others = [entry for entry in given if entry is not mask]
    if more or any(e is None or isinstance(e, jt.Var | np.ndarray | list) for e in others):
        refuse_selection()
    if not all(e is ... or e == ALL for e in others):  # so take the part that they name first
        plain = *given[:at], *[ALL] * mask.ndim, *given[at + 1 :]
        rest = [e if e is mask or e is ... else ALL for e in given if not isinstance(e, Integral)]
        return _setitem(None, x, plain, _by_mask(x[plain], rest, y))
    start = x.ndim - mask.ndim - len(given[at + 1 :]) if any(e is ... for e in given[:at]) else at
    is_vector = not is_map(y) and 0 < getattr(y, "ndim", 0) <= x.ndim - start - mask.ndim
    mask = covering(as_var(mask), x, start)
    y = y if is_vector and not is_selection(y) else whole(y, mask)
    return jt.ternary(
        mask, (y if isinstance(y, jt.Var) else jt.array(y).stop_grad()).cast(x.dtype), x
    )


def _layout_around(shape: Sequence[int], entries: Sequence[Any], y: Proxy) -> Factors:
    """Return the layout that a Var of `shape` gets when `entries` assign the map y into it."""
    dims, ndim = indexing.destinations(entries)
    sources, y = {new: old for old, new in dims.items()}, views.lifted(views.settled(y), ndim)
    if not y.layout.dims <= sources.keys():
        refuse(f"spreads the rows or columns of {y.layout} over a list of places. Use slices.")
    places: list[Place] = []
    for place in y.layout.places:
        dim = sources[place.dim]
        size = shape[dim] if y.layout.is_apart(place.dim) else place.size
        places.append(place._replace(dim=dim, size=size))
    return Factors.of(shape, places)


def _replaced(x: Proxy, entries: Sequence[Any], y: Any) -> Proxy:
    """Return the map x with the part that `entries` name replaced by y."""
    x, ranges, rest = indexing.spatial_ranges(
        x if isinstance(x.note, Pieces) else views.settled(x), entries
    )
    for dim in x.layout.dims:  # a single row keeps its dimension
        if isinstance(rest[at := indexing.by_dimension(rest)[dim]], int):
            rest[at] = ALL
            dims, ndim = indexing.destinations(rest)
            y = y.reshape(aligned(y.shape, ndim - 1)).unsqueeze(dims[dim])
    places = indexing.picked(np.arange(order_of(x).size).reshape(x.layout.lead), rest)
    if not places.size:
        return view(x, x.layout, x.order)
    layout = indexing.picked_layout(x.layout, rest, places.shape)
    region = views.resized(layout, [len(own) for own in ranges])
    if broadcast_shape([y, jt.empty(region.shape)]) != region.shape:
        refuse(f"assigns shape {tuple(y.shape)} to a part of shape {region.shape}.")
    y = y if y.dtype == x.dtype else y.cast(x.dtype)
    if region != layout:
        old = view(x, layout, order_of(x).ravel()[places])
        y = jt.ternary(_inside(layout, ranges), _placed(y, region, layout, ranges), old)
    y = views.expand(as_map(y, layout), layout.shape)
    values, owners, numbers = Pieces.of(x)
    owners, numbers = owners.copy(), numbers.copy()
    owners.flat[places], numbers.flat[places] = len(values), order_of(y)
    return pieced(Pieces((*values, y.value), owners, numbers), x.layout, x.value.dtype)


def _inside(layout: Factors, ranges: Sequence[range]) -> Any:
    """Return a boolean map of the pixels that lie inside the ranges."""
    found: Any = None
    for axis, dim, _, size in layout.places:
        if len(ranges[axis]) < size:
            line = as_var(np.isin(np.arange(size), ranges[axis]))
            line = reshaped(line, [-1, *[1] * (len(layout.shape) - 1 - dim)])
            found = spread(line, layout) if found is None else jt.logical_and(found, line)
    return found


def _placed(y: Any, region: Factors, layout: Factors, ranges: Sequence[range]) -> Any:
    """Move y, which has the size of the ranges, to their position in the full layout."""
    if not is_map(y := conformed(y, region)):
        return y
    tables = []
    for own, size in zip(ranges, size_of(layout), strict=True):
        taps = np.full((size, 1), -1)
        taps[own, 0] = np.arange(len(own))
        tables.append(BandMatrix.of(len(own), taps) if len(own) < size else None)
    return Proxy(bands.resampled(planes(y), tables), layout.with_lead(y.layout.shape))
