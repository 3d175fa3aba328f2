"""The backward pass of one phase: in reverse, recomputing each tile that has a gradient."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...kernels.copy import flag_overflow
from ...kernels.memory import Arena, Draft, HostArena, download, zeros
from ...kernels.operands import Buffer
from ..counters import COUNTS
from ..ir import ops
from ..plan.grid import Grid
from ..plan.memory.arena import Name
from ..plan.regions import Region, Tile, neighbour
from ..plan.stages import made_by
from ..storage.arenas import Block
from ..storage.store import Store
from .cache import Programs
from .forward import ForwardPass, Visit
from .lowering.programs import BackwardTile, BackwardWork, backward_program
from .program import Load, Save
from .reducers.base import Seed
from .workspace import Constants


@dataclass
class Gradients:
    """The gradients of maps of an earlier phase, times `loss_scale`."""

    store: Store
    loss_scale: float
    grid: Grid
    #: For the stage that makes each map, the key in the store: itself, or the one that recalls it.
    keys: Mapping[int, int]
    #: In float16, the greatest that is stored.
    largest: float = 0.0

    def left_for(self, tile: Tile) -> tuple[int, ...]:
        """The maps that have a gradient there."""

        def has_some(index: int, key: int) -> bool:
            if key == index:
                return key in self.store.keys(tile)
            return bool(self.store.tiles_with(key, self.grid, self.grid.cell(index, tile)))

        return tuple(index for index, key in self.keys.items() if has_some(index, key))

    def read(self, tile: Tile, index: int, arena: Arena, buffer: Buffer) -> None:
        if (key := self.keys[index]) == index:
            self.store.read(tile, key, arena, buffer)
            return
        regions = self.grid.cell(index, tile), self.grid.held(index, tile)
        with arena.writing(buffer) as into:
            self.store.assemble(key, self.grid, *regions, into)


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
            maker: Gradients(
                execution.stores.maps(),
                loss_scale,
                execution.tiles.grid,
                {made_by(sweep.stages, index): index for index in maps if index in active},
            )
            for maker, reader, maps in execution.schedule.handovers
            if reader == sweep.number
        }
        self.source_grads = {
            index: Draft(tuple(var.shape), execution.schedule.graph.dtype, zeroed=True)
            for index in sweep.phase.sources
            if sweep.stages[index].requires_grad
            and (var := execution.sources[index].var) is not None
        }
        self.totals: dict[tuple[int, int], jt.Var] = {}

    def _choose_work(self, retained: Container[int]) -> BackwardWork:
        """Which maps are read back and which computed again, for the gradients that were given."""
        stages, phase = self.sweep.stages, self.sweep.phase
        active = {*self.seeds, *(index for left in self.later for index in left.keys)}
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
            frozenset(active),
            frozenset(computed),
            frozenset(needed - computed),
            factors,
            stages[0].dtype == "float16",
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
                    tuple(left.left_for(tile) for left in self.later),
                    tuple(self.seam_grads.nbytes(tile, axis) for axis in range(len(tile))),
                )
                workspace.run(programs.of(sweep.geometry.of(tile), own), visit, key(tile))
                COUNTS["backward tiles"] += 1
                self.seam_grads.drop(tile)
                del visit
            del seams  # before the next block writes
        self.totals = workspace.totals
        for left in self.left.values():
            sizes = (self.totals[i, 0] for i in left.keys.values() if (i, 0) in self.totals)
            largest = np.max([0.0, *(download(var).max() for var in sizes)])
            left.largest = float(np.max(sweep.execution.group.gather(largest)))

    def _seeded(self, tile: Tile) -> list[tuple[int, Region]]:
        cells = ((index, self.sweep.execution.tiles.grid.cell(index, tile)) for index in self.seeds)
        return [
            (index, cell) for index, cell in cells if cell.area and self.seeds[index].reaches(cell)
        ]

    def _has_gradient(self, tile: Tile) -> bool:
        arrives = self.seam_grads.keys(tile) or any(left.left_for(tile) for left in self.later)
        return bool(arrives or self._seeded(tile))

    def is_finite(self) -> bool:
        fault = zeros((1, 1), "float64")
        for total in self.totals.values():
            flag_overflow(total, fault)
        arrays = (draft.array for draft in self.source_grads.values())
        own = not download(fault).any() and all(np.isfinite(array).all() for array in arrays)
        return all(self.sweep.execution.group.gather(own))


class _BackwardVisit(Visit):
    def __init__(
        self, back: BackwardPass, tile: Tile, pixels: Mapping[int, NDArray[Any]], seams: Store
    ) -> None:
        super().__init__(back.sweep, tile, pixels, seams)
        self._back = back

    def load(self, step: Load, arena: Arena) -> None:
        (kind, of, part), buffer = step
        if kind == "seam gradients in":
            self._back.seam_grads.read(self.tile, of, arena, buffer)
        elif kind == "gradient":
            self._back.later[part].read(self.tile, of, arena, buffer)
        elif kind == "upstream":
            with arena.writing(buffer) as into:
                self._back.seeds[of].fill(self.cells[of], into)
        elif kind == "masked places":
            kept: Any = self.cells[of].kept
            places = np.arange(kept.size, dtype=np.int32).reshape(kept.shape)
            arena.write(buffer, np.where(kept, places, -1))
        else:
            super().load(step, arena)

    def save(self, step: Save, arena: Arena) -> None:
        back, (kind, of, _), (buffer,) = self._back, step.name, step.buffers
        if kind == "seam gradients out":
            if isinstance(arena, HostArena):  # to look at a card's, the host would wait for it
                buffer = buffer._replace(shape=(_without_zeros(arena.view(buffer), step),))
            if buffer.nbytes:
                back.seam_grads.put(neighbour(self.tile, of, -1), of, arena, buffer)
        elif of in back.source_grads:
            source, part = self.sweep.execution.sources[of], self.grid.held(of, self.tile).slices
            total = back.source_grads[of].array if source.gradient is None else source.gradient
            scale = (source.scale / back.loss_scale).astype(buffer.dtype)
            scale = scale.reshape(-1, *[1] * len(self.tile))

            def add(arrays: Sequence[NDArray[Any]]) -> None:
                total[part] += arrays[0] * scale

            arena.read([buffer], add)
        else:
            stage = self.sweep.stages[of]
            back.left[stage.phase].store.put(self.tile, of, arena, buffer, stage.origin is not None)


def _without_zeros(seam: NDArray[Any], step: Save) -> int:
    """The bytes up to the end of the last strip that has a gradient, so that no work follows 0."""
    for strip in reversed(step.strips):
        values = seam[strip.offset : strip.offset + strip.nbytes].view(strip.dtype)
        if values[:256].any() or values.any():
            return strip.offset + strip.nbytes
    return 0
