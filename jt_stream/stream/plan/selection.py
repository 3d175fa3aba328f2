"""The part of a grid's work that some positions of the ends need. No Jittor.

A mask, or a rank's share of the image, leaves each tile a *box* of each end's cell. The box needs a
rectangle of every map before it. A tile then computes, of each cell, the hull of what boxes need
there. Corners of that hull which no box needs may come from made-up values, and have no gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from .axis_maps import NOWHERE, Region, Span
from .grid import Grid, Layer, Tile, TooManyTiles

#: A rectangle for each tile, as (tiles down, tiles across, axis, start and stop).
Boxes = NDArray[np.int32]
#: It is the hull of nothing.
EMPTY = np.array([2**30, -(2**30)], np.int32)
#: Of tiles times maps, at 32 bytes each.
MAX_CELLS = 30_000_000


def _tidy(boxes: Boxes) -> Boxes:
    filled = (boxes[..., 0] < boxes[..., 1]).all(-1)
    return np.where(filled[..., None, None], boxes, EMPTY)


def _hull(a: Boxes, b: Boxes) -> Boxes:
    return np.stack([np.minimum(a[..., 0], b[..., 0]), np.maximum(a[..., 1], b[..., 1])], -1)


def _overlap(a: Boxes, b: Boxes) -> Boxes:
    return _tidy(np.stack([np.maximum(a[..., 0], b[..., 0]), np.minimum(a[..., 1], b[..., 1])], -1))


def _crossed(rows: Sequence[Span], columns: Sequence[Span]) -> Boxes:
    down, across = np.array(rows, np.int32)[:, None], np.array(columns, np.int32)[None]
    return np.stack(np.broadcast_arrays(down, across), 2)


def _needs(boxes: Boxes, layer: Layer, source: Layer) -> Boxes:
    result = np.empty_like(boxes)
    for axis in (0, 1):
        pairs = np.ascontiguousarray(boxes[:, :, axis]).view(np.int64).ravel()
        distinct, places = np.unique(pairs, return_inverse=True)
        spans = [
            layer.rules[axis].need(Span(start, max(start, stop)), source.size[axis])
            for start, stop in distinct.view(np.int32).reshape(-1, 2).tolist()
        ]
        result[:, :, axis] = np.array(spans)[places].reshape(*boxes.shape[:2], 2)
    return _tidy(result)


def _lag(wanted: Boxes, axis: int, held: Sequence[Span]) -> int:
    """How many tiles before its own a box reaches, at most."""
    first = np.searchsorted([span.stop for span in held], wanted[:, :, axis, 0], "right")
    return max(int((np.indices(first.shape)[axis] - first).max()), 0)


class Selection(Grid):
    """A grid whose cells have shrunk, and whose idle tiles are gone."""

    def __init__(self, grid: Grid, layers: Sequence[Layer], ends: Mapping[int, Boxes]) -> None:
        super().__init__(grid.rows, grid.columns)
        self._whole, nothing = grid, np.broadcast_to(EMPTY, next(iter(ends.values())).shape)
        #: By the tile that has the box, and by the tile that reads.
        wanted, read = dict(ends), dict[int, Boxes]()
        self._cells, self._held = [nothing] * len(layers), [nothing] * len(layers)
        for index, layer in reversed(list(enumerate(layers))):
            own = wanted.pop(index, nothing)
            cells, held = self._spread(index, own) if layer.inputs else (nothing, nothing)
            self._held[index] = _hull(held, read.pop(index, nothing))
            self._cells[index] = cells if layer.inputs else self._held[index]
            for source in layer.inputs:
                for found, boxes in ((wanted, own), (read, cells)):
                    needs = _needs(boxes, layer, layers[source])
                    found[source] = _hull(found.get(source, nothing), needs)
        busy = np.any([held[:, :, 0, 0] < held[:, :, 0, 1] for held in self._held], 0)
        self._tiles = [(i, j) for i, j in np.argwhere(busy).tolist()]

    def _spread(self, index: int, wanted: Boxes) -> list[Boxes]:
        """What each tile computes and holds of that which it and the tiles after it want."""
        rows, columns = self
        lags = [range(_lag(wanted, axis, side.held[index]) + 1) for axis, side in enumerate(self)]
        results = []
        for spans in ((rows.cells, columns.cells), (rows.held, columns.held)):
            whole = _crossed(spans[0][index], spans[1][index])
            found = np.broadcast_to(EMPTY, whole.shape).copy()
            for down, across in itertools.product(*lags):
                part = np.s_[: rows.count - down, : columns.count - across]
                found[part] = _hull(found[part], _overlap(wanted[down:, across:], whole[part]))
            results.append(found)
        return results

    def tiles(self) -> list[Tile]:
        return self._tiles

    def cell(self, index: int, tile: Tile) -> Region:
        return _region(self._cells[index][tile])

    def held(self, index: int, tile: Tile) -> Region:
        return _region(self._held[index][tile])

    def seams_into(self, index: int, tile: Tile) -> list[tuple[Tile, Region]]:
        return self._shrunk(index, tile, self._whole.seams_into(index, tile))

    def seams_from(self, index: int, tile: Tile) -> list[tuple[Tile, Region]]:
        return self._shrunk(index, tile, self._whole.seams_from(index, tile))

    def _shrunk(
        self, index: int, tile: Tile, seams: Sequence[tuple[Tile, Region]]
    ) -> list[tuple[Tile, Region]]:
        own = self.held(index, tile)
        parts = (
            (other, seam.overlap(own).overlap(self.held(index, other))) for other, seam in seams
        )
        return [(other, part) for other, part in parts if part.area]

    def has_gaps(self, index: int, tile: Tile) -> bool:
        filled = self.cell(index, tile), *(seam for _, seam in self.seams_into(index, tile))
        return sum(part.area for part in filled) < self.held(index, tile).area


def _region(box: Boxes) -> Region:
    (top, bottom), (left, right) = box.tolist()
    return Region(Span(top, bottom), Span(left, right)) if top < bottom else NOWHERE


def boxes_of(
    grid: Grid, layers: Sequence[Layer], end: int, box: Callable[[Region], Region]
) -> Boxes:
    """`box(cell)` for each cell of an end."""
    tiles = grid.tiles()
    if len(tiles) * len(layers) > MAX_CELLS:
        raise TooManyTiles(
            f"{len(tiles):,} tiles are too many to mask or share. Use a larger tile."
        )
    found = np.array([box(grid.cell(end, tile)) for tile in tiles], np.int32)
    return _tidy(found.reshape(grid.rows.count, grid.columns.count, 2, 2))
