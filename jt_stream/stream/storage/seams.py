"""Strips of maps, or of their gradients, on their way between tiles. They wait on the host."""

from __future__ import annotations

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...kernels.copy import copy, unpack
from ...kernels.launch import on_gpu
from ...kernels.operands import Epilogue
from ..exec.tile_buffer import TileBuffer
from ..plan.axis_maps import Region
from ..plan.grid import Tile
from .scratch import Receipt, ScratchFile


class Strip(NamedTuple):
    region: Region
    values: NDArray[Any]


Parcel = dict[int, Strip]


class Seams:
    """All strips that wait, in a parcel for each receiver and sender."""

    def __init__(
        self,
        file_for: Callable[[Tile, Tile], ScratchFile | None],
        lasting: bool = False,
        sparse: bool = False,
    ) -> None:
        """Unless `lasting`, a parcel goes when it is received. `sparse` drops strips of zeros."""
        self._file_for, self._lasting, self._sparse = file_for, lasting, sparse
        self.waiting: dict[Tile, dict[Tile, Parcel | tuple[ScratchFile, Receipt]]] = {}

    def post(self, sender: Tile, receiver: Tile, parcel: Parcel) -> None:
        if self._sparse:
            parcel = {index: strip for index, strip in parcel.items() if _any(strip.values)}
        if not parcel:
            return
        item: Any = parcel
        if file := self._file_for(sender, receiver):  # in one piece, so that one receipt stays
            item = file, file.put(np.frombuffer(pickle.dumps(parcel, 5), np.uint8))
        self.waiting.setdefault(receiver, {})[sender] = item

    def parcels(self, tile: Tile) -> dict[Tile, Parcel]:
        return {
            sender: item if isinstance(item, dict) else pickle.loads(item[0].get(item[1]).data)
            for sender, item in self.waiting.get(tile, {}).items()
        }

    def visit(self, tile: Tile) -> Exchange:
        incoming: dict[int, list[Strip]] = {}
        for parcel in self.parcels(tile).values():
            for index, strip in parcel.items():
                incoming.setdefault(index, []).append(strip)
        if not self._lasting:
            self.waiting.pop(tile, None)
        return (_AcrossTheBus if on_gpu() else Exchange)(self, tile, incoming)


def _any(values: NDArray[Any]) -> bool:
    return bool(values.ravel()[:256].any() or values.any())


class Exchange:
    """One tile's receiving and sending."""

    def __init__(self, seams: Seams, tile: Tile, incoming: dict[int, list[Strip]]) -> None:
        self.seams, self.tile, self.incoming = seams, tile, incoming
        self.parcels: dict[Tile, Parcel] = defaultdict(dict)

    def receive(self, index: int, piece: TileBuffer, add: bool) -> None:
        """Write, or `add`, the strips of one map into the piece."""
        for region, values in self.incoming.get(index, ()):
            target = piece.crop(region)
            if not add:
                target.array[...] = values
            elif values.itemsize > 2:
                np.add(target.array, values, out=target.array)
            else:  # NumPy cannot add bfloat16
                strip = target.like()
                strip.array[...] = values
                copy(strip.view, Epilogue(target.view, add=target.view))

    def send(self, receiver: Tile, index: int, piece: TileBuffer) -> None:
        self.parcels[receiver][index] = Strip(piece.region, piece.array.copy())

    def finish(self) -> None:
        """After this, the strips sent are with their receivers."""
        for receiver, parcel in self.parcels.items():
            self.seams.post(self.tile, receiver, parcel)


class _AcrossTheBus(Exchange):
    """A transfer waits for all kernels before it, so a tile makes them at its start and its end."""

    def __init__(self, seams: Seams, tile: Tile, incoming: dict[int, list[Strip]]) -> None:
        super().__init__(seams, tile, incoming)
        self.offsets: dict[int, int] = {}
        self.outgoing: list[tuple[Tile, int, TileBuffer]] = []
        parts: dict[Any, list[NDArray[Any]]] = defaultdict(list)
        sizes: Counter[Any] = Counter()
        for index, strips in incoming.items():
            dtype = strips[0].values.dtype
            self.offsets[index] = sizes[dtype]
            # Two axes, as Jittor compiles a single value on one axis into its readers.
            parts[dtype] += (strip.values.reshape(1, -1) for strip in strips)
            sizes[dtype] += sum(strip.values.size for strip in strips)
        self.flat = {
            dtype: jt.array64(np.hstack(rows)).sync(False, False) for dtype, rows in parts.items()
        }

    def receive(self, index: int, piece: TileBuffer, add: bool) -> None:
        offset = self.offsets.get(index, 0)
        for region, values in self.incoming.get(index, ()):
            view = piece.crop(region).view
            unpack(self.flat[values.dtype], offset, Epilogue(view, add=view if add else None))
            offset += values.size

    def send(self, receiver: Tile, index: int, piece: TileBuffer) -> None:
        strip = piece.like()
        copy(piece.view, Epilogue(strip.view))
        self.outgoing.append((receiver, index, strip))

    def finish(self) -> None:
        if not self.outgoing:
            return
        arrays = jt.fetch_sync([strip.view.var for *_, strip in self.outgoing])
        for (receiver, index, strip), values in zip(self.outgoing, arrays, strict=True):
            self.parcels[receiver][index] = Strip(strip.region, values)
        self.outgoing.clear()
        super().finish()
