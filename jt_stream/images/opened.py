"""What opened images and volumes have in common."""

from __future__ import annotations

from .base import Image
from .volumes.base import Volume

Opened = Image | Volume


def is_labels(opened: Opened) -> bool:
    return opened._is_labels


def cache_bytes(opened: Opened) -> int:
    """The most that its reader may come to hold of decoded pixels."""
    return opened._cache_bytes
