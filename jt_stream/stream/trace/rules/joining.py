"""Streaming rules for concatenation, and maps that are put together from the planes of others."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

from ...ir import ops
from ...ir.tables import Array
from .. import views
from ..dispatch import rule
from ..factors import Factors
from ..planes import FLOATS, as_dtype, assembled, gathered, kernel_value, order_of, replayed, shaped
from ..pointwise import as_map, common_layout, require_one_size
from ..proxy import Proxy, is_map
from ..record import Invocation
from ..recording import GLOBAL_REMEDY, Value, refuse
from ..spread import LARGEST_SUMMARY, Uniform


class Pieces(NamedTuple):
    """Marks a joined map. Element i of a pixel is plane `planes[i]` of `values[owners[i]]`."""

    values: tuple[Value, ...]
    owners: Array
    planes: Array

    @classmethod
    def of(cls, x: Proxy) -> Pieces:
        if isinstance(x.note, Pieces):
            return x.note
        return cls((x.value,), np.zeros(x.layout.lead, int), order_of(x))


def pieced(pieces: Pieces, layout: Factors, dtype: str) -> Proxy:
    """Record a map from its pieces. Samples stay apart if all take the same pieces."""
    values, owners, planes = pieces
    used, firsts = np.unique(owners, return_index=True)
    by_sample = owners.reshape(len(owners), -1)
    samples = len(owners) if (by_sample == by_sample[0]).all() else 1
    parts, order, done = [], np.empty(owners.shape, int), 0
    for number in used[np.argsort(firsts)]:
        own = planes[owners == number].reshape(samples, -1)
        parts.append(as_dtype(gathered(values[number], own, own.shape), dtype))
        starts = np.arange(samples)[:, None] * (owners.size // samples) + done
        order[owners == number] = (starts + np.arange(own.shape[1])).ravel()
        done += own.shape[1]
    result = Proxy(_concatenated(parts, done), layout, order)
    result.note = None if result.value.stopped else pieces
    return result


def _concatenated(parts: Sequence[Value], channels: int) -> Value:
    if len(parts) == 1:
        return parts[0].alias()
    if parts[0].dtype in FLOATS:
        return kernel_value(ops.Concat(), parts, channels=channels)
    fronts = [part.shape[:2] for part in parts]
    text = f"concat({', '.join(f'<map {i}>' for i in range(len(parts)))})"
    planar = functools.partial(shaped, axes=len(parts[0].size))
    call = Invocation(lambda maps, _: jt.concat(list(map(planar, maps, fronts)), 1), text, ())
    return replayed(call, parts, (fronts[0][0], channels), parts[0].dtype)


@rule(jt.concat)
def _concat(function: Any, arr: Sequence[Any], dim: int = 0) -> Any:
    ndim = arr[0].ndim
    shapes = [tuple(x.shape) for x in arr]
    if not -ndim <= dim < ndim or len({(*s[:dim], len(s), *s[dim:][1:]) for s in shapes}) > 1:
        maps = [x for x in arr if is_map(x)]
        if all(dim % ndim not in x.layout.dims for x in maps):
            require_one_size(maps)
        refuse(
            f"concatenates shapes {' and '.join(map(str, shapes))} on axis {dim}, which do not fit."
        )
    dim, arr = dim % ndim, [x for x in arr if x.shape[dim]]
    maps = [x for x in arr if is_map(x)]
    if len(arr) == 1:
        return arr[0].clone()
    if any(dim in x.layout.dims for x in maps):
        is_flat = ndim == 2 or (len(maps) > 1 and not any(x.layout.is_apart(dim) for x in maps))
        if is_flat and all(math.prod(x.value.size) <= LARGEST_SUMMARY for x in maps):
            return jt.concat([assembled(x) if is_map(x) else x for x in arr], dim)
        return _padded(arr, dim)
    dtypes = (str(x.dtype) for x in arr)
    dtype = str(functools.reduce(functools.partial(jt.binary_dtype_infer, "add"), dtypes))
    layout = common_layout(maps, shapes[0])
    parts = [as_map(x, layout) for x in arr]
    planes = np.concatenate([order_of(x) for x in parts], dim)
    owners = np.concatenate([np.full(x.layout.lead, i) for i, x in enumerate(parts)], dim)
    pieces = Pieces(tuple(x.value for x in parts), owners, planes)
    return pieced(pieces, layout.with_lead(planes.shape), dtype)


def _padded(arr: Sequence[Any], dim: int) -> Any:
    """Concatenate along a spatial axis, where all but one part are constants or single lines."""
    starts = np.cumsum([0, *(x.shape[dim] for x in arr)]).tolist()
    read = [i for i, y in enumerate(arr) if is_map(y) and not isinstance(y.note, Uniform)]
    main = max(read or [i for i, y in enumerate(arr) if is_map(y)], key=lambda i: arr[i].shape[dim])
    x = views.apart(arr[main], [dim])
    if not x.layout.is_apart(dim) or any(arr[i].shape[dim] > 1 for i in read if i != main):
        refuse(
            f"concatenates on axis {dim} of {x.layout}, which puts far pixels side by side, as a "
            f"roll or a joint list of tokens does. Join the channels. Otherwise: {GLOBAL_REMEDY}"
        )
    result = jt.nn.pad(
        x, [0, 0] * (x.ndim - 1 - dim) + [starts[main], starts[-1] - starts[main + 1]]
    )
    for i, part in enumerate(arr):
        if i != main:
            result[(slice(None),) * dim + (slice(starts[i], starts[i + 1]),)] = part
    return result
