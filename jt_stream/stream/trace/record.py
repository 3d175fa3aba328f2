"""How a rule records a call: for our kernels, to be replayed on each cell, or as a summary."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

from ...intercept.interceptor import Rule
from ...intercept.nests import leaves, substitute
from ...ops.function import snapshot, substituted, trainable
from ..ir import ops
from ..ir.layout import Layout, TensorSpec
from .proxy import RULES, Proxy, is_map, is_proxy
from .recording import GLOBAL_MEND, Value, recording, refuse

#: Calls are tried on lazy Vars, which are never computed, with two of these as their size: the
#: first that are no length of any operand. They mark the rows and columns of the result.
PRIMES = (4001, 4003, 4007, 4013, 4019, 4021, 4027, 4049, 4051, 4057)


def rule(*functions: Any, summaries: bool = False) -> Callable[[Rule], Rule]:
    """Register a rule for calls of these functions on a map. It gets the function first.

    A call on summaries alone is recorded whole, unless the rule takes `summaries` as well.
    """

    def register(body: Rule) -> Rule:
        @RULES.rule(*functions)
        def on_proxies(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if summaries or any(map(is_map, leaves((args, kwargs)))):
                return body(function, *args, **kwargs)
            return record_summary(function, *args, **kwargs)

        return body

    return register


def with_rule(function: Any) -> Any:
    """For a function that the trace calls directly, and so cannot find under any name."""
    if isinstance(function, functools.partial):
        return functools.partial(with_rule(function.func), *function.args, **function.keywords)
    return RULES.replacement(function) or function


def plain_spec(shape: Sequence[int], dtype: Any) -> TensorSpec:
    """The spec of a constant or a summary."""
    return TensorSpec(str(dtype), Layout.of(shape))


def constant(operand: Any, name: str = "") -> Value:
    """The value of a summary, or of a Var as it is now."""
    if is_proxy(operand):
        return operand.value
    op = ops.Constant(recording().keep(snapshot(operand)), name or operand.name())
    return Value(op, plain_spec(operand.shape, operand.dtype), stopped=not trainable(operand))


def record_node(
    op: ops.Op,
    inputs: Sequence[Any],
    constants: Sequence[Value | None] = (),
    channels: int | None = None,
    size: Sequence[int] | None = None,
) -> Proxy:
    """The result has the first input's channels and size unless others are given."""
    values = tuple(x.value for x in inputs)
    for value in values:
        require_nchw(value)
    first = values[0]
    shape = (first.shape[0], channels or first.shape[1], *(size or first.size))
    spec = TensorSpec(first.dtype, Layout.of(shape, first.spatial))
    return Proxy(Value(op, spec, values, tuple(constants)))


def record_reducer(
    op: ops.Reducer, inputs: Sequence[Any], shape: Sequence[int], dtype: str
) -> Proxy:
    return Proxy(Value(op, plain_spec(shape, dtype), tuple(x.value for x in inputs)))


def require_nchw(value: Value) -> None:
    if not value.is_nchw:
        refuse(
            f"needs an NCHW map, and gets one of shape {value.shape} whose rows and columns are "
            f"axes {value.spatial}. Permute it back to NCHW first."
        )
    if not value.dtype.startswith("float"):
        refuse(f"slides a window over a {value.dtype} map. Cast it to a float type first.")


class Invocation(NamedTuple):
    """A call that Jittor makes later, as `function(maps, constants)`."""

    function: Callable[[Sequence[jt.Var], Sequence[jt.Var]], Any]
    text: str
    constants: tuple[Value, ...]
    maps: tuple[Value, ...] = ()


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


def _take_apart(function: Rule, args: Any, kwargs: Any) -> Invocation:
    maps: list[Value] = []
    constants: list[Value] = []

    def to_slot(value: Any) -> Any:
        if is_map(value):
            maps.append(value.value)
            return _Slot("map", len(maps) - 1)
        if isinstance(value, np.ndarray):
            value = jt.array(value).stop_grad()
        if isinstance(value, jt.Var):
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


def _probe(value: Value, size: Sequence[int]) -> jt.Var:
    if isinstance(value.op, ops.Constant):
        return recording().objects[value.op.var]
    lengths = dict(zip(value.spatial, size, strict=False))
    return jt.empty([lengths.get(dim, n) for dim, n in enumerate(value.shape)], value.dtype)


