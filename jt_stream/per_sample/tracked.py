"""`Tracked`, the stand-in for a parameter and for what is computed from parameters alone.

Where a tracked value meets the batch, each sample gets its own copy. The gradient of that copy is
the sample's gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jittor as jt

from ..intercept.interceptor import VAR_ATTRIBUTES, Interceptor
from ..intercept.nests import leaves
from ..intercept.stand_in import StandIn


def _has_tracked(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    given = (*args, *kwargs.values())
    nested = (item for arg in given if type(arg) in (list, tuple) for item in arg)
    return Tracked in map(type, given) or Tracked in map(type, nested)


#: The rules of the forward pass, for calls with a tracked argument.
RULES = Interceptor(_has_tracked)
rule = RULES.rule


class NoRule(Exception):
    """Raised when a parameter is used in a way that has no per-sample gradient rule."""

    def __init__(self, what: str, *operands: Any) -> None:
        names = sorted({name for x in leaves(operands) if is_tracked(x) for name in x.names})
        super().__init__(f"parameter {' and '.join(map(repr, names))} {what}")


class Tracked(StandIn):
    """A value computed from the parameters `names`, in a pass over `count` samples.

    `copies()` has shape (count, *value.shape), and its gradient goes to the accumulator.
    """

    interceptor = RULES

    def __init__(
        self, value: jt.Var, copies: Callable[[], jt.Var], names: Sequence[str], count: int
    ) -> None:
        self.value, self.copies, self.names, self.count = value.stop_grad(), copies, names, count
        #: For a plain parameter, the `HookState` that takes its gradient without making copies.
        self.hooks: Any = None
        self.shape, self.dtype, self.ndim = value.shape, value.dtype, value.ndim

    @staticmethod
    def refuse_method(name: str, *args: Any) -> NoReturn:
        refuse(name, *args)

    def then(self, value: jt.Var, change: Callable[[jt.Var], jt.Var]) -> Tracked:
        """Return the tracked result of an operation, which `change` repeats on the copies."""
        return Tracked(value, lambda: change(self.copies()), self.names, self.count)

    def aligned(self, ndim: int) -> jt.Var:
        """Return the copies, each extended to `ndim` axes as broadcasting would extend it."""
        return self.copies().reshape([self.count, *[1] * (ndim - self.ndim), *self.shape])

    def numel(self) -> int:
        return int(self.value.numel())

    def dim(self) -> int:
        return int(self.ndim)

    def detach(self) -> jt.Var:
        return self.value.clone().stop_grad()

    def __getattr__(self, name: str) -> Any:
        method = super().__getattr__(name)
        if not callable(VAR_ATTRIBUTES[name]):
            raise NoRule(f"is asked for its {name}", self)
        return method


def is_tracked(value: Any) -> bool:
    return type(value) is Tracked


def plain(operand: Any) -> Any:
    return operand.value if is_tracked(operand) else operand


def refuse(function: Any, *operands: Any) -> NoReturn:
    raise NoRule(f"goes into {getattr(function, '__name__', function)}", *operands)


OPERATORS = [
    f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r")
]
for _name in (*OPERATORS, "__neg__", "__abs__", "__matmul__", "__getitem__", "__len__"):
    setattr(Tracked, _name, Tracked.method(_name))
for _name in ("__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Tracked, _name, lambda a, b, name=_name: getattr(a.value, name)(plain(b)))
