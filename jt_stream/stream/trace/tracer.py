"""Runs an unmodified module on a Proxy, to learn what it does to an image of one shape."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jittor as jt

from ...intercept.patching import PATCHING, patched, sites
from ..errors import UnstreamableError
from . import rules  # noqa: F401  (importing them registers them)
from .proxy import (
    EFFECTS,
    MASKED,
    REFUSALS,
    RULES,
    UNKNOWN_MEND,
    Refusal,
    Value,
    is_proxy,
    leaves,
)

_PLAIN = (jt.Var, str, int, float, type(None))


class Trace(NamedTuple):
    """From these, every value that matters can be reached."""

    #: What was returned: a nest of proxies and of things that do not come from the image.
    result: Any
    effects: list[Value]


def trace(
    module: jt.Module, run: Callable[[], Any], loss: Any = None, masked: bool = False
) -> Trace:
    """`run` calls the module on a Proxy, and perhaps `loss` after it."""
    refusals: list[Refusal] = []
    effects: list[Value] = []
    tokens = REFUSALS.set(refusals), EFFECTS.set(effects), MASKED.set(masked)
    try:
        with PATCHING, patched(sites(module, RULES.keys(), loss), RULES):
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
        MASKED.reset(tokens[2])
        _forget_proxies(module)
    return Trace(result, effects)


def _forget_proxies(module: jt.Module) -> None:
    """Jittor would take one that a layer kept for a parameter."""
    for layer in module.modules():
        for name in [name for name, value in vars(layer).items() if is_proxy(value)]:
            setattr(layer, name, None)
            warnings.warn(
                f"{type(layer).__name__}.{name} is set to None: what a streamed layer keeps of the "
                "image has no values. Return it from the module to get them.",
                stacklevel=2,
            )


def _check_result(result: Any) -> None:
    parts = leaves(result)
    for part in parts:
        if is_proxy(part) and not part.value.is_summary:
            part.value.spatial  # noqa: B018  (this refuses merged rows and columns)
        elif not isinstance(part, _PLAIN):
            raise Refusal(
                f"returns a {type(part).__name__}. Return Vars, alone or in tuples, lists and "
                "dicts."
            )
    if not any(map(is_proxy, parts)):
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
