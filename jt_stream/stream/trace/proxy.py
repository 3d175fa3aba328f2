"""The stand-in for whatever comes from the image while a module is traced.

That is a *map*, which has rows and columns, or a *summary* of the whole image, such as a mean and
all that is computed from it. A Proxy has its true shape and no values. It passes for a `jt.Var` in
Python, so functions written in Python run on it as they are, down to Jittor's primitives. Those are
in C++ and reject it, so an operation without a rule can only fail; it cannot be missed or computed.
"""

from __future__ import annotations

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

import jittor as jt

from ...kernels.operands import Pair
from ..exec.lowering.base import Node
from ..exec.lowering.replay import Step

NCHW = (2, 3)

#: What stands in for each Jittor function during a trace, by the id of the function.
RULES: dict[int, Callable[..., Any]] = {}
#: Refusals made during the running trace, kept in case the module catches them.
REFUSALS: ContextVar[list[Refusal]] = ContextVar("refusals")
#: Summaries to compute even if no output needs them, since they move running statistics.
EFFECTS: ContextVar[list[Value]] = ContextVar("effects")
#: Whether a mask will leave positions out of the statistics.
MASKED = ContextVar("masked", default=False)
VAR_ATTRIBUTES = dict(vars(jt.Var))

UNKNOWN_MEND = (
    "Write it with supported operations, declare its layer with js.register_layer (see "
    "docs/layers.md for both), or apply it to the streamed output."
)


class Refusal(Exception):
    """What a layer does that cannot be streamed, and what to do about it."""


def refuse(reason: str) -> NoReturn:
    refusal = Refusal(reason)
    REFUSALS.get([]).append(refusal)
    raise refusal


@dataclass(eq=False)
class Value:
    """`axes` are where a map's rows and columns are. A summary has none."""

    maker: Node | Step | None
    inputs: tuple[Value, ...]
    shape: tuple[int, ...]
    dtype: str
    axes: Pair | None = NCHW
    stopped: bool = field(default_factory=lambda: bool(jt.flags.no_grad))
    #: For a map with its channels last, the same map as NCHW, which our kernels can take.
    twin: Value | None = None
    #: The axis into which a reshape merged the rows and columns. The one input has them apart.
    merged: int | None = None

    @property
    def spatial(self) -> Pair:
        if self.axes is None:
            refuse(
                "merges the rows and columns, and then does more than a sum, mean or extreme over "
                "them. Leave those two axes whole."
            )
        return self.axes

    @property
    def size(self) -> Pair:
        return self.shape[self.spatial[0]], self.shape[self.spatial[1]]

    @property
    def is_nchw(self) -> bool:
        return len(self.shape) == 4 and self.axes == NCHW

    @property
    def is_summary(self) -> bool:
        return self.axes is None and self.merged is None

    @property
    def needs(self) -> tuple[Value, ...]:
        constants = self.maker.constants if self.maker else ()
        return *self.inputs, *(c for c in constants if isinstance(c, Value))

    def stop(self) -> None:
        self.stopped = True
        if self.twin:
            self.twin.stop()


def ancestry(lasts: Sequence[Value], behind: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """These values and all that lie `behind` them, each after those behind it."""
    done: dict[Value, None] = {}
    stack = list(reversed(lasts))
    while stack:
        if waiting := [value for value in behind(stack[-1]) if value not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def is_proxy(value: Any) -> bool:
    return type(value) is Proxy


def is_map(value: Any) -> bool:
    return is_proxy(value) and not value.value.is_summary


def substitute(nest: Any, change: Callable[[Any], Any]) -> Any:
    """A nest of lists, tuples and dicts, with each leaf changed."""
    if type(nest) in (list, tuple):
        return type(nest)(substitute(item, change) for item in nest)
    if isinstance(nest, tuple) and hasattr(nest, "_make"):
        return nest._make(substitute(item, change) for item in nest)
    if type(nest) in (dict, OrderedDict):
        return type(nest)((key, substitute(item, change)) for key, item in nest.items())
    return change(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    substitute(nest, found.append)
    return found


class Proxy:
    __array_ufunc__ = None  # so that `array * proxy` comes to __rmul__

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

    def stop_grad(self) -> Proxy:
        self.value.stop()
        return self

    def detach(self) -> Proxy:
        result: Proxy = self.clone().stop_grad().clone()
        return result

    def start_grad(self) -> Proxy:
        self.value = self.detach().value
        self.value.stopped = False
        return self

    def assign(self, other: Any) -> Proxy:
        if not is_proxy(other):
            refuse(f"overwrites a map with something that is not from the image. {UNKNOWN_MEND}")
        if self.value.stopped:  # as Jittor does
            other.value.stop()
        self.value = other.value
        return self

    def _hint(self, *_: Any) -> Proxy:
        return self

    update = assign
    stop_fuse = out_hint = sync = _hint

    def __getattr__(self, name: str) -> Any:
        if name not in VAR_ATTRIBUTES or name.startswith("__"):
            raise AttributeError(f"a Var has no attribute {name!r}")
        return functools.partial(_method(name), self)

    def __repr__(self) -> str:
        return f"<traced Var {self.value.dtype}{list(self.value.shape)}, without values>"

    __hash__ = object.__hash__


def _reads_values(*_: Any, **__: Any) -> NoReturn:
    refuse(
        "reads the values of a Var that comes from the image, before they exist. Keep the "
        "computation in Jittor operations, with no branch on values, and return what you want to "
        "see."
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
    setattr(Proxy, f"__{_name}__", _method(f"__{_name}__"))
for _name in ARITHMETIC:
    setattr(Proxy, f"__r{_name}__", _method(f"__r{_name}__"))
    setattr(Proxy, f"__i{_name}__", _in_place(_name))
for _name in ("numpy", "fetch_sync", "item", "__array__", "__bool__", "__int__", "__float__"):
    setattr(Proxy, _name, _reads_values)
