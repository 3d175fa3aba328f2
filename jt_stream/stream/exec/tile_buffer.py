"""A rectangle of a map, in memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.copy import convert, copy, pick
from ...kernels.launch import allocate, on_gpu
from ...kernels.operands import BFLOAT16_BITS, Epilogue, Pair, View
from ...ops.function import from_numpy
from ..plan.axis_maps import Region, Span


class TileBuffer(NamedTuple):
    """`view` holds `region`, which is in the coordinates of the whole map."""

    view: View
    region: Region

    @classmethod
    def new(cls, batch: int, channels: int, region: Region, dtype: str) -> TileBuffer:
        """Uninitialised. An empty region gets a little memory too, so that kernels can take it."""
        height, width = region.shape
        shape = batch, channels, max(height, 1), max(width, 1)
        var = allocate(shape, BFLOAT16_BITS if dtype == "bfloat16" else dtype)
        return cls(View(var, 0, 0, 0, channels, height, width), region)

    def like(self, region: Region | None = None, dtype: str | None = None) -> TileBuffer:
        """A new piece of the same map."""
        view = self.view
        return TileBuffer.new(
            view.var.shape[0], view.channels, region or self.region, dtype or view.dtype
        )

    def cast(self, dtype: str, gain: float = 1.0) -> TileBuffer:
        """Times `gain`, in `dtype`. It is this piece itself if that changes nothing."""
        if dtype == self.view.dtype and gain == 1:
            return self
        result = self.like(dtype=dtype)
        convert(self.view, Epilogue(result.view), gain)
        return result

    def position(self, region: Region) -> Pair:
        """Where a region's corner lies, counted from ours."""
        rows, columns = self.region
        return region.rows.start - rows.start, region.columns.start - columns.start

    def crop(self, region: Region) -> TileBuffer:
        return TileBuffer(self.view.crop(*self.position(region), *region.shape), region)

    def zeroed(self) -> TileBuffer:
        return self.filled(0)

    def filled(self, value: float) -> TileBuffer:
        copy(self.view.crop(0, 0, 0, 0), Epilogue(self.view), fill=value)
        return self

    def compacted(self, kept: NDArray[np.bool_]) -> TileBuffer:
        """The positions that are kept, in one row."""
        places = np.flatnonzero(kept)[None]
        return self._picked(places, Region(Span(0, 1), Span(0, places.size)))

    def masked(self, kept: NDArray[np.bool_]) -> TileBuffer:
        """A copy that is zero where it is not kept."""
        return self._picked(
            np.where(kept, np.arange(kept.size).reshape(kept.shape), -1), self.region
        )

    def _picked(self, places: NDArray[Any], region: Region) -> TileBuffer:
        result = self.like(region)
        pick(self.view, from_numpy(places, "int32"), Epilogue(result.view))
        return result

    @property
    def array(self) -> NDArray[Any]:
        """The same memory, for NumPy to read and write."""
        assert not on_gpu(), "this would move the whole Var to the host"
        var, first, top, left, channels, height, width = self.view
        return var.data[:, first : first + channels, top : top + height, left : left + width]
