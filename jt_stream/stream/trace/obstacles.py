"""Words the message for what cannot be streamed: the layer, the cause and the user's line."""

from __future__ import annotations

import inspect
import itertools
import linecache
import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

import jittor as jt

from ...ops.foreign import Foreign
from .recording import UNKNOWN_REMEDY, Refusal, recording

#: Stack frames with their line numbers, the outermost first.
Frames = Sequence[tuple[FrameType, int]]

_PACKAGES = Path(jt.__file__).parent, Path(__file__).parents[2]
_LIBRARIES = tuple(f"{package}{os.sep}" for package in _PACKAGES)
_MODELS = tuple(f"{package / 'models'}{os.sep}" for package in _PACKAGES)
_TRACER = str(Path(__file__).with_name("tracer.py"))


def message(module: jt.Module, error: Exception, frames: Frames) -> str:
    return f"Cannot stream {_culprit(module, frames)}: {_reason(error)}{_location(frames)}"


def note_obstacle(refusal: Refusal) -> bool:
    """Keep a refusal's message if all refusals are being collected, and return whether they are."""
    state = recording()
    if state.obstacles is None or state.module is None:
        return False
    stack = traceback.walk_stack(inspect.currentframe())
    inside = itertools.takewhile(lambda item: item[0].f_code.co_filename != _TRACER, stack)
    state.obstacles.append(message(state.module, refusal, list(inside)[::-1]))
    state.refusals.clear()
    return True


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return f"it {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    reason = str(error).partition("Failed reason")[2]
    if "Wrong inputs arguments" in str(error) and (not reason or "is_type<" in reason):
        return f"`{frame.line}` uses an operation that has no streaming rule. {UNKNOWN_REMEDY}"
    return f"{type(error).__name__}: {str(error) or frame.line}"


def _culprit(module: jt.Module, frames: Frames) -> str:
    """Name the innermost layer that was running."""
    named = module.named_modules()
    for path, host in module.named_modules():
        if isinstance(host, Foreign):
            named += [(f"{path}.{own}".strip("."), layer) for own, layer in host.foreign_layers()]
    paths = {id(layer): path for path, layer in reversed(named)}
    name = type(module.foreign_layers()[0][1] if isinstance(module, Foreign) else module).__name__
    for frame, _ in frames:
        layer = frame.f_locals.get("self")
        path = paths.get(id(layer))
        if path and not path.rpartition(".")[2].startswith("_"):
            name = f"layer '{path}' ({type(layer).__name__})"
    return name


def _location(frames: Frames) -> str:
    """Quote the innermost line that belongs to the model's code."""
    for frame, number in reversed(frames):
        file = frame.f_code.co_filename
        is_library = file.startswith(_LIBRARIES) and not file.startswith(_MODELS)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not is_library and package not in ("contextlib", "torch"):
            line = linecache.getline(file, number).strip()
            return f"\n  at {file}:{number}" + (f": {line}" if line else "")
    return ""
