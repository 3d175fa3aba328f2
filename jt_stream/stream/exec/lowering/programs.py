"""Lowers a whole tile: its forward program, and the backward program generated from that.

A program is a function of the arguments here and nothing else, so they are its key in the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ....kernels.copy import convert, copy, normalise
from ....kernels.launch import allocate, recording
from ....kernels.operands import Epilogue, View
from ....kernels.planes import raise_magnitudes
from ...ir import ops
from ...plan.geometry import StageGeometry
from ...plan.memory.arena import ArenaLayout, Name
from ...plan.memory.retention import buffers
from ...plan.phases import Phase
from ...plan.regions import Region
from ...plan.stages import Stage
from ..program import Load, ProgramBuilder, Save, TileProgram
from .base import Scope
from .seams import Seam, send
from .sheets import lower_backward, lower_forward
from .tile_buffer import TileBuffer, by_sample

Geometry = Mapping[int, StageGeometry]


class PhaseSpec(NamedTuple):
    """What all tiles of a pass have in common. The size of the image is no part of it."""

    phase: Phase
    stages: tuple[tuple[int, Stage], ...]
    #: For each step, which constants need a gradient.
    wanted: tuple[tuple[bool, ...], ...]
    layout: ArenaLayout
    retained: tuple[int, ...]
    wide: str
    on_gpu: bool
    #: Whether a tile may hold more of a map than its cell and its seams fill.
    selected: bool


class ForwardTile(NamedTuple):
    #: The reducers that have a cell here, each with its `Scope.kept`.
    kept: tuple[tuple[int, int], ...] = ()
    #: Whether only the seams are wanted.
    again: bool = False


class BackwardWork(NamedTuple):
    """The stages of a backward pass, by what it does with them."""

    #: Their gradients are taken, and their maps are computed again, or stored or retained.
    active: frozenset[int]
    computed: frozenset[int]
    loaded: frozenset[int]
    #: For each later phase that left gradients, what brings them to this pass's loss scale.
    factors: tuple[float, ...]
    #: Whether the gradients left for earlier phases are measured, for their loss scales.
    measures: bool


class BackwardTile(NamedTuple):
    work: BackwardWork
    #: The reducers that give the tile's cell a gradient, each with its `Scope.kept`.
    seeded: tuple[tuple[int, int], ...]
    #: For each later phase, the maps whose gradients it left here.
    left: tuple[tuple[int, ...], ...]
    #: For each axis, the bytes of seam gradients that arrive.
    arriving: tuple[int, ...]


class _Lowering:
    """The forward steps, which both programs take."""

    def __init__(self, spec: PhaseSpec, geometry: Geometry, kept: Mapping[int, int]) -> None:
        self.spec, self.geometry, self._kept = spec, geometry, kept
        self.stages, areas = (
            dict(spec.stages),
            {i: (g.held.area, g.cell.area) for i, g in geometry.items()},
        )
        retained = (part for i in spec.retained for part in buffers(i, self.stages[i], *areas[i]))
        self.program = ProgramBuilder(spec.layout, retained)
        self.axes = range(len(geometry[spec.phase.steps[0]].held))
        self._wanted = dict(zip(spec.phase.steps, spec.wanted, strict=True))
        self.maps: dict[int, TileBuffer] = {}
        self.arrived = self.seams("seams in", spec.phase.steps, sent=False)

    @functools.cached_property
    def _mixed(self) -> set[int]:
        """The maps whose gaps are filled with 0.

        No window that counts holds a gap, so others get 1, which no logarithm or root minds. But
        Winograd's blocks mix in their neighbours, and 1 would swamp small values with its rounding.
        """
        mixed, replayed = set[int](), set[int]()
        for index in reversed(self.spec.phase.steps):
            op, inputs = self.stages[index].op, self.stages[index].inputs
            if isinstance(op, ops.PointwiseGroup) or (
                index in replayed and not ops.by_winograd(op)
            ):
                replayed.update(inputs)
            elif ops.by_winograd(op) or index in mixed:
                mixed.update(inputs)
        return mixed - replayed

    def seams(self, kind: str, indices: Sequence[int], sent: bool) -> list[Seam]:
        def region(index: int, axis: int) -> Region:
            own = self.geometry[index]
            return (own.sent if sent else own.received)[axis]

        return [
            Seam(self.program, Name(kind, a), ((i, self.stages[i], region(i, a)) for i in indices))
            for a in self.axes
        ]

    def scope(self, index: int, differentiated: bool = False) -> Scope:
        stage, wanted, kept = self.stages[index], self._wanted[index], self._kept.get(index, 0)
        return Scope(self.program, index, stage, self.spec.wide, wanted, differentiated, kept)

    def placed(self, kind: str, index: int) -> TileBuffer:
        """The buffer for all that the tile holds of a map, or of its gradient."""
        stage, place = self.stages[index], functools.partial(self.program.placed, Name(kind, index))
        held = self.geometry[index].held
        return TileBuffer.new(stage.batch, stage.channels, held, stage.dtype, place)

    def inputs(self, index: int) -> list[TileBuffer]:
        pairs = zip(self.stages[index].inputs, self.geometry[index].shifts, strict=True)
        return [self.maps[source].moved(shift) for source, shift in pairs]

    def cell(self, index: int, held: TileBuffer | None) -> TileBuffer:
        """The cell of a map, counted from its own corner. A reducer's has no memory."""
        cell = self.geometry[index].cell
        view = held.crop(cell).view if held else View(None, 0, 0, 0, 0, 0, 0, 0, 0)
        return TileBuffer(view, Region.at([0] * len(cell), cell.shape))

    def load(self, indices: Iterable[int]) -> None:
        """Bring in sources and stored maps, unless they are there, as retained ones are."""
        for index in indices:
            if index in self.maps:
                continue
            op, held = self.stages[index].op, self.maps.setdefault(index, self.placed("map", index))
            if held.region.area and isinstance(op, ops.Input):
                pixels = allocate(held.buffer.shape, op.read_as)
                self.program.add(Load(Name("pixels", index), pixels))
                shape = held.planes[1], 2
                affine = self.program.outside(Name("affine", index), shape, "float64")
                for raw, out in by_sample(View.of(pixels), held.view):
                    normalise(raw, affine, out)
            elif held.region.area and index not in self.spec.retained:
                self.program.add(Load(Name("map", index), held.buffer))

    def compute(self, index: int, differentiated: bool = False) -> TileBuffer:
        held = self.maps[index] = self.placed("map", index)
        if self.spec.selected and self.geometry[index].has_gaps:
            held.filled(0 if index in self._mixed else 1)
        for seam in self.arrived:
            if strip := seam.strips.get(index):
                copy(strip.view, Epilogue(held.crop(strip.region).view))
        if self.geometry[index].cell.area:
            scope = self.scope(index, differentiated)
            lower_forward(scope, self.inputs(index), self.cell(index, held))
        return held