class _Form:
    def __init__(self, var: jt.Var) -> None:
        self.shape, self.dtype = list(var.shape), str(var.dtype)


def _try_out(call: Invocation, size: Sequence[int] = ()) -> Any:
    """The call's results, with a `_Form` for each Var."""
    operands = ([_probe(x, size) for x in part] for part in (call.maps, call.constants))
    result = call.function(*operands)
    return substitute(result, lambda part: _Form(part) if isinstance(part, jt.Var) else part)


def record_pointwise(function: Rule, /, *args: Any, **kwargs: Any) -> Any:
    """Record `function(*args, **kwargs)`, which must not move values between pixels."""
    call = _take_apart(function, args, kwargs)
    maps, operands = call.maps, (*call.maps, *call.constants)
    if any(value.size != maps[0].size for value in maps):
        sizes = " and ".join(sorted({"{} x {}".format(*value.size) for value in maps}))
        refuse(f"combines maps of different sizes, {sizes}. Pad or crop them to one size.")
    lengths = {length for operand in operands for length in operand.shape}
    size, forms = [prime for prime in PRIMES if prime not in lengths][:2], None
    with contextlib.suppress(RuntimeError, AssertionError):  # a traceback would keep probes alive
        forms = _try_out(call, size)
    if forms is None:
        refuse(
            f"combines shapes {', '.join(str(x.shape) for x in operands)}, which do not fit at "
            "every image size. A Var that is not from the image must not vary over rows or "
            "columns (as noise or a position code does): give it length 1 on those axes."
        )
    if isinstance(forms, _Form):
        return _map_of(call, forms, size)
    return type(forms)(_map_of(_item(call, i), form, size) for i, form in enumerate(forms))


def _item(call: Invocation, index: int) -> Invocation:
    whole = call.function
    return call._replace(function=lambda *args: whole(*args)[index], text=f"{call.text}[{index}]")


def _map_of(call: Invocation, form: _Form, size: Sequence[int]) -> Proxy:
    if any(form.shape.count(length) != 1 for length in size):
        refuse(
            "mixes different pixels, and not as a sum, mean or extreme over all rows and columns "
            f"together. {GLOBAL_MEND}"
        )
    true = dict(zip(size, call.maps[0].size, strict=True))
    layout = Layout.of([true.get(n, n) for n in form.shape], list(map(form.shape.index, size)))
    op = ops.PointwiseOp(recording().keep(call.function), call.text)
    return Proxy(Value(op, TensorSpec(form.dtype, layout), call.maps, call.constants))


def summary(call: Invocation, shape: Sequence[int] = (), dtype: str = "float32") -> Proxy:
    op = ops.SummaryOp(recording().keep(call.function), call.text)
    return Proxy(Value(op, plain_spec(shape, dtype), (), call.constants))


def parts_of(whole: Proxy, forms: Sequence[tuple[Sequence[int], str]]) -> Iterator[Proxy]:
    """The Vars, of these shapes and dtypes, of a summary that is computed as several."""
    for index, form in enumerate(forms):
        pick = functools.partial(_pick, index)
        yield summary(Invocation(pick, f"<constant 0>[{index}]", (whole.value,)), *form)


def _pick(index: int, _: Any, held: Any) -> jt.Var:
    return [part for part in leaves(held) if isinstance(part, jt.Var)][index]


def record_summary(function: Rule, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call on summaries. It is made once, when they are known, so it may do anything."""
    call = _take_apart(function, args, kwargs)
    layers = [arg for arg in args if isinstance(arg, jt.Module)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    with substituted(parameters, parameters):  # so that running statistics stay as they are
        forms = _try_out(call)
    call = call._replace(constants=(*call.constants, *map(constant, parameters)))
    if isinstance(forms, _Form):
        return summary(call, forms.shape, forms.dtype)
    found = [form for form in leaves(forms) if isinstance(form, _Form)]
    parts = parts_of(summary(call), [(form.shape, form.dtype) for form in found])
    return substitute(forms, lambda form: next(parts) if isinstance(form, _Form) else form)
