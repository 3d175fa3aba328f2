"""Finds a model's other names for Jittor's functions: in closures, defaults and helpers."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jittor as jt

from .sites import Site, class_setter

#: The search ends after this many objects, and skips containers of more items than that.
MAX_OBJECTS, MAX_ITEMS = 50_000, 256
#: Packages that are not searched: they hold no model's aliases, or are patched as a whole.
_LIBRARIES = sys.stdlib_module_names | {"jittor", "jittor_core", "jt_stream", "numpy", "torch"}
_ATOMS = {int, float, bool, str, bytes, type(None), jt.Var}

#: A setter for the names in an object, and those names with their values.
Namespace = tuple[Callable[[Any, Any], None], Iterable[tuple[Any, Any]]]


def find_aliases(callers: Iterable[Any], replacements: dict[int, Any]) -> list[Site]:
    """Find the names, reachable from `callers`, of the objects whose ids are in `replacements`.

    An immutable holder of such an object, such as a tuple, is rebuilt and added to `replacements`.
    """
    found, waiting = [], deque(caller for caller in callers if caller is not None)
    seen = {id(caller): caller for caller in waiting}
    while waiting and len(seen) < MAX_OBJECTS:
        owner = waiting.popleft()
        reached = list(_parts(owner))
        for put, members in _namespaces(owner):
            for name, value in members:
                if type(value) in _ATOMS:
                    continue
                reached.append(value)
                if (new := _replaced(value, replacements)) is not value:
                    replacements[id(value)] = new
                    found.append(Site(put, name, value))
        for value in reached:
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                waiting.append(value)
    return found


def _replaced(value: Any, replacements: dict[int, Any]) -> Any:
    if id(value) in replacements:
        return replacements[id(value)]
    if type(value) not in (tuple, staticmethod, functools.partial):
        return value
    old = _parts(value)
    new = [_replaced(part, replacements) for part in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if type(value) is functools.partial:
        return functools.partial(new[0], *new[1], **value.keywords)
    return tuple(new) if type(value) is tuple else staticmethod(*new)


@functools.cache
def _is_library(name: str | None) -> bool:
    """Whether the search can skip a Python module.

    An installed module can hold a model only if it imports from Jittor.
    """
    if str(name).partition(".")[0] in _LIBRARIES:
        return True
    members = getattr(sys.modules.get(str(name)), "__dict__", {})
    if not {"site-packages", "dist-packages"} & set(Path(members.get("__file__") or "").parts):
        return False
    kinds = BuiltinFunctionType, FunctionType, type
    homes = [value.__name__ for value in members.values() if type(value) is ModuleType]
    homes += [str(value.__module__) for value in members.values() if type(value) in kinds]
    return not any(home.startswith("jittor") for home in homes)


def _parts(owner: Any) -> list[Any]:
    """Return the objects that `owner` refers to through no name that can be set."""
    kind = type(owner)
    if kind is tuple:
        return list(owner) if len(owner) <= MAX_ITEMS else []
    if kind is functools.partial:
        return [owner.func, owner.args, owner.keywords]
    if kind in (staticmethod, classmethod):
        return [owner.__func__]
    if kind is MethodType:
        return [owner.__func__, owner.__self__]
    if issubclass(kind, type):
        return list(owner.__bases__)
    if issubclass(kind, jt.nn.Sequential):
        return [kind, *owner.layers.values()]
    return [kind] if issubclass(kind, jt.Module) or not _is_library(kind.__module__) else []


def _namespaces(owner: Any) -> Iterator[Namespace]:
    """Yield the settable names in a container, function, class or instance."""
    kind = type(owner)
    if issubclass(kind, dict | list):
        if len(owner) <= MAX_ITEMS:
            members = owner.items() if isinstance(owner, dict) else enumerate(owner)
            yield owner.__setitem__, list(members)
    elif kind is FunctionType:
        yield from _of_function(owner)
    elif issubclass(kind, type):
        is_made = issubclass(owner, jt.Module) and "<locals>" in owner.__qualname__
        if is_made or not _is_library(owner.__module__):
            yield class_setter(owner), list(vars(owner).items())
    elif (
        issubclass(kind, jt.Module)
        or kind.__name__ == "SimpleNamespace"
        or not _is_library(kind.__module__)
    ):
        with contextlib.suppress(AttributeError):
            members = object.__getattribute__(owner, "__dict__")
            yield members.__setitem__, list(members.items())


def _of_function(function: FunctionType) -> Iterator[Namespace]:
    defaults = [(name, getattr(function, name)) for name in ("__defaults__", "__kwdefaults__")]
    yield functools.partial(setattr, function), defaults
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not filled yet
            yield functools.partial(setattr, cell), [("cell_contents", cell.cell_contents)]
    if _is_library(function.__globals__.get("__name__")):
        return
    names, spaces = _names(function.__code__), [function.__globals__]
    for space in spaces:  # and the modules whose attributes it may name
        members = [(name, space[name]) for name in names if name in space]
        yield space.__setitem__, members
        modules = [value for _, value in members if isinstance(value, ModuleType)]
        modules += [sys.modules[name] for name in names if name in sys.modules]
        for module in modules:
            is_package = hasattr(module, "__path__") and module.__name__ not in _LIBRARIES
            if (is_package or not _is_library(module.__name__)) and all(
                vars(module) is not own for own in spaces
            ):
                spaces.append(vars(module))


@functools.lru_cache(4096)
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)
