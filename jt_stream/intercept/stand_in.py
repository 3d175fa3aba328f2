"""`StandIn`, the base of objects that take the place of Vars while functions are intercepted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar, NoReturn

import jittor as jt

from .interceptor import VAR_ATTRIBUTES, Interceptor


class StandIn:
    """An object that passes for a `jt.Var` in Python, so Python functions run on it unchanged.

    Jittor's primitives are in C++ and reject it, so an operation without a rule fails and cannot be
    missed.
    """

    interceptor: ClassVar[Interceptor]
    __array_ufunc__ = None  # so that `array * stand_in` comes to __rmul__

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return jt.Var

    @staticmethod
    def refuse_method(name: str, *args: Any) -> NoReturn:
        """Raise the error for a method of `jt.Var` that has no rule."""
        raise NotImplementedError

    @classmethod
    def method(cls, name: str) -> Callable[..., Any]:
        """Return a function that calls the named method of `jt.Var` through its rule."""

        def call(*args: Any, **kwargs: Any) -> Any:
            original = VAR_ATTRIBUTES[name]
            if replacement := cls.interceptor.replacement(original):
                return replacement(*args, **kwargs)
            if isinstance(original, FunctionType):
                return original(*args, **kwargs)
            cls.refuse_method(name, *args)

        return call

    def __getattr__(self, name: str) -> Any:
        if name not in VAR_ATTRIBUTES or name.startswith("__"):
            raise AttributeError(f"a Var has no attribute {name!r}")
        return functools.partial(type(self).method(name), self)
