"""The cut of every map into cells, one per tile. Integer arithmetic only, and no Jittor.

Maps are numbered in the order they are made, from the image at 0. A tile computes its *cell* of
each map and *holds* that cell plus the margins above and to the left which it or a later tile
needs. The margins arrive as *seams* from the neighbouring tiles.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from .axis_maps import NOTHING, Region, Span, WindowMap, hull

Tile = tuple[int, int]
MAX_TILES = 4_000_000


class TooManyTiles(ValueError):
    """The tile is too small for the image."""


class Layer(NamedTuple):
    """What the plan needs to know of a map and the node that makes it.

    One without inputs is a *source*, such as the image. One without readers is an *end*, an output
    or a statistic, of which every position is needed.
    """

    channels: int
    size: tuple[int, int]
    inputs: tuple[int, ...] = ()
    rules: tuple[WindowMap, WindowMap] = (WindowMap(), WindowMap())
    #: Values per pixel that live from the node's forward to its backward pass, and only within one.
    kept: int = 0
    temporary: int = 0
    #: The sweep over the image in which the node runs.
    phase: int = 0


@dataclass(frozen=True)
class Axis:
    """The plan along one axis. `cells[m][i]` and `held[m][i]` are for map m and tile i."""

    cells: tuple[tuple[Span, ...], ...]
    held: tuple[tuple[Span, ...], ...]
    #: The most pixels of the image from one cut to the next.
    step: int
    stride: Fraction
    receptive_field: int

    @property
    def count(self) -> int:
        return len(self.cells[0])

    def margin(self, index: int, tile: int) -> Span:
        """What the tile holds before its cell."""
        if tile >= self.count:
            return NOTHING
        return Span(self.held[index][tile].start, self.cells[index][tile].start)


def _ends(layers: Sequence[Layer]) -> list[int]:
    read = {source for layer in layers for source in layer.inputs}
    return [index for index, layer in enumerate(layers) if layer.inputs and index not in read]


def _fields(layers: Sequence[Layer], axis: int) -> list[tuple[Fraction, Fraction]]:
    """Each map's stride and receptive field, in pixels of the image; 0 if it does not see it."""
    fields = [(Fraction(1), Fraction(1))]
    for layer in layers[1:]:
        rule = layer.rules[axis]
        stride, field = (
            max((fields[i][k] for i in layer.inputs), default=Fraction(0)) for k in (0, 1)
        )
        fields.append((stride * rule.pitch, field + (rule.width - 1) * stride))
    return fields


