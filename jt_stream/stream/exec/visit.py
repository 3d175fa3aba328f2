"""`Visit`: the host's side of running a program on one tile, which supplies its buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.device.memory import Memory, Spot, holding
from ..ir.spec import CHANNELS_LAST
from ..plan.memory.arena import Name
from ..plan.regions import Region, Tile
from ..plan.stages import Stage
from ..storage.store import Store
from .lowering.specs import Assembly, Piece
from .tiles import Tiles


def tiles_with(store: Store, key: int, tiles: Tiles, region: Region) -> list[Tile]:
    """Return the tiles that have stored a part of this region of a map."""
    over = (tile for tile in tiles.grid.tiles_over(key, region) if key in store.keys(tile))
    return [tile for tile in over if tiles.grid.cell(key, tile).overlap(region).area]


def _as_map(values: NDArray[Any], stage: Stage, frame: Region) -> NDArray[Any]:
    """View the elements of a buffer as (N, C, *size)."""
    if stage.memory_format == CHANNELS_LAST:
        return np.moveaxis(values.reshape(stage.batch, *frame.shape, -1), -1, 1)
    return values.reshape(stage.batch, -1, *frame.shape)


class Visit:
    """Loads what both directions need: pixels, masks, seams, and the maps of earlier phases."""

    def __init__(
        self,
        stages: Sequence[Stage],
        tiles: Tiles,
        tile: Tile,
        pixels: Mapping[int, Memory],
        stores: tuple[Store, Mapping[int, Store]],
    ) -> None:
        """`stores` is the store of the seams, and the store of each map that is loaded."""
        self.stages, self.tiles, self.tile, (self.seams, self.stored) = stages, tiles, tile, stores
        self.grid, self._pixels = tiles.grid, pixels
        #: The tile's cell of each reducer that runs here, and the mask of those that a mask cuts.
        self.cells: dict[int, Region] = {}
        self._kept: dict[int, NDArray[np.bool_]] = {}
        self._assemblies: list[Assembly] = []
        self._pieces: list[Memory] = []
        #: For each assembly, the pieces that are not on the device, with their bytes.
        self._spilled: dict[Name, list[tuple[Piece, NDArray[np.uint8]]]] = {}

    @property
    def masked(self) -> frozenset[int]:
        return frozenset(self._kept)

    @property
    def assemblies(self) -> tuple[Assembly, ...]:
        return tuple(self._assemblies)

    def add_cell(self, reducer: int, region: Region) -> None:
        self.cells[reducer] = region
        if (kept := self.tiles.kept(reducer, region)) is not None:
            self._kept[reducer] = kept

    def reload(self, stages: Sequence[int]) -> None:
        """Find the stored pieces of each `Reload` among these stages."""
        for index in stages:
            if (origin := self.stages[index].origin) is not None:
                held = self.grid.held(index, self.tile)
                self.assemble(Name("map", index), self.stored[index], origin, held)

    def assemble(self, name: Name, store: Store, key: int, part: Region) -> None:
        """Plan to fill the buffer `name` with the region `part` of the cells stored under `key`."""
        held, first = self.grid.held(name.of, self.tile), len(self._pieces)
        pieces, spilled = [], self._spilled.setdefault(name, [])
        for tile in tiles_with(store, key, self.tiles, part):
            regions = self.grid.cell(key, tile).overlap(part), self.tiles.frame(key, tile)
            piece = Piece(*(region.within(held) for region in regions))
            if memory := store.memory_of(tile, key):
                pieces.append(piece)
                self._pieces.append(memory)
            else:
                spilled.append((piece, store.bytes_of(tile, key)))
        self._assemblies.append(Assembly(name, tuple(pieces), first, bool(spilled)))

    def load(self, name: Name, place: Spot) -> Spot:
        kind, of, _ = name
        if kind == "seams in":
            return self.seams.fetch(self.tile, of, place)
        if name in self._spilled:
            self._copy_spilled_pieces(name, place)
            return place
        if kind == "map":
            return self.stored[of].fetch(self.tile, of, place)
        if kind == "kept":
            return Spot(holding(np.ascontiguousarray(self._kept[of])), place.buffer)
        return Spot(self._pixels[of] if kind == "pixels" else self._pieces[of], place.buffer)

    def _copy_spilled_pieces(self, name: Name, place: Spot) -> None:
        stage, held = self.stages[name.of], self.grid.held(name.of, self.tile)
        frame, spilled = self.tiles.frame(name.of, self.tile).within(held), self._spilled[name]
        with place.memory.writing(place.buffer) as into:
            if sum(piece.region.area for piece, _ in spilled) < held.area:
                into[...] = 0
            target = _as_map(into, stage, frame)
            for (region, theirs), values in spilled:
                source = _as_map(values.view(into.dtype), stage, theirs)
                target[region.within(frame).slices] = source[region.within(theirs).slices]

    def value(self, name: Name) -> int:
        """Return a program's variable: a corner, a size, a count, or a stride in a whole map."""
        kind, of, part = name
        size = self.stages[of].size
        if kind == "size":
            return size[part]
        if kind == "kept":
            kept = self._kept.get(of)
            return self.cells[of].area if kept is None else int(np.count_nonzero(kept))
        if kind == "planes":
            return part * math.prod(size)
        if kind == "step" and part:  # to the next plane, slice and row
            return math.prod(size[-(4 - part) :])
        corner = (self.grid.held_boxes if kind == "held" else self.grid.cell_boxes)(of, self.tile)[
            :, 0
        ]
        return int(np.ravel_multi_index(tuple(corner), size) if kind == "step" else corner[part])
