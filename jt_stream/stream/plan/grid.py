"""Cuts every map into cells, one for each tile, in any number of dimensions.

A tile computes its *cell* of each map. It *holds* that cell, plus the margins before it that it or
a later tile needs. The margins arrive as *seams*, one from the neighbour along each axis.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ir.ops import Input, by_winograd
from .axis_maps import BandMap, nominal
from .regions import NOTHING, Boxes, Region, Span, Tile, hull
from .stages import Stage

MAX_TILES = 4_000_000
WINOGRAD_BLOCK = 4


class TooManyTiles(ValueError):
    """The tile is too small for the image."""


class Axis(NamedTuple):
    """The cut along one axis. `cells` and `held` have the shape (stages, tiles, 2), of spans."""

    cells: NDArray[np.int64]
    held: NDArray[np.int64]
    #: The most pixels of the image from one cut to the next.
    step: int
    stride: Fraction
    receptive_field: int

    def lengths(self) -> NDArray[np.int64]:
        """Return the lengths of cells, margins and held spans, as (3, stages, tiles)."""
        cells, held = (spans[..., 1] - spans[..., 0] for spans in (self.cells, self.held))
        return np.stack([cells, held - cells, held])


def seam_part(axis: int, along: int) -> int:
    """Return the row of `Axis.lengths` that gives the extent on `axis` of the seam `along` one.

    A seam spans the cell on earlier axes, the margin on its own, and the held span on later ones.
    """
    return (axis >= along) + (axis > along)


class Grid:
    """The regions of every stage in every tile. An argument `stages` is any NumPy index."""

    def __init__(self, axes: Sequence[Axis], order: Sequence[int]) -> None:
        #: `order` lists the axes of the loops over tiles, outermost first.
        self.axes, self.order = tuple(axes), tuple(order)
        self.counts = tuple(axis.cells.shape[1] for axis in axes)

    def tiles(self) -> list[Tile]:
        """Return the tiles in forward order, in which each follows those that send it seams."""
        return self._in_order(itertools.product(*map(range, self.counts)))

    def _in_order(self, tiles: Iterable[Tile]) -> list[Tile]:
        return sorted(tiles, key=operator.itemgetter(*self.order))

    def tiles_over(self, stage: int, region: Region) -> Iterator[Tile]:
        """Yield the tiles whose cells of a map may overlap a region."""
        spans = ((axis.cells[stage], span) for axis, span in zip(self.axes, region, strict=True))
        meeting = ((own[:, 0] < span.stop) & (own[:, 1] > span.start) for own, span in spans)
        return itertools.product(*(np.flatnonzero(own).tolist() for own in meeting))

    def cell_boxes(self, stages: Any, tile: Tile) -> Boxes:
        return np.stack([a.cells[stages, i] for a, i in zip(self.axes, tile, strict=True)], -2)

    def held_boxes(self, stages: Any, tile: Tile) -> Boxes:
        return np.stack([a.held[stages, i] for a, i in zip(self.axes, tile, strict=True)], -2)

    def cell(self, stage: int, tile: Tile) -> Region:
        return _region(self.cell_boxes(stage, tile))

    def held(self, stage: int, tile: Tile) -> Region:
        return _region(self.held_boxes(stage, tile))

    def seams(self, stages: Any, receiver: Tile, along: int) -> Boxes:
        """Return the seams that the tile `receiver` gets from the tile before it along one axis."""
        seams = np.zeros((*np.shape(stages), len(self.axes), 2), np.int64)
        if not 0 < receiver[along] < self.counts[along]:
            return seams
        for number, (axis, i) in enumerate(zip(self.axes, receiver, strict=True)):
            seams[..., number, :] = (axis.cells if number < along else axis.held)[stages, i]
        seams[..., along, 1] = self.axes[along].cells[stages, receiver[along], 0]
        return seams


def _region(box: Boxes) -> Region:
    spans = box.tolist()
    return Region.of(spans) if all(a < b for a, b in spans) else Region([NOTHING] * len(spans))


def _sinks(stages: Sequence[Stage]) -> list[int]:
    """Return the stages whose every position is computed: reducers, and maps that are reloaded."""
    read = {source for stage in stages for source in stage.inputs}
    read -= {stage.origin for stage in stages}
    return [index for index, stage in enumerate(stages) if stage.inputs and index not in read]


def _receptive_fields(stages: Sequence[Stage], axis: int) -> list[tuple[Fraction, Fraction]]:
    """Return each map's stride and receptive field in image pixels, or 0 if it sees no image."""
    fields = [(Fraction(1), Fraction(1))]
    for stage in stages[1:]:
        if stage.origin is not None:
            fields.append(fields[stage.origin])
            continue
        if isinstance(stage.op, Input) and stage.op.is_image:
            fields.append((nominal(Fraction(stages[0].size[axis], stage.size[axis])),) * 2)
            continue
        axis_map = stage.axis_maps[axis]
        stride, field = (
            max((fields[i][k] for i in stage.inputs), default=Fraction(0)) for k in (0, 1)
        )
        fields.append((stride * axis_map.pitch, field + (axis_map.width - 1) * stride))
    return fields