def _frontiers(layers: Sequence[Layer], axis: int, pixels: int) -> list[int]:
    """How far each map follows from the image's first `pixels`, were all maps endless."""
    known: list[int] = []
    for layer in layers:
        if layer.inputs:
            known.append(layer.rules[axis].frontier(min(known[i] for i in layer.inputs)))
        else:
            known.append(-(-pixels * layer.size[axis] // layers[0].size[axis]))
    return known


def _reaches(
    layers: Sequence[Layer], axis: int, ends: Sequence[int], stops: Sequence[int]
) -> list[int]:
    """How far each map must be known for the ends before their `stops`, were all maps endless."""
    reaches = {end: stops[end] for end in ends}
    for index in range(len(layers) - 1, 0, -1):
        reach = layers[index].rules[axis].reach(reaches[index])
        for source in layers[index].inputs:
            reaches[source] = max(reach, reaches.get(source, reach))
    return [reaches.get(index, 0) for index in range(len(layers))]


def _image_stops(layers: Sequence[Layer], axis: int, tile: int) -> range:
    """How much of the image is known after each tile, which computes all that follows from it.

    With a wide receptive field the first tiles compute early layers only, and the last ones late
    layers only, so no cell is ever larger than a tile.
    """
    if layers[0].size[axis] <= tile:
        return range(tile, tile + 1, tile)
    coarsest = math.ceil(max(stride for stride, _ in _fields(layers, axis)))
    step, ends = max(1, tile // coarsest) * coarsest, _ends(layers)

    def finishes(pixels: int) -> bool:
        known = _frontiers(layers, axis, pixels)
        return all(known[end] >= layers[end].size[axis] for end in ends)

    far = layers[0].size[axis]
    while not finishes(far):
        far *= 2
    stops = range(tile, far + step, step)
    return stops[: bisect.bisect_left(stops, True, key=finishes) + 1]


def _cut_axis(layers: Sequence[Layer], axis: int, stops: range) -> Axis:
    ends = _ends(layers)
    sizes = [layer.size[axis] for layer in layers]
    frontiers = [*(_frontiers(layers, axis, stop) for stop in stops)] if len(stops) > 1 else [sizes]
    reaches = [_reaches(layers, axis, ends, known) for known in frontiers]
    needs: list[list[Span]] = [[NOTHING] * len(stops) for _ in layers]
    cells, held = [], []
    for index in reversed(range(len(layers))):
        layer = layers[index]
        if not layer.inputs:  # a source is read again where tiles overlap, and has no seams
            cells.append(tuple(needs[index]))
            held.append(tuple(needs[index]))
            continue
        used = Span(0, sizes[index]) if index in ends else hull(needs[index])
        cuts = [used.start, *(used.clamp(reach[index]) for reach in reaches)]
        own = [Span(*pair) for pair in itertools.pairwise(cuts)]
        for source in layer.inputs:
            needs[source] = [
                hull((earlier, layer.rules[axis].need(cell, sizes[source])))
                for earlier, cell in zip(needs[source], own, strict=True)
            ]
        # A tile holds whatever it or a later tile needs from before its cell, and relays the rest.
        start, holds = used.stop, []
        for cell, need in zip(reversed(own), reversed(needs[index]), strict=True):
            start = min(start, cell.start, need.start if need.size else start)
            holds.append(Span(start, cell.stop))
        cells.append(tuple(own))
        held.append(tuple(reversed(holds)))
    fields = _fields(layers, axis)
    stride, field = (max(fields[end][k] for end in ends) for k in (0, 1))
    return Axis(tuple(reversed(cells)), tuple(reversed(held)), stops.step, stride, math.ceil(field))


@dataclass(frozen=True)
class Grid:
    """The regions of every map and tile."""

    rows: Axis
    columns: Axis

    def __iter__(self) -> Iterator[Axis]:
        return iter((self.rows, self.columns))

    def tiles(self) -> list[Tile]:
        return list(itertools.product(range(self.rows.count), range(self.columns.count)))

    def cell(self, index: int, tile: Tile) -> Region:
        return Region(self.rows.cells[index][tile[0]], self.columns.cells[index][tile[1]])

    def held(self, index: int, tile: Tile) -> Region:
        return Region(self.rows.held[index][tile[0]], self.columns.held[index][tile[1]])

    def seams_into(self, index: int, tile: Tile) -> list[tuple[Tile, Region]]:
        """The tile's margins and who sends them. The one from above includes the corner."""
        i, j = tile
        above = Region(self.rows.margin(index, i), self.columns.held[index][j])
        beside = Region(self.rows.cells[index][i], self.columns.margin(index, j))
        return [seam for seam in (((i - 1, j), above), ((i, j - 1), beside)) if seam[1].area]

    def seams_from(self, index: int, tile: Tile) -> list[tuple[Tile, Region]]:
        """The margins that the tile sends, and to whom."""
        i, j = tile
        below = Region(self.rows.margin(index, i + 1), self.columns.held[index][j])
        beside = Region(self.rows.cells[index][i], self.columns.margin(index, j + 1))
        return [seam for seam in (((i + 1, j), below), ((i, j + 1), beside)) if seam[1].area]

    def has_gaps(self, index: int, tile: Tile) -> bool:
        """Whether the tile holds more than its cell and its seams fill."""
        return False


def cut(layers: Sequence[Layer], tile: tuple[int, int]) -> Grid:
    stops = [_image_stops(layers, axis, tile[axis]) for axis in (0, 1)]
    if len(stops[0]) * len(stops[1]) > MAX_TILES:
        raise TooManyTiles(
            f"tile={tile} cuts this image into {len(stops[0]):,} x {len(stops[1]):,} tiles, "
            f"and the limit is {MAX_TILES:,}. Use a larger tile."
        )
    return Grid(*(_cut_axis(layers, axis, stops[axis]) for axis in (0, 1)))
