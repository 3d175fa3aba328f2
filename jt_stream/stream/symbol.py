"""The stand-in for a map while a module is traced.

A Symbol has the true shape of a map and no values. It passes for a `jt.Var` in Python, so
functions written in Python run on it as they are, down to Jittor's primitives. Those are in C++
and reject it, so an operation without a rule can only fail; it cannot be missed or computed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

import jittor as jt

from ..kernels.operands import Pair
from .nodes import Node
from .pointwise import Step

NCHW = (2, 3)

#: The rule for each Jittor function, by its id. It is called with the function and its arguments.
RULES: dict[int, Callable[..., Any]] = {}
#: Refusals made during the running trace, kept in case the module catches them.
REFUSALS: ContextVar[list[Refusal]] = ContextVar("refusals")
VAR_ATTRIBUTES = dict(vars(jt.Var))

UNKNOWN_MEND = (
    "Write it with supported operations (docs/layers.md), or end the streamed module before it and "
    "apply it to the streamed output."
)


class Refusal(Exception):
    """What a layer does that cannot be streamed, and what to do about it."""


def refuse(reason: str) -> NoReturn:
    refusal = Refusal(reason)
    REFUSALS.get([]).append(refusal)
    raise refusal


def rule(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule for calls of these functions that involve the image."""

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        for function in functions:
            RULES[id(function)] = functools.partial(body, function)
        return body

    return register


@dataclass(eq=False)
class Value:
    """A map that descends from the image. `axes` are where its rows and columns are."""

    maker: Node | Step | None
    inputs: tuple[Value, ...]
    shape: tuple[int, ...]
    dtype: str
    axes: Pair = NCHW
    stopped: bool = field(default_factory=lambda: bool(jt.flags.no_grad))

    @property
    def size(self) -> Pair:
        return self.shape[self.axes[0]], self.shape[self.axes[1]]

    @property
    def is_nchw(self) -> bool:
        return len(self.shape) == 4 and self.axes == NCHW


def is_symbol(value: Any) -> bool:
    return type(value) is Symbol


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for item in value:
            yield from leaves(item)
    elif type(value) is dict:
        yield from leaves(list(value.values()))
    else:
        yield value


class Symbol:
    __array_ufunc__ = None  # so that `array * symbol` comes to __rmul__

    def __init__(self, value: Value) -> None:
        self.value = value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return jt.Var

    @property
    def shape(self) -> jt.NanoVector:
        return jt.NanoVector(self.value.shape)

    @property
    def dtype(self) -> jt.NanoString:
        return jt.NanoString(self.value.dtype)

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    @property
    def data(self) -> Any:
        """Only for `x.data.shape`, which ShuffleNet reads."""
        return _ShapeOnly(shape=self.value.shape)

    @property
    def requires_grad(self) -> bool:
        return not self.value.stopped

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted != self.requires_grad:
            self.start_grad() if wanted else self.stop_grad()

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.value.shape)

    def is_stop_grad(self) -> bool:
        return self.value.stopped

    def stop_grad(self) -> Symbol:
        self.value.stopped = True
        return self

    def detach(self) -> Symbol:
        result: Symbol = self.clone().stop_grad().clone()
        return result

    def start_grad(self) -> Symbol:
        self.value = self.detach().value
        self.value.stopped = False
        return self

    def assign(self, other: Any) -> Symbol:
        if not is_symbol(other):
            refuse(f"overwrites a map with something that is not from the image. {UNKNOWN_MEND}")
        other.value.stopped |= self.value.stopped  # as Jittor does
        self.value = other.value
        return self

    def _hint(self, *_: Any) -> Symbol:
        return self

    update = assign
    stop_fuse = out_hint = sync = _hint

    def __getattr__(self, name: str) -> Any:
        if name not in VAR_ATTRIBUTES or name.startswith("__"):
            raise AttributeError(f"a Var has no attribute {name!r}")
        return functools.partial(_method(name), self)

    def __repr__(self) -> str:
        return f"<traced map {self.value.dtype}{list(self.value.shape)}, without values>"

    __hash__ = object.__hash__


def _reads_values(*_: Any, **__: Any) -> NoReturn:
    refuse(
        "reads the values of a map, which never exists as a whole. Keep the computation in Jittor "
        "operations, with no branch on values, and look at the streamed output instead."
    )


class _ShapeOnly(SimpleNamespace):
    __getattr__ = __getitem__ = __array__ = _reads_values


def _method(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        original = VAR_ATTRIBUTES[name]
        if id(original) in RULES:
            return RULES[id(original)](*args, **kwargs)
        if isinstance(original, FunctionType):
            return original(*args, **kwargs)
        refuse(f"calls Var.{name}, which has no streaming rule. {UNKNOWN_MEND}")

    return call


def _in_place(name: str) -> Callable[..., Any]:
    return lambda self, other: self.assign(getattr(self, f"__{name}__")(other))


ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")

for _name in (
    *ARITHMETIC,
    *COMPARISONS,
    "neg",
    "abs",
    "matmul",
    "getitem",
    "setitem",
    "len",
    "iter",
):
    setattr(Symbol, f"__{_name}__", _method(f"__{_name}__"))
for _name in ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _method(f"__r{_name}__"))
    setattr(Symbol, f"__i{_name}__", _in_place(_name))
for _name in ("numpy", "fetch_sync", "item", "__array__", "__bool__", "__int__", "__float__"):
    setattr(Symbol, _name, _reads_values)
