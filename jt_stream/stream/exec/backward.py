"""The backward pass of one phase: in reverse, recomputing each tile that has a gradient."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...kernels.launch import allocate
from ..counters import COUNTS
from ..ir import ops
from ..plan.memory.arena import Name
from ..plan.regions import Region, Tile, neighbour
from ..storage.arenas import Block
from ..storage.source import Source
from ..storage.store import Store
from .cache import Programs
from .forward import ForwardPass, Visit
from .loss_scale import largest
from .lowering.programs import BackwardTile, BackwardWork, backward_program
from .program import Save
from .reducers.base import Seed
from .workspace import Constants


@dataclass
class Gradients:
    """The gradients of the maps `indices` of an earlier phase, times `loss_scale`."""

    store: Store
    loss_scale: float
    indices: frozenset[int]
    #: In float16, the greatest that is stored.
    largest: float = 0.0


class BackwardPass:
    """It starts from the `seeds` of the reducers, and from the gradients that `later` phases left.

    All its gradients are multiplied by `loss_scale`.
    """

    def __init__(
        self,
        sweep: ForwardPass,
        seeds: Mapping[int, Seed],
        later: Sequence[Gradients],
        loss_scale: float,
    ) -> None:
        self.sweep, self.seeds, self.later, self.loss_scale = sweep, seeds, later, loss_scale
        execution, active = sweep.execution, self._choose_work(()).active
        self.seam_grads = execution.stores.passing_seams()
        #: By the phase that made the maps.
        self.left = {
            maker: Gradients(execution.stores.maps(), loss_scale, active.intersection(maps))
            for maker, reader, maps in execution.schedule.handovers
            if reader == sweep.number
        }
        self.source_grads = {
            index: _zeros_on_host(execution.sources[index], execution.schedule.graph.dtype)
            for index in sweep.phase.sources
            if sweep.stages[index].requires_grad
        }
        self.totals: dict[tuple[int, int], jt.Var] = {}

    def _choose_work(self, retained: Container[int]) -> BackwardWork:
        """Which maps are read back and which computed again, for the gradients that were given."""
        stages, phase = self.sweep.stages, self.sweep.phase
        active = {*self.seeds, *(index for left in self.later for index in left.indices)}
        needed, computed = set[int](), set[int]()
        for index in reversed(phase.steps):
            op, inputs = stages[index].op, stages[index].inputs
            remembers = isinstance(op, ops.MaxPool) and index in active  # its winners
            if index not in retained and (
                remembers or (index in needed and index not in phase.stores)
            ):
                computed.add(index)
            if index in active:
                active.update(source for source in inputs if stages[source].requires_grad)
            if index in active or index in computed:
                needed.update(inputs)
        factors = tuple(self.loss_scale / left.loss_scale for left in self.later)
        return BackwardWork(
            frozenset(active), frozenset(computed), frozenset(needed - computed), factors
        )

    def run(self, constants: Mapping[int, Constants]) -> None:
        """Afterwards `totals`, `source_grads` and `left` have this rank's gradients."""
        with self.sweep.execution.lease.block() as block:
            self._run(block, constants)

    def _run(self, block: Block, constants: Mapping[int, Constants]) -> None:
        sweep = self.sweep
        tiles = sweep.execution.tiles.grid.tiles()
        # Unless a later call has taken the memory.
        found = bool(tiles) and block.holds((sweep.number, tiles[0]))
        work = self._choose_work(sweep.retained if found else ())
        sources = work.loaded.intersection(sweep.phase.sources)

        def key(tile: Tile) -> Hashable:
            return (sweep.number, tile) if found else None

        seeds = {
            Name("seed", index, part): var
            for index, seed in self.seeds.items()
            for part, var in enumerate(seed.tables)
        }
        workspace = sweep.workspace(block, constants, seeds)
        programs = Programs(backward_program, sweep.spec(workspace, True))
        for tiles, seams in sweep.blocks(workspace, self._has_gradient, key):
            for tile, pixels in sweep.visit(tiles[::-1], "backward", sources, self._has_gradient):
                visit = _BackwardVisit(self, tile, pixels, seams)
                own = BackwardTile(
                    work,
                    tuple(visit.add_cell(*pair) for pair in self._seeded(tile)),
                    tuple(tuple(left.store.keys(tile)) for left in self.later),
                    tuple(self.seam_grads.nbytes(tile, axis) for axis in range(len(tile))),
                )
                workspace.run(programs.of(sweep.geometry.of(tile), own), visit, key(tile))
                COUNTS["backward tiles"] += 1
                self.seam_grads.drop(tile)
                del visit
            del seams  # before the next block writes
        self.totals = workspace.totals
        for left in self.left.values():
            left.largest = max(sweep.execution.group.gather(left.largest))

    def _seeded(self, tile: Tile) -> list[tuple[int, Region]]:
        cells = ((index, self.sweep.execution.tiles.grid.cell(index, tile)) for index in self.seeds)
        return [
            (index, cell) for index, cell in cells if cell.area and self.seeds[index].reaches(cell)
        ]

    def _has_gradient(self, tile: Tile) -> bool:
        stores = self.seam_grads, *(left.store for left in self.later)
        return any(store.keys(tile) for store in stores) or bool(self._seeded(tile))

    def is_finite(self) -> bool:
        arrays = [var.data for var in (*self.totals.values(), *self.source_grads.values())]
        parts = *arrays, *(left.largest for left in self.left.values())
        return all(
            self.sweep.execution.group.gather(all(np.isfinite(part).all() for part in parts))
        )


