"""Traces `x[mask]`, whose length is unknown, by holding the whole of x together with the mask."""

from __future__ import annotations

import math
from typing import Any

import jittor as jt

from ...intercept.nests import leaves, substitute
from ...ops.function import trainable
from .origins import ELEMENTWISE
from .planes import order_of
from .proxy import Proxy, Selection, is_map, is_proxy, refuse_selection
from .record import with_rule
from .recording import Value, refuse
from .spread import spread

#: For each reduction, Jittor's operation and its neutral value.
_REDUCTIONS = dict.fromkeys(["sum", "add", "mean"], ("add", 0.0))
_REDUCTIONS |= {"max": ("maximum", -math.inf), "min": ("minimum", math.inf)}


def is_selection(x: Any) -> bool:
    return is_proxy(x) and isinstance(x.note, Selection)


def select(x: Any, mask: Proxy) -> Proxy:
    """Record `x[mask]`. Ones fill the rest, so that no NaN computed there reaches the gradient."""
    result: Proxy = jt.ternary(mask, x, jt.ones([1], x.dtype).stop_grad())
    result.note = Selection(mask.copy_handle())
    return result


def covering(mask: Any, x: Any, start: int = 0) -> Any:
    """Broadcast a mask that covers the dimensions from `start` on to the whole shape of x."""
    shape = tuple(x.shape)
    if tuple(mask.shape) != shape[start : start + mask.ndim]:
        refuse(f"indexes shape {shape} by a mask of shape {tuple(mask.shape)}.")
    own = (1,) * start + tuple(mask.shape) + (1,) * (len(shape) - start - mask.ndim)
    mask = mask if mask.ndim == len(shape) else mask.reshape(own)
    mask = spread(mask, x.layout) if is_map(x) and not is_map(mask) else mask
    return mask if own == shape else mask.broadcast(shape)


def _same(a: Value, b: Value) -> bool:
    """Whether two values are one, or were computed alike, as the masks in `x[x > 0] = y[x > 0]`."""
    a, b = a.root, b.root
    if a is b or not a.operands:
        return a is b
    kinds = [(getattr(own.op, "text", own.op), own.spec, len(own.operands)) for own in (a, b)]
    return kinds[0] == kinds[1] and all(map(_same, a.operands, b.operands))


def whole(x: Any, mask: Any) -> Any:
    """Unwrap an operand of a selection: a scalar, or a selection by the same mask."""
    if not is_selection(x):
        return x if not hasattr(x, "shape") or set(x.shape) <= {1} else refuse_selection()
    own = x.note.mask
    if not (is_proxy(mask) and own.layout == mask.layout and _same(own.value, mask.value)):
        refuse_selection()
    if own.value.spec.is_map and (order_of(own) != order_of(mask)).any():
        refuse_selection()
    return Proxy(x.value, x.layout, x.order)


def on_selections(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record an elementwise call or a full reduction on `x[mask]`, and refuse anything else."""
    name, mask = function.__name__, next(filter(is_selection, leaves((args, kwargs)))).note.mask
    args, kwargs = substitute((args, kwargs), lambda x: whole(x, mask))
    if name in ELEMENTWISE or name in ("clone", "clamp"):
        args = tuple(whole(select(x, mask), mask) if trainable(x) else x for x in args)
        result = with_rule(function)(*args, **kwargs)
        result.note = Selection(mask)
        return result
    x, *rest = args
    name = str(rest.pop(0)) if name == "reduce" and rest else name
    if name not in _REDUCTIONS or rest or kwargs:
        refuse_selection()
    operation, neutral = _REDUCTIONS[name]
    x = x if x.dtype.is_float() or name in ("sum", "add") else x.float32()
    result = jt.ternary(mask, x, jt.array([neutral], x.dtype).stop_grad()).reduce(operation)
    return result / mask.cast(x.dtype).sum().maximum(1) if name == "mean" else result
