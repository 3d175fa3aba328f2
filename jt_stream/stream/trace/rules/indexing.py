"""Streaming rules for indexing: slices of rows and columns, any index of the rest, and masks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np

from ....intercept.interceptor import VAR_ATTRIBUTES, primitives
from ...ir import ops
from ...ir.tables import Array
from .. import views
from ..dispatch import rule
from ..factors import Factors
from ..origins import as_tuple, item_note
from ..planes import as_dtype, floats, moved, order_of, planes, view
from ..proxy import Proxy, is_map, is_proxy, refuse_selection
from ..record import as_var
from ..recording import GLOBAL_REMEDY, UNKNOWN_REMEDY, refuse
from ..selections import covering, select
from ..spread import on_summaries
from .convolutions import window_sum
from .lookups import looked_up

ALL = slice(None)


def is_mask(entry: Any) -> bool:
    return isinstance(entry, jt.Var | np.ndarray) and str(entry.dtype) == "bool"


def selects(x: Any, index: Sequence[Any]) -> bool:
    """Whether an index has a mask that comes from the image, or lies over it."""
    masks = [entry for entry in index if is_mask(entry)]
    return any(is_proxy(mask) or (is_map(x) and mask.ndim > 1) for mask in masks)


def entries_of(index: Any, ndim: int) -> list[Any]:
    """Normalise an index to a slice, int or array per dimension, and None per new dimension."""
    entries: list[Any] = []
    for entry in as_tuple(index):
        if is_proxy(entry) or isinstance(entry, str):
            refuse(f"indexes with values from the image. {UNKNOWN_REMEDY}")
        if isinstance(entry, jt.Var | np.ndarray | list | tuple | range):
            array = np.asarray(entry.numpy() if isinstance(entry, jt.Var) else entry)
            entries += np.nonzero(array) if array.dtype == bool else [array]
        else:
            is_plain = entry is None or entry is ... or isinstance(entry, slice)
            entries.append(entry if is_plain else operator.index(entry))
    missing = ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0:
        refuse(f"indexes a map of {ndim} axes with {ndim - missing} entries.")
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    entries[at : at + 1] = [ALL] * missing
    return entries


def by_dimension(entries: Sequence[Any]) -> list[int]:
    """Return the position of each dimension's entry among the entries."""
    return [i for i, entry in enumerate(entries) if entry is not None]


def destinations(entries: Sequence[Any]) -> tuple[dict[int, int], int]:
    """Return the result dimension of each sliced dimension, and the ndim of the result."""
    kept = [i for i, entry in enumerate(entries) if not isinstance(entry, int)]
    arrays = [at for at, i in enumerate(kept) if isinstance(entries[i], np.ndarray)]
    ndim = max((entries[kept[at]].ndim for at in arrays), default=0)
    # The arrays' dimensions take their place if they are neighbours, and otherwise come first.
    first = arrays[0] if arrays and arrays[-1] - arrays[0] < len(arrays) else 0
    found = {}
    for dim, i in enumerate(by_dimension(entries)):
        if isinstance(entries[i], slice):
            at = kept.index(i)
            found[dim] = at - sum(own < at for own in arrays) + ndim * (at >= first)
    return found, len(kept) - len(arrays) + ndim


def picked(array: Array, entries: Sequence[Any]) -> Array:
    """Index an array as Jittor does, where an int does not count as an index array."""
    result = array[tuple(ALL if isinstance(e, np.ndarray) else e for e in entries)]
    rest = (e if isinstance(e, np.ndarray) else ALL for e in entries if not isinstance(e, int))
    return np.atleast_1d(np.asarray(result)[tuple(rest)])


def spatial_ranges(x: Proxy, entries: Sequence[Any]) -> tuple[Proxy, list[range], list[Any]]:
    """Split an index. Return x refined, a range per spatial axis, and the remaining entries."""
    rest, cut = list(entries), {}
    for dim in x.layout.dims:
        at, every = by_dimension(entries)[dim], range(x.shape[dim])
        if isinstance(entry := entries[at], np.ndarray):
            refuse(f"picks rows or columns by a list. Use slices. Otherwise: {GLOBAL_REMEDY}")
        own = every[entry] if isinstance(entry, slice) else range(every[entry], every[entry] + 1)
        rest[at] = ALL if isinstance(entry, slice) else 0
        if own != every:
            cut[dim] = own
    x = views.apart(x, cut)
    ranges = [range(n) for n in x.value.size]
    for place in (place for place in x.layout.places if place.dim in cut):
        own = ranges[place.axis] = cut[place.dim]
        if not x.layout.is_apart(place.dim):
            refuse(
                f"slices axis {place.dim} of {x.layout}, in which the rows or columns are merged "
                f"with others, as for a class token. Slice before flattening. Otherwise: "
                f"{GLOBAL_REMEDY}"
            )
        if not own or own.step < 0:
            refuse(f"takes the rows or columns {own}. Slices must run forwards and not be empty.")
    return x, ranges, rest


def subsampled(x: Proxy, ranges: Sequence[range]) -> Proxy:
    """Record a crop of a map to one range, perhaps strided, per spatial axis."""
    if (size := tuple(map(len, ranges))) == x.value.size:
        return x
    value, pad = planes(x), tuple(-own.start for own in ranges)
    if (steps := tuple(own.step for own in ranges)) == (1,) * len(size):
        result = moved(ops.ConstantPad(pad, 0.0), value, size)
    else:
        window = ops.WindowSpec.point(len(size))._replace(stride=steps, pad=pad)
        result = as_dtype(window_sum(floats(value), window, size), value.dtype)
    return Proxy(result, views.resized(x.layout, size))


def picked_layout(layout: Factors, entries: Sequence[Any], lead: Sequence[int]) -> Factors:
    """Return the layout after an index that keeps all pixels and gives each the shape `lead`."""
    dims, shape = destinations(entries)[0], list(lead)
    for dim in layout.dims:
        shape[dims[dim]] = layout.shape[dim]
    return layout.moved(shape, dims)


@rule(*primitives("getitem"), VAR_ATTRIBUTES["__getitem__"], summaries=True)
def _getitem(function: Any, x: Any, slices: Any, return_x: int | None = None) -> Any:
    if return_x is not None:  # how `split` calls it
        return _getitem(function, x, slices), x
    given = as_tuple(slices)
    if selects(x, given):
        if len(given) > 1:
            refuse_selection()
        return select(x, covering(as_var(given[0]), x))
    if not is_map(x):
        if len(given) == 1 and is_map(given[0]):
            return looked_up(x, given[0])
        if any(map(is_map, given)):
            refuse(f"indexes with values from the image. {UNKNOWN_REMEDY}")
        return on_summaries(function, x, slices)
    whole, ranges, rest = spatial_ranges(x, entries_of(slices, x.ndim))
    part = subsampled(whole, ranges)
    order = picked(order_of(part), rest)
    layout = picked_layout(part.layout, rest, order.shape)
    if not order.size:
        return jt.empty(layout.shape, x.dtype)
    result = view(part, layout, order)
    result.note = item_note(slices)
    return result


@rule(*primitives("where", "candidate"), summaries=True)
def _where(function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "where" and len(args) == 3:
        return jt.ternary(*args)
    refuse_selection()
