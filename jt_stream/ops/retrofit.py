"""Changes how existing layers behave without touching their parameters or their owners."""

from __future__ import annotations

import functools
from typing import Any

import jittor as jt


def retrofit(model: jt.Module, replacement: type) -> None:
    """Give `replacement`'s behaviour to every layer of the stock class that it derives from."""
    if not isinstance(model, jt.Module):
        raise TypeError(f"expected a jt.Module, not {type(model).__name__}")
    stock = replacement.__bases__[0]
    for layer in model.modules():
        if isinstance(layer, stock) and not isinstance(layer, replacement):
            own: type = type(layer)
            layer.__class__ = replacement if own is stock else _blend(own, replacement)


@functools.cache
def _blend(own: type, replacement: type) -> type:
    """A user's subclass with `replacement` between it and the stock class."""

    def reduce(layer: Any) -> tuple[Any, ...]:  # a class made here has no name to be found by
        return _blank, (own, replacement), vars(layer)

    return type(own.__name__, (own, replacement), {"__reduce__": reduce})


def _blank(own: type, replacement: type) -> Any:
    return object.__new__(_blend(own, replacement))
