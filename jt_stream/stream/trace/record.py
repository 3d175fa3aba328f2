"""How a rule records a call: as a node, a per-pixel step for Jittor to replay, or a summary."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jittor as jt
import numpy as np

from ...kernels.operands import Pair
from ...ops.function import snapshot, substituted
from ..exec.lowering.base import Node
from ..exec.lowering.replay import Step
from .proxy import RULES, Proxy, Value, is_map, is_proxy, leaves, refuse, substitute

#: Steps are tried on lazy Vars, which are never computed, with two of these as their size: the
#: first that are no length of any operand. They mark the rows and columns of the result.
PRIMES = (4001, 4003, 4007, 4013, 4019, 4021, 4027, 4049, 4051, 4057)

GLOBAL_MEND = (
    "End the streamed module before it and apply it to the streamed output, as in "
    "`head(js.Stream(backbone)(image))`."
)
Rule = Callable[..., Any]


def rule(*functions: Any, summaries: bool = False) -> Callable[[Rule], Rule]:
    """Register a rule for calls of these functions on a map. It gets the function first.

    A call on summaries alone is recorded whole, unless the rule takes `summaries` as well.
    """

    def register(body: Rule) -> Rule:
        for function in functions:
            RULES[id(function)] = _stand_in(function, body, summaries)
        return body

    return register


def _stand_in(function: Any, body: Rule, summaries: bool) -> Rule:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        proxies = list(filter(is_proxy, leaves((args, kwargs))))
        if not proxies:
            return function(*args, **kwargs)
        if summaries or any(map(is_map, proxies)):
            return body(function, *args, **kwargs)
        return record_summary(function, *args, **kwargs)

    dispatch.__name__ = function.__name__  # Jittor knows `jt.float32` as a dtype by its name
    return dispatch


def with_rule(function: Any) -> Any:
    """For a function that the trace calls directly, and so cannot find under any name."""
    if isinstance(function, functools.partial):
        return functools.partial(with_rule(function.func), *function.args, **function.keywords)
    return RULES.get(id(function), function)


def constant(operand: Any) -> Any:
    """A Var or a summary, as nodes and steps hold it."""
    return operand.value if is_proxy(operand) else snapshot(operand)


def record_node(
    node: Node, inputs: Sequence[Any], channels: int | None = None, size: Pair | None = None
) -> Proxy:
    """The result has the first input's channels and size unless others are given."""
    values = tuple(x.value for x in inputs)
    for value in values:
        require_nchw(value)
    first = values[0]
    shape = (first.shape[0], channels or first.shape[1], *(size or first.size))
    return Proxy(Value(node, values, shape, first.dtype))


def require_nchw(value: Value) -> None:
    if not value.is_nchw:
        refuse(
            f"needs an NCHW map, and gets one of shape {value.shape} whose rows and columns are "
            f"axes {value.spatial}. Permute it back to NCHW first."
        )
    if not value.dtype.startswith("float"):
        refuse(f"slides a window over a {value.dtype} map. Cast it to a float type first.")


class _Slot:
    def __init__(self, is_map: bool, position: int) -> None:
        self.is_map, self.position = is_map, position


def _take_apart(function: Rule, args: Any, kwargs: Any) -> tuple[Step, tuple[Value, ...]]:
    """The call as a step, and the maps that it takes."""
    maps: list[Value] = []
    constants: list[Any] = []

    def to_slot(value: Any) -> Any:
        if is_map(value):
            maps.append(value.value)
            return _Slot(True, len(maps) - 1)
        if isinstance(value, np.ndarray):
            value = jt.array(value).stop_grad()
        if isinstance(value, jt.Var):
            constants.append(constant(value))
            return _Slot(False, len(constants) - 1)
        return value

    # Jittor wraps an operand round at 2^31, which a count of pixels may well pass.
    args = tuple(float(arg) if type(arg) is int and abs(arg) >= 2**31 else arg for arg in args)
    template = substitute((args, kwargs), to_slot)

    def replay(maps: Sequence[jt.Var], constants: Sequence[jt.Var]) -> Any:
        def from_slot(value: Any) -> Any:
            if isinstance(value, _Slot):
                return (maps if value.is_map else constants)[value.position]
            return value

        args, kwargs = substitute(template, from_slot)
        return function(*args, **kwargs)

    return Step(replay, tuple(constants)), tuple(maps)


