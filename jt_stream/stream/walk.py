"""The passes of one phase: forwards in raster order, and backwards with each tile recomputed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jittor as jt
import numpy as np

from ..kernels.copy import convert
from ..kernels.launch import allocate
from ..kernels.operands import UNBOUNDED, Sink
from .cuts import Tile
from .job import Job
from .nodes.base import State
from .nodes.ends import End
from .piece import Piece
from .scaling import largest
from .seams import Exchange, Seams
from .source import Source
from .store import Gradients, Handover, Store

Pieces = dict[int, Piece]


class Walk:
    """What a phase keeps from its forward pass for its backward pass."""

    def __init__(
        self, job: Job, number: int, taken: Sequence[Handover], given: Sequence[Handover]
    ) -> None:
        self.job, self.number, self.taken, self.given = job, number, taken, given
        self.links, self.grid, self.phase = job.links, job.grid, job.phases[number]
        self.ends = {i: n for i in self.phase.nodes if isinstance(n := self.links[i].node, End)}
        learns = any(self.links[index].learns for index in self.phase.nodes)
        self.keeps_seams = learns and not jt.flags.no_grad
        self.seams = Seams(job.seam_file)

    def inputs(self, index: int) -> tuple[int, ...]:
        return self.links[index].layer.inputs

    def forward(self, states: Mapping[int, State]) -> None:
        last_reader = {i: index for index in self.phase.nodes for i in self.inputs(index)}
        for tile, pieces in self.job.tiles("forward", self.number, self.phase.sources):
            exchange = self.seams.visit(tile, self.keeps_seams)
            for index in self.phase.nodes:
                self._advance(index, tile, pieces, states[index], exchange)
                for done in (index, *self.inputs(index)):
                    if last_reader.get(done, index) == index:
                        pieces.pop(done, None)
            exchange.finish()

    def _advance(
        self, index: int, tile: Tile, pieces: Pieces, state: State, exchange: Exchange
    ) -> None:
        self.load(self.inputs(index), tile, pieces)
        if index in self.ends:
            if (cell := self.grid.cell(index, tile)).area:
                self.ends[index].gather(state, [pieces[i].crop(cell) for i in self.inputs(index)])
            return
        self.compute(index, tile, pieces, state, exchange, keep=False)
        for receiver, region in self.grid.seams_from(index, tile):
            exchange.send(receiver, index, pieces[index].crop(region))
        if index in self.phase.stores:
            self.given[0].maps.put(index, tile, pieces[index])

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
        piece = pieces[index] = Piece.new(batch, channels, self.grid.held(index, tile), link.dtype)
        exchange.receive(index, piece, add=False)
        if not cell.area:
            return None
        inputs = [pieces[source] for source in link.layer.inputs]
        return link.node.forward(state, inputs, piece.crop(cell), keep)


class WalkBack:
    """One backward pass, with all gradients multiplied by `gain`.

    It starts from the `seeds`, which are what `End.scatter` takes, and from the gradients that
    `later` phases left.
    """

    def __init__(
        self,
        walk: Walk,
        states: dict[int, State],
        seeds: Mapping[int, Any],
        later: Sequence[Gradients],
        gain: float,
    ) -> None:
        self.walk, self.states, self.seeds, self.later, self.gain = walk, states, seeds, later, gain
        self.links, self.grid, job = walk.links, walk.grid, walk.job
        self.seam_grads = Seams()
        #: For each handover taken, and for each source that learns.
        self.left = [Gradients(Store(job.map_file()), gain) for _ in walk.taken]
        self.source_grads = {
            index: _zeros_on_host(job.sources[index], job.dtype)
            for index in walk.phase.sources
            if self.links[index].learns
        }
        self._choose_work()

    def _choose_work(self) -> None:
        """Which maps are read back and which computed again, for the gradients that were given."""
        walk = self.walk
        active = {*self.seeds, *(index for left in self.later for index in left.indices)}
        needed, self.computed = set(active), set()
        for index in reversed(walk.phase.nodes):
            link = self.links[index]
            stored = index in walk.phase.stores and not link.layer.kept
            if index in needed and not stored and index not in walk.ends:
                self.computed.add(index)
            if index in active and link.learns:
                active.update(link.layer.inputs)
            if index in self.computed or (index in active and link.learns):
                needed.update(link.layer.inputs)
        self.sources = needed & walk.phase.sources
        self.loaded = needed - self.computed - self.sources - walk.ends.keys()

    def run(self) -> None:
        walk = self.walk
        for tile, pieces in walk.job.tiles("backward", walk.number, self.sources):
            self._hand_on(tile, self._differentiate(tile, pieces))
            pieces.clear()  # before the next tile allocates

    def _differentiate(self, tile: Tile, pieces: Pieces) -> Pieces:
        """Add the tile's share to the sums. Returns the gradients of maps that the phase reads."""
        walk, kept = self.walk, {}
        walk.load(self.loaded, tile, pieces)
        exchange = walk.seams.visit(tile, keep=True)
        for index in sorted(self.computed):
            learns = self.links[index].learns
            kept[index] = walk.compute(index, tile, pieces, self.states[index], exchange, learns)
        exchange = self.seam_grads.visit(tile, keep=False)
        grads: Pieces = {}

        def sink(index: int) -> Sink | None:
            held, link = pieces[index], self.links[index]
            if not link.learns or not held.region.area:
                return None
            earlier = grads.get(index)
            grads[index] = earlier or held.like()
            gate = None if link.node.bounds == UNBOUNDED else held.view
            add = earlier.view if earlier else None
            return Sink(grads[index].view, None, add, gate, link.node.bounds)

        # These, like seam gradients, were gated where they were made.
        for left in self.later:
            for index in left.store.maps_of(tile):
                grad, factor = left.store.get(index, tile), self.gain / left.gain
                if total := grads.get(index):
                    convert(grad.view, Sink(total.view, add=total.view), factor)
                else:
                    grads[index] = grad.cast(grad.view.dtype, factor)
        for index in reversed(walk.phase.nodes):
            cell, sources = self.grid.cell(index, tile), walk.inputs(index)
            sinks = lambda i, sources=sources: sink(sources[i])  # noqa: E731
            if index in self.seeds and cell.area:
                inputs = [pieces[source] for source in sources]
                walk.ends[index].scatter(self.seeds[index], inputs, cell, sinks)
            if index in exchange.incoming:
                grads[index] = grads.get(index) or pieces[index].like().zeroed()
                exchange.receive(index, grads[index], add=True)
            pieces.pop(index, None)  # its readers have all run
            if (own := grads.pop(index, None)) is None:
                continue
            for sender, region in self.grid.seams_into(index, tile):
                exchange.send(sender, index, own.crop(region))
            if cell.area:
                inputs = [pieces[source] for source in sources]
                node, state = self.links[index].node, self.states[index]
                node.backward(state, inputs, own.crop(cell), sinks, kept.pop(index, None))
        exchange.finish()
        return grads

    def _hand_on(self, tile: Tile, grads: Pieces) -> None:
        job = self.walk.job
        for index in self.source_grads.keys() & grads.keys():
            grad = grads[index].cast(job.dtype)
            scale = (job.sources[index].scale / self.gain).astype(job.dtype)[:, None, None]
            rows, columns = (slice(*span) for span in grad.region)
            own = job.sources[index].gradient
            total = self.source_grads[index].data if own is None else own
            total[:, :, rows, columns] += grad.view.var.data * scale
        for handover, left in zip(self.walk.taken, self.left, strict=True):
            for index in handover.indices & grads.keys():
                values = left.store.put(index, tile, grads[index])
                left.indices.add(index)
                if self.links[0].dtype == "float16" and grads[index].region.area:
                    left.largest = max(left.largest, largest(values))

    def is_finite(self) -> bool:
        sums = [
            total for state in self.states.values() for total in state.sums if total is not None
        ]
        arrays = [var.data for var in (*sums, *self.source_grads.values())]
        return all(np.isfinite(part).all() for part in (*arrays, *(g.largest for g in self.left)))


def _zeros_on_host(source: Source, dtype: str) -> jt.Var:
    var = allocate(tuple(source.var.shape), dtype)  # type: ignore[union-attr]
    var.data[...] = 0
    return var
