"""Records constants and summaries, and takes apart the calls that Jittor is to make later."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

from ...intercept.interceptor import Rule
from ...intercept.nests import leaves, substitute
from ...ops.function import derived, snapshot, substituted, trainable
from ..ir import ops
from ..ir.spec import TensorSpec
from .proxy import RULES, Proxy, forwarded, is_map, is_proxy
from .recording import Value, recording


def with_rule(function: Any) -> Any:
    """Wrap a function in its rule. A function that is called by reference is not intercepted."""
    if isinstance(function, functools.partial):
        return functools.partial(with_rule(function.func), *function.args, **function.keywords)
    return RULES.replacement(function) or function


def plain_spec(shape: Sequence[int], dtype: Any) -> TensorSpec:
    """Return the spec of a constant or a summary."""
    return TensorSpec(str(dtype), tuple(map(int, shape)))


def constant(operand: Any, name: str = "") -> Value:
    """Return the value of a summary, or record a snapshot of a Var as a constant."""
    if is_proxy(operand := forwarded(operand)):
        value: Value = operand.value
        return value
    op = ops.Constant(recording().keep(snapshot(operand)), name or operand.name())
    return Value(op, plain_spec(operand.shape, operand.dtype), stopped=not trainable(operand))


def as_var(operand: Any) -> Any:
    """Convert a NumPy array to a Var without a gradient, and return anything else unchanged."""
    return jt.array(operand).stop_grad() if isinstance(operand, np.ndarray) else operand


def rearranged(operand: Any, change: Callable[[jt.Var], jt.Var]) -> Any:
    """Apply `change` to a constant or summary. A Var keeps its name, for the graph's listing."""
    if is_proxy(operand):
        return record_summary(change, operand)
    return derived(change(operand), operand).name(operand.name())


def reshaped(operand: Any, shape: Sequence[int]) -> Any:
    def reshape(v: jt.Var) -> jt.Var:
        return v.reshape(list(shape))

    return rearranged(operand, reshape)


def record_reducer(
    op: ops.Reducer, inputs: Sequence[Value], shape: Sequence[int], dtype: str
) -> Proxy:
    return Proxy(Value(op, plain_spec(shape, dtype), tuple(inputs)))


class Invocation(NamedTuple):
    """A call that Jittor makes later, as `function(maps, constants)`."""

    function: Callable[[Sequence[jt.Var], Sequence[jt.Var]], Any]
    text: str
    constants: tuple[Value, ...]
    maps: tuple[Proxy, ...] = ()


class _Text(str):
    __repr__ = str.__str__


class _Slot:
    """The place of a map or a constant among the arguments of a call."""

    def __init__(self, kind: str, position: int) -> None:
        self.kind, self.position = kind, position


def _describe(function: Any, template: Any) -> str:
    def text(leaf: Any) -> _Text:
        if isinstance(leaf, _Slot):
            return _Text(f"<{leaf.kind} {leaf.position}>")
        if isinstance(leaf, slice):
            ends = ("" if end is None else str(end) for end in (leaf.start, leaf.stop, leaf.step))
            return _Text(":".join(ends).removesuffix(":"))
        plain = isinstance(leaf, int | float | str | jt.NanoString | jt.NanoVector | None)
        return _Text(leaf if plain else getattr(leaf, "__name__", type(leaf).__name__))

    args, kwargs = substitute(template, text)
    arguments = *map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())
    return f"{function.__name__.strip('_')}({', '.join(arguments)})"


def take_apart(function: Rule, args: Any, kwargs: Any) -> Invocation:
    """Split a call into its maps, its constants, and a function that repeats it on others."""
    maps: list[Proxy] = []
    constants: list[Value] = []

    def to_slot(value: Any) -> Any:
        if is_map(value):
            maps.append(value)
            return _Slot("map", len(maps) - 1)
        if isinstance(value := as_var(value), jt.Var):
            constants.append(constant(value))
            return _Slot("constant", len(constants) - 1)
        return value

    # Jittor wraps an operand round at 2^31, which a count of pixels may well pass.
    args = tuple(float(arg) if type(arg) is int and abs(arg) >= 2**31 else arg for arg in args)
    template = substitute((args, kwargs), to_slot)

    def replay(maps: Sequence[jt.Var], constants: Sequence[jt.Var]) -> Any:
        def from_slot(value: Any) -> Any:
            if isinstance(value, _Slot):
                return (maps if value.kind == "map" else constants)[value.position]
            return value

        args, kwargs = substitute(template, from_slot)
        return function(*args, **kwargs)

    return Invocation(replay, _describe(function, template), tuple(constants), tuple(maps))


def _probe(value: Value) -> jt.Var:
    if isinstance(value.op, ops.Constant):
        return recording().objects[value.op.var]
    return jt.empty(value.shape, value.dtype)


class _Form:
    def __init__(self, var: jt.Var) -> None:
        self.shape, self.dtype = list(var.shape), str(var.dtype)


def try_out(call: Invocation, maps: Sequence[jt.Var] = ()) -> Any:
    """Return the shape and dtype of each Var that a call gives. Lazy Jittor computes nothing."""
    result = call.function(maps, list(map(_probe, call.constants)))
    return substitute(result, lambda part: _Form(part) if isinstance(part, jt.Var) else part)


def summary(call: Invocation, shape: Sequence[int] = (), dtype: str = "float32") -> Proxy:
    op = ops.SummaryOp(recording().keep(call.function), call.text)
    return Proxy(Value(op, plain_spec(shape, dtype), (), call.constants))


def parts_of(whole: Proxy, forms: Sequence[tuple[Sequence[int], str]]) -> Iterator[Proxy]:
    """Yield a summary for each Var in a summary of several. `forms` has shapes and dtypes."""
    for index, form in enumerate(forms):
        pick = functools.partial(_pick, index)
        yield summary(Invocation(pick, f"<constant 0>[{index}]", (whole.value,)), *form)


def _pick(index: int, _: Any, held: Any) -> jt.Var:
    return [part for part in leaves(held) if isinstance(part, jt.Var)][index]


def _as_it_is(layer: jt.Module) -> jt.Module:
    """Return a shallow copy of a layer, whose settings the module can no longer change."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer))
    return twin


def record_summary(function: Rule, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call on summaries. It runs once, when they are known, so any function will do."""
    args = tuple(_as_it_is(arg) if isinstance(arg, jt.Module) else arg for arg in args)
    call = take_apart(function, args, kwargs)
    layers = [arg for arg in args if isinstance(arg, jt.Module)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    with substituted(parameters, parameters):  # so that running statistics stay as they are
        forms = try_out(call)
    call = call._replace(constants=(*call.constants, *map(constant, parameters)))
    if isinstance(forms, _Form):
        return summary(call, forms.shape, forms.dtype)
    found = [form for form in leaves(forms) if isinstance(form, _Form)]
    parts = parts_of(summary(call), [(form.shape, form.dtype) for form in found])
    return substitute(forms, lambda form: next(parts) if isinstance(form, _Form) else form)