def forward_program(spec: PhaseSpec, geometry: Geometry, tile: ForwardTile) -> TileProgram:
    own = _Lowering(spec, geometry, dict(tile.kept))
    program, leaving = own.program, own.seams("seams out", spec.phase.steps, sent=True)
    with recording(program):
        for seam in own.arrived:
            seam.load(program)
        for step, index in enumerate(spec.phase.steps):
            stage = own.stages[index]
            program.begin(step)
            own.load(stage.inputs)
            if not isinstance(stage.op, ops.Reducer):
                held = own.compute(index, differentiated=index in spec.retained)
                send(leaving, index, held)
                if index in spec.phase.stores and held.region.area and not tile.again:
                    program.add(Save(Name("map", index), (held.buffer,)))
            elif geometry[index].cell.area and not tile.again:
                lower_forward(own.scope(index), own.inputs(index), own.cell(index, None))
        for seam in leaving:
            seam.save(program)
    return program.finish()


def backward_program(spec: PhaseSpec, geometry: Geometry, tile: BackwardTile) -> TileProgram:
    """Recomputes the tile's maps, and then differentiates its steps in reverse."""
    own = _BackwardLowering(spec, geometry, tile)
    with recording(own.program):
        own.recompute()
        own.differentiate()
    return own.program.finish()


