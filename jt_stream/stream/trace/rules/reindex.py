"""Streaming rules for `reindex` and `reindex_reduce`, Jittor's form of windows and shuffles."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jittor as jt
import numpy as np

from ....intercept.interceptor import primitives
from ...ir import ops
from ...ir.tables import Array, BandMatrix, Picks
from .. import bands, views
from ..dispatch import rule
from ..factors import Factors, Place
from ..index_text import Unreadable, digits_of, evaluate, parse
from ..planes import (
    as_dtype,
    floats,
    front_of,
    moved,
    order_of,
    planes,
    require_few_planes,
    size_of,
)
from ..proxy import Proxy, is_map
from ..record import as_var
from ..recording import UNKNOWN_REMEDY, Value, refuse

#: The most pixels that a window may span.
MAX_TAPS = views.MAX_BLOCK**2
_UNEVEN = "does not move a window evenly and forwards, as a flip does not"


def _refuse_indexes(indexes: Sequence[Any], why: str) -> NoReturn:
    refuse(f"reindexes by {list(indexes)}, which {why}. {UNKNOWN_REMEDY}")


@rule(*primitives("reindex_var"))
def _by_values(*_: Any, **__: Any) -> None:
    refuse(
        "reads a map at places that other Vars give, as deformable sampling does, and those have "
        f"no bound. {UNKNOWN_REMEDY}"
    )


@rule(*primitives("reindex"))
def _reindex(
    _: Any,
    x: Proxy,
    shape: Any = (),
    indexes: Sequence[Any] = (),
    overflow_value: float = 0,
    overflow_conditions: Sequence[str] = (),
    extras: Sequence[Any] = (),
) -> Any:
    if extras or not is_map(x) or any(isinstance(own, jt.Var) for own in (*shape, *indexes)):
        _by_values()
    if overflow_conditions:
        _refuse_indexes(indexes, "has overflow conditions")
    if len(indexes) != x.ndim:
        _refuse_indexes(indexes, f"does not name the {x.ndim} axes of the map")
    shape = tuple(int(n) for n in shape) or x.layout.shape
    with contextlib.suppress(Unreadable):
        return _reindexed(x, shape, _parsed(indexes, x.layout.shape, shape), overflow_value)
    _refuse_indexes(indexes, _UNEVEN)


@rule(*primitives("reindex_reduce"))
def _reindex_reduce(
    _: Any,
    y: Proxy,
    op: str,
    shape: Sequence[int],
    indexes: Sequence[str],
    overflow_conditions: Sequence[str] = (),
    extras: Sequence[Any] = (),
) -> Proxy:
    if extras or not is_map(y):
        _by_values()
    if overflow_conditions or str(op) != "add" or len(indexes) != len(shape):
        _refuse_indexes(indexes, f"is no plain sum into {len(shape)} axes")
    shape = tuple(int(n) for n in shape)
    with contextlib.suppress(Unreadable):
        return _folded(y, shape, _parsed(indexes, shape, y.layout.shape))
    _refuse_indexes(indexes, _UNEVEN)


def _parsed(indexes: Sequence[str], x: Sequence[int], y: Sequence[int]) -> list[ast.expr]:
    """Parse index expressions. x is the shape that is indexed, and y the one looped over."""
    sides = ("x", x), ("y", y)
    lengths = {f"{name}shape{dim}": n for name, own in sides for dim, n in enumerate(own)}
    return [parse(text, lengths) for text in indexes]


class _Axis(NamedTuple):
    """How the result's positions along one spatial axis read the map."""

    #: The digit that counts the positions, if there are several.
    digit: int | None
    count: int  # type: ignore[assignment]
    window: tuple[int, int, int, int] = (1, 1, 1, 0)
    #: Which of the window's taps each element of a pixel takes.
    taps: Any = 0
    #: The matrix that replaces the window where positions do not advance evenly.
    bands: BandMatrix | None = None


def _axis(places: Array, others: Sequence[Array], size: int, fill: float) -> _Axis:
    """Fit a window to one axis's indices, `places`. `others` index the other dimensions."""
    free = [d for d, n in enumerate(places.shape) if n > 1 and all(o.shape[d] == 1 for o in others)]
    digit = max(free, key=places.shape.__getitem__, default=None)
    first = places if digit is None else places.take([0], digit)
    steps = np.ones(1, int) if digit is None else np.unique(np.diff(places, axis=digit))
    count = places.size // first.size
    if len(steps) == 1 and steps[0] > 0:
        offsets = first - first.min()
        dilation = max(int(np.gcd.reduce(offsets.ravel())), 1)
        window = int(offsets.max()) // dilation + 1, int(steps[0]), dilation, -int(first.min())
        return _Axis(digit, count, window, offsets // dilation)
    is_inside = places.min() >= 0 and places.max() < size
    if first.size > 1 or steps.min() < 0 or not (is_inside or fill == 0):
        raise Unreadable
    return _Axis(digit, count, bands=BandMatrix.of(size, places.reshape(-1, 1)))


def _window(axes: Sequence[_Axis]) -> ops.WindowSpec:
    window = ops.WindowSpec(*zip(*(axis.window for axis in axes), strict=True))
    if math.prod(window.kernel) > MAX_TAPS:
        raise Unreadable
    return window


def _windowed(value: Value, axes: Sequence[_Axis], fill: float) -> Value:
    value, window = bands.resampled(value, [axis.bands for axis in axes]), _window(axes)
    size, taps = tuple(axis.count for axis in axes), math.prod(window.kernel)
    if window == ops.WindowSpec.point(len(axes)) and size == value.size:
        return value.alias()
    if window.kernel == window.stride == (1,) * len(axes):
        return moved(ops.ConstantPad(window.pad, float(fill)), value, size)
    return moved(ops.Unfold(window, float(fill)), value, size, value.shape[1] * taps)


def _kept_dims(x: Proxy, shape: Sequence[int], trees: Sequence[ast.expr]) -> dict[int, int] | None:
    """Return where the spatial dimensions go if they pass through unchanged, or else None."""
    names = [node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)]
    counters, found = {f"i{dim}": dim for dim in range(len(shape))}, {}
    for dim in x.layout.dims:
        name = ast.unparse(trees[dim]).removesuffix(" - 0")
        if name not in counters or names.count(name) > 1 or shape[counters[name]] != x.shape[dim]:
            return None
        found[dim] = counters[name]
    return found


