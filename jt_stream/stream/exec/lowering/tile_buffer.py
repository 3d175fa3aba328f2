"""`TileBuffer`: a region of a map in a program's memory, and the copies that move it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
        shape = batch, channels, *(max(n, 1) for n in region.shape)
        buffer = allocator(shape, BFLOAT16_BITS if dtype == "bfloat16" else dtype)
        return cls(_part(View.of(buffer), region.within(region)), region)

    @property
    def buffer(self) -> Buffer:
        """All the memory that the view is a part of."""
        return self.view.var

    @property
    def planes(self) -> tuple[int, int]:
        """Its samples and channels."""
        if self.view.is_stack:
            return self.buffer.shape[0], self.view.channels // self.buffer.shape[0]
        return self.view.planes

    def like(
        self, region: Region | None = None, dtype: str = "", allocator: Allocator = allocate
    ) -> TileBuffer:
        """A new buffer for the same map, by default in the step's scratch."""
        return self.new(*self.planes, region or self.region, dtype or self.view.dtype, allocator)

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
        return TileBuffer(_part(self.view, region.within(self.region)), region)

    def filled(self, value: float) -> TileBuffer:
        copy(self.view.nothing(self.view.samples), Epilogue(self.view), fill=value)
        return self

    def picked(self, places: Buffer, region: Region) -> TileBuffer:
        """A copy in which each position has the pixel at its place, or 0 if that is -1."""
        result = self.like(region)
        pick(self.view, places, Epilogue(result.view))
        return result


def _part(view: View, region: Region) -> View:
    *depth, rows, columns = region
    view = view.take(range(*depth[0])) if depth else view
    return view.crop(rows.start, columns.start, rows.size, columns.size)


def by_sample(*operands: Any) -> Iterator[Any]:
    """Views and epilogues as kernels that tell samples apart take them: stacks one at a time.

    The first is a view of all its samples. None stays None.
    """
    count = operands[0].var.shape[0] if operands[0].is_stack else 1
    for sample in range(count):

        def own(view: View, sample: int = sample) -> View:
            return view.select(sample * view.channels // count, view.channels // count)

        yield [x and (x.through(own) if isinstance(x, Epilogue) else own(x)) for x in operands]


def narrowed(target: Epilogue, source: TileBuffer, part: Region) -> Epilogue:
    """The epilogue for a part of an input's gradient. The rest gets none."""
    if part != source.region and not target.add:
        TileBuffer(target.out, source.region).filled(0)
    return target.through(lambda view: TileBuffer(view, source.region).crop(part).view)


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
