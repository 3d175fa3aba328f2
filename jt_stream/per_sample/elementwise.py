"""Rules for parameters that are reshaped and then applied element by element, as scales are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jittor as jt

from ..intercept.interceptor import primitives
from .tracked import OPERATORS, RULES, Tracked, is_tracked, plain, refuse, rule

UNARY = "abs negative exp log sqrt sigmoid tanh erf sin cos clone cast unary __neg__ __abs__"
BINARY = "add subtract sub multiply mul divide div pow maximum minimum"


@RULES.default
@rule(jt.concat, jt.ternary_out_hint, jt.Function.__call__)
def _no_rule(function: Any, *args: Any, **kwargs: Any) -> None:
    refuse(function, args, kwargs)


@rule(*primitives(*UNARY.split()))
def _unary(function: Any, x: Tracked, *args: Any) -> Tracked:
    return x.then(function(x.value, *args), lambda copies: function(copies, *args))


@rule(*primitives("reshape"))
def _reshape(function: Any, x: Tracked, shape: Sequence[int]) -> Tracked:
    value = function(x.value, shape)
    return x.then(value, lambda copies: copies.reshape([x.count, *value.shape]))


@rule(*primitives("getitem"))
def _getitem(function: Any, x: Tracked, slices: Any, *more: Any) -> Tracked:
    entries = slices if type(slices) is tuple else (slices,)
    if more or not all(e is None or e is ... or type(e) in (int, slice) for e in entries):
        refuse("a lookup by a Var", x)
    value = function(x.value, slices)
    # Jittor has no Var without axes, so a single element has an axis that its copies would lack.
    shape = [x.count, *value.shape]
    return x.then(value, lambda copies: copies[(slice(None), *entries)].reshape(shape))


def _is_batch(other: Any, x: Tracked) -> bool:
    """Whether the first axis of `other` is the batch, and x is broadcast along that axis."""
    if is_tracked(other) or not isinstance(other, jt.Var) or other.shape[0] != x.count:
        return False
    return bool(x.ndim < other.ndim or (x.ndim == other.ndim and x.shape[0] == 1))


def _for_batch(x: Tracked, ndim: int) -> jt.Var:
    """Return the per-sample copies of x, shaped to broadcast against a batch of `ndim` axes."""
    return x.copies().reshape([x.count, *([1] * ndim + list(x.shape))[len(x.shape) + 1 :]])


@rule(*primitives(*BINARY.split(), *OPERATORS))
def _binary(function: Any, a: Any, b: Any) -> Any:
    if is_tracked(a) and _is_batch(b, a):
        return function(_for_batch(a, b.ndim), b)
    if is_tracked(b) and _is_batch(a, b):
        return function(a, _for_batch(b, a.ndim))
    value, tracked = function(plain(a), plain(b)), list(filter(is_tracked, (a, b)))

    def copies() -> jt.Var:
        return function(*(x.aligned(value.ndim) if is_tracked(x) else x for x in (a, b)))

    return Tracked(value, copies, [name for x in tracked for name in x.names], tracked[0].count)


@rule(*primitives("broadcast", "broadcast_var"))
def _broadcast(function: Any, x: Any, like: Any, dims: Sequence[int] = ()) -> Any:
    if not is_tracked(x):
        return function(x, like.value, dims)
    shape = list(like.shape if isinstance(like, jt.Var) else like)
    lengths = list(x.shape)
    for dim in sorted(dim % len(shape) for dim in dims):
        lengths.insert(dim, 1)
    lengths = [1] * (len(shape) - len(lengths)) + lengths
    if len(lengths) == len(shape) and (shape[0], lengths[0]) == (x.count, 1):
        return x.copies().reshape([x.count, *lengths[1:]]).broadcast(shape)
    value = function(x.value, plain(like), dims)
    whole = [x.count, *value.shape]
    return x.then(value, lambda copies: copies.reshape([x.count, *lengths]).broadcast(whole))
