"""Finds every name under which a model may reach a function or a Var."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import jittor as jt


class Site(NamedTuple):
    """A name that can be patched, with its setter and its original value."""

    put: Callable[[str, Any], None]
    name: Any
    original: Any


def owners_of(module: jt.Module, loss: Any = None) -> Iterator[Any]:
    """Yield every class, Python module and layer through which a model may reach a function."""
    loss = loss.func if isinstance(loss, functools.partial) else loss
    layers = module.modules() + (loss.modules() if isinstance(loss, jt.Module) else [])
    classes = {cls for layer in layers for cls in type(layer).__mro__} | {jt.Var, jt.Function}
    classes |= {value for value in vars(jt.nn).values() if isinstance(value, type)}
    homes = {cls.__module__ for cls in classes} | {getattr(loss, "__module__", "")}
    for layer in layers:
        for members in _members(layer):
            homes |= {getattr(v, "__module__", "") for v in members.values() if callable(v)}
    yield from filter(None, map(sys.modules.get, homes | _library_modules(len(sys.modules))))
    yield from (jt.ops, jt.core, *classes, *layers)


@functools.lru_cache(1)
def _library_modules(count: int) -> set[str]:
    """Return the names of Jittor's Python modules and ours. `count` is only the cache key."""
    return {name for name in list(sys.modules) if name.startswith(("jittor", "jt_stream"))}


def _members(owner: Any) -> list[dict[str, Any]]:
    if isinstance(owner, jt.nn.Sequential | jt.nn.ParameterList):
        return [vars(owner), owner.layers if isinstance(owner, jt.nn.Sequential) else owner.params]
    return [getattr(owner, "__dict__", {})]


def class_setter(owner: type) -> Callable[[str, Any], None]:
    """Return a `setattr` for a class. A C++ function binds no `self`, nor may its replacement."""
    unbound = {
        name for name, value in vars(owner).items() if isinstance(value, BuiltinFunctionType)
    }

    def put(name: str, value: Any) -> None:
        is_static = name in unbound and isinstance(value, FunctionType)
        setattr(owner, name, staticmethod(value) if is_static else value)

    return put


def find_sites(owners: Iterable[Any], ids: Set[int]) -> list[Site]:
    """Find the names under which the `owners` hold an object whose id is in `ids`."""
    found = []
    for owner in {id(owner): owner for owner in owners}.values():
        for members in _members(owner):
            if ids.isdisjoint(map(id, members.values())):
                continue
            put = class_setter(owner) if isinstance(owner, type) else members.__setitem__
            found += [Site(put, *item) for item in list(members.items()) if id(item[1]) in ids]
    return found
