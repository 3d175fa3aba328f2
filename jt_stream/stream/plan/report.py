"""What streaming an image of one shape will take. Integer arithmetic only, and no Jittor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .grid import Grid, Layer
from .phases import Phase, split_into_phases


class Sizes(NamedTuple):
    """What a plan needs besides its layers."""

    batch: int
    #: Of a map's element, and of a weight's or an output's.
    itemsize: int
    wide_itemsize: int
    parameters: int
    output_shapes: tuple[tuple[int, ...], ...]
    #: In all outputs that are maps.
    output_values: int


class Waiting(NamedTuple):
    """The bytes that wait for a later tile or phase."""

    #: All that a pass sends. Training keeps them for the backward pass.
    seams: int
    training: bool
    maps: int
    tiles: tuple[int, int]
    #: Maps go to disk beyond this many bytes. Seams cost less to move, and go beyond an eighth.
    limit: int
    #: If not 0, only the seams into each block of this many rows of tiles are kept. The backward
    #: pass first sweeps a block forwards again.
    block: int = 0
    spills_rows: bool = True

    @property
    def _row(self) -> int:
        return self.seams // self.tiles[0]

    @property
    def _kept(self) -> int:
        rows = -(-self.tiles[0] // self.block) + self.block if self.block else 0
        return (self._row * rows or self.seams) * self.training

    @property
    def seams_on_disk(self) -> bool:
        return self.training and self.seams > self.limit // 8

    @property
    def rows_on_disk(self) -> bool:
        """Of seams, or their gradients, that wait only for the next row of tiles."""
        return self.spills_rows and self._row > self.limit // 8

    @property
    def maps_on_disk(self) -> bool:
        return self.maps > self.limit

    @property
    def on_disk(self) -> int:
        seams = self._kept * self.seams_on_disk + 2 * self._row * self.rows_on_disk
        return seams + self.maps * self.maps_on_disk

    @property
    def resident_seams(self) -> int:
        if self.training and not self.seams_on_disk:
            return self.seams
        return min(3 * self._row // self.tiles[1], self._row) if self.rows_on_disk else self._row

    @property
    def resident(self) -> int:
        return self.resident_seams + (0 if self.maps_on_disk else self.maps)


@dataclass(frozen=True, repr=False)
class Plan:
    """How an image of one shape is streamed. Print it for a summary."""

    _layers: tuple[Layer, ...]
    _grid: Grid
    _sizes: Sizes
    tile: tuple[int, int]
    _kept_in_memory: int

    @property
    def tiles(self) -> tuple[int, int]:
        """The number of tiles down and across."""
        return self._grid.rows.count, self._grid.columns.count

    @property
    def stride(self) -> tuple[float, ...]:
        """Of the coarsest map that is returned or pooled. Below 1 if it is finer than the image."""
        strides = (axis.stride for axis in self._grid)
        return tuple(int(s) if s.denominator == 1 else float(s) for s in strides)

    @property
    def receptive_field(self) -> tuple[int, int]:
        """Leaving out what statistics of the whole image see."""
        return self._grid.rows.receptive_field, self._grid.columns.receptive_field

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Of the first output; as NCHW if it is a map."""
        return self._sizes.output_shapes[0]

    @property
    def phases(self) -> int:
        """The number of sweeps over the image in each direction."""
        return len(self._phases)

    @cached_property
    def seam_bytes(self) -> int:
        """What a forward pass keeps of seams for the backward pass."""
        rows, columns = self._grid
        total = 0
        for index, layer in enumerate(self._layers):
            above, beside = (
                sum(axis.margin(index, tile).size for tile in range(axis.count))
                for axis in self._grid
            )
            width = sum(span.size for span in columns.held[index])
            height = sum(span.size for span in rows.cells[index])
            total += layer.channels * (above * width + beside * height)
        return self._bytes(total)

    @property
    def scratch_bytes(self) -> int:
        """The most that a training step keeps on disk."""
        return self._training.on_disk

    @property
    def seams_on_disk(self) -> bool:
        return self._training.seams_on_disk

    @property
    def resident_seam_bytes(self) -> int:
        return self._training.resident_seams

    @cached_property
    def peak_bytes(self) -> int:
        """The predicted memory of a training step, beyond the process, the model and the image."""
        held = [
            max(span.size for span in rows) * max(span.size for span in columns)
            for rows, columns in zip(self._grid.rows.held, self._grid.columns.held, strict=True)
        ]
        tile = max(self._step_bytes(phase.maps, held) for phase in self._phases)
        # Folded weights, two arrangements of them, float64 sums and the gradients handed back.
        weights = self._sizes.parameters * (4 * self._sizes.wide_itemsize + 8)
        # What is noted of each tile: where its seams and stored maps are, and its masked cells.
        notes = 1500 + 32 * len(self._layers) + 600 * sum(len(p.stores) for p in self._phases)
        notes *= self.tiles[0] * self.tiles[1]
        return tile + self._training.resident + 2 * self.output_bytes + weights + notes

    @property
    def whole_image_bytes(self) -> int:
        """What the activations of the same step would take in one piece, at the very least."""
        areas = [layer.size[0] * layer.size[1] for layer in self._layers]
        return self._step_bytes(set(range(len(areas))), areas)

    @property
    def output_bytes(self) -> int:
        return self._sizes.output_values * self._sizes.wide_itemsize

    @cached_property
    def _phases(self) -> list[Phase]:
        return split_into_phases(self._layers)

    @cached_property
    def _training(self) -> Waiting:
        """Every stored map waits to the end. A gradient waits from its phase to its map's."""
        handed = [
            (maker, reader, self._stored_bytes(maps))
            for reader, phase in enumerate(self._phases)
            for maker, maps in phase.loads.items()
        ]
        maps = sum(self._stored_bytes(phase.stores) for phase in self._phases)
        maps += self._most_at_once(handed)
        return Waiting(self.seam_bytes, True, maps, self.tiles, self._kept_in_memory)

    @cached_property
    def _inference(self) -> Waiting:
        stored = [
            (maker, max(phase.readers), self._stored_bytes(phase.stores))
            for maker, phase in enumerate(self._phases)
            if phase.readers
        ]
        maps = self._most_at_once(stored)
        return Waiting(self.seam_bytes, False, maps, self.tiles, self._kept_in_memory)

    def _most_at_once(self, stays: Sequence[tuple[int, int, int]]) -> int:
        """Each stay is a first phase, a last phase and a size."""
        return max(
            sum(size for first, last, size in stays if first <= now <= last)
            for now in range(self.phases)
        )

    def _stored_bytes(self, maps: Iterable[int]) -> int:
        total = 0
        for index in maps:
            height, width = (sum(span.size for span in axis.held[index]) for axis in self._grid)
            total += self._layers[index].channels * height * width
        return self._bytes(total)

    def _bytes(self, values_per_sample: int) -> int:
        return values_per_sample * self._sizes.batch * self._sizes.itemsize

    def _step_bytes(self, indices: set[int], areas: Sequence[int]) -> int:
        """These maps, plus the most that one node's gradients and temporaries add."""
        layers = self._layers
        maps = {i: layers[i].channels * areas[i] for i in indices}
        kept = sum(layers[i].kept * areas[i] for i in indices)
        busiest = max(
            maps[i] + sum(maps.get(k, 0) for k in layers[i].inputs) + layers[i].temporary * areas[i]
            for i in indices
        )
        return self._bytes(sum(maps.values()) + kept + busiest)

    def __repr__(self) -> str:
        def by(sizes: Iterable[float]) -> str:
            return " x ".join(map(str, sizes))

        def waits(count: int, on_disk: bool) -> str:
            return format_bytes(count) + (", on disk" if on_disk else "")

        image, waiting = self._layers[0], self._training
        rows = {
            "image": by((self._sizes.batch, image.channels, *image.size)),
            "output": ", ".join(map(by, self._sizes.output_shapes)),
            "tiles": f"{by(self.tiles)}, {by(axis.step for axis in self._grid)} pixels apart",
            "receptive field": by(self.receptive_field),
            "stride": by(self.stride),
            "seams": waits(waiting.seams, waiting.seams_on_disk),
        }
        if self.phases > 1:
            rows["phases"] = (
                f"{self.phases}, which store {waits(waiting.maps, waiting.maps_on_disk)}"
            )
        rows["peak memory"] = f"{format_bytes(self.peak_bytes)} predicted for a training step"
        rows["whole image"] = f"{format_bytes(self.whole_image_bytes)} or more"
        return "\n".join(f"{name:<17}{value}" for name, value in rows.items())


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
