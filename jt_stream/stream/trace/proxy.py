"""`Proxy`, the stand-in for whatever comes from the image while a module is traced.

That is a *map*, which has rows and columns, or a *summary* of the whole image, such as a mean and
all that is computed from it. A proxy has its true shape and no values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import jittor as jt

from ...intercept.interceptor import Interceptor
from ...intercept.nests import leaves
from ...intercept.stand_in import StandIn
from .recording import UNKNOWN_MEND, Value, refuse

#: The streaming rules, for calls with a proxy among their arguments.
RULES = Interceptor(lambda args, kwargs: any(map(is_proxy, leaves((args, kwargs)))))


def is_proxy(value: Any) -> bool:
    return type(value) is Proxy


def is_map(value: Any) -> bool:
    return is_proxy(value) and value.value.spec.is_map


class Proxy(StandIn):
    interceptor = RULES

    def __init__(self, value: Value) -> None:
        self.value = value

    @staticmethod
    def refuse_method(name: str, *args: Any) -> NoReturn:
        refuse(f"calls Var.{name}, which has no streaming rule. {UNKNOWN_MEND}")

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
    setattr(Proxy, f"__{_name}__", Proxy.method(f"__{_name}__"))
for _name in ARITHMETIC:
    setattr(Proxy, f"__r{_name}__", Proxy.method(f"__r{_name}__"))
    setattr(Proxy, f"__i{_name}__", _in_place(_name))
for _name in ("numpy", "fetch_sync", "item", "__array__", "__bool__", "__int__", "__float__"):
    setattr(Proxy, _name, _reads_values)