def _probe(operand: Any, size: Sequence[int]) -> jt.Var:
    if not isinstance(operand, Value):
        return operand
    shape = list(operand.shape)
    if operand.axes:
        shape[operand.axes[0]], shape[operand.axes[1]] = size
    return jt.empty(shape, operand.dtype)


def _try_out(step: Step, maps: Sequence[Value], size: Sequence[int] = ()) -> Any:
    """The step's results, with a `_Form` for each Var."""
    result = step.function(*([_probe(x, size) for x in part] for part in (maps, step.constants)))
    return substitute(result, lambda part: _Form(part) if isinstance(part, jt.Var) else part)


class _Form:
    def __init__(self, var: jt.Var) -> None:
        self.shape, self.dtype = list(var.shape), str(var.dtype)


def record_step(function: Rule, *args: Any, **kwargs: Any) -> Any:
    """Record `function(*args, **kwargs)`, which must not move values between pixels."""
    step, maps = _take_apart(function, args, kwargs)
    if any(value.size != maps[0].size for value in maps):
        sizes = " and ".join(sorted({"{} x {}".format(*value.size) for value in maps}))
        refuse(f"combines maps of different sizes, {sizes}. Pad or crop them to one size.")
    lengths = {length for operand in (*maps, *step.constants) for length in operand.shape}
    size, forms = [prime for prime in PRIMES if prime not in lengths][:2], None
    with contextlib.suppress(RuntimeError, AssertionError):  # a traceback would keep probes alive
        forms = _try_out(step, maps, size)
    if forms is None:
        shapes = ", ".join(str(tuple(x.shape)) for x in (*maps, *step.constants))
        refuse(
            f"combines shapes {shapes}, which do not fit at every image size. A Var that is not "
            "from the image must not vary over rows or columns (as noise or a position code does): "
            "give it length 1 on those axes."
        )
    if isinstance(forms, _Form):
        return _map_of(step, maps, forms, size)
    return type(forms)(
        _map_of(
            step._replace(function=functools.partial(_item, step.function, i)), maps, form, size
        )
        for i, form in enumerate(forms)
    )


def _item(function: Rule, index: int, *args: Any) -> Any:
    return function(*args)[index]


def _map_of(step: Step, maps: tuple[Value, ...], form: _Form, size: Sequence[int]) -> Proxy:
    shape = form.shape
    if any(shape.count(length) != 1 for length in size):
        refuse(
            "mixes different pixels, and not as a sum, mean or extreme over all rows and columns "
            f"together. {GLOBAL_MEND}"
        )
    axes = shape.index(size[0]), shape.index(size[1])
    shape[axes[0]], shape[axes[1]] = maps[0].size
    return Proxy(Value(step, maps, tuple(shape), form.dtype, axes))


def summary(step: Step, shape: Sequence[int] = (), dtype: str = "float32") -> Proxy:
    return Proxy(Value(step, (), tuple(shape), dtype, None))


def parts_of(whole: Proxy, forms: Sequence[tuple[Sequence[int], str]]) -> Iterator[Proxy]:
    """Of a summary that is computed as several Vars, of these shapes and dtypes."""
    for index, form in enumerate(forms):
        pick = operator.itemgetter(index)
        yield summary(Step(lambda _, held, pick=pick: pick(leaves(held)), (whole.value,)), *form)  # type: ignore[misc]


def record_summary(function: Rule, *args: Any, **kwargs: Any) -> Any:
    """Record a call on summaries. It is made once, when they are known, so it may do anything."""
    step, _ = _take_apart(function, args, kwargs)
    layers = [arg for arg in args if isinstance(arg, jt.Module)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    with substituted(parameters, parameters):  # so that running statistics stay as they are
        forms = _try_out(step, ())
    step = step._replace(constants=(*step.constants, *map(snapshot, parameters)))
    if isinstance(forms, _Form):
        return summary(step, forms.shape, forms.dtype)
    found = [form for form in leaves(forms) if isinstance(form, _Form)]
    only_vars = step._replace(function=functools.partial(_vars_of, step.function))
    parts = parts_of(summary(only_vars), [(form.shape, form.dtype) for form in found])
    return substitute(forms, lambda form: next(parts) if isinstance(form, _Form) else form)


def _vars_of(function: Rule, *args: Any) -> list[jt.Var]:
    return [part for part in leaves(function(*args)) if isinstance(part, jt.Var)]
