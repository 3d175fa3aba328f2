"""Parts of one scene: the strip that validates, and random crops. Both follow its labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...images.opened import Window

#: The share of crops that lie on a class drawn at random, so that rare ones are seen.
BY_CLASS = 1 / 3


def strips(
    size: Sequence[int], labelled: NDArray[Any], fold: tuple[int, int]
) -> tuple[Window, list[Window]]:
    """Strip K of N across the longest axis, each with as many `labelled` pixels, and the rest."""
    axis, (number, count) = int(np.argmax(size)), fold
    along = np.moveaxis(labelled, axis, 0).reshape(labelled.shape[axis], -1).sum(1)
    before = np.append(0, (along + 1e-9).cumsum())
    cuts = np.interp(
        np.linspace(0, before[-1], count + 1), before, np.linspace(0, size[axis], len(before))
    )

    def window(start: int, stop: int) -> Window:
        corner, extent = [0] * len(size), list(size)
        corner[axis], extent[axis] = start, stop - start
        return tuple(corner), tuple(extent)

    start, stop = (round(cut) for cut in cuts[number - 1 : number + 1])
    rest = [window(a, b) for a, b in ((0, start), (stop, size[axis])) if b > a]
    return window(start, stop), rest


def random_crop(
    window: Window, side: int, classes: Sequence[NDArray[Any]], seed: Sequence[int]
) -> Window:
    """In a window, and over one of the labelled places that `classes` has for each."""
    rng = np.random.default_rng([*seed, 0, 1])  # apart from the augmentation's numbers
    corner, extent = np.array(window)
    inside = (own[((own >= corner) & (own < corner + extent)).all(1)] for own in classes)
    present = [own for own in inside if len(own)] or [corner + rng.integers(extent)[None]]
    places = present[rng.integers(len(present))] if rng.random() < BY_CLASS else np.vstack(present)
    sides = np.minimum(extent, side)
    start = (rng.choice(places) - rng.integers(sides)).clip(corner, corner + extent - sides)
    return tuple(start.tolist()), tuple(sides.tolist())
