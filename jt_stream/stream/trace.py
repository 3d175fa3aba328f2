"""Runs an unmodified module on a Symbol, to learn what it does to an image of one shape."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jittor as jt

from . import rules_layers, rules_primitives  # noqa: F401  (importing them registers the rules)
from .errors import UnstreamableError
from .record import involves_image
from .symbol import REFUSALS, RULES, UNKNOWN_MEND, Refusal, Symbol, Value, is_symbol

_PATCHING = threading.RLock()


def trace(module: jt.Module, image: Value) -> Value:
    """The module's output, from which every map that it needs can be reached."""
    refusals: list[Refusal] = []
    token = REFUSALS.set(refusals)
    try:
        with _PATCHING, _rules_installed(module):
            result = module(Symbol(image))
        if refusals:  # the module caught it, and may have gone another way than on a real image
            raise refusals[0]
    except Exception as error:
        message = f"Cannot stream {_culprit(module, error)}: {_reason(error)}"
        _forget_locals(error)
        raise UnstreamableError(message) from error
    finally:
        REFUSALS.reset(token)
    if not is_symbol(result) or not result.value.dtype.startswith("float"):
        found = f"a {result.dtype} map" if is_symbol(result) else f"a {type(result).__name__}"
        raise UnstreamableError(
            f"Cannot stream {type(module).__name__}: it returns {found}, and must return one float "
            "map computed from the image. Wrap it in a module that picks or joins its results."
        )
    output: Value = result.value
    return output


def _forget_locals(error: Exception) -> None:
    """The frames may hold lazy Vars as large as the image, which a later sync would compute."""
    traceback.clear_frames(error.__traceback__)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        frame.f_locals  # noqa: B018  (reading it refreshes the copy that the last read left)


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return f"it {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    reason = str(error).partition("Failed reason")[2]
    if "Wrong inputs arguments" in str(error) and (not reason or "is_type<" in reason):
        return f"`{frame.line}` uses an operation that has no streaming rule. {UNKNOWN_MEND}"
    return f"{type(error).__name__}: {str(error) or frame.line}"


def _culprit(module: jt.Module, error: Exception) -> str:
    """The innermost layer that was running."""
    paths = {id(layer): path for path, layer in reversed(module.named_modules())}
    name = type(module).__name__
    for frame, _ in traceback.walk_tb(error.__traceback__):
        layer = frame.f_locals.get("self")
        path = paths.get(id(layer))
        if path and not path.rpartition(".")[2].startswith("_"):
            name = f"layer '{path}' ({type(layer).__name__})"
    return name


def _owners(module: jt.Module) -> Iterator[Any]:
    """Every class, Python module and layer through which the module might reach a function."""
    layers = module.modules()
    classes = {cls for layer in layers for cls in type(layer).__mro__} | {jt.Var, jt.Function}
    classes |= {value for value in vars(jt.nn).values() if isinstance(value, type)}
    homes = {cls.__module__ for cls in classes}
    for layer in layers:
        homes |= {getattr(v, "__module__", "") for v in _members(layer).values() if callable(v)}
    for name, python_module in list(sys.modules.items()):
        if name in homes or name.partition(".")[0] in ("jittor", "jt_stream"):
            yield python_module
    yield from (jt.ops, jt.core, *classes, *layers)


def _members(owner: Any) -> dict[str, Any]:
    return owner.layers if isinstance(owner, jt.nn.Sequential) else getattr(owner, "__dict__", {})


@contextlib.contextmanager
def _rules_installed(module: jt.Module) -> Iterator[None]:
    """Put a detour in place of each function that has a rule, under whatever name it is held."""
    with contextlib.ExitStack() as undo:
        for owner in _owners(module):
            members = _members(owner)
            put = (
                functools.partial(setattr, owner)
                if isinstance(owner, type)
                else members.__setitem__
            )
            for name, function in list(members.items()):
                if id(function) in RULES:
                    undo.callback(put, name, function)
                    put(name, _detour(function))
        yield


def _detour(function: Callable[..., Any]) -> Callable[..., Any]:
    def detour(*args: Any, **kwargs: Any) -> Any:
        target = RULES[id(function)] if involves_image(args, kwargs) else function
        return target(*args, **kwargs)

    return detour
