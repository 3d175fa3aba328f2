"""Registers streaming rules, and chooses the rule that records each intercepted call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jittor as jt

from ...intercept.interceptor import Rule
from ...intercept.nests import leaves, substitute
from ..ir import ops
from ..ir.spec import TensorSpec
from .factors import Factors
from .obstacles import note_obstacle
from .origins import REPEATABLE, name_of, note_call
from .planes import front_of, size_of
from .proxy import RULES, Proxy, forwarded, is_map, is_proxy
from .record import plain_spec
from .recording import UNKNOWN_REMEDY, Refusal, Value, recording, refuse
from .selections import is_selection, on_selections
from .spread import on_summaries


@contextlib.contextmanager
def _inside() -> Iterator[bool]:
    """Count a running rule, and yield whether its caller is the module rather than another rule."""
    state = recording()
    state.depth += 1
    try:
        yield state.depth == 1
    finally:
        state.depth -= 1


def _dispatcher(body: Rule, summaries: bool, selections: bool) -> Rule:
    def on_proxies(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recording().adopted:
            args, kwargs = substitute((args, kwargs), forwarded)
        operands = leaves((args, kwargs))
        with _inside() as is_outermost:
            try:
                if not selections and any(map(is_selection, operands)):
                    return on_selections(function, *args, **kwargs)
                if summaries or any(map(is_map, operands)):
                    return body(function, *args, **kwargs)
                return on_summaries(function, *args, **kwargs)
            except Refusal as refusal:
                if not (is_outermost and note_obstacle(refusal)):
                    raise
            return _made_up(function, args, kwargs)

    return on_proxies


def rule(
    *functions: Any, summaries: bool = False, selections: bool = False
) -> Callable[[Rule], Rule]:
    """Register `body(function, *args, **kwargs)` as the rule for these functions on a map.

    A call on summaries alone is recorded as one node, unless `summaries` sends it to the rule too.
    Likewise, a call on `x[mask]` reaches the rule only with `selections`.
    """

    def register(body: Rule) -> Rule:
        RULES.rule(*functions)(_dispatcher(body, summaries, selections))
        return body

    return register


def _no_rule(function: Any, /, *_: Any, **__: Any) -> None:
    refuse(f"calls {function.__name__}, which has no streaming rule. {UNKNOWN_REMEDY}")


RULES.default(_dispatcher(_no_rule, False, False))


@RULES.otherwise
def _on_vars(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if name_of(function) not in REPEATABLE:  # the primitives that it calls may still be
        return function(*args, **kwargs)
    with _inside() as is_outermost:
        result = function(*args, **kwargs)
        if is_outermost:
            note_call(function, args, kwargs, result)
    return result


def _made_up(function: Any, args: Any, kwargs: Any) -> Any:
    """Return placeholders in the shapes of a refused call's results, so that tracing goes on."""
    layouts = [x.layout for x in leaves((args, kwargs)) if is_map(x)]

    def blank(x: Any) -> Any:
        return jt.empty(x.layout.shape, x.dtype) if is_proxy(x) else x

    def proxy(var: Any) -> Any:
        if type(var) is not jt.Var:
            return var
        shape, dtype = tuple(var.shape), str(var.dtype)
        layout = next((own for own in layouts if own.shape == shape), None)
        had_planar = any(own == Factors.planar(own.shape) for own in layouts)
        if not layout and had_planar and len(shape) == 2 + recording().axes:
            layout = Factors.planar(shape)
        if not layout or len(layout.places) < recording().spatial_ndim or min(shape) < 1:
            return Proxy(Value(ops.Op(), plain_spec(shape, dtype)))
        spec = TensorSpec(dtype, (*front_of(layout.lead), *size_of(layout)), True)
        return Proxy(Value(ops.Op(), spec), layout)

    args, kwargs = substitute((args, kwargs), blank)
    return substitute(function(*args, **kwargs), proxy)
