"""What opened images and volumes have in common."""

from __future__ import annotations

from .base import Image
from .volumes.base import Array, Volume

Opened = Image | Volume


def is_labels(opened: Opened) -> bool:
    return opened._is_labels


def cache_bytes(opened: Opened) -> int:
    """The most that its reader may come to hold of decoded pixels."""
    return opened._cache_bytes


def read_middle(opened: Opened, side: int) -> Array:
    """At most this much along each axis."""
    size = [min(n, side) for n in opened.shape[1:]]
    return opened.read(
        *((n - own) // 2 for n, own in zip(opened.shape[1:], size, strict=True)), *size
    )
