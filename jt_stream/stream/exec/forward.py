"""The forward pass of one phase, tile by tile, and what it keeps for the backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...kernels.launch import on_gpu
from ...kernels.memory import Arena, upload
from ..counters import COUNTS
from ..ir import ops
from ..plan.geometry import PhaseGeometry
from ..plan.memory.arena import Name
from ..plan.regions import Region, Tile, neighbour
from ..plan.schedule import Schedule
from ..storage.arenas import Block, Lease
from ..storage.source import Source
from ..storage.store import Store, Stores
from .cache import Programs
from .lowering.programs import ForwardTile, PhaseSpec, forward_program
from .process_group import ProcessGroup
from .program import Load, Save
from .reducers import reducer_for
from .reducers.base import Cell
from .tiles import Tiles
from .workspace import Constants, Workspace


class Execution(NamedTuple):
    """What the phases of one streamed call share."""

    schedule: Schedule
    #: The Vars, functions and arrays that the graph names.
    objects: Sequence[Any]
    #: By stage. One that reads a constant is added when that is known.
    sources: dict[int, Source]
    tiles: Tiles
    stores: Stores
    lease: Lease
    group: ProcessGroup


class Visit:
    """The host's side of a program on one tile: what both directions load."""

    def __init__(
        self, sweep: ForwardPass, tile: Tile, pixels: Mapping[int, NDArray[Any]], seams: Store
    ) -> None:
        self.sweep, self.tile, self.seams, self._pixels = sweep, tile, seams, pixels
        self.grid = sweep.execution.tiles.grid
        #: Of the reducers that the program has to do with.
        self.cells: dict[int, Cell] = {}

    def add_cell(self, reducer: int, region: Region) -> tuple[int, int]:
        """Returns the reducer, with the count of kept positions that its program depends on."""
        cell = self.cells[reducer] = Cell(region, self.sweep.execution.tiles.kept(reducer, region))
        on_host = isinstance(self.sweep.stages[reducer].op, ops.Output | ops.Bins)
        return reducer, 0 if cell.kept is None or on_host else cell.count

    def load(self, step: Load, arena: Arena) -> None:
        (kind, of, _), buffer = step
        if kind == "pixels":
            arena.write(buffer, self._pixels[of])
        elif kind == "kept places":
            arena.write(buffer, np.flatnonzero(self.cells[of].kept))  # type: ignore[arg-type]
        elif kind == "map" and (origin := self.sweep.stages[of].origin) is not None:
            held = self.grid.held(of, self.tile)
            with arena.writing(buffer) as into:
                self.sweep.stored[of].assemble(origin, self.grid, held, held, into)
        else:
            store = self.seams if kind == "seams in" else self.sweep.stored[of]
            store.read(self.tile, of, arena, buffer)

    def corner(self, name: Name) -> int:
        boxes = self.grid.cells if name.kind == "cell" else self.grid.helds
        return int(boxes(name.of, self.tile)[name.part, 0])


class _ForwardVisit(Visit):
    def save(self, step: Save, arena: Arena) -> None:
        (kind, of, _), first = step.name, step.buffers[0]
        if kind == "seams out":
            self.seams.put(neighbour(self.tile, of, 1), of, arena, first)
            COUNTS["seam bytes"] += first.nbytes * (self.seams is self.sweep.seams)
        elif kind == "map":
            self.sweep.stored[of].put(self.tile, of, arena, first, of in self.sweep.recalled)
        else:
            reducer, cell = self.sweep.reducers[of], self.cells[of]
            arena.read(step.buffers, lambda measures: reducer.gather(measures, cell))