def _frontiers(stages: Sequence[Stage], axis: int, pixels: int) -> list[int]:
    """Return how far each map can be computed from the first `pixels`, if no map ended."""
    known: list[int] = []
    for stage in stages:
        # A source can be read at any time. Resizing one must not let its readers run far ahead.
        stretches = stage.inputs and isinstance(stage.axis_maps[axis], BandMap)
        if stage.inputs and not (stretches and not stages[stage.inputs[0]].inputs):
            known.append(stage.axis_maps[axis].frontier(min(known[i] for i in stage.inputs)))
        else:
            known.append(-(-pixels * stage.size[axis] // stages[0].size[axis]))
    return known


def _reaches(
    stages: Sequence[Stage], axis: int, sinks: Sequence[int], stops: Sequence[int]
) -> list[int]:
    """Return how far each map is needed to compute the sinks up to `stops`, if no map ended."""
    reaches = {sink: stops[sink] for sink in sinks}
    for index in range(len(stages) - 1, 0, -1):
        reach = stages[index].axis_maps[axis].reach(reaches[index])
        for source in stages[index].inputs:
            reaches[source] = max(reach, reaches.get(source, reach))
    return [reaches.get(index, 0) for index in range(len(stages))]


def _step(stages: Sequence[Stage], axis: int, tile: int) -> int:
    """Return the pixels from one cut to the next.

    The step is a whole number of positions of every map, and of Winograd blocks too where that
    costs little of the tile. A resized map has no period, so the step does not grow for one.
    """
    strides = [stride for stride, _ in _receptive_fields(stages, axis)]
    resized: set[int] = set()
    for index, stage in enumerate(stages):
        if stage.inputs and (
            isinstance(stage.axis_maps[axis], BandMap) or resized.intersection(stage.inputs)
        ):
            resized.add(index)
    coarsest = math.ceil(max(s for i, s in enumerate(strides) if s <= tile or i not in resized))
    blocked = (s for s, stage in zip(strides, stages, strict=True) if s and by_winograd(stage.op))
    units = (math.lcm(coarsest, (WINOGRAD_BLOCK * stride).numerator) for stride in blocked)
    unit = max((unit for unit in units if tile % unit <= tile // 8), default=coarsest)
    return max(1, tile // unit) * unit


def _image_stops(stages: Sequence[Stage], axis: int, tile: int) -> range:
    """Return how much of the image has been read after each tile.

    A tile computes all that follows from those pixels. With a wide receptive field the first tiles
    compute only early layers, and the last only late layers, so no cell is larger than a tile.
    """
    if stages[0].size[axis] <= tile:
        return range(tile, tile + 1, tile)
    step, sinks = _step(stages, axis, tile), _sinks(stages)

    def finishes(pixels: int) -> bool:
        known = _frontiers(stages, axis, pixels)
        return all(known[sink] >= stages[sink].size[axis] for sink in sinks)

    far = stages[0].size[axis]
    while not finishes(far):
        far *= 2
    stops = range(tile, far + step, step)
    return stops[: bisect.bisect_left(stops, True, key=finishes) + 1]


def _cut_axis(stages: Sequence[Stage], axis: int, stops: range) -> Axis:
    sinks = _sinks(stages)
    sizes = [stage.size[axis] for stage in stages]
    frontiers = [*(_frontiers(stages, axis, stop) for stop in stops)] if len(stops) > 1 else [sizes]
    reaches = [_reaches(stages, axis, sinks, known) for known in frontiers]
    needs: list[list[Span]] = [[NOTHING] * len(stops) for _ in stages]
    cells, held = [], []
    for index in reversed(range(len(stages))):
        stage = stages[index]
        if not stage.inputs:  # a source is read again where tiles overlap, and has no seams
            cells.append(tuple(needs[index]))
            held.append(tuple(needs[index]))
            continue
        used = Span(0, sizes[index]) if index in sinks else hull(needs[index])
        cuts = [used.start, *(used.clamp(reach[index]) for reach in reaches)]
        own = [Span(*pair) for pair in itertools.pairwise(cuts)]
        for source in stage.inputs:
            needs[source] = [
                hull((earlier, stage.axis_maps[axis].need(cell, sizes[source])))
                for earlier, cell in zip(needs[source], own, strict=True)
            ]
        # A tile holds whatever it or a later tile needs from before its cell, and relays the rest.
        start, holds = used.stop, []
        for cell, need in zip(reversed(own), reversed(needs[index]), strict=True):
            start = min(start, cell.start, need.start if need.size else start)
            holds.append(Span(start, cell.stop))
        cells.append(tuple(own))
        held.append(tuple(reversed(holds)))
    fields = _receptive_fields(stages, axis)
    reducers = set(sinks) - {stage.origin for stage in stages}
    stride, field = (max(fields[sink][k] for sink in reducers) for k in (0, 1))
    return Axis(np.array(cells[::-1]), np.array(held[::-1]), stops.step, stride, math.ceil(field))


def cut_axis(stages: Sequence[Stage], axis: int, side: int) -> Axis:
    return _cut_axis(stages, axis, _image_stops(stages, axis, side))


def cut(stages: Sequence[Stage], tile: Sequence[int], longest_first: bool = False) -> Grid:
    """Return the grid for a tile.

    `longest_first` makes the axis of most tiles the outermost, so that the fewest seams wait.
    """
    stops = [_image_stops(stages, axis, side) for axis, side in enumerate(tile)]
    if math.prod(map(len, stops)) > MAX_TILES:
        raise TooManyTiles(
            f"tile={tile} cuts this image into {' x '.join(f'{len(s):,}' for s in stops)} tiles, "
            f"and the limit is {MAX_TILES:,}. Use a larger tile."
        )
    order = sorted(range(len(stops)), key=lambda axis: -len(stops[axis]) * longest_first)
    return Grid([_cut_axis(stages, axis, own) for axis, own in enumerate(stops)], order)
