"""A seam in a program's arena: the strips that pass between two neighbouring tiles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ....kernels.copy import copy
from ....kernels.operands import Buffer, Epilogue
from ...plan.memory.arena import STRIP_ALIGNMENT, Name, aligned
from ...plan.regions import Region
from ...plan.stages import Stage
from ..program import Load, ProgramBuilder, Save
from .tile_buffer import TileBuffer


class Seam:
    """One strip for each map, in one buffer, so that it moves in one piece."""

    def __init__(
        self, program: ProgramBuilder, name: Name, parts: Iterable[tuple[int, Stage, Region]]
    ):
        self.name, self.strips, self._free = name, dict[int, TileBuffer](), 0
        self._start = program.placed(name, (0,), "uint8").offset
        for index, stage, region in parts:
            if region.area:
                self.strips[index] = TileBuffer.new(
                    stage.batch, stage.channels, region, stage.dtype, self._next
                )
        self.buffer = program.placed(name, (self._free,), "uint8")

    def _next(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        offset = aligned(self._free, STRIP_ALIGNMENT)
        strip = Buffer(None, self._start + offset, shape, dtype)
        self._free = offset + strip.nbytes
        return strip

    def keep(self, indices: Iterable[int]) -> None:
        """Shorten the seam to end with the last of these strips."""
        last = max(indices, default=-1)
        self.strips = {index: strip for index, strip in self.strips.items() if index <= last}
        ends = (strip.buffer.offset + strip.buffer.nbytes for strip in self.strips.values())
        self.buffer = self.buffer._replace(shape=(max(ends, default=self._start) - self._start,))

    def within(self, size: int) -> list[int]:
        """The maps whose strips lie in the first `size` bytes."""
        return [i for i, strip in self.strips.items() if strip.buffer.offset - self._start < size]

    def load(self, program: ProgramBuilder) -> None:
        if self.strips:
            program.add(Load(self.name, self.buffer))

    def save(self, program: ProgramBuilder) -> None:
        buffers = (strip.buffer for strip in self.strips.values())
        strips = tuple(own._replace(offset=own.offset - self._start) for own in buffers)
        if strips:
            program.add(Save(self.name, (self.buffer,), strips))


def send(seams: Sequence[Seam], index: int, held: TileBuffer) -> None:
    """Fill a map's strips from what the tile holds of it."""
    for seam in seams:
        if strip := seam.strips.get(index):
            copy(held.crop(strip.region).view, Epilogue(strip.view))
