"""Nodes that make no map for other nodes, and those of them that are outputs.

An end takes in its cells one by one and has a result when its phase is over.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....kernels.copy import convert
from ....kernels.launch import FLOATS
from ....kernels.operands import Epilogue, View
from ....ops.function import cast, on_host
from ....ops.ranks import broadcast
from ...plan.axis_maps import Region, Span
from ..lowering.base import Epilogues, Node, State, pass_on
from ..process_group import ProcessGroup
from ..tile_buffer import TileBuffer

Kept = NDArray[np.bool_] | None


def _part(array: NDArray[Any], cell: Region) -> NDArray[Any]:
    return array[..., slice(*cell.rows), slice(*cell.columns)]


class Reducer(Node):
    def clear(self, state: State, dtype: str, group: ProcessGroup) -> None:
        """Called first, if some cells will never be gathered."""

    def gather(self, state: State, cells: Sequence[TileBuffer], kept: Kept) -> None:
        """Take in the `kept` positions, or all, of one cell of each input, in `state.memo`."""
        raise NotImplementedError

    def share(
        self, state: State, group: ProcessGroup, owners: Iterable[tuple[Region, int]]
    ) -> None:
        """Take in what the other ranks gathered. `owners` has each cell and its rank."""
        raise NotImplementedError

    def result(self, state: State) -> tuple[Any, Any]:
        """The result, and what the backward pass needs to know of the forward pass."""
        raise NotImplementedError

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        """About the largest gradient that `scatter` will write, before any gain."""
        raise NotImplementedError

    def reach(self, found: Any, upstream: jt.Var) -> Callable[[Region], bool]:
        """Tells whether a cell may get any gradient."""
        some = bool(on_host(upstream).any())
        return lambda _: some

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        """What `scatter` needs, in the compute dtype, for the gradient `upstream * gain`."""
        raise NotImplementedError

    def scatter(
        self, prepared: Any, inputs: Sequence[TileBuffer], cell: Region, epilogues: Epilogues
    ) -> None:
        """Write the gradient of one cell of each input."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Output(Reducer):
    """Assembles an NCHW map."""

    shape: tuple[int, ...]

    @property
    def _whole(self) -> Region:
        return Region(Span(0, self.shape[2]), Span(0, self.shape[3]))

    def clear(self, state: State, dtype: str, group: ProcessGroup) -> None:
        state.memo = TileBuffer.new(self.shape[0], self.shape[1], self._whole, dtype).zeroed()

    def gather(self, state: State, cells: Sequence[TileBuffer], kept: Kept) -> None:
        x = cells[0] if kept is None else cells[0].masked(kept)
        state.memo = state.memo or x.like(self._whole, FLOATS[x.view.dtype][1])
        convert(x.view, Epilogue(state.memo.crop(x.region).view))

    def share(
        self, state: State, group: ProcessGroup, owners: Iterable[tuple[Region, int]]
    ) -> None:
        group.add_up_map(state.memo.view.var)

    def reach(self, found: Any, upstream: jt.Var) -> Callable[[Region], bool]:
        values = on_host(upstream)
        return functools.cache(lambda cell: bool(_part(values, cell).any()))

    def result(self, state: State) -> tuple[Any, Any]:
        return state.memo.view.var, None

    def magnitude(self, found: Any, upstream: jt.Var) -> float:
        return float(upstream.abs().max().item())

    def prepare(self, found: Any, upstream: jt.Var, gain: float, dtype: str) -> Any:
        return TileBuffer(View.of(cast(upstream, dtype)), self._whole), gain

    def scatter(
        self, prepared: Any, inputs: Sequence[TileBuffer], cell: Region, epilogues: Epilogues
    ) -> None:
        upstream, gain = prepared
        pass_on(upstream.crop(cell).cast(inputs[0].view.dtype, gain), inputs[0], epilogues(0))


@dataclass(frozen=True, eq=False)
class Written(Reducer):
    """Writes a map into the user's array, which is viewed with its rows and columns last."""

    array: NDArray[Any]

    def clear(self, state: State, dtype: str, group: ProcessGroup) -> None:
        self.array[...] = 0
        group.gather(None)  # ranks may share the file

    def share(
        self, state: State, group: ProcessGroup, owners: Iterable[tuple[Region, int]]
    ) -> None:
        for cell, owner in owners:
            part = _part(self.array, cell)
            part[...] = broadcast(np.asarray(part), owner)

    def gather(self, state: State, cells: Sequence[TileBuffer], kept: Kept) -> None:
        x = cells[0] if kept is None else cells[0].masked(kept)
        wide = x.like(dtype=FLOATS[x.view.dtype][1])
        convert(x.view, Epilogue(wide.view))
        part = _part(self.array, x.region)
        part[...] = wide.view.var.numpy().reshape(part.shape)

    def result(self, state: State) -> tuple[Any, Any]:
        return None, None
