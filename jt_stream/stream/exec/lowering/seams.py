"""A seam in a program: the strips that pass between two neighbouring tiles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ....kernels.calls.operands import Buffer, Epilogue
from ....kernels.movement.copy import convert
from ...plan.memory.arena import STRIP_ALIGNMENT, Name, aligned
from ...plan.regions import Region
from ...plan.stages import Stage
from ..program import ProgramBuilder
from .tile_buffer import TileBuffer


class Seam:
    """One strip of each map, packed into one buffer, so that they move in one piece."""

    def __init__(self, name: Name, parts: Iterable[tuple[int, Stage, Region]]) -> None:
        self.name, self.strips, self.nbytes = name, dict[int, TileBuffer](), 0
        for index, stage, region in parts:
            if region.area:
                self.strips[index] = TileBuffer.for_stage(stage, region, self._next)

    def _next(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        strip = Buffer(self.name, aligned(self.nbytes, STRIP_ALIGNMENT), shape, dtype)
        self.nbytes = strip.offset + strip.nbytes
        return strip

    def keep(self, indices: Iterable[int]) -> None:
        """Shorten the seam to end with the last of these strips."""
        last = max(indices, default=-1)
        self.strips = {index: strip for index, strip in self.strips.items() if index <= last}
        ends = (strip.buffer.offset + strip.buffer.nbytes for strip in self.strips.values())
        self.nbytes = max(ends, default=0)

    def within(self, size: int) -> list[int]:
        """Return the maps whose strips lie in the first `size` bytes."""
        return [index for index, strip in self.strips.items() if strip.buffer.offset < size]

    def load(self, program: ProgramBuilder) -> None:
        if self.strips:
            program.load(self.name, (self.nbytes,), "uint8", self.name)

    def save(self, program: ProgramBuilder) -> None:
        if self.strips:
            strips = tuple(strip.buffer for strip in self.strips.values())
            program.save(self.name, (self.nbytes,), "uint8", strips)


def send(seams: Sequence[Seam], index: int, held: TileBuffer) -> None:
    """Fill a map's strips from what the tile holds of it."""
    for seam in seams:
        if strip := seam.strips.get(index):
            convert(held.crop(strip.region).view, Epilogue(strip.view))
