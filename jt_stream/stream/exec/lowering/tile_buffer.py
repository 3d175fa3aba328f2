"""`TileBuffer`: a region of a map in a program's memory, and the copies that move it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ....kernels.calls.launch import allocate
from ....kernels.calls.operands import Buffer, Epilogue, View, padded, stored_as
from ....kernels.movement.copy import convert, copy, fill_around
from ...ir.spec import CHANNELS_LAST
from ...plan.regions import Region
from ...plan.stages import Stage

#: A function that returns a buffer of a given shape and dtype.
Allocator = Callable[[tuple[int, ...], str], Buffer]


class TileBuffer(NamedTuple):
    """A `view` of a `region` of a map. All regions in one operation count from the same corner."""

    view: View
    region: Region

    @classmethod
    def new(
        cls,
        planes: tuple[int, int],
        region: Region,
        dtype: str,
        channels_last: bool = False,
        allocator: Allocator = allocate,
    ) -> TileBuffer:
        """Allocate a dense buffer. An empty region gets a little memory too, for kernels' sake."""
        (samples, channels), size = planes, [max(n, 1) for n in region.shape]
        stored_channels = padded(channels) if channels_last else channels
        shape = samples, stored_channels, math.prod(size[:-1]), size[-1]
        lay_out = View.channels_last if channels_last else View.of
        view = lay_out(allocator(shape, stored_as(dtype)), (*planes, *size))
        return cls(view.crop([0] * len(size), region.shape), region)

    @classmethod
    def for_stage(cls, stage: Stage, region: Region, allocator: Allocator) -> TileBuffer:
        is_last = stage.memory_format == CHANNELS_LAST
        return cls.new((stage.batch, stage.channels), region, stage.dtype, is_last, allocator)

    @property
    def buffer(self) -> Buffer:
        """All the memory that the view is a part of."""
        return self.view.var

    def like(self, region: Region | None = None, dtype: str = "") -> TileBuffer:
        """Return a new buffer for the same planes, in the step's scratch."""
        view, region = self.view, region or self.region
        return self.new(view.planes, region, dtype or view.dtype, view.is_channels_last)

    def cast(self, dtype: str) -> TileBuffer:
        """Return a copy in another dtype, or this buffer itself if it has that dtype."""
        if dtype == self.view.dtype:
            return self
        result = self.like(dtype=dtype)
        convert(self.view, Epilogue(result.view))
        return result

    def moved(self, corner: tuple[int, ...]) -> TileBuffer:
        """Return the same memory, with its region shifted to start at `corner`."""
        return TileBuffer(self.view, Region.at(corner, self.region.shape))

    def position(self, region: Region) -> Any:
        """Return the offset of a region's corner from this buffer's corner."""
        return tuple(a.start - b.start for a, b in zip(region, self.region, strict=True))

    def crop(self, region: Region) -> TileBuffer:
        return TileBuffer(self.view.crop(self.position(region), region.shape), region)

    def widened(self, region: Region) -> TileBuffer:
        """Like `crop`, for a region that may reach into the frame and on into the next row."""
        view = self.view.shifted(self.position(region), region.shape)
        steps = (view.sample, view.plane, view.slice, view.row, view.column)
        counts = (view.samples, view.channels + view.padding, *view.size)
        last = view.origin + sum(step * (n - 1) for step, n in zip(steps, counts, strict=True))
        assert 0 <= view.origin <= last < math.prod(self.buffer.shape), "a window leaves its frame"
        return TileBuffer(view, region)

    def filled(self, value: float, but: Region | None = None) -> TileBuffer:
        """Fill the buffer with a value, except in the region `but`, and return it."""
        kept = self.region.overlap(but or Region.at(self.region.corner, [0] * len(self.region)))
        fill_around(self.view, self.position(kept), kept.shape, value)
        return self


def narrowed(target: Epilogue, source: TileBuffer, part: Region) -> Epilogue:
    """Return the epilogue for a `part` of an input's gradient, and give the rest zero."""
    if not target.add:
        TileBuffer(target.out, source.region).filled(0, but=part)
    return target.through(lambda view: TileBuffer(view, source.region).crop(part).view)


def pass_on(grad: TileBuffer, source: TileBuffer, target: Epilogue | None) -> None:
    """Copy the gradient of a part of an input to its target, with zero for the rest."""
    if target:
        copy(grad.view, target, at=source.position(grad.region))
