"""The forward pass of one phase, tile by tile, and what it keeps for the backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jittor as jt

from ...kernels.calls.launch import on_gpu
from ...kernels.device.memory import Memory, Spot, upload
from ...ops.threads import grad_is_off
from ..counters import COUNTS
from ..ir import ops
from ..plan.geometry import PhaseGeometry
from ..plan.memory.arena import Name
from ..plan.regions import Tile, neighbour
from ..plan.schedule import Schedule
from ..storage.arenas import Block, Lease
from ..storage.source import Source
from ..storage.store import Store, Stores
from .cache import Programs
from .lowering.programs import forward_program
from .lowering.specs import ForwardTile, PhaseSpec
from .pixels import Pixels
from .process_group import ProcessGroup
from .program import Transfer
from .reducers import reducer_for
from .tiles import Tiles
from .visit import Visit
from .workspace import Constants, Workspace


class Execution(NamedTuple):
    """What the phases of one streamed call share."""

    schedule: Schedule
    #: The Vars, functions and arrays that the graph names.
    objects: Sequence[Any]
    #: The sources by stage. One that reads a constant is added once that constant is known.
    sources: dict[int, Source]
    pixels: Pixels
    tiles: Tiles
    stores: Stores
    lease: Lease
    group: ProcessGroup


class _ForwardVisit(Visit):
    def __init__(
        self, sweep: ForwardPass, tile: Tile, pixels: Mapping[int, Memory], seams: Store
    ) -> None:
        super().__init__(sweep.stages, sweep.execution.tiles, tile, pixels, (seams, sweep.stored))
        self._sweep = sweep
        self.reload(sweep.phase.loads)

    def save(self, transfer: Transfer, place: Spot) -> tuple[Spot, Callable[[], None]]:
        kind, of, _ = transfer.name
        if kind == "seams out":
            COUNTS["seam bytes"] += place.buffer.nbytes * (self.seams is self._sweep.seams)
            return self.seams.open(neighbour(self.tile, of, 1), of, place)
        if kind == "map":
            return self.stored[of].open(self.tile, of, place)
        reducer, cell = self._sweep.reducers[of], self.cells[of]
        return place, lambda: place.memory.read(place.buffer, lambda own: reducer.write(own, cell))


class ForwardPass:
    def __init__(self, execution: Execution, number: int, stored: Mapping[int, Store]) -> None:
        """`stored` has the store of each map that phase `number` loads or stores."""
        self.execution, self.number, self.stored = execution, number, stored
        self.stages, self.phase = execution.schedule.stages, execution.schedule.phases[number]
        tiles = execution.tiles
        self.geometry = PhaseGeometry(tiles.grid, tiles.frames, self.stages, self.phase)
        self.reducers = {
            index: reducer_for(execution.schedule, index, execution.objects, not grad_is_off())
            for index in self.phase.steps
            if isinstance(self.stages[index].op, ops.Reducer)
        }
        self.retained = tuple(i for i in self.phase.steps if i in execution.schedule.retained)
        sources = {index: execution.sources[index] for index in self.phase.sources}
        self._read_whole = frozenset(index for index, own in sources.items() if own.is_on_device)
        self._written_whole = frozenset(i for i, own in sources.items() if own.gradient is None)
        trains = any(self.stages[index].requires_grad for index in self.phase.steps)
        self.keeps_seams = trains and not grad_is_off()
        #: The seams that the backward pass starts from.
        self.seams = execution.stores.lasting_seams()

    def workspace(
        self, block: Block, constants: Mapping[int, Constants], given: Mapping[Name, jt.Var]
    ) -> Workspace:
        sources = self.execution.sources
        own = {Name("affine", i): upload(sources[i].affine, "float64") for i in self.phase.sources}
        own |= {Name("whole", i): sources[i].var for i in self._read_whole}
        return Workspace(block, self.stages, self.execution.objects, constants, {**own, **given})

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
            self._read_whole,
            self._written_whole,
        )

    def visit(
        self,
        tiles: Sequence[Tile],
        direction: str,
        sources: Iterable[int],
        wanted: Callable[[Tile], bool] = lambda _: True,
    ) -> Iterator[tuple[Tile, dict[int, Memory]]]:
        """Yield each tile that is `wanted` when its turn comes, with its pixels of `sources`."""
        count = len(self.execution.schedule.phases)
        title = direction if count == 1 else f"{direction} {self.number + 1}/{count}"
        with self.execution.pixels.reader(set(sources) - self._read_whole) as read:
            for near in self.execution.tiles.visit(tiles, title, wanted):
                yield near[0], read(near)

    def run(self, constants: Mapping[int, Constants]) -> None:
        """Run the forward programs, after which the reducers have every cell of this rank."""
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
            for index in self.reducers:
                if (cell := grid.cell(index, tile)).area:
                    visit.add_cell(index, cell)
            own = ForwardTile(visit.masked, visit.assemblies)
            workspace.run(programs.of(self.geometry.of(tile), own), visit, (self.number, tile))
            for index, cell in visit.cells.items():
                self.reducers[index].cell_added(cell)
            COUNTS["forward tiles"] += 1
            if seams is not self.seams:
                seams.drop(tile)

    def blocks(
        self, workspace: Workspace, wanted: Callable[[Tile], bool], key: Callable[[Tile], Hashable]
    ) -> Iterator[tuple[list[Tile], Store]]:
        """Yield each block of tiles that has a `wanted` one, last first, with all its seams.

        If only the seams into each block were kept, the others are recomputed here.
        """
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
                    visit = _ForwardVisit(self, tile, pixels, seams)
                    own = ForwardTile(assemblies=visit.assemblies, seams_only=True)
                    workspace.run(programs.of(self.geometry.of(tile), own), visit, key(tile))
                    COUNTS["forward tiles"] += 1
                yield block, seams
                del seams
