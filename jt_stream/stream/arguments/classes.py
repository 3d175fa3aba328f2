"""Checks, before any work, that a target's values are the classes that its loss expects."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ...text import listed
from ..plan.regions import Region
from ..storage.source import Source
from ..trace.recording import ClassUse

#: By custom, these mark pixels to leave out.
IGNORED = {255, 65535, -1, -100}
#: The most distinct values that are collected.
MOST_VALUES = 1024


def check_classes(target: Source, tile: Sequence[int], use: ClassUse, seen: set[float]) -> None:
    """Raise if the target's values do not fit the classes of the loss that makes this `use` of it.

    `seen` gathers the classes of all of a Stream's targets, as one image need not show them all.
    """
    count, ignore_index, divides, _ = use
    classes = set(range(count)) - {ignore_index}
    found = _values(target, tile, classes)
    strays = found - classes - {ignore_index, target.nodata}
    held = f"{target.description} holds {_numbers(found)}"
    held += f", and the {count} classes are 0 to {count - 1}"
    if not found & classes and (divides or strays - IGNORED):
        raise ValueError(f"{held}, so no pixel counts in the loss. Number the classes from 0.")
    seen |= found & classes
    # Beside the background alone, a mark for "leave out" may well be a mask's foreground.
    doubtful = strays if seen == {0} and ignore_index is None else strays - IGNORED
    if classes - seen and doubtful:
        raise ValueError(
            f"{held}. So {_numbers(classes - found)} never occurs, and {_numbers(doubtful)} would "
            "be left out of the loss. Number the classes from 0, or confirm this with ignore_index."
        )


def _values(target: Source, tile: Sequence[int], classes: set[int]) -> set[float]:
    """Return the distinct label values inside the mask, stopping once every class has been seen."""
    found: set[float] = set()
    size = target.shape[2:]
    for corner in np.ndindex(*(-(-n // side) for n, side in zip(size, tile, strict=True))):
        spans = zip(corner, tile, size, strict=True)
        region = Region.of([(i * side, min((i + 1) * side, n)) for i, side, n in spans])
        kept = target.mask.kept(size, region) if target.mask else True
        if kept is False:
            continue
        values = target.stored(region)
        values = values if kept is True else values[..., kept]
        if values.dtype in (np.uint8, np.uint16, bool):
            distinct = np.flatnonzero(np.bincount(values.ravel()))
        else:
            distinct = np.unique(values[values == values])
        found.update(distinct.tolist() if len(found) < MOST_VALUES else classes & set(distinct))
        if classes <= found:
            break
    return found


def _numbers(values: Collection[float]) -> str:
    return listed(f"{value:g}" for value in sorted(values)) or "no number"
