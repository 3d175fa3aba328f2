"""The cut of every map into cells, one per tile. Integer arithmetic only, and no Jittor.

Maps are numbered in the order they are made: 0 is the image and the last is the output. A tile
computes its *cell* of each map and *holds* that cell plus the margins above and to the left which
it or a later tile needs. The margins arrive as *seams* from the neighbouring tiles.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .geometry import NOTHING, Region, Slide, Span, hull

Tile = tuple[int, int]
MAX_TILES = 4_000_000
#: Seams of more bytes than this wait for the backward pass in a scratch file.
SEAMS_IN_MEMORY = 250_000_000


class Layer(NamedTuple):
    """What the plan needs to know of a map and the node that makes it."""

    channels: int
    size: tuple[int, int]
    inputs: tuple[int, ...] = ()
    rules: tuple[Slide, Slide] = (Slide(), Slide())
    #: Values per pixel that live from the node's forward to its backward pass, and only within one.
    kept: int = 0
    temporary: int = 0


@dataclass(frozen=True)
class Axis:
    """The plan along one axis. `cells[m][i]` and `held[m][i]` are for map m and tile i."""

    cells: tuple[tuple[Span, ...], ...]
    held: tuple[tuple[Span, ...], ...]
    stride: int
    receptive_field: int

    @property
    def count(self) -> int:
        return len(self.cells[0])

    def margin(self, index: int, tile: int) -> Span:
        """What the tile holds before its cell. The image is read again instead, so it has none."""
        if index == 0 or tile >= self.count:
            return NOTHING
        return Span(self.held[index][tile].start, self.cells[index][tile].start)


def _field(layers: Sequence[Layer], axis: int) -> tuple[int, int]:
    """The stride and receptive field of the output, in pixels of the image."""
    fields = [(1, 1)]
    for layer in layers[1:]:
        rule = layer.rules[axis]
        stride, field = (max(fields[i][k] for i in layer.inputs) for k in (0, 1))
        fields.append((stride * rule.stride, field + (rule.extent - 1) * stride))
    return fields[-1]


def _reaches(layers: Sequence[Layer], axis: int, stop: int) -> list[int]:
    """How far each map must be known for the output before `stop`, were all maps endless."""
    reaches = {len(layers) - 1: stop}
    for index in range(len(layers) - 1, 0, -1):
        reach = layers[index].rules[axis].reach(reaches[index])
        for source in layers[index].inputs:
            reaches[source] = max(reach, reaches.get(source, reach))
    return [reaches[index] for index in range(len(layers))]


def _output_stops(layers: Sequence[Layer], axis: int, tile: int) -> range:
    """Where each tile's output cell ends.

    Cuts drift down and right towards the image, so the first stop is pulled back until the first
    tile reads no more than the others. It may be negative: with a wide receptive field the first
    tiles then compute early layers only, and no cell is ever larger than a tile.
    """
    size = layers[-1].size[axis]
    if layers[0].size[axis] <= tile:
        return range(size, size + 1)
    step = max(1, tile // _field(layers, axis)[0])
    low = -1
    while _reaches(layers, axis, low)[0] > tile:
        low *= 2
    stops = range(low, size + 1)
    first = stops[bisect.bisect_right(stops, tile, key=lambda s: _reaches(layers, axis, s)[0]) - 1]
    return range(first, size + step, step)


def _plan_axis(layers: Sequence[Layer], axis: int, stops: range) -> Axis:
    reaches = [_reaches(layers, axis, stop) for stop in stops]
    needs: list[list[Span]] = [[NOTHING] * len(stops) for _ in layers]
    cells, held = [], []
    for index in reversed(range(len(layers))):
        layer = layers[index]
        used = Span(0, layer.size[axis]) if index == len(layers) - 1 else hull(needs[index])
        cuts = [used.start, *(used.clamp(reach[index]) for reach in reaches)]
        own = [Span(*ends) for ends in itertools.pairwise(cuts)]
        for source in layer.inputs:
            needs[source] = [
                hull((earlier, layer.rules[axis].need(cell, layers[source].size[axis])))
                for earlier, cell in zip(needs[source], own, strict=True)
            ]
        # A tile holds whatever it or a later tile needs from before its cell, and relays the rest.
        start, holds = used.stop, []
        for cell, need in zip(reversed(own), reversed(needs[index]), strict=True):
            start = min(start, cell.start, need.start if need.size else start)
            holds.append(Span(start, cell.stop))
        cells.append(tuple(own))
        held.append(tuple(needs[0] if index == 0 else reversed(holds)))
    return Axis(tuple(reversed(cells)), tuple(reversed(held)), *_field(layers, axis))


@dataclass(frozen=True, repr=False)
class Plan:
    """How an image of one shape is streamed. Print it for a summary."""

    _layers: tuple[Layer, ...]
    _rows: Axis
    _columns: Axis
    _tile: tuple[int, int]
    _batch: int
    _itemsize: int
    _parameters: int

    @property
    def tiles(self) -> tuple[int, int]:
        """The number of tiles down and across."""
        return self._rows.count, self._columns.count

    @property
    def stride(self) -> tuple[int, int]:
        return self._rows.stride, self._columns.stride

    @property
    def receptive_field(self) -> tuple[int, int]:
        return self._rows.receptive_field, self._columns.receptive_field

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        """Of the last map, as NCHW."""
        return self._batch, self._layers[-1].channels, *self._layers[-1].size

    @cached_property
    def seam_bytes(self) -> int:
        """What a forward pass keeps for the backward pass."""
        total = 0
        for index, layer in enumerate(self._layers):
            above, beside = (
                sum(axis.margin(index, tile).size for tile in range(axis.count))
                for axis in (self._rows, self._columns)
            )
            width = sum(span.size for span in self._columns.held[index])
            height = sum(span.size for span in self._rows.cells[index])
            total += layer.channels * (above * width + beside * height)
        return self._bytes(total)

    @property
    def seams_on_disk(self) -> bool:
        return self.seam_bytes > SEAMS_IN_MEMORY

    @property
    def resident_seam_bytes(self) -> int:
        """Those on disk pass through memory a row of tiles at a time."""
        return self.seam_bytes // self.tiles[0] if self.seams_on_disk else self.seam_bytes

    @cached_property
    def peak_bytes(self) -> int:
        """The predicted memory of a training step, beyond the process, the model and the image."""
        held = [
            max(span.size for span in rows) * max(span.size for span in columns)
            for rows, columns in zip(self._rows.held, self._columns.held, strict=True)
        ]
        # Folded weights, two arrangements of them, float64 sums and the gradients handed back.
        weights = self._parameters * (4 * self._itemsize + 8)
        return self._step_bytes(held) + self.resident_seam_bytes + 2 * self.output_bytes + weights

    @property
    def whole_image_bytes(self) -> int:
        """What the activations of the same step would take in one piece, at the very least."""
        return self._step_bytes([layer.size[0] * layer.size[1] for layer in self._layers])

    @property
    def output_bytes(self) -> int:
        _, channels, height, width = self.output_shape
        return self._bytes(channels * height * width)

    def _bytes(self, values_per_sample: int) -> int:
        return values_per_sample * self._batch * self._itemsize

    def _step_bytes(self, areas: Sequence[int]) -> int:
        """All maps, plus the most that one node's gradients and temporaries add."""
        maps = [layer.channels * area for layer, area in zip(self._layers, areas, strict=True)]
        kept = sum(layer.kept * area for layer, area in zip(self._layers, areas, strict=True))
        busiest = max(
            maps[index] + sum(maps[i] for i in layer.inputs) + layer.temporary * areas[index]
            for index, layer in enumerate(self._layers)
        )
        return self._bytes(sum(maps) + kept + busiest)

    def __repr__(self) -> str:
        def by(sizes: Sequence[int]) -> str:
            return " x ".join(map(str, sizes))

        image = self._layers[0]
        rows = {
            "image": by((self._batch, image.channels, *image.size)),
            "output": by(self.output_shape),
            "tiles": f"{by(self.tiles)}, of at most "
            f"{by(tuple(map(max, self._tile, self.stride)))} pixels",
            "receptive field": by(self.receptive_field),
            "stride": by(self.stride),
            "seams": format_bytes(self.seam_bytes) + (", on disk" if self.seams_on_disk else ""),
            "peak memory": f"{format_bytes(self.peak_bytes)} predicted for a training step",
            "whole image": f"{format_bytes(self.whole_image_bytes)} or more",
        }
        return "\n".join(f"{name:<17}{value}" for name, value in rows.items())


class Grid(NamedTuple):
    """A plan's regions, for the driver."""

    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, plan: Plan) -> Grid:
        return cls(plan._rows, plan._columns)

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


def make_plan(
    layers: Sequence[Layer], tile: tuple[int, int], batch: int, itemsize: int, parameters: int
) -> Plan:
    stops = [_output_stops(layers, axis, tile[axis]) for axis in (0, 1)]
    if len(stops[0]) * len(stops[1]) > MAX_TILES:
        raise ValueError(
            f"tile={tile} cuts this image into {len(stops[0]):,} x {len(stops[1]):,} tiles, "
            f"and the limit is {MAX_TILES:,}. Use a larger tile."
        )
    rows, columns = (_plan_axis(layers, axis, stops[axis]) for axis in (0, 1))
    return Plan(tuple(layers), rows, columns, tile, batch, itemsize, parameters)


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
