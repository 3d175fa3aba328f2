"""Strips of maps, or of their gradients, on their way between tiles. They wait on the host."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..kernels.copy import copy, unpack
from ..kernels.launch import on_gpu
from ..kernels.operands import Sink
from .cuts import Tile
from .geometry import Region
from .piece import Piece
from .scratch import Receipt, ScratchFile


class Strip(NamedTuple):
    region: Region
    values: NDArray[Any]


class Seams:
    """All strips that wait, by the tile and the map that they are for."""

    def __init__(self, scratch: ScratchFile | None = None) -> None:
        """With a `scratch` file, strips that are kept after a visit move there."""
        self.waiting: dict[Tile, dict[int, list[Strip]]] = defaultdict(lambda: defaultdict(list))
        self._scratch = scratch
        self._filed: dict[Tile, dict[int, list[tuple[Region, Receipt]]]] = {}

    def visit(self, tile: Tile, keep: bool) -> Exchange:
        """Unless told to `keep` them, the tile's strips are gone with the result."""
        if keep and self._scratch:
            incoming = self._through(self._scratch, tile)
        else:
            incoming = self.waiting[tile] if keep else self.waiting.pop(tile, {})
        return (_AcrossTheBus if on_gpu() else Exchange)(self, incoming)

    def _through(self, file: ScratchFile, tile: Tile) -> dict[int, list[Strip]]:
        if tile in self._filed:
            return {
                index: [Strip(region, file.get(receipt)) for region, receipt in receipts]
                for index, receipts in self._filed[tile].items()
            }
        incoming = self.waiting.pop(tile, {})
        self._filed[tile] = {
            index: [(region, file.put(values)) for region, values in strips]
            for index, strips in incoming.items()
        }
        return incoming


class Exchange:
    """One tile's receiving and sending."""

    def __init__(self, seams: Seams, incoming: dict[int, list[Strip]]) -> None:
        self.seams, self.incoming = seams, incoming

    def receive(self, index: int, piece: Piece, add: bool) -> None:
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
                copy(strip.view, Sink(target.view, add=target.view))

    def send(self, receiver: Tile, index: int, piece: Piece) -> None:
        self.seams.waiting[receiver][index].append(Strip(piece.region, piece.array.copy()))

    def finish(self) -> None:
        """After this, the strips sent are with their receivers."""


class _AcrossTheBus(Exchange):
    """A transfer waits for all kernels before it, so a tile makes them at its start and its end."""

    def __init__(self, seams: Seams, incoming: dict[int, list[Strip]]) -> None:
        super().__init__(seams, incoming)
        self.offsets: dict[int, int] = {}
        self.outgoing: list[tuple[Tile, int, Piece]] = []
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

    def receive(self, index: int, piece: Piece, add: bool) -> None:
        offset = self.offsets.get(index, 0)
        for region, values in self.incoming.get(index, ()):
            view = piece.crop(region).view
            unpack(self.flat[values.dtype], offset, Sink(view, add=view if add else None))
            offset += values.size

    def send(self, receiver: Tile, index: int, piece: Piece) -> None:
        strip = piece.like()
        copy(piece.view, Sink(strip.view))
        self.outgoing.append((receiver, index, strip))

    def finish(self) -> None:
        if not self.outgoing:
            return
        arrays = jt.fetch_sync([strip.view.var for *_, strip in self.outgoing])
        for (receiver, index, strip), values in zip(self.outgoing, arrays, strict=True):
            self.seams.waiting[receiver][index].append(Strip(strip.region, values))
        self.outgoing.clear()
