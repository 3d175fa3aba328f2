"""Runs an unmodified module on a Symbol, to learn what it does to an image of one shape."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jittor as jt

from . import rules  # noqa: F401  (importing them registers them)
from .errors import UnstreamableError
from .symbol import EFFECTS, REFUSALS, RULES, UNKNOWN_MEND, Refusal, Value, is_symbol, leaves

_PATCHING = threading.RLock()
_PLAIN = (jt.Var, str, int, float, type(None))


class Trace(NamedTuple):
    """From these, every value that matters can be reached."""

    #: What was returned: a nest of Symbols and of things that do not come from the image.
    result: Any
    effects: list[Value]


def trace(module: jt.Module, run: Callable[[], Any], loss: Any = None) -> Trace:
    """`run` calls the module on a Symbol, and perhaps `loss` after it."""
    refusals: list[Refusal] = []
    effects: list[Value] = []
    tokens = REFUSALS.set(refusals), EFFECTS.set(effects)
    try:
        with _PATCHING, _rules_installed(module, loss):
            result = run()
        if refusals:  # the module caught it, and may have gone another way than on a real image
            raise refusals[0]
        _check_result(result)
    except Exception as error:
        message = f"Cannot stream {_culprit(module, error)}: {_reason(error)}"
        _forget_locals(error)
        raise UnstreamableError(message) from error
    finally:
        REFUSALS.reset(tokens[0])
        EFFECTS.reset(tokens[1])
        _forget_symbols(module)
    return Trace(result, effects)


def _forget_symbols(module: jt.Module) -> None:
    """Jittor would take one that a layer kept for a parameter."""
    for layer in module.modules():
        for name in [name for name, value in vars(layer).items() if is_symbol(value)]:
            setattr(layer, name, None)
            warnings.warn(
                f"{type(layer).__name__}.{name} is set to None: what a streamed layer keeps of the "
                "image has no values. Return it from the module to get them.",
                stacklevel=2,
            )


def _check_result(result: Any) -> None:
    parts = leaves(result)
    for part in parts:
        if is_symbol(part) and not part.value.is_summary:
            part.value.spatial  # noqa: B018  (this refuses merged rows and columns)
        elif not isinstance(part, _PLAIN):
            raise Refusal(
                f"returns a {type(part).__name__}. Return Vars, alone or in tuples, lists and "
                "dicts."
            )
    if not any(map(is_symbol, parts)):
        raise Refusal("returns nothing that is computed from the image.")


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


def _owners(module: jt.Module, loss: Any) -> Iterator[Any]:
    """Every class, Python module and layer through which the module might reach a function."""
    loss = loss.func if isinstance(loss, functools.partial) else loss
    layers = module.modules() + (loss.modules() if isinstance(loss, jt.Module) else [])
    classes = {cls for layer in layers for cls in type(layer).__mro__} | {jt.Var, jt.Function}
    classes |= {value for value in vars(jt.nn).values() if isinstance(value, type)}
    homes = {cls.__module__ for cls in classes} | {getattr(loss, "__module__", "")}
    for layer in layers:
        homes |= {getattr(v, "__module__", "") for v in _members(layer).values() if callable(v)}
    for name, python_module in list(sys.modules.items()):
        if name in homes or name.partition(".")[0] in ("jittor", "jt_stream"):
            yield python_module
    yield from (jt.ops, jt.core, *classes, *layers)


def _members(owner: Any) -> dict[str, Any]:
    return owner.layers if isinstance(owner, jt.nn.Sequential) else getattr(owner, "__dict__", {})


@contextlib.contextmanager
def _rules_installed(module: jt.Module, loss: Any) -> Iterator[None]:
    """Put each rule in the place of its function, under whatever name it is held."""
    with contextlib.ExitStack() as undo:
        for owner in _owners(module, loss):
            members = _members(owner)
            put = (
                functools.partial(setattr, owner)
                if isinstance(owner, type)
                else members.__setitem__
            )
            for name, function in list(members.items()):
                if id(function) in RULES:
                    undo.callback(put, name, function)
                    put(name, RULES[id(function)])
        yield
