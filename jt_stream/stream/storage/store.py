"""Pieces of maps, or of their gradients, on their way between phases. They wait on the host."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import jittor as jt
from numpy.typing import NDArray

from ...kernels.launch import allocate, on_gpu
from ...kernels.operands import View
from ..exec.tile_buffer import TileBuffer
from ..plan.axis_maps import Region
from ..plan.grid import Tile
from .scratch import ScratchFile


class Store:
    """Whole pieces, by map and tile, in a file or else in memory."""

    def __init__(self, file: ScratchFile | None) -> None:
        self._file = file
        self._items: dict[Tile, dict[int, tuple[Region, Any]]] = defaultdict(dict)

    def maps_of(self, tile: Tile) -> list[int]:
        return list(self._items.get(tile, ()))

    def put(self, index: int, tile: Tile, piece: TileBuffer) -> NDArray[Any]:
        """Returns the values, as they are on the host."""
        values = piece.view.var.numpy() if on_gpu() or not self._file else piece.view.var.data
        self._items[tile][index] = piece.region, self._file.put(values) if self._file else values
        return values

    def get(self, index: int, tile: Tile) -> TileBuffer:
        """A copy, which may be changed."""
        region, item = self._items[tile][index]
        if on_gpu():
            var = jt.array64(self._file.get(item) if self._file else item).stop_grad()
            var.sync(False, False)
        else:
            var = allocate(item.shape, item.dtype.name)
            if self._file:
                self._file.get(item, into=var.data)
            else:
                var.data[...] = item
        return TileBuffer(View.of(var).crop(0, 0, *region.shape), region)


@dataclass
class Gradients:
    """Those of the maps `indices`, times `gain`. In float16, `largest` is the greatest stored."""

    store: Store
    gain: float
    indices: set[int] = field(default_factory=set)
    largest: float = 0.0


@dataclass
class Handover:
    """What passes between a phase and one later phase that reads its maps `indices`."""

    maps: Store
    indices: set[int]
    gradients: Gradients | None = None
