"""Streaming rules for sums, means and extremes, and what is made of them: variance and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jittor as jt
from jittor import nn

from ....expressions import functions
from ....expressions.tree import Expr, of_map, reduced
from ....intercept.interceptor import primitives
from ....ops.pooling import shared_max, softmax_pool
from ...ir import ops
from .. import views
from ..dispatch import rule
from ..expressions import is_held_exactly, record_over_channels
from ..factors import Factors
from ..planes import floats, planes, unpacking
from ..pointwise import record_replay, replay_dims
from ..proxy import Proxy
from ..record import record_reducer, record_summary
from ..recording import GLOBAL_REMEDY, Value, recording, refuse
from .convolutions import planar_floats
from .elementwise import Multiplied
from .pools import record_bins
from .products import contracted

OPERATIONS = {
    "add": ("sum", "reduce_add"),
    "mean": ("mean",),
    "maximum": ("max", "reduce_maximum"),
    "minimum": ("min", "reduce_minimum"),
    "multiply": ("prod", "product", "reduce_multiply"),
    "logical_and": ("all_", "reduce_logical_and"),
    "logical_or": ("any_", "reduce_logical_or"),
}
#: The expressions of reductions over the channels. Each takes the tree and the number of channels.
_OVER_CHANNELS: dict[str, Callable[[Expr, int], Expr]] = {
    "add": lambda x, n: reduced("sum", x, n),
    "mean": functions.mean,
    "maximum": lambda x, n: reduced("max", x, n),
    "minimum": lambda x, n: -reduced("max", -x, n),
    "argmax": functions.argmax,
    "argmin": lambda x, n: functions.argmax(-x, n),
    "logical_or": lambda x, n: reduced("max", functions.is_true(x), n),
    "logical_and": lambda x, n: -reduced("max", -functions.is_true(x), n),
}
_REDUCERS = {"add": ops.Sum, "mean": ops.Mean, "maximum": ops.Max, "minimum": ops.Min}


def _dimensions(
    x: Proxy, dim: Any = (), keepdims: Any = False, **named: Any
) -> tuple[set[int], bool]:
    """Return a reduction's dimensions and `keepdims`. Jittor takes each under two names."""
    dim, keepdims = named.pop("dims", dim), named.pop("keepdim", keepdims)
    if named:
        raise TypeError(f"unexpected argument {min(named)!r}")
    dims, ndim = list(dim) if hasattr(dim, "__len__") else [dim], x.ndim
    if any(not -ndim <= dim < ndim for dim in dims):
        refuse(f"reduces axes {tuple(dims)} of a map that has {ndim}.")
    return {dim % ndim for dim in dims} or set(range(ndim)), bool(keepdims)


def _shape(x: Proxy, dims: Collection[int], keepdims: bool) -> list[int]:
    lengths = enumerate(x.layout.shape)
    return [1 if dim in dims else n for dim, n in lengths if keepdims or dim not in dims] or [1]


def _reduce(operation: str, x: Any, dims: set[int], keepdims: bool) -> Any:
    shape = _shape(x, dims, keepdims)
    is_product = operation == "add" and isinstance(x.note, Multiplied)
    if is_product and (result := contracted(x.note.first, x.note.second, dims)) is not None:
        return result.reshape(shape)
    if dims.isdisjoint(x.layout.dims) and (x.layout.places or operation not in _REDUCERS):
        return _per_pixel(lambda v, own: v.reduce(operation, own), operation, x, dims, shape)
    if operation in ("logical_and", "logical_or"):
        extreme = "minimum" if operation == "logical_and" else "maximum"
        return _reduce(extreme, x != 0, dims, keepdims) != 0
    if operation not in _REDUCERS:
        refuse(f"reduces over the rows or columns by {operation}. Sum, mean, max and min stream.")
    x = views.settled(x)
    if dims >= x.layout.dims:
        return over_image(_REDUCERS[operation], x, dims, shape)
    return along_some_axes(operation, x, dims).reshape(shape)


def _per_pixel(
    reduce: Any, name: str, x: Proxy, dims: Collection[int], shape: Sequence[int]
) -> Any:
    def call(v: jt.Var, own: list[int]) -> Any:
        return reduce(v, own)

    call.__name__, kept = {"add": "sum"}.get(name, name), x.layout.with_lead(_shape(x, dims, True))
    name = {"max": "maximum", "min": "minimum"}.get(name, name)
    suits_kernel = is_held_exactly(x) and x.value.dtype in (recording().dtype, "bool")
    if name in _OVER_CHANNELS and suits_kernel:
        dtype = str(reduce(jt.empty([2, 2], x.dtype), [1]).dtype)
        value = record_over_channels(x, sorted(dims), _OVER_CHANNELS[name], dtype)
        return views.reshape(Proxy(value, kept), shape)
    own = [replay_dims(x.layout).index(dim) for dim in sorted(dims)]
    return views.reshape(record_replay(call, x.layout, kept, (x, own), {}), shape)


def _result_dtype(kind: type, x: Proxy, dims: Collection[int]) -> str:
    dtype, count = x.value.dtype, math.prod(x.layout.shape[dim] for dim in dims)
    if "float" not in dtype and kind is ops.Mean:
        return "float32"
    if "float" not in dtype and kind is ops.Sum:  # Jittor's int32 would overflow on a slide
        return "int64" if dtype == "int64" or count * 255 >= 2**31 else "int32"
    return "int32" if dtype == "bool" else dtype


