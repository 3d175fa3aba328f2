"""Chooses the shape of a signal's or a volume's tile, from the side of an equivalent square."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ir.graph import Graph
from .grid import cut_axis, seam_part
from .stages import stages_of

SIDES = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
#: Kernels work along rows, so a tile has at least this width, or the volume's.
LEAST_WIDTH = 32
#: Sides that would make more tiles than this along one axis are not tried.
MOST_TILES = 128


class _Cut(NamedTuple):
    #: The most pixels of the image in a cell, and the number of tiles.
    length: int
    count: int  # type: ignore[assignment]
    #: `Axis.lengths`, summed over the tiles.
    totals: NDArray[np.float64]


@functools.lru_cache(8)
def _shapes(graph: Graph) -> list[tuple[tuple[float, int], int, tuple[int, ...]]]:
    """Return ((seam bytes, number of tiles), positions, shape) for each candidate 3-D tile."""
    stages, cuts = stages_of(graph), []
    for axis, size in enumerate(stages[0].size):
        least = max(size / MOST_TILES, LEAST_WIDTH * (axis == 2))
        own = []
        for side in [*(side for side in SIDES if least <= side < size), size]:
            found = cut_axis(stages, axis, side)
            totals = found.lengths().sum(-1, float)
            own.append(_Cut(min(max(side, found.step), size), found.cells.shape[1], totals))
        cuts.append(own)
    weights = np.array([stage.pixel_bytes for stage in stages], float)

    def seams(chosen: tuple[_Cut, ...]) -> float:
        parts = ([own.totals[seam_part(k, a)] for k, own in enumerate(chosen)] for a in range(3))
        return sum(float(weights @ math.prod(own)) for own in parts)

    candidates = []
    for chosen in itertools.product(*cuts):
        shape, counts, _ = zip(*chosen, strict=True)
        candidates.append(((seams(chosen), math.prod(counts)), math.prod(shape), shape))
    return candidates


def tile_like(graph: Graph, side: int) -> tuple[int, ...]:
    """Return a tile of at most `side ** 2` positions.

    For a volume it is the shape with the fewest seam bytes, or the smallest if none is that small.
    """
    if graph.spatial_ndim < 3:
        return (side, side) if graph.spatial_ndim == 2 else (1, side * side)
    shapes = _shapes(graph)
    most = max(side * side, min(positions for _, positions, _ in shapes))
    return min((cost, tile) for cost, positions, tile in shapes if positions <= most)[1]
