"""`x[mask]`, whose length is unknown. It is held as the whole of x, where calls allow that."""

from __future__ import annotations

from typing import Any

import jittor as jt

from ...intercept.nests import leaves, substitute
from ..ir import ops
from .origins import ELEMENTWISE
from .planes import order_of
from .proxy import Proxy, Selection, is_proxy, refuse_selection
from .record import with_rule
from .recording import Value


def is_selection(x: Any) -> bool:
    return is_proxy(x) and isinstance(x.note, Selection)


def select(x: Any, mask: Proxy) -> Proxy:
    """The ones elsewhere keep what is computed there out of the gradient of x."""
    result: Proxy = jt.ternary(mask, x, jt.ones([1], x.dtype).stop_grad())
    result.note = Selection(mask.copy_handle())
    return result


def _same(a: Value, b: Value) -> bool:
    """Whether two values are one, or were computed alike, as the masks in `x[x > 0] = y[x > 0]`."""
    a, b = a.root, b.root
    if not (isinstance(a.op, ops.PointwiseOp) and isinstance(b.op, ops.PointwiseOp)) or a is b:
        return a is b
    pairs = zip(a.operands, b.operands, strict=False)
    return (a.op.text, a.spec) == (b.op.text, b.spec) and all(_same(*pair) for pair in pairs)


def whole(x: Any, mask: Any) -> Any:
    """An operand that goes with what this mask selects: a number, or a selection by the same."""
    if not is_selection(x):
        return x if not hasattr(x, "shape") or set(x.shape) <= {1} else refuse_selection()
    own = x.note.mask
    if not (is_proxy(mask) and own.layout == mask.layout and _same(own.value, mask.value)):
        refuse_selection()
    if own.value.spec.is_map and (order_of(own) != order_of(mask)).any():
        refuse_selection()
    return Proxy(x.value, x.layout, x.order)


def on_selections(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, mask = function.__name__, next(filter(is_selection, leaves((args, kwargs)))).note.mask
    args, kwargs = substitute((args, kwargs), lambda x: whole(x, mask))
    if name in ELEMENTWISE or name == "clone":
        result = with_rule(function)(*args, **kwargs)
        result.note = Selection(mask)
        return result
    if name not in ("sum", "mean") or len(args) > 1 or kwargs:
        refuse_selection()
    total = jt.ternary(mask, args[0], jt.zeros([1], args[0].dtype).stop_grad()).sum()
    return total if name == "sum" else total / mask.float32().cast(total.dtype).sum()
