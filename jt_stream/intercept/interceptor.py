"""`Interceptor`, a table of rules that replace Jittor's functions while a model runs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jittor as jt

from .aliases import find_aliases
from .sites import Site, find_sites

Rule = Callable[..., Any]
#: `jt.Var`'s attributes as they are when nothing is intercepted.
VAR_ATTRIBUTES = dict(vars(jt.Var))
#: Held from the search for sites until they are restored, as threads share classes.
_PATCHING = threading.RLock()
#: Whether this thread put the rules in place. Other threads call the original functions.
_IS_PATCHER = ContextVar("is_patcher", default=False)


def primitives(*names: str) -> list[Any]:
    """Return Jittor's C++ functions and Var methods of these names. Python ones need no rule."""
    found = [home.get(name) for name in names for home in (vars(jt.ops), VAR_ATTRIBUTES)]
    return [function for function in found if function and not hasattr(function, "__code__")]


class Patch:
    """A set of replacements that can be applied and undone together."""

    def __init__(self, sites: Sequence[Site], replacements: Mapping[int, Any]) -> None:
        self._sites, self._replacements = sites, replacements

    def apply(self) -> None:
        for put, name, original in self._sites:
            put(name, self._replacements[id(original)])

    def restore(self) -> None:
        for put, name, original in self._sites:
            put(name, original)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Restore the original functions for the duration of the block."""
        try:
            self.restore()
            yield
        finally:
            self.apply()


class Interceptor:
    """Sends a call to its rule if `applies(args, kwargs)`, and otherwise to Jittor's function."""

    def __init__(self, applies: Callable[[Sequence[Any], Mapping[str, Any]], bool]) -> None:
        self._applies = applies
        self._replacements: dict[int, Rule] = {}
        self._otherwise: Rule | None = None

    def rule(self, *functions: Any, always: bool = False) -> Callable[[Rule], Rule]:
        """Register `body(function, *args, **kwargs)`. With `always`, `applies` is not asked."""

        def register(body: Rule) -> Rule:
            for function in functions:
                self._replacements[id(function)] = self._dispatcher(function, body, always)
            return body

        return register

    def default(self, body: Rule) -> Rule:
        """Register a fallback rule for every Jittor primitive that has no rule of its own."""
        for function in primitives(*(name for name in vars(jt.ops) if not name.startswith("_"))):
            self._replacements.setdefault(id(function), self._dispatcher(function, body, False))
        return body

    def otherwise(self, body: Rule) -> Rule:
        """Register a wrapper for the intercepted calls that fail the `applies` test."""
        self._otherwise = body
        return body

    def _dispatcher(self, function: Any, body: Rule, always: bool) -> Rule:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if not _IS_PATCHER.get():
                return function(*args, **kwargs)
            if always or self._applies(args, kwargs):
                return body(function, *args, **kwargs)
            if self._otherwise:
                return self._otherwise(function, *args, **kwargs)
            return function(*args, **kwargs)

        dispatch.__name__ = function.__name__  # Jittor knows `jt.float32` as a dtype by its name
        return dispatch

    def replacement(self, function: Any) -> Rule | None:
        """Return the dispatcher that replaces `function`, or None if it has no rule."""
        return self._replacements.get(id(function))

    @contextlib.contextmanager
    def active(
        self,
        owners: Iterable[Any],
        objects: Mapping[int, Any] | None = None,
        callers: Iterable[Any] = (),
    ) -> Iterator[Patch]:
        """Install the rules in the classes, Python modules and layers that are in `owners`.

        `objects` has further replacements, such as for parameters, by the id of the original. The
        aliases that the code of the `callers` can reach are replaced too.
        """
        replacements = {**self._replacements, **(objects or {})}
        with _PATCHING:
            sites = find_sites(owners, replacements.keys()) + find_aliases(callers, replacements)
            patch, token = Patch(sites, replacements), _IS_PATCHER.set(True)
            try:
                patch.apply()
                yield patch
            finally:
                patch.restore()
                _IS_PATCHER.reset(token)


@contextlib.contextmanager
def layer_calls(body: Rule) -> Iterator[None]:
    """Send every call of a layer inside the block to `body(call, layer, *args, **kwargs)`."""
    interceptor = Interceptor(lambda *_: True)
    with _PATCHING:
        interceptor.rule(jt.Module.__call__)(body)
        with interceptor.active([jt.Module]):
            yield