class ForwardPass:
    def __init__(self, execution: Execution, number: int, stored: Mapping[int, Store]) -> None:
        """`stored` has the store of each map that the phase takes or leaves."""
        self.execution, self.number, self.stored = execution, number, stored
        self.stages, self.phase = execution.schedule.stages, execution.schedule.phases[number]
        self.geometry = PhaseGeometry(execution.tiles.grid, self.stages, self.phase)
        self.reducers = {
            index: reducer_for(execution.schedule, index, execution.objects, not jt.flags.no_grad)
            for index in self.phase.steps
            if isinstance(self.stages[index].op, ops.Reducer)
        }
        self.retained = tuple(i for i in self.phase.steps if i in execution.schedule.retained)
        self.recalled = {stage.origin for stage in self.stages}
        trains = any(self.stages[index].requires_grad for index in self.phase.steps)
        self.keeps_seams = trains and not jt.flags.no_grad
        #: The seams that the backward pass starts from.
        self.seams = execution.stores.lasting_seams()

    def workspace(
        self, block: Block, constants: Mapping[int, Constants], given: Mapping[Name, jt.Var]
    ) -> Workspace:
        execution = self.execution
        affines = {
            Name("affine", index): upload(execution.sources[index].affine, "float64")
            for index in self.phase.sources
        }
        return Workspace(block, self.stages, execution.objects, constants, {**affines, **given})

    def spec(self, workspace: Workspace, backward: bool) -> PhaseSpec:
        schedule, steps = self.execution.schedule, self.phase.steps
        return PhaseSpec(
            self.phase,
            tuple((i, self.stages[i]._replace(size=())) for i in self.phase.stages),
            tuple(workspace.constants[i].wanted if backward else () for i in steps),
            schedule.arenas[self.number][backward],
            self.retained,
            schedule.graph.dtype,
            on_gpu(),
            self.execution.tiles.selected,
        )

    def visit(
        self,
        tiles: Sequence[Tile],
        direction: str,
        sources: Iterable[int],
        wanted: Callable[[Tile], bool] = lambda _: True,
    ) -> Iterator[tuple[Tile, dict[int, NDArray[Any]]]]:
        count = len(self.execution.schedule.phases)
        title = direction if count == 1 else f"{direction} {self.number + 1}/{count}"
        own = {index: self.execution.sources[index] for index in sources}
        return self.execution.tiles.visit(tiles, title, own, wanted)

    def run(self, constants: Mapping[int, Constants]) -> None:
        """Afterwards the reducers have seen every cell of this rank."""
        running = {
            Name("running", index): reducer.running
            for index, reducer in self.reducers.items()
            if reducer.running is not None
        }
        with self.execution.lease.block() as block:
            self._run(self.workspace(block, constants, running))

    def _run(self, workspace: Workspace) -> None:
        stores, grid = self.execution.stores, self.execution.tiles.grid
        programs = Programs(forward_program, self.spec(workspace, False))
        block, outer = stores.waiting.block if self.keeps_seams else 0, stores.waiting.outer
        seams = self.seams if self.keeps_seams and not block else stores.passing_seams()
        for tile, pixels in self.visit(grid.tiles(), "forward", self.phase.sources):
            if block and tile[outer] % block == 0:
                self.seams.copy_from(seams, tile, outer)
            visit = _ForwardVisit(self, tile, pixels, seams)
            cells = ((index, grid.cell(index, tile)) for index in self.reducers)
            kept = tuple(visit.add_cell(index, cell) for index, cell in cells if cell.area)
            program = programs.of(self.geometry.of(tile), ForwardTile(kept))
            workspace.run(program, visit, (self.number, tile))
            COUNTS["forward tiles"] += 1
            if seams is not self.seams:
                seams.drop(tile)

    def blocks(
        self, workspace: Workspace, wanted: Callable[[Tile], bool], key: Callable[[Tile], Hashable]
    ) -> Iterator[tuple[list[Tile], Store]]:
        """From the last, each block of tiles in which one is wanted, with all its seams."""
        stores, tiles = self.execution.stores, self.execution.tiles.grid.tiles()
        if not stores.waiting.block:
            yield tiles, self.seams
            return
        programs = Programs(forward_program, self.spec(workspace, False))
        outer = stores.waiting.outer
        groups = itertools.groupby(tiles, lambda tile: tile[outer] // stores.waiting.block)
        for block in reversed([list(group) for _, group in groups]):
            if any(map(wanted, block)):
                seams = stores.lasting_seams(apart=True)
                for tile, pixels in self.visit(block, "forward again", self.phase.sources):
                    seams.copy_from(self.seams, tile, outer)
                    program = programs.of(self.geometry.of(tile), ForwardTile(again=True))
                    workspace.run(program, _ForwardVisit(self, tile, pixels, seams), key(tile))
                    COUNTS["forward tiles"] += 1
                yield block, seams
                del seams
