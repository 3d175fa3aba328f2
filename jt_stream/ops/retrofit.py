"""Changes how existing layers behave without touching their parameters or their owners."""

from __future__ import annotations

import functools
from typing import Any

import jittor as jt


def retrofit(model: jt.Module, replacement: type) -> None:
    """Change every layer of `replacement`'s stock base class, in place, to use `replacement`."""
    if not isinstance(model, jt.Module):
        raise TypeError(f"expected a jt.Module, not {type(model).__name__}")
    stock = replacement.__bases__[0]
    for layer in model.modules():
        if isinstance(layer, stock) and not isinstance(layer, replacement):
            own: type = type(layer)
            layer.__class__ = replacement if own is stock else _combined_class(own, replacement)


@functools.cache
def _combined_class(own: type, replacement: type) -> type:
    """Return a user's subclass with `replacement` inserted between it and the stock class."""

    def reduce(layer: Any) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return _new_instance, (own, replacement), vars(layer)

    return type(own.__name__, (own, replacement), {"__reduce__": reduce})


def _new_instance(own: type, replacement: type) -> Any:
    return object.__new__(_combined_class(own, replacement))
