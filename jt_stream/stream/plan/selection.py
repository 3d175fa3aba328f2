"""`Selection`: the part of a grid's work that a mask, or one rank's share, needs.

A mask or a share leaves each tile a *box* of each reducer's cell. That box needs a region of every
map before it. Of each cell, a tile then computes the hull (bounding box) of what is needed there.
Corners of the hull that no box needs may be computed from filler values, and get no gradient.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .grid import Grid, TooManyTiles
from .regions import Boxes, Region, Span, Tile, is_filled, neighbour, overlap
from .stages import Stage

#: The span of an empty box, which leaves a hull as it is.
EMPTY = np.array([2**30, -(2**30)], np.int32)
#: The limit on tiles times stages, each of which takes 32 bytes.
MAX_CELLS = 30_000_000


def _normalised(boxes: Boxes) -> Boxes:
    return np.where(is_filled(boxes)[..., None, None], boxes, EMPTY)


def _hull(a: Boxes, b: Boxes) -> Boxes:
    return np.stack([np.minimum(a[..., 0], b[..., 0]), np.maximum(a[..., 1], b[..., 1])], -1)


def _outer_product(spans: Sequence[NDArray[Any]]) -> Boxes:
    """Return a box for each tile, from the tiles' spans along each axis."""
    places = np.indices([len(own) for own in spans])
    return np.stack([own[place] for own, place in zip(spans, places, strict=True)], -2)


def _needs(boxes: Boxes, stage: Stage, source: Stage) -> Boxes:
    result = np.empty_like(boxes)
    for axis, axis_map in enumerate(stage.axis_maps):
        pairs = np.ascontiguousarray(boxes[..., axis, :]).view(np.int64).ravel()
        distinct, places = np.unique(pairs, return_inverse=True)
        spans = [
            axis_map.need(Span(start, max(start, stop)), source.size[axis])
            for start, stop in distinct.view(np.int32).reshape(-1, 2).tolist()
        ]
        result[..., axis, :] = np.array(spans)[places].reshape(*boxes.shape[:-2], 2)
    return _normalised(result)


def _lag(wanted: Boxes, axis: int, held: NDArray[Any]) -> int:
    """Return the most tiles by which any wanted box reaches back from its own tile."""
    first = np.searchsorted(held[:, 1], wanted[..., axis, 0], "right")
    return max(int((np.indices(first.shape)[axis] - first).max()), 0)


class Selection(Grid):
    """A grid whose cells are shrunk to what is needed, and whose idle tiles are dropped.

    A tile may then hold more than its cell and its seams fill.
    """

    def __init__(
        self, grid: Grid, stages: Sequence[Stage], boxes: Mapping[int, Callable[[Region], Region]]
    ) -> None:
        """`boxes` has, for each reducer, a function from a cell to the part of it that counts."""
        super().__init__(grid.axes, grid.order)
        if (count := math.prod(self.counts)) * len(stages) > MAX_CELLS:
            raise TooManyTiles(f"{count:,} tiles are too many to mask or share. Use a larger tile.")
        shape = *self.counts, len(self.axes), 2
        # For each map: what each tile's boxes depend on, and what each tile's cells read.
        wanted: dict[int, Boxes] = {}
        read: dict[int, Boxes] = {}
        for index, box in boxes.items():
            tiles = np.ndindex(*self.counts)
            found = np.array([box(grid.cell(index, tile)) for tile in tiles], np.int32)
            wanted[index] = _normalised(found.reshape(shape))
        nothing = np.broadcast_to(EMPTY, shape)
        self._cells, self._held = (np.empty((len(stages), *shape), np.int32) for _ in range(2))
        for index, stage in reversed(list(enumerate(stages))):
            own = wanted.pop(index, nothing)
            cells, held = self._spread(index, own) if stage.inputs else (nothing, nothing)
            self._held[index] = _hull(held, read.pop(index, nothing))
            self._cells[index] = cells if stage.inputs else self._held[index]
            if stage.origin is not None:
                reloaded = self._within_hull(stage.origin, self._held[index])
                wanted[stage.origin] = _hull(wanted.get(stage.origin, nothing), reloaded)
            for source in stage.inputs:
                for needed, readers in ((wanted, own), (read, cells)):
                    needs = _needs(readers, stage, stages[source])
                    needed[source] = _hull(needed.get(source, nothing), needs)
        busy = np.any([is_filled(held) for held in self._held], 0)
        self._tiles = self._in_order(map(tuple, np.argwhere(busy).tolist()))

    def _within_hull(self, index: int, boxes: Boxes) -> Boxes:
        """Return the part of each tile's cell of a map that lies in the hull of all `boxes`."""
        flat = boxes.reshape(-1, *boxes.shape[-2:])
        around = np.stack([flat[..., 0].min(0), flat[..., 1].max(0)], -1)
        cells = _outer_product([axis.cells[index] for axis in self.axes]).astype(np.int32)
        return _normalised(overlap(cells, around))

    def _spread(self, index: int, wanted: Boxes) -> list[Boxes]:
        """Return each tile's cell and held region of a map, cut to what it or later tiles want."""
        lags = [range(_lag(wanted, k, axis.held[index]) + 1) for k, axis in enumerate(self.axes)]
        results = []
        for spans in zip(*((a.cells[index], a.held[index]) for a in self.axes), strict=True):
            whole = _outer_product(spans).astype(np.int32)
            found = np.broadcast_to(EMPTY, whole.shape).copy()
            for lag in itertools.product(*lags):
                own = tuple(slice(count - n) for count, n in zip(self.counts, lag, strict=True))
                later = tuple(slice(n, None) for n in lag)
                found[own] = _hull(found[own], _normalised(overlap(wanted[later], whole[own])))
            results.append(found)
        return results

    def tiles(self) -> list[Tile]:
        return self._tiles

    def cell_boxes(self, stages: Any, tile: Tile) -> Boxes:
        return self._cells[(stages, *tile)].astype(np.int64)

    def held_boxes(self, stages: Any, tile: Tile) -> Boxes:
        return self._held[(stages, *tile)].astype(np.int64)

    def seams(self, stages: Any, receiver: Tile, along: int) -> Boxes:
        seams = super().seams(stages, receiver, along)
        if 0 < receiver[along] < self.counts[along]:
            for tile in (receiver, neighbour(receiver, along, -1)):
                seams = overlap(seams, self.held_boxes(stages, tile))
        return seams