class _BackwardVisit(Visit):
    def __init__(
        self, back: BackwardPass, tile: Tile, pixels: Mapping[int, NDArray[Any]], seams: Store
    ) -> None:
        super().__init__(back.sweep, tile, pixels, seams)
        self._back = back

    def load(self, name: Name, into: NDArray[Any]) -> None:
        kind, of, part = name
        if kind == "seam gradients in":
            self._back.seam_grads.read(self.tile, of, into)
        elif kind == "gradient":
            self._back.later[part].store.read(self.tile, of, into)
        elif kind == "upstream":
            self._back.seeds[of].fill(self.cells.pop(of), into)
        elif kind == "masked places":
            places = np.arange(into.size, dtype=np.int32).reshape(into.shape)
            into[...] = np.where(self.cells[of].kept, places, -1)  # type: ignore[arg-type]
        else:
            super().load(name, into)

    def save(self, step: Save, values: Sequence[NDArray[Any]]) -> None:
        back, (kind, of, _), (array,) = self._back, step.name, values
        if kind == "seam gradients out":
            if size := _without_zeros(array, step):
                back.seam_grads.put(neighbour(self.tile, of, -1), of, array[:size])
        elif kind == "values":
            self.cells[of] = self.cells[of]._replace(values=array.copy())
        elif of in back.source_grads:
            source = self.sweep.execution.sources[of]
            total = back.source_grads[of].data if source.gradient is None else source.gradient
            scale = (source.scale / back.loss_scale).astype(array.dtype)
            total[self.grid.held(of, self.tile).slices] += array * scale[:, None, None]
        else:
            left = back.left[self.sweep.stages[of].phase]
            left.store.put(self.tile, of, array)
            if self.sweep.stages[0].dtype == "float16":
                left.largest = max(left.largest, largest(array))


def _without_zeros(seam: NDArray[Any], step: Save) -> int:
    """The bytes up to the end of the last strip that has a gradient, so that no work follows 0."""
    for strip in reversed(step.strips):
        values = seam[strip.offset : strip.offset + strip.nbytes].view(strip.dtype)
        if values[:256].any() or values.any():
            return strip.offset + strip.nbytes
    return 0


def _zeros_on_host(source: Source, dtype: str) -> jt.Var:
    var = allocate(tuple(source.var.shape), dtype)  # type: ignore[union-attr]
    var.data[...] = 0
    return var
