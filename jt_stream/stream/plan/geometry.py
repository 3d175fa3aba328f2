"""The regions of one tile, relative to the corner of what the tile holds of each map.

Tiles with equal geometry do the same work, wherever they lie, and so share one program.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .frames import Frames
from .grid import Grid
from .phases import Phase
from .regions import Boxes, Region, Tile, is_filled, neighbour
from .stages import Stage


class StageGeometry(NamedTuple):
    """One stage's regions in one tile. `held`, and every empty region, has its corner at 0."""

    held: Region
    cell: Region
    #: The region that the stage's buffer covers (see `frames.py`).
    frame: Region
    #: The region on which cuDNN is called, in the finer of its two maps, from the cell's corner.
    window: Region
    #: Along each axis, the seam from the tile before, and the seam to the tile after.
    received: tuple[Region, ...]
    sent: tuple[Region, ...]
    #: For each input, the offset from the cell's corner to the corner of the input's held region,
    #: in pixels of whichever map is finer.
    shifts: tuple[tuple[int, ...], ...]

    @property
    def has_gaps(self) -> bool:
        """Whether the tile holds more than its cell and its seams fill."""
        return sum(part.area for part in (self.cell, *self.received)) < self.held.area


class TileGeometry:
    """The geometry of a phase's stages in one tile. Equal keys mean equal geometry."""

    def __init__(self, phase: PhaseGeometry, boxes: Boxes, shifts: Boxes) -> None:
        self._phase, self._boxes, self._shifts = phase, boxes, shifts
        self.key = boxes.tobytes() + shifts.tobytes()

    @cached_property
    def stages(self) -> dict[int, StageGeometry]:
        ndim, shifts = self._shifts.shape[1], iter(self._shifts.tolist())
        found = {}
        for (index, inputs), boxes in zip(self._phase.reads, self._boxes.tolist(), strict=True):
            held, cell, frame, window, *seams = map(Region.of, boxes)
            own = tuple(tuple(next(shifts)) for _ in inputs)
            received, sent = tuple(seams[:ndim]), tuple(seams[ndim:])
            found[index] = StageGeometry(held, cell, frame, window, received, sent, own)
        return found


class PhaseGeometry:
    """Computes the `TileGeometry` of any tile of one phase, for all stages at once."""

    def __init__(self, grid: Grid, frames: Frames, stages: Sequence[Stage], phase: Phase) -> None:
        self._frames = frames
        self._grid, self._stages, steps = grid, np.array(phase.stages), set(phase.steps)
        #: Each stage, with the inputs that it reads in this phase.
        self.reads = [(i, stages[i].inputs if i in steps else ()) for i in phase.stages]
        edges = [(index, source) for index, inputs in self.reads for source in inputs]
        self._readers, self._inputs = np.searchsorted(self._stages, edges).T
        scales = [[axis_map.scales for axis_map in stages[i].axis_maps] for i, _ in edges]
        self._scales = np.array(scales)
        #: Which boxes apply to each stage. A map that the phase only reads has just held and frame.
        self._applies = np.isin(self._stages, phase.steps)[:, None].repeat(
            4 + 2 * len(grid.axes), 1
        )
        self._applies[:, [0, 2]] = True
        #: The factors from a stage's coarse side, and from its own positions, to its fine side.
        own = [[m.scales for m in stages[i].axis_maps] for i in phase.stages]
        self._to_fine = np.array(own).max(-1, keepdims=True), np.array(own)[..., 1:]

    def of(self, tile: Tile) -> TileGeometry:
        grid, stages, axes = self._grid, self._stages, range(len(tile))
        held, cells = grid.held_boxes(slice(None), tile), grid.cell_boxes(slice(None), tile)
        frames, windows = (own[stages] for own in self._frames.of(cells, held))
        held, cells = held[stages], cells[stages]
        # The corner of `held` is added because it is subtracted from all boxes below.
        windows = windows * self._to_fine[0] - cells[..., :1] * self._to_fine[1] + held[..., :1]
        received = [grid.seams(stages, tile, axis) for axis in axes]
        sent = [grid.seams(stages, neighbour(tile, axis, 1), axis) for axis in axes]
        boxes = np.stack([held, cells, frames, windows, *received, *sent], 1)
        filled = is_filled(boxes) & self._applies
        shifts = held[self._inputs, :, 0] * self._scales[..., 0]
        shifts -= cells[self._readers, :, 0] * self._scales[..., 1]
        shifts *= (filled[self._readers, 1] & filled[self._inputs, 0])[:, None]
        boxes = (boxes - held[:, None, :, :1]) * filled[..., None, None]
        return TileGeometry(self, boxes.astype(np.int32), shifts)
