"""The backward pass of one phase, which visits in reverse each tile that has a gradient."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...kernels.calls.operands import Buffer
from ...kernels.device.memory import HostMemory, Memory, Spot, download, upload, zeros
from ...kernels.movement.copy import flag_overflow
from ..counters import COUNTS
from ..ir import ops
from ..plan.memory.arena import Name
from ..plan.regions import Region, Tile, neighbour
from ..plan.stages import made_by
from ..storage.arenas import Block
from ..storage.store import Store
from .cache import Programs
from .forward import ForwardPass
from .lowering.programs import backward_program
from .lowering.specs import BackwardTile, BackwardWork
from .program import Transfer
from .reducers.base import Seed
from .tiles import Tiles
from .visit import Visit, tiles_with
from .workspace import Constants


@dataclass
class MapGradients:
    """The gradients that a phase leaves for the maps of an earlier phase, times `loss_scale`."""

    store: Store
    loss_scale: float
    tiles: Tiles
    #: For the stage that makes each map, its key in the store: that stage, or its `Reload`.
    keys: Mapping[int, int]
    #: In float16, the largest magnitude in the store.
    largest: float = 0.0

    def left_for(self, tile: Tile) -> tuple[int, ...]:
        """Return the maps that have a gradient in this tile."""

        def has_some(index: int, key: int) -> bool:
            if key == index:
                return key in self.store.keys(tile)
            return bool(tiles_with(self.store, key, self.tiles, self.tiles.grid.cell(index, tile)))

        return tuple(index for index, key in self.keys.items() if has_some(index, key))


class BackwardPass:
    """Backpropagates from the reducers' `seeds` and the gradients that `later` phases left.

    `sweep` is the phase's forward pass. All gradients are multiplied by `loss_scale`.
    """

    def __init__(
        self,
        sweep: ForwardPass,
        seeds: Mapping[int, Seed],
        later: Sequence[MapGradients],
        loss_scale: float,
    ) -> None:
        self.sweep, self.seeds, self.later, self.loss_scale = sweep, seeds, later, loss_scale
        execution, active = sweep.execution, self._choose_work(()).active
        self.seam_grads = execution.stores.passing_seams()
        #: The gradients that this pass leaves for earlier phases, by the phase that made the maps.
        self.left = {
            maker: MapGradients(
                execution.stores.maps(),
                loss_scale,
                execution.tiles,
                {made_by(sweep.stages, index): index for index in maps if index in active},
            )
            for maker, reader, maps in execution.schedule.stored_maps
            if reader == sweep.number
        }
        #: Each source's gradient. It is a placeholder of zeros if the gradient goes to an array.
        self.source_grads = {
            index: zeros(tuple(var.shape), execution.schedule.graph.dtype)
            for index in sweep.phase.sources
            if sweep.stages[index].requires_grad
            and (var := execution.sources[index].var) is not None
        }
        self.totals: dict[tuple[int, int], jt.Var] = {}

    def _choose_work(self, retained: Container[int]) -> BackwardWork:
        """Decide which stages are differentiated, which are recomputed and which are loaded."""
        stages, phase = self.sweep.stages, self.sweep.phase
        active = {*self.seeds, *(index for left in self.later for index in left.keys)}
        needed, computed = set[int](), set[int]()
        for index in reversed(phase.steps):
            op, inputs = stages[index].op, stages[index].inputs
            needs_argmax = isinstance(op, ops.MaxPool) and index in active
            if index in active and stages[index].gates_itself and isinstance(op, ops.Convolution):
                needed.add(index)
            if index not in retained and (
                needs_argmax or (index in needed and index not in phase.stores)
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
        """Run the pass, leaving this rank's gradients in `totals`, `source_grads` and `left`."""
        with self.sweep.execution.lease.block() as block:
            self._run(block, constants)

    def _run(self, block: Block, constants: Mapping[int, Constants]) -> None:
        sweep = self.sweep
        tiles = sweep.execution.tiles.grid.tiles()
        # The retained maps are still in the block, unless a later call has taken it.
        found = bool(tiles) and block.holds((sweep.number, tiles[0]))
        work = self._choose_work(sweep.retained if found else ())
        sources = work.loaded.intersection(sweep.phase.sources)

        def key(tile: Tile) -> Hashable:
            return (sweep.number, tile) if found else None

        given = {
            Name("seed", index, part): var
            for index, seed in self.seeds.items()
            for part, var in enumerate(seed.tables)
        }
        given |= {Name("running", index): sweep.reducers[index].running for index in self.seeds}
        for index, total in self.source_grads.items():
            gains = sweep.execution.sources[index].scale / self.loss_scale
            given[Name("gain", index)] = upload(gains, str(total.dtype))
            given[Name("whole gradient", index)] = total
        workspace = sweep.workspace(block, constants, given)
        programs = Programs(backward_program, sweep.spec(workspace, True))
        for tiles, seams in sweep.blocks(workspace, self._has_gradient, key):
            for tile, pixels in sweep.visit(tiles[::-1], "backward", sources, self._has_gradient):
                visit = _BackwardVisit(self, tile, pixels, seams)
                for index, cell in self._seeded(tile):
                    visit.add_cell(index, cell)
                visit.reload(sorted(work.loaded))
                own = BackwardTile(
                    work,
                    frozenset(visit.cells),
                    visit.masked,
                    visit.assemblies,
                    visit.left,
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
            largest = np.max([0.0, *(download(var)[..., 1].max() for var in sizes)])
            left.largest = float(np.max(sweep.execution.group.gather(largest)))

    def _seeded(self, tile: Tile) -> list[tuple[int, Region]]:
        cells = ((i, self.sweep.execution.tiles.grid.cell(i, tile)) for i in self.seeds)
        return [(i, cell) for i, cell in cells if cell.area and self.seeds[i].reaches(cell)]

    def _has_gradient(self, tile: Tile) -> bool:
        arrives = self.seam_grads.keys(tile) or any(left.left_for(tile) for left in self.later)
        return bool(arrives or self._seeded(tile))

    def is_finite(self) -> bool:
        fault = zeros((1, 1), "float64")
        for total in (*self.totals.values(), *self.source_grads.values()):
            flag_overflow(total, fault)
        return all(self.sweep.execution.group.gather(not download(fault).any()))


class _BackwardVisit(Visit):
    def __init__(
        self, back: BackwardPass, tile: Tile, pixels: Mapping[int, Memory], seams: Store
    ) -> None:
        sweep = back.sweep
        super().__init__(sweep.stages, sweep.execution.tiles, tile, pixels, (seams, sweep.stored))
        self._back = back
        #: For each later phase, the maps whose gradients it left here.
        self.left = tuple(left.left_for(tile) for left in back.later)
        for number, (left, maps) in enumerate(zip(back.later, self.left, strict=True)):
            for index in (index for index in maps if left.keys[index] != index):
                cell = self.grid.cell(index, tile)
                self.assemble(Name("left", index, number), left.store, left.keys[index], cell)

    def load(self, name: Name, place: Spot) -> Spot:
        kind, of, part = name
        if kind == "seam gradients in":
            return self._back.seam_grads.fetch(self.tile, of, place)
        if kind == "left" and self._back.later[part].keys[of] == of:
            return self._back.later[part].store.fetch(self.tile, of, place)
        return super().load(name, place)

    def save(self, transfer: Transfer, place: Spot) -> tuple[Spot, Callable[[], None]]:
        back, (kind, of, _) = self._back, transfer.name
        if kind == "gradient":
            return back.left[self.stages[of].phase].store.open(self.tile, of, place)
        if kind == "seam gradients out":
            spot, store = back.seam_grads.open(neighbour(self.tile, of, -1), of, place)
            memory, buffer = spot
            if not isinstance(memory, HostMemory):  # inspecting a GPU's would stall the host
                return spot, store
            return spot, lambda: store(_without_zeros(memory.view(buffer), transfer.strips))
        total: Any = back.sweep.execution.sources[of].gradient
        part = total[self.grid.held(of, self.tile).slices]

        def add(values: NDArray[Any]) -> None:
            part[...] += values.reshape(part.shape)

        return place, lambda: place.memory.read(place.buffer, add)


def _without_zeros(seam: NDArray[Any], strips: Sequence[Buffer]) -> int:
    """Return a seam's bytes up to its last nonzero strip, so that zeros cause no work."""
    for strip in reversed(strips):
        values = seam[strip.offset : strip.offset + strip.nbytes].view(strip.dtype)
        if values[:256].any() or values.any():
            return strip.offset + strip.nbytes
    return 0
