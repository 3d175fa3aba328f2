"""What a segmentation's counted labels show: the classes in a part of an item, and stray values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...text import listed
from .label_files import ValueCount, class_key
from .labels import Item
from .legend import LEFT_OUT, Legend
from .statistics import Infos, ItemInfo
from .table import Problems

#: A file with more thin values than this is refused, even if it has little else.
MOST_THIN = 8


def class_pixels(legend: Legend, item: Item, info: ItemInfo) -> NDArray[np.float64]:
    """Return each class's pixels in each cell of the counting grid, within the item's window."""
    value_counts = info.class_counts or ()
    counts = np.zeros((len(legend.names), *(value_counts[0].cells.shape if value_counts else ())))
    for count in value_counts:
        if (number := legend.number(count)) not in (None, LEFT_OUT):
            counts[number] += count.cells
    if item.window and value_counts:
        axes = zip(info.shape[1:], counts.shape[1:], *item.window, strict=True)
        shares = [
            np.diff(np.linspace(0, n, cells + 1).clip(start, start + extent)) * cells / n
            for n, cells, start, extent in axes
        ]
        counts *= functools.reduce(np.multiply.outer, shares)
    return counts


def with_classes(legend: Legend, item: Item, info: ItemInfo | None) -> Item:
    """Return the item with a target of 1 for each class that it has, and 0 for the others."""
    if info is None:
        return item
    return item._replace(target=tuple(float(c.any()) for c in class_pixels(legend, item, info)))


def report_strays(
    items: Sequence[Item], infos: Infos, ignore: Sequence[str], problems: Problems
) -> None:
    """Report blurred label files. A sliver of a value that fills areas elsewhere is no stray."""
    ignored, counted = set(map(class_key, ignore)), {}
    for row, info in infos.items():
        counts = (c for c in info.class_counts or () if not (c.is_nodata or c.is_drawn))
        counted[row] = [count for count in counts if class_key(count.name) not in ignored]
    solid = {count.name for counts in counted.values() for count in counts if count.is_solid}
    for item in items:
        if item.label_file and item.row in counted:
            with problems.noting(item.row):
                doubtful = [c for c in counted[item.row] if c.is_solid or c.name not in solid]
                _require_no_strays(item.label_file, doubtful)


def _require_no_strays(path: Path, value_counts: Sequence[ValueCount]) -> None:
    """Refuse the thin lines of in-between values that resizing and JPEG leave among classes."""
    total = sum(count.cells.sum() for count in value_counts)
    thin = [count for count in value_counts if not count.is_solid]
    solid = [count.name for count in value_counts if count.is_solid]
    order = [count.name for count in value_counts]
    between = order[order.index(solid[0]) : order.index(solid[-1])] if solid else []
    are_few = 2 * sum(count.cells.sum() for count in thin) <= total
    is_blurred = len(thin) > 2 or any(count.name in between for count in thin)
    if not (is_blurred and are_few) and len(thin) <= MOST_THIN:
        return
    raise ValueError(
        f"{path} has stray values ({listed(count.name for count in thin)}) that occur only in thin "
        "lines or specks, as after resizing with a filter or saving as JPEG. Save it without loss "
        "and resize it by the nearest pixel, or name all its classes with --classes, to leave the "
        "other values out"
    )
