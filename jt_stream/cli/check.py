"""`jt-stream check`."""

from __future__ import annotations

import importlib.machinery
import sys
import types
from collections.abc import Sequence
from pathlib import Path

import jittor as jt

from ..analysis.check import check
from ..models import create


def run(model: str, shapes: Sequence[Sequence[int]], tile: int | None, dtype: str) -> int:
    path, colon, name = model.rpartition(":")
    module = _from_file(Path(path), name) if colon else create(model, in_channels=shapes[0][1])
    return int(not check(module, *shapes, tile=tile, dtype=dtype))


def _from_file(path: Path, name: str) -> jt.Module:
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE` would
    loader = importlib.machinery.SourceFileLoader("checked_model", str(path))
    source = sys.modules[loader.name] = types.ModuleType(loader.name)
    source.__file__ = loader.path
    loader.exec_module(source)
    found = getattr(source, name, None)
    module = found() if callable(found) and not isinstance(found, jt.Module) else found
    if not isinstance(module, jt.Module):
        raise ValueError(
            f"{path} has no {name} that is a jt.Module, or a class or function that gives one when "
            "called with no arguments"
        )
    return module
