"""Cuts an image into one block for each rank, with equal areas of what is kept. No Jittor."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .axis_maps import Region, Span

#: Rows and columns, each from and to a share of the side.
Block = tuple[tuple[float, float], ...]
#: The mask is looked at in this many places along a side.
SAMPLES = 1024


def share_out(kept: NDArray[np.bool_] | None, size: tuple[int, int], ranks: int) -> list[Block]:
    """Each block is halved across its longer side, which keeps the halos short."""
    kept = np.ones((1, 1), bool) if kept is None else kept
    weights = kept[:: len(kept) // SAMPLES + 1, :: kept.shape[1] // SAMPLES + 1] + 1e-9

    def cut(block: Block, count: int) -> list[Block]:
        if count == 1:
            return [block]
        lengths = [(stop - start) * side for (start, stop), side in zip(block, size, strict=True)]
        axis, few = int(lengths[1] > lengths[0]), count // 2
        edges = [
            np.linspace(0, 1, n + 1).clip(*span)
            for n, span in zip(weights.shape, block, strict=True)
        ]
        inside: Any = weights * np.outer(*map(np.diff, edges))
        before = np.append(0, inside.sum(1 - axis).cumsum())
        middle = float(np.interp(before[-1] * few / count, before, edges[axis]))
        first, second = list(block), list(block)
        first[axis], second[axis] = (block[axis][0], middle), (middle, block[axis][1])
        return cut(tuple(first), few) + cut(tuple(second), count - few)

    return cut(((0.0, 1.0), (0.0, 1.0)), ranks)


def region_of(block: Block, size: tuple[int, int]) -> Region:
    """In a map of this size. Those of all ranks partition it."""
    return Region(
        *(Span(round(a * n), round(b * n)) for (a, b), n in zip(block, size, strict=True))
    )