def over_image(
    kind: type, x: Proxy, dims: Collection[int], shape: Sequence[int], ties: str = "each"
) -> Any:
    """Record a reducer of this `kind` over `dims`, which include all spatial axes."""
    seen, value = replay_dims(x.layout), floats(planes(x))
    lead = tuple(x.layout.lead[dim] for dim in seen)
    last = ties if issubclass(kind, ops.Max) else of_map(0, value.shape[1])
    op = kind(lead, tuple(i for i, dim in enumerate(seen) if dim in dims), last)
    return record_reducer(op, [value], shape, _result_dtype(kind, x, dims))


def along_some_axes(operation: str, x: Any, dims: Collection[int], extreme: str = "max") -> Any:
    """Reduce over some of the spatial axes. The result, such as a projection, is a summary.

    `extreme` is the kind of bins for a maximum or minimum, and so decides about ties.
    """
    if recording().masked and operation != "add":
        refuse(
            f"takes the {operation} along one axis of the image, of which the mask may leave "
            "nothing. Reduce both axes at once, or use adaptive pooling."
        )
    axes = {place.axis for place in x.layout.places if place.dim in dims}
    sides = [n if own in axes else 1 for own, n in enumerate(x.value.size)]
    source, name = -x if operation == "minimum" else x, {"add": "sum", "mean": "mean"}
    bins = record_bins(floats(planes(source)), name.get(operation, extreme), sides, sides)
    places = [place for place in x.layout.places if place.axis not in axes]
    thin = Factors.of(views.resized(x.layout, bins.layout.shape[2:]).shape, places)
    unpack, dtype = unpacking(thin, bins.value.dtype), _result_dtype(_REDUCERS[operation], x, dims)

    def finish(v: jt.Var) -> jt.Var:
        v = unpack(-v if operation == "minimum" else v)
        return v.reduce(operation, sorted(dims), True).cast(dtype)

    return record_summary(finish, bins)


def _reduction_rule(operation: str, *names: str) -> None:
    @rule(*primitives(*names))
    def _named(_: Any, x: Proxy, *args: Any, **kwargs: Any) -> Any:
        return _reduce(operation, x, *_dimensions(x, *args, **kwargs))


for _operation, _names in OPERATIONS.items():
    _reduction_rule(_operation, *_names)


@rule(*primitives("reduce"))
def _any_reduction(_: Any, x: Proxy, op: Any, *args: Any, **kwargs: Any) -> Any:
    operation = next((own for own, names in OPERATIONS.items() if str(op) in names), str(op))
    return _reduce(operation, x, *_dimensions(x, *args, **kwargs))


@rule(*primitives("arg_reduce"))
def _arg_reduce(function: Any, x: Proxy, op: str, dim: int, keepdims: bool) -> Any:
    dims, _ = _dimensions(x, dim)
    if dims & x.layout.dims:
        refuse(f"asks where along the rows or columns the {op} is. {GLOBAL_REMEDY}")
    shape = _shape(x, dims, keepdims)
    return tuple(
        _per_pixel(lambda v, own, i=i: function(v, op, own[0], False)[i], name, x, dims, shape)
        for i, name in enumerate((f"arg{op}", str(op)))
    )


def _squares(x: Any, dims: Any, keepdims: bool) -> tuple[Any, Any]:
    """Return the sum of squared deviations and the pixel count, both inside the mask if any."""
    squares = (x - x.mean(dims, keepdims=True)).sqr()
    return squares.sum(dims, keepdims), jt.ones_like(x).sum(dims, keepdims)


@rule(jt.var)
def _variance(
    function: Any,
    x: Proxy,
    dim: Any = None,
    dims: Any = None,
    unbiased: bool = False,
    keepdims: bool = False,
) -> Any:
    own, _ = _dimensions(x, dims or () if dim is None else dim)
    if not (recording().masked and own & x.layout.dims):
        return function(x, dim, dims, unbiased, keepdims)
    squares, count = _squares(x, sorted(own), keepdims)
    return squares / (count - int(unbiased))


@rule(jt.std)
def _deviation(function: Any, x: Proxy, dim: int | None = None, keepdim: bool = False) -> Any:
    own, _ = _dimensions(x, () if dim is None else dim)
    if not (recording().masked and own & x.layout.dims):
        return function(x, dim, keepdim)
    squares, count = _squares(x, sorted(own), keepdim and dim is not None)
    return (squares / (count - 1)).maximum(1e-6).sqrt()


@rule(nn.softmax)
def _softmax(function: Any, x: Any, dim: Any = None, log: bool = False) -> Any:
    dims, _ = _dimensions(x, () if dim is None else dim)
    if not (x.layout.places and dims >= x.layout.dims and x.dtype.is_float()):
        return function(x, dim, log)
    x = views.settled(x)
    shifted = x - over_image(ops.Max, x, dims, _shape(x, dims, True), "ignored").stop_grad()
    # What a mask leaves out may be larger than all that it keeps, and must not overflow.
    weights = (jt.minimum(30.0, shifted) if recording().masked else shifted).exp()
    total = weights.sum(sorted(dims), keepdims=True)
    return shifted - total.log() if log else weights / total


def _pooled(x: Proxy) -> Value:
    """Return the float value of a map for a pool over every dimension after the channels."""
    x = views.settled(x)
    if not views.is_channels_first(x):
        return planar_floats(x)
    return floats(planes(x, x.layout.shape[:2]))


@rule(softmax_pool)
def _softmax_pool(_: Any, x: Proxy, scores: Proxy) -> Proxy:
    value = _pooled(x)
    return record_reducer(ops.SoftmaxPool(), [value, _pooled(scores)], value.shape[:2], value.dtype)


@rule(shared_max)
def _shared_max(_: Any, x: Proxy) -> Proxy:
    value = _pooled(x)
    front = value.shape[:2]
    return record_reducer(ops.Max(front, (), "share"), [value], front, value.dtype)
