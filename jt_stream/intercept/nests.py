"""Nests: lists, tuples and dicts of any depth, as models take and return them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any


def substitute(nest: Any, change: Callable[[Any], Any]) -> Any:
    """Return a nest of the same structure with `change` applied to each leaf."""
    if type(nest) in (list, tuple):
        return type(nest)(substitute(item, change) for item in nest)
    if isinstance(nest, tuple) and hasattr(nest, "_make"):
        return nest._make(substitute(item, change) for item in nest)
    if type(nest) in (dict, OrderedDict):
        return type(nest)((key, substitute(item, change)) for key, item in nest.items())
    return change(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    substitute(nest, found.append)
    return found
