"""Loads the user's own model from FILE.py:NAME."""

from __future__ import annotations

import importlib.machinery
import sys
import traceback
import types
import weakref
from pathlib import Path
from typing import Any

import jittor as jt

from ..ops.foreign import is_pytorch_module

_claimed = weakref.WeakSet[jt.Module]()


def from_file(spec: str) -> jt.Module:
    """Run FILE and return its model. NAME is a module, or a class or function that builds one."""
    if "torch" not in sys.modules and not is_pytorch_module(module := build_from_file(spec)):
        return module
    from ..torch.backbones import as_backbone, seeded

    with seeded():  # which takes a second run of a file that was the first to import PyTorch
        module = build_from_file(spec)
    return as_backbone(module) if is_pytorch_module(module) else module


def build_from_file(spec: str) -> Any:
    """Run FILE and return its module as it is, in either framework."""
    file, _, name = spec.rpartition(":")
    folder, loaded = Path(file).resolve().parent, set(sys.modules)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))  # as `python FILE` would
    loader = importlib.machinery.SourceFileLoader("own_model", file)
    code = loader.source_to_code(loader.get_data(file), file)  # never a stale .pyc
    source = sys.modules[loader.name] = types.ModuleType(loader.name)
    source.__file__ = file
    try:
        exec(code, vars(source))
        found = getattr(source, name, None)
        module = found() if callable(found) and not _is_module(found) else found
    except Exception as error:
        lines = traceback.format_exception(type(error), error, error.__traceback__.tb_next)  # type: ignore[union-attr]
        raise ValueError(
            f"{spec} fails to build, with no arguments:\n{''.join(lines).rstrip()}"
        ) from error
    if not _is_module(module):
        raise ValueError(
            f"{file} has no {name} that is a jt.Module or a torch.nn.Module, or a class or "
            "function that gives one when called with no arguments"
        )
    _forget_neighbours(folder, loaded)
    return module


def _is_module(value: object) -> bool:
    return isinstance(value, jt.Module) or is_pytorch_module(value)


def _forget_neighbours(folder: Path, loaded: set[str]) -> None:
    """Unload the modules imported from FILE's folder, so that each fold gets new layers."""
    for name in set(sys.modules) - loaded:
        top = name.partition(".")[0]
        is_beside = (folder / f"{top}.py").is_file() or (folder / top).is_dir()
        source = Path(vars(sys.modules[name]).get("__file__") or "/")
        if is_beside and top not in loaded and source.resolve().is_relative_to(folder):
            del sys.modules[name]


def claim(module: jt.Module, spec: str) -> None:
    """Refuse a model that shares layers with an earlier one, since each would change the other."""
    layers = [layer for layer in module.modules() if layer.parameters()]
    if any(layer in _claimed for layer in layers):
        raise ValueError(
            f"{spec} gives layers that another model already has, so folds would share weights. "
            "Build them anew in a class or function."
        )
    _claimed.update(layers)
