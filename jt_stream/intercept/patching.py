"""Puts stand-ins in the place of Jittor's functions, under whatever name a module holds them."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import jittor as jt

#: Held from the search for sites to the end of the patch, as classes are shared between threads.
PATCHING = threading.RLock()
#: What sets a name of one owner, the name, and what it holds.
Site = tuple[Callable[[str, Any], None], str, Any]


def _owners(module: jt.Module, loss: Any) -> Iterator[Any]:
    """Every class, Python module and layer through which the module might reach a function."""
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
    """Jittor's and ours, for as long as this `count` of modules is loaded."""
    return {name for name in list(sys.modules) if name.startswith(("jittor", "jt_stream"))}


def _members(owner: Any) -> list[dict[str, Any]]:
    if isinstance(owner, jt.nn.Sequential | jt.nn.ParameterList):
        return [vars(owner), owner.layers if isinstance(owner, jt.nn.Sequential) else owner.params]
    return [getattr(owner, "__dict__", {})]


def sites(module: jt.Module, ids: Set[int], loss: Any = None) -> list[Site]:
    """Where the objects with these ids are held."""
    found: list[Site] = []
    for owner in {id(owner): owner for owner in _owners(module, loss)}.values():
        for members in _members(owner):
            if ids.isdisjoint(map(id, members.values())):
                continue
            is_class = isinstance(owner, type)
            put = functools.partial(setattr, owner) if is_class else members.__setitem__
            found += [(put, name, held) for name, held in list(members.items()) if id(held) in ids]
    return found


@contextlib.contextmanager
def patched(places: Sequence[Site], stand_ins: Mapping[int, Any]) -> Iterator[None]:
    try:
        for put, name, original in places:
            put(name, stand_ins[id(original)])
        yield
    finally:
        for put, name, original in places:
            put(name, original)
