"""Chooses parts of one scene by its labels: the strips of a split, and random crops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...images.opened import Extent
from .splits import FOLDS, HELD_OUT, Splitting


def strips(
    size: Sequence[int], labelled: NDArray[Any], splitting: Splitting
) -> list[tuple[Extent, str]]:
    """Cut the longest axis into strips by shares of `labelled` pixels, each with its split."""
    axis, (number, count) = int(np.argmax(size)), splitting.fold or (1, FOLDS)
    along = np.moveaxis(labelled, axis, 0).reshape(labelled.shape[axis], -1).sum(1)
    before = np.append(0, (along + 1e-9).cumsum())
    start, stop = (number - 1) / count, number / count
    parts = [(start, stop, "validation"), (0, start, "train"), (stop, 1, "train")]
    if splitting.holds_out:  # the far end of the larger side validates
        inner = (1 - 1 / count) / FOLDS
        first, last = (inner, 1.0) if start > 1 - stop else (0.0, 1 - inner)
        parts = [(start, stop, HELD_OUT), (first, start, "train"), (stop, last, "train")]
        parts.append((0, first, "validation") if first else (last, 1, "validation"))

    def window(*shares: float) -> Extent:
        places = np.linspace(0, size[axis], len(before))
        low, high = map(round, np.interp(np.multiply(shares, before[-1]), before, places))
        corner, extent = [0] * len(size), list(size)
        corner[axis], extent[axis] = low, high - low
        return tuple(corner), tuple(extent)

    return [(window(low, high), split) for low, high, split in parts if high > low]


def random_crop(
    window: Extent,
    side: int | Sequence[int],
    classes: Sequence[NDArray[Any]],
    by_class: float,
    seed: Sequence[int],
) -> Extent:
    """Return a crop inside a window that covers one of the places listed for the `classes`.

    For a share `by_class` of the crops the class is drawn first, so that rare ones are seen.
    """
    rng = np.random.default_rng([*seed, 0, 1])  # apart from the augmentation's numbers
    corner, extent = np.array(window)
    inside = (
        places[((places >= corner) & (places < corner + extent)).all(1)] for places in classes
    )
    present = [places for places in inside if len(places)] or [corner + rng.integers(extent)[None]]
    places = present[rng.integers(len(present))] if rng.random() < by_class else np.vstack(present)
    sides = np.minimum(extent, side)
    start = (rng.choice(places) - rng.integers(sides)).clip(corner, corner + extent - sides)
    return tuple(start.tolist()), tuple(sides.tolist())
