"""The forward pass of one phase, in raster order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jittor as jt

from ..plan.grid import Tile
from ..storage.seams import Exchange, Seams
from ..storage.store import Handover
from .job import Job
from .lowering.base import State
from .reducers.outputs import Reducer
from .tile_buffer import TileBuffer

Pieces = dict[int, TileBuffer]


def _copy_from_above(tile: Tile, source: Seams, target: Seams) -> None:
    above = tile[0] - 1, tile[1]
    target.post(above, tile, source.parcels(tile).get(above, {}))


class ForwardPass:
    """What a phase keeps from its forward pass for its backward pass."""

    def __init__(
        self, job: Job, number: int, taken: Sequence[Handover], given: Sequence[Handover]
    ) -> None:
        self.job, self.number, self.taken, self.given = job, number, taken, given
        self.links, self.grid, self.phase = job.links, job.grid, job.phases[number]
        self.ends = {i: n for i in self.phase.nodes if isinstance(n := self.links[i].node, Reducer)}
        self._last_reader = {i: index for index in self.phase.nodes for i in self.inputs(index)}
        learns = any(self.links[index].learns for index in self.phase.nodes)
        self.keeps_seams = learns and not jt.flags.no_grad
        #: Those that the backward pass starts from.
        self.seams = job.lasting_seams()

    def inputs(self, index: int) -> tuple[int, ...]:
        return self.links[index].layer.inputs

    def forward(self, states: Mapping[int, State]) -> None:
        block = self.job.waiting.block if self.keeps_seams else 0
        seams = self.seams if self.keeps_seams and not block else self.job.passing_seams()
        for tile, pieces in self.job.visit(
            self.grid.tiles(), "forward", self.number, self.phase.sources
        ):
            if block and tile[0] % block == 0:
                _copy_from_above(tile, seams, self.seams)
            self._advance(tile, pieces, states, seams, again=False)

    def blocks(
        self, states: Mapping[int, State], wanted: Callable[[Tile], bool]
    ) -> Iterator[tuple[list[Tile], Seams]]:
        """From the last, each block of tiles in which one is wanted, with all its seams."""
        job, tiles = self.job, self.grid.tiles()
        if not job.waiting.block:
            yield tiles, self.seams
            return
        groups = itertools.groupby(tiles, lambda tile: tile[0] // job.waiting.block)
        for block in reversed([list(group) for _, group in groups]):
            if any(map(wanted, block)):
                seams = job.lasting_seams(apart=True)
                for tile, pieces in job.visit(
                    block, "forward again", self.number, self.phase.sources
                ):
                    _copy_from_above(tile, self.seams, seams)
                    self._advance(tile, pieces, states, seams, again=True)
                yield block, seams
                del seams

    def _advance(
        self, tile: Tile, pieces: Pieces, states: Mapping[int, State], seams: Seams, again: bool
    ) -> None:
        """Run one tile. Doing so `again` only makes its seams."""
        exchange = seams.visit(tile)
        for index in self.phase.nodes:
            self.load(self.inputs(index), tile, pieces)
            if index not in self.ends:
                self.compute(index, tile, pieces, states[index], exchange, keep=False)
                for receiver, region in self.grid.seams_from(index, tile):
                    exchange.send(receiver, index, pieces[index].crop(region))
                if index in self.phase.stores and not again:
                    self.given[0].maps.put(index, tile, pieces[index])
            elif not again and (cell := self.grid.cell(index, tile)).area:
                cells = [pieces[source].crop(cell) for source in self.inputs(index)]
                self.ends[index].gather(states[index], cells, self.job.kept(index, cell))
                del cells
            for done in (index, *self.inputs(index)):
                if self._last_reader.get(done, index) == index:
                    pieces.pop(done, None)
        exchange.finish()

    def load(self, indices: Iterable[int], tile: Tile, pieces: Pieces) -> None:
        for index in indices:
            if index not in pieces:
                holder = next(h for h in (*self.taken, *self.given) if index in h.indices)
                pieces[index] = holder.maps.get(index, tile)

    def compute(
        self, index: int, tile: Tile, pieces: Pieces, state: State, exchange: Exchange, keep: bool
    ) -> Any:
        """Add what the tile holds of one map to the pieces. Returns what its node keeps."""
        link, cell = self.links[index], self.grid.cell(index, tile)
        batch, channels = link.value.shape[:2]
        piece = pieces[index] = TileBuffer.new(
            batch, channels, self.grid.held(index, tile), link.dtype
        )
        if self.grid.has_gaps(index, tile):
            piece.filled(1)  # nothing that counts reads it, and no logarithm or root minds
        exchange.receive(index, piece, add=False)
        if not cell.area:
            return None
        inputs = [pieces[source] for source in link.layer.inputs]
        return link.node.forward(state, inputs, piece.crop(cell), keep)