class _BackwardLowering(_Lowering):
    def __init__(self, spec: PhaseSpec, geometry: Geometry, tile: BackwardTile) -> None:
        super().__init__(spec, geometry, dict(tile.seeded))
        self._tile, self._grads = tile, dict[int, TileBuffer]()

    def recompute(self) -> None:
        work = self._tile.work
        for seam in self.arrived:
            if not work.computed.isdisjoint(seam.strips):
                seam.load(self.program)
        for step, index in enumerate(self.spec.phase.steps):
            self.program.begin(step)
            self.load(source for source in self.stages[index].inputs if source in work.loaded)
            if index in work.computed:
                self.compute(index, index in work.active)

    def differentiate(self) -> None:
        steps, program = self.spec.phase.steps, self.program
        active = [index for index in steps if index in self._tile.work.active]
        # A seam's gradient goes the other way: back to the tile that sent the seam.
        arriving = self.seams("seam gradients in", active, sent=True)
        leaving = self.seams("seam gradients out", active, sent=False)
        for seam, size in zip(arriving, self._tile.arriving, strict=True):
            seam.keep(seam.within(size))
            seam.load(program)
        first_reader = {i: index for index in reversed(steps) for i in self.stages[index].inputs}
        sent: set[int] = set()
        for step, index in enumerate(reversed(steps), len(steps)):
            program.begin(step)
            self._gather(index, arriving)
            if grad := self._grads.pop(index, None):
                send(leaving, index, grad)
                sent.add(index)
            else:  # a seam that goes on to a later map has a strip for this one too
                for seam in leaving:
                    if index in seam.strips and not sent.isdisjoint(seam.strips):
                        seam.strips[index].filled(0)
            if (grad or index in self._kept) and self.geometry[index].cell.area:
                self._step_back(index, grad)
            for source in dict.fromkeys(self.stages[index].inputs):
                if first_reader[source] == index and source not in steps:
                    self._hand_on(source)
        for seam in leaving:
            seam.keep(sent.intersection(seam.strips))
            seam.save(program)

    def _gather(self, index: int, arriving: Sequence[Seam]) -> None:
        """Add what later phases and later tiles have for a map. It was gated where it was made."""
        spare = None
        for number, factor in enumerate(self._tile.work.factors):
            if index not in self._tile.left[number]:
                continue
            first, grad = index not in self._grads, self._grad(index)
            part = grad if first and factor == 1 else (spare := spare or grad.like())
            self.program.add(Load(Name("gradient", index, number), part.buffer))
            if part is not grad:
                convert(part.view, Epilogue(grad.view, add=None if first else grad.view), factor)
        for seam in arriving:
            if strip := seam.strips.get(index):
                grad = self._grads.get(index) or self._grad(index).filled(0)
                view = grad.crop(strip.region).view
                copy(strip.view, Epilogue(view, add=view))

    def _grad(self, index: int) -> TileBuffer:
        return self._grads.setdefault(index, self.placed("gradient", index))

    def _step_back(self, index: int, grad: TileBuffer | None) -> None:
        stage = self.stages[index]

        def target(number: int) -> Epilogue | None:
            source = stage.inputs[number]
            held, bounds = self.maps[source], ops.bounds_of(self.stages[source].op)
            if not self.stages[source].requires_grad or not held.region.area:
                return None
            adds, out = source in self._grads, self._grad(source).view
            gate = None if bounds == ops.UNBOUNDED else held.view
            return Epilogue(out, None, out if adds else None, gate, bounds)

        scope = self.scope(index, differentiated=True)
        lower_backward(scope, self.inputs(index), self.cell(index, grad), target)

    def _hand_on(self, index: int) -> None:
        """The finished gradient of a source, or of an earlier phase's map."""
        if grad := self._grads.pop(index, None):
            is_source = index in self.spec.phase.sources
            if not is_source and self._tile.work.measures:
                shape = grad.buffer.shape[:2]
                sizes = self.program.outside(Name("total", index), shape, "float64")
                raise_magnitudes(grad.view, sizes)
            buffer = (grad.cast(self.spec.wide) if is_source else grad).buffer
            self.program.add(Save(Name("gradient", index), (buffer,)))
