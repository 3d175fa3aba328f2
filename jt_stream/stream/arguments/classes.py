"""Checks, before any work, that a target's values are the classes that its loss expects."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ..plan.regions import Region
from ..storage.source import Source

#: By custom, these mark pixels to leave out.
IGNORED = {255, 65535, -1, -100}
#: The most values that are told apart, and that a message lists.
MOST_VALUES, LISTED = 1024, 12


def check_classes(
    target: Source,
    tile: Sequence[int],
    count: int,
    ignore_index: int | None,
    divides: bool,
    seen: set[float],
) -> None:
    """A loss that `divides` by the pixels that count needs one. `seen` gathers the classes of a
    Stream's targets, as one image need not show them all."""
    classes = set(range(count)) - {ignore_index}
    found = _values(target, tile, classes)
    strays = found - classes - {ignore_index, target.nodata}
    held = (
        f"{target.description} holds {_listed(found)}, and the {count} classes are 0 to {count - 1}"
    )
    if not found & classes and (divides or strays - IGNORED):
        raise ValueError(f"{held}, so no pixel counts in the loss. Number the classes from 0.")
    seen |= found & classes
    # Beside the background alone, a mark for "leave out" may well be a mask's foreground.
    doubtful = strays if seen == {0} and ignore_index is None else strays - IGNORED
    if classes - seen and doubtful:
        raise ValueError(
            f"{held}. So {_listed(classes - found)} never occurs, and {_listed(doubtful)} would be "
            "left out of the loss. Number the classes from 0, or confirm this with ignore_index."
        )


def _values(target: Source, tile: Sequence[int], classes: set[int]) -> set[float]:
    """Those at the positions that the mask keeps. It stops once it has seen every class."""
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


def _listed(values: Collection[float]) -> str:
    names = [f"{value:g}" for value in sorted(values)]
    if len(names) > LISTED:
        names[LISTED - 2 : -1] = ["..."]
    return ", ".join(names) or "no number"
