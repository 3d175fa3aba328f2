"""`Proxy`, the stand-in for whatever comes from the image while a module is traced.

That is a *map*, which has rows and columns, or a *summary* of the whole image, such as a mean and
all that is computed from it. A proxy has its true shape and no values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import jittor as jt
import numpy as np

from ...intercept.interceptor import Interceptor
from ...intercept.nests import leaves
from ...intercept.stand_in import StandIn
from ..ir.tables import Array
from .factors import Factors
from .obstacles import note_obstacle
from .recording import UNKNOWN_REMEDY, Refusal, Value, recording, refuse


def is_proxy(value: Any) -> bool:
    return type(value) is Proxy


def is_map(value: Any) -> bool:
    return is_proxy(value) and value.value.spec.is_map


def forwarded(value: Any) -> Any:
    """Return the proxy that was stored in a Var, if there is one, or else the value itself."""
    adoption = type(value) is jt.Var and recording().adopted.get(id(value))
    return adoption.proxy if adoption else value


#: The streaming rules, for calls with a proxy among their arguments.
RULES = Interceptor(lambda *call: any(is_proxy(forwarded(leaf)) for leaf in leaves(call)))


class Selection(NamedTuple):
    """Marks the result of `x[mask]`, which is held as the whole of x."""

    mask: Proxy


class Proxy(StandIn):
    """A traced Var without values. A map's `value` is planar, and the module sees it in `layout`.

    `order` has the shape of one pixel, and holds each element's plane number, or -1 for a zero.
    None stands for all planes in turn. `note` says how the proxy came about, so that a later rule
    can take a shortcut.
    """

    interceptor = RULES

    def __init__(
        self,
        value: Value,
        layout: Factors | None = None,
        order: Array | None = None,
        note: Any = None,
    ) -> None:
        whole = Factors.planar if value.spec.is_map else Factors
        self.value, self.layout = value, layout or whole(value.shape)
        self.order, self.note = order, note

    def copy_handle(self) -> Proxy:
        """Return a second proxy of the same value. An `assign` to one does not change the other."""
        return Proxy(self.value, self.layout, self.order, self.note)

    @staticmethod
    def refuse_method(name: str, *args: Any) -> NoReturn:
        refuse(f"calls Var.{name}, which has no streaming rule. {UNKNOWN_REMEDY}")

    @property
    def shape(self) -> jt.NanoVector:
        if isinstance(self.note, Selection):
            refuse_selection()
        return jt.NanoVector(self.layout.shape)

    @property
    def dtype(self) -> jt.NanoString:
        return jt.NanoString(self.value.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def data(self) -> Any:
        """A stub that allows only `x.data.shape`, which ShuffleNet reads."""
        return _ShapeOnly(shape=tuple(self.shape))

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
        return math.prod(self.shape)

    def is_stop_grad(self) -> bool:
        return self.value.stopped

    def stop_grad(self) -> Proxy:
        self.value.stopped = True
        if not isinstance(self.note, Selection):
            self.note = None
        return self

    def detach(self) -> Proxy:
        result: Proxy = self.clone().stop_grad().clone()
        return result

    def start_grad(self) -> Proxy:
        vars(self).update(vars(self.detach()))
        self.value.stopped = False
        return self

    def assign(self, other: Any) -> Proxy:
        if not is_proxy(other := forwarded(other)):
            other = jt.ternary(jt.zeros_like(self, "bool"), self, other)
        if self.value.stopped:  # as Jittor does
            other.stop_grad()
        vars(self).update(vars(other))
        return self

    def _hint(self, *_: Any) -> Proxy:
        return self

    update = assign
    stop_fuse = out_hint = sync = _hint

    def __repr__(self) -> str:
        return f"<traced Var {self.value.dtype}{list(self.layout.shape)}, without values>"

    __hash__ = object.__hash__


def refuse_selection() -> NoReturn:
    refuse(
        "selects by values from the image, so its shape is unknown. Arithmetic, sum, mean, max, "
        "min and assignment by the same mask stream. For the rest, multiply by the condition."
    )


def _reads_values(*_: Any, **__: Any) -> NoReturn:
    refuse(
        "reads the values of a Var that comes from the image, before they exist. Keep the "
        "computation in Jittor operations, with no branch on values, and return what you want to "
        "see."
    )


def _reader(made_up: Callable[[Proxy], Any]) -> Callable[..., Any]:
    """Return a method that refuses to read values, or gives `made_up` ones to collect refusals."""

    def read(self: Proxy, *_: Any, **__: Any) -> Any:
        try:
            _reads_values()
        except Refusal as refusal:
            if not note_obstacle(refusal):
                raise
        return made_up(self)

    return read


class _ShapeOnly(SimpleNamespace):
    __getattr__ = __getitem__ = __array__ = _reads_values


def _in_place(name: str) -> Callable[..., Any]:
    return lambda self, other: self.assign(getattr(self, f"__{name}__")(other))


ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")

_OTHER_OPERATORS = ("neg", "abs", "matmul", "getitem", "setitem", "len", "iter")

for _name in (*ARITHMETIC, *COMPARISONS, *_OTHER_OPERATORS):
    setattr(Proxy, f"__{_name}__", Proxy.method(f"__{_name}__"))
for _name in ARITHMETIC:
    setattr(Proxy, f"__r{_name}__", Proxy.method(f"__r{_name}__"))
    setattr(Proxy, f"__i{_name}__", _in_place(_name))
for _name in ("numpy", "fetch_sync", "__array__"):
    setattr(Proxy, _name, _reader(lambda x: np.broadcast_to(np.float32(1), x.layout.shape)))
for _name, _one in {"item": 1.0, "__bool__": True, "__int__": 1, "__float__": 1.0}.items():
    setattr(Proxy, _name, _reader(lambda _, one=_one: one))  # type: ignore[misc]
