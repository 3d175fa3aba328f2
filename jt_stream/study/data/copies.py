"""Finds the rows of a table whose files are copies of each other."""

from __future__ import annotations

from collections.abc import Sequence

from .fingerprints import fingerprint, quick_fingerprint
from .labels import Item
from .table import Problems


def report_copies(items: Sequence[Item], problems: Problems) -> None:
    """Test items count too. Only files whose samples agree are read whole."""
    alike: dict[tuple[str, ...], list[Item]] = {}
    for item in items:
        with problems.noting(item.row):
            alike.setdefault(tuple(map(quick_fingerprint, item.image_files)), []).append(item)
    first: dict[tuple[str, ...], Item] = {}
    for item in (item for group in alike.values() if len(group) > 1 for item in group):
        other = first.setdefault(tuple(map(fingerprint, item.image_files)), item)
        if not other.path.samefile(item.path):  # which is reported as a repeat
            problems.add(
                item.row, f"has {item.name}, a copy of {other.name} in row {other.row}; keep one"
            )
