"""`TileBuffer`: a region of a map in a program's memory, and the copies that move it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ....kernels.copy import convert, copy, pick
from ....kernels.launch import allocate
from ....kernels.operands import BFLOAT16_BITS, Buffer, Epilogue, View
from ...plan.regions import Region

#: Gives the buffer of a shape and a dtype.
Allocator = Callable[[tuple[int, ...], str], Buffer]


class TileBuffer(NamedTuple):
    """`view` holds `region`. Regions that meet in one operation count from one corner."""

    view: View
    region: Region

    @classmethod
    def new(
        cls, batch: int, channels: int, region: Region, dtype: str, allocator: Allocator = allocate
    ) -> TileBuffer:
        """An empty region gets a little memory too, so that kernels can take it."""
        height, width = region.shape
        shape = batch, channels, max(height, 1), max(width, 1)
        buffer = allocator(shape, BFLOAT16_BITS if dtype == "bfloat16" else dtype)
        return cls(View(buffer, 0, 0, 0, channels, height, width), region)

    @property
    def buffer(self) -> Buffer:
        """All the memory that the view is a part of."""
        return self.view.var

    def like(
        self, region: Region | None = None, dtype: str = "", allocator: Allocator = allocate
    ) -> TileBuffer:
        """A new buffer for the same map, by default in the step's scratch."""
        batch, view = self.buffer.shape[0], self.view
        return self.new(batch, view.channels, region or self.region, dtype or view.dtype, allocator)

    def cast(self, dtype: str) -> TileBuffer:
        """This buffer itself, if it has that dtype."""
        if dtype == self.view.dtype:
            return self
        result = self.like(dtype=dtype)
        convert(self.view, Epilogue(result.view))
        return result

    def moved(self, corner: tuple[int, ...]) -> TileBuffer:
        """The same memory, counted so that its corner lies here."""
        return TileBuffer(self.view, Region.at(corner, self.region.shape))

    def position(self, region: Region) -> Any:
        """Where a region's corner lies, counted from ours."""
        return tuple(a.start - b.start for a, b in zip(region, self.region, strict=True))

    def crop(self, region: Region) -> TileBuffer:
        return TileBuffer(self.view.crop(*self.position(region), *region.shape), region)

    def filled(self, value: float) -> TileBuffer:
        copy(self.view.crop(0, 0, 0, 0), Epilogue(self.view), fill=value)
        return self

    def picked(self, places: Buffer, region: Region) -> TileBuffer:
        """A copy in which each position has the pixel at its place, or 0 if that is -1."""
        result = self.like(region)
        pick(self.view, places, Epilogue(result.view))
        return result


def one_sample(view: View) -> View:
    """A view of all channels, with the planes of all samples as the channels of one."""
    batch, channels, *size = view.var.shape
    assert view.channels == channels
    return view._replace(
        var=view.var._replace(shape=(1, batch * channels, *size)), channels=batch * channels
    )


def to_one_sample(target: Epilogue) -> Epilogue:
    out, add, gate = (view and one_sample(view) for view in (target.out, target.add, target.gate))
    return target._replace(out=out, add=add, gate=gate)  # type: ignore[arg-type]


def pass_on(grad: TileBuffer, source: TileBuffer, target: Epilogue | None) -> None:
    """Give an input the gradient of a part of it, and zero for the rest."""
    if target:
        copy(grad.view, target, at=source.position(grad.region))


def write_grad(
    source: TileBuffer, region: Region, target: Epilogue | None, write: Callable[[Epilogue], None]
) -> None:
    """For kernels that `write` exactly `region` of an input's gradient, and none of the rest."""
    if target and region == source.region:
        write(target)
    elif target:
        part = source.like(region)
        write(Epilogue(part.view))
        pass_on(part, source, target)
