"""The user's own model, from FILE.py:NAME."""

from __future__ import annotations

import importlib.machinery
import sys
import traceback
import types
from pathlib import Path

import jittor as jt


def from_file(spec: str) -> jt.Module:
    """Runs the file. NAME is a module, or a class or function that gives one."""
    file, _, name = spec.rpartition(":")
    if (folder := str(Path(file).resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)  # as `python FILE` would
    loader = importlib.machinery.SourceFileLoader("own_model", file)
    code = loader.source_to_code(loader.get_data(file), file)  # never a stale .pyc
    source = sys.modules[loader.name] = types.ModuleType(loader.name)
    source.__file__ = file
    try:
        exec(code, vars(source))
        found = getattr(source, name, None)
        module = found() if callable(found) and not isinstance(found, jt.Module) else found
    except Exception as error:
        lines = traceback.format_exception(type(error), error, error.__traceback__.tb_next)  # type: ignore[union-attr]
        raise ValueError(
            f"{spec} fails to build, with no arguments:\n{''.join(lines).rstrip()}"
        ) from error
    if not isinstance(module, jt.Module):
        raise ValueError(
            f"{file} has no {name} that is a jt.Module, or a class or function that gives one when "
            "called with no arguments"
        )
    return module
