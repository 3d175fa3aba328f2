"""The backward pass of one phase: in reverse, recomputing each tile that has a gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

from ...kernels.copy import convert
from ...kernels.launch import allocate
from ...kernels.operands import UNBOUNDED, Epilogue
from ..plan.axis_maps import Region
from ..plan.grid import Tile
from ..storage.seams import Seams
from ..storage.source import Source
from ..storage.store import Gradients, Store
from .forward import ForwardPass, Pieces
from .loss_scale import largest
from .lowering.base import Epilogues, State, pass_on
from .tile_buffer import TileBuffer


class Seed(NamedTuple):
    """What `Reducer.scatter` takes, and whether a cell of the end gets any gradient."""

    prepared: Any
    reaches: Callable[[Region], bool]


class BackwardPass:
    """One backward pass, with all gradients multiplied by `gain`.

    It starts from the `seeds` of the ends, and from the gradients that
    `later` phases left.
    """

    def __init__(
        self,
        walk: ForwardPass,
        states: dict[int, State],
        seeds: Mapping[int, Seed],
        later: Sequence[Gradients],
        gain: float,
    ) -> None:
        self.walk, self.states, self.seeds, self.later, self.gain = walk, states, seeds, later, gain
        self.links, self.grid, job = walk.links, walk.grid, walk.job
        self.seam_grads = job.passing_seams(sparse=True)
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
        for handover, left in zip(walk.taken, self.left, strict=True):
            left.indices = {
                index for index in handover.indices & active if self.links[index].learns
            }

    def run(self) -> None:
        walk, group = self.walk, self.walk.job.group
        for tiles, seams in walk.blocks(self.states, self._has_gradient):
            visits = walk.job.visit(
                tiles[::-1], "backward", walk.number, self.sources, self._has_gradient
            )
            for tile, pieces in visits:
                self._hand_on(tile, self._differentiate(tile, pieces, seams))
                pieces.clear()  # before the next tile allocates
            del seams  # before the next block writes
        for left in self.left:
            left.largest = max(group.gather(left.largest))

    def _seeded(self, index: int, tile: Tile) -> bool:
        cell = self.grid.cell(index, tile)
        return index in self.seeds and bool(cell.area) and self.seeds[index].reaches(cell)

    def _has_gradient(self, tile: Tile) -> bool:
        return (
            tile in self.seam_grads.waiting
            or any(left.store.maps_of(tile) for left in self.later)
            or any(self._seeded(index, tile) for index in self.seeds)
        )

    def _differentiate(self, tile: Tile, pieces: Pieces, seams: Seams) -> Pieces:
        """Add the tile's share to the sums. Returns the gradients of maps that the phase reads."""
        walk, kept = self.walk, {}
        walk.load(self.loaded, tile, pieces)
        exchange = seams.visit(tile)
        for index in sorted(self.computed):
            learns = self.links[index].learns
            kept[index] = walk.compute(index, tile, pieces, self.states[index], exchange, learns)
        exchange = self.seam_grads.visit(tile)
        grads: Pieces = {}

        def epilogue(index: int) -> Epilogue | None:
            held, link = pieces[index], self.links[index]
            if not link.learns or not held.region.area:
                return None
            earlier = grads.get(index)
            grads[index] = earlier or held.like()
            gate = None if link.node.bounds == UNBOUNDED else held.view
            add = earlier.view if earlier else None
            return Epilogue(grads[index].view, None, add, gate, link.node.bounds)

        # These, like seam gradients, were gated where they were made.
        for left in self.later:
            for index in left.store.maps_of(tile):
                grad, factor = left.store.get(index, tile), self.gain / left.gain
                if total := grads.get(index):
                    convert(grad.view, Epilogue(total.view, add=total.view), factor)
                else:
                    grads[index] = grad.cast(grad.view.dtype, factor)
        for index in reversed(walk.phase.nodes):
            cell, sources = self.grid.cell(index, tile), walk.inputs(index)
            epilogues = lambda i, sources=sources: epilogue(sources[i])  # noqa: E731
            if index in self.seeds and self._seeded(index, tile):
                self._scatter(index, [pieces[source] for source in sources], cell, epilogues)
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
                node.backward(state, inputs, own.crop(cell), epilogues, kept.pop(index, None))
        exchange.finish()
        return grads

    def _scatter(
        self, index: int, inputs: Sequence[TileBuffer], cell: Region, epilogues: Epilogues
    ) -> None:
        end, prepared = self.walk.ends[index], self.seeds[index].prepared
        if (kept := self.walk.job.kept(index, cell)) is None:
            end.scatter(prepared, inputs, cell, epilogues)
            return
        parts = [source.like(cell) for source in inputs]
        cells = [source.crop(cell) for source in inputs]
        end.scatter(prepared, cells, cell, lambda i: Epilogue(parts[i].view))
        for number, (part, source) in enumerate(zip(parts, inputs, strict=True)):
            pass_on(part.masked(kept), source, epilogues(number))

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
                if self.links[0].dtype == "float16" and grads[index].region.area:
                    left.largest = max(left.largest, largest(values))

    def is_finite(self) -> bool:
        sums = [
            total for state in self.states.values() for total in state.sums if total is not None
        ]
        arrays = [var.data for var in (*sums, *self.source_grads.values())]
        parts = *arrays, *(left.largest for left in self.left)
        return all(self.walk.job.group.gather(all(np.isfinite(part).all() for part in parts)))


def _zeros_on_host(source: Source, dtype: str) -> jt.Var:
    var = allocate(tuple(source.var.shape), dtype)  # type: ignore[union-attr]
    var.data[...] = 0
    return var
