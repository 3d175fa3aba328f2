"""Divides an image among MPI ranks, into blocks that hold equal areas of the mask."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .regions import Region, Span

#: For each axis, a start and a stop as fractions of the side.
Block = tuple[tuple[float, float], ...]
#: The mask is sampled at about this many positions.
SAMPLES = 1024**2


def share_out(kept: NDArray[np.bool_] | None, size: Sequence[int], ranks: int) -> list[Block]:
    """Return one block per rank, by bisecting across the longest side to keep the halos short."""
    kept = np.ones([1] * len(size), bool) if kept is None else kept
    most = round(SAMPLES ** (1 / len(size)))
    weights = kept[tuple(slice(None, None, n // most + 1) for n in kept.shape)] + 1e-9

    def cut(block: Block, count: int) -> list[Block]:
        if count == 1:
            return [block]
        lengths = [(stop - start) * side for (start, stop), side in zip(block, size, strict=True)]
        axis, few = int(np.argmax(lengths)), count // 2
        edges = [
            np.linspace(0, 1, n + 1).clip(*span)
            for n, span in zip(weights.shape, block, strict=True)
        ]
        inside: Any = weights * functools.reduce(np.multiply.outer, map(np.diff, edges))
        profile = np.moveaxis(inside, axis, 0).reshape(inside.shape[axis], -1).sum(1)
        before = np.append(0, profile.cumsum())
        middle = float(np.interp(before[-1] * few / count, before, edges[axis]))
        first, second = list(block), list(block)
        first[axis], second[axis] = (block[axis][0], middle), (middle, block[axis][1])
        return cut(tuple(first), few) + cut(tuple(second), count - few)

    return cut(((0.0, 1.0),) * len(size), ranks)


def region_of(block: Block, size: Sequence[int]) -> Region:
    """Return a block's region of a map of this size. The regions of all ranks partition the map."""
    return Region(Span(round(a * n), round(b * n)) for (a, b), n in zip(block, size, strict=True))