def _reindexed(x: Proxy, shape: tuple[int, ...], trees: Sequence[ast.expr], fill: float) -> Any:
    if (kept := _kept_dims(x, shape, trees)) is not None:
        layout = x.layout.moved(shape, kept)
        digits = digits_of(trees, layout.lead)
        indices = [evaluate(tree, digits) for tree in trees]
        return _picked(x.value.alias(), layout, order_of(x), indices, digits, fill)
    x = views.apart(x, x.layout.dims)
    if not all(map(x.layout.is_apart, x.layout.dims)):
        raise Unreadable
    digits = digits_of(trees, shape)
    indices, axes = [evaluate(tree, digits) for tree in trees], [_Axis(None, 1)] * len(x.value.size)
    for axis, dim, _, size in x.layout.places:
        axes[axis] = _axis(indices[dim], indices[:dim] + indices[dim + 1 :], size, fill)
    places = [
        Place(axis, digit // 2, digits[digit - 1] if digit % 2 else 1, digits[digit])
        for axis, digit in enumerate(own.digit for own in axes)
        if digit is not None
    ]
    value = _windowed(planes(x), axes, fill)
    order = np.arange(value.spec.planes).reshape(*x.layout.lead, *(axis.window[0] for axis in axes))
    indices = [np.zeros(1, int) if dim in x.layout.dims else own for dim, own in enumerate(indices)]
    digits = [1 if i in [axis.digit for axis in axes] else n for i, n in enumerate(digits)]
    indices += [np.asarray(axis.taps) for axis in axes]
    return _picked(value, Factors.of(shape, places), order, indices, digits, fill)


def _folded(y: Proxy, shape: tuple[int, ...], trees: Sequence[ast.expr]) -> Proxy:
    """Record `reindex_reduce`: add each plane to its tap of a window, and fold the windows."""
    digits = digits_of(trees, y.layout.shape)
    indices = [evaluate(tree, digits) for tree in trees]
    counted = [digit for digit, n in enumerate(digits) if n > 1]
    y = views.reshape(y, [digits[digit] for digit in counted] or [1])
    axes, places, lengths = [_Axis(None, 1)] * len(y.value.size), [], list(shape)
    for place in y.layout.places:
        digit = counted[place.dim]
        dims = [dim for dim, own in enumerate(indices) if own.shape[digit] > 1]
        if len(dims) != 1 or not y.layout.is_apart(place.dim):
            raise Unreadable
        # No other digit is free to be taken for the position.
        taken = np.empty([1 if i == digit else min(n, 2) for i, n in enumerate(digits)])
        axes[place.axis] = _axis(indices[dims[0]], [taken], shape[dims[0]], 0)
        places.append(Place(place.axis, dims[0], 1, shape[dims[0]]))
        lengths[dims[0]], digits[digit] = 1, 1
    layout, window = Factors.of(shape, places), _window(axes)
    dims = [place.dim for place in places]
    if any(axis.bands for axis in axes) or len(set(dims)) < len(dims):
        raise Unreadable
    require_few_planes(layout)
    indices = [np.zeros(1, int) if dim in dims else own for dim, own in enumerate(indices)]
    targets = np.arange(math.prod(lengths) * math.prod(window.kernel))
    indices += [np.asarray(axis.taps) for axis in axes]
    found = np.broadcast_to(_taken(targets.reshape(*lengths, *window.kernel), indices), digits)
    source, sums = floats(planes(y)), Picks.of(targets.size, found).transposed
    samples, channels = front_of(lengths)
    spec = source.spec._replace(shape=(samples, targets.size // samples, *source.size))
    result = moved(
        ops.Fold(window), Value(ops.Gather(sums), spec, (source,)), size_of(layout), channels
    )
    return Proxy(as_dtype(result, y.value.dtype), layout)


def _taken(order: Array, indices: Sequence[Array]) -> Array:
    """Return `order[indices]`, with -1 where the indices are out of range."""
    clipped = tuple(own.clip(0, n - 1) for own, n in zip(indices, order.shape, strict=True))
    inside = functools.reduce(np.logical_and, map(np.equal, clipped, indices))
    return np.where(inside, order[clipped], -1)


def _picked(
    value: Value,
    layout: Factors,
    order: Array,
    indices: Sequence[Array],
    digits: Sequence[int],
    fill: float,
) -> Any:
    """Return the map of the planes `order[indices]`, with `fill` for indices out of range."""
    require_few_planes(layout)
    result = Proxy(
        value, layout, np.broadcast_to(_taken(order, indices), digits).reshape(layout.lead)
    )
    if fill == 0 or (inside := _taken(np.zeros_like(order), indices) == 0).all():
        return result
    if any(layout.lead[dim] > 1 for dim in layout.dims):
        raise Unreadable
    inside = np.broadcast_to(inside, digits).reshape(layout.lead)
    return jt.ternary(as_var(inside.copy()), result, jt.full([1], fill, value.dtype).stop_grad())
