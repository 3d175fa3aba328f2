"""The stand-in for a parameter, and for what is computed from parameters alone.

It passes for a Var in Python, and Jittor's primitives reject it. Where it meets the batch, each
sample gets a copy of it, whose gradient is that sample's own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NoReturn

import jittor as jt

from ...stream.trace.proxy import VAR_ATTRIBUTES, leaves

#: What stands in for each Jittor function during the forward pass, by the id of the function.
RULES: dict[int, Callable[..., Any]] = {}


class NoRule(Exception):
    """What is done to a parameter that has no per-sample gradient."""

    def __init__(self, what: str, *operands: Any) -> None:
        names = sorted({name for x in leaves(operands) if is_tracked(x) for name in x.names})
        super().__init__(f"parameter {' and '.join(map(repr, names))} {what}")


class Tracked:
    __array_ufunc__ = None

    def __init__(
        self, value: jt.Var, copies: Callable[[], jt.Var], names: Sequence[str], count: int
    ) -> None:
        """`copies()` has shape (count, *value.shape), and its gradient goes to the ledger."""
        self.value, self.copies, self.names, self.count = value.stop_grad(), copies, names, count
        #: For a parameter itself, the pass that takes its gradient without any copies being made.
        self.owner: Any = None
        self.shape, self.dtype, self.ndim = value.shape, value.dtype, value.ndim

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return jt.Var

    def then(self, value: jt.Var, change: Callable[[jt.Var], jt.Var]) -> Tracked:
        return Tracked(value, lambda: change(self.copies()), self.names, self.count)

    def aligned(self, rank: int) -> jt.Var:
        """The copies, with each of this rank, as broadcasting would extend it."""
        return self.copies().reshape([self.count, *[1] * (rank - self.ndim), *self.shape])

    def numel(self) -> int:
        return int(self.value.numel())

    def dim(self) -> int:
        return int(self.ndim)

    def detach(self) -> jt.Var:
        return self.value.clone().stop_grad()

    def __getattr__(self, name: str) -> Any:
        if name not in VAR_ATTRIBUTES or name.startswith("__"):
            raise AttributeError(f"a Var has no attribute {name!r}")
        if not callable(VAR_ATTRIBUTES[name]):
            raise NoRule(f"is asked for its {name}", self)
        return functools.partial(_method(name), self)


def is_tracked(value: Any) -> bool:
    return type(value) is Tracked


def plain(operand: Any) -> Any:
    return operand.value if is_tracked(operand) else operand


def refuse(function: Any, *operands: Any) -> NoReturn:
    raise NoRule(f"goes into {getattr(function, '__name__', function)}", *operands)


def _method(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        original = VAR_ATTRIBUTES[name]
        if id(original) in RULES or isinstance(original, FunctionType):
            return RULES.get(id(original), original)(*args, **kwargs)
        refuse(name, *args)

    return call


OPERATORS = [
    f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r")
]
for _name in (*OPERATORS, "__neg__", "__abs__", "__matmul__", "__getitem__", "__len__"):
    setattr(Tracked, _name, _method(_name))
for _name in ("__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Tracked, _name, lambda a, b, name=_name: getattr(a.value, name)(plain(b)))


def rule(
    *functions: Any, always: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule for calls with a tracked argument, or `always`. The function comes first."""

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        for function in functions:
            RULES[id(function)] = _stand_in(function, body, always)
        return body

    return register


def _stand_in(function: Any, body: Callable[..., Any], always: bool) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        nested = (item for arg in given if type(arg) in (list, tuple) for item in arg)
        if always or Tracked in map(type, given) or Tracked in map(type, nested):
            return body(function, *args, **kwargs)
        return function(*args, **kwargs)

    dispatch.__name__ = function.__name__
    return dispatch
