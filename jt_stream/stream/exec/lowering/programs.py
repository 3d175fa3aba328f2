"""Lowers a whole tile: its forward program, and the backward program that follows from it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ....expressions.tree import nodes_of, of_constant, of_map
from ....kernels.calls.launch import recording
from ....kernels.calls.operands import Epilogue, Table, View
from ....kernels.generated.pointwise import evaluate
from ....kernels.movement.copy import convert, normalise
from ....kernels.statistics.measures import measure
from ...ir import ops
from ...plan.geometry import StageGeometry
from ...plan.memory.arena import Name
from ...plan.memory.retention import buffers
from ...plan.regions import Region
from ..program import ProgramBuilder, TileProgram
from .base import Scope, backward, forward, whole_view
from .seams import Seam, send
from .specs import BackwardTile, ForwardTile, PhaseSpec
from .tile_buffer import Allocator, TileBuffer

Geometry = Mapping[int, StageGeometry]
SINGULAR = ("divide", "log", "sqrt", "pow", "acosh")


def _is_singular(op: ops.Op) -> bool:
    """Return whether an operation, or its gradient, may not be finite at 0."""
    if isinstance(op, ops.Pointwise):
        return any(node.op in SINGULAR for node in nodes_of([op.expression]))
    return isinstance(op, ops.Replay)


class _Lowering:
    """Lowers the forward steps, which both the forward and the backward program take."""

    def __init__(
        self, spec: PhaseSpec, geometry: Geometry, tile: ForwardTile | BackwardTile
    ) -> None:
        self.spec, self.geometry, self._masked = spec, geometry, tile.masked
        self._assemblies = {own.name: own for own in tile.assemblies}
        self.stages = dict(spec.stages)
        areas = {i: (own.frame.area, own.cell.area) for i, own in geometry.items()}
        retained = (part for i in spec.retained for part in buffers(i, self.stages[i], *areas[i]))
        self.program = ProgramBuilder(spec.layout, retained)
        self.axes = range(len(geometry[spec.phase.steps[0]].held))
        self._wanted = dict(zip(spec.phase.steps, spec.wanted, strict=True))
        self.maps: dict[int, TileBuffer] = {}
        self.arrived = self.seams("seams in", spec.phase.steps, sent=False)

    @functools.cached_property
    def _zero_filled(self) -> set[int]:
        """The maps in which positions that a selection skips are filled with 0 instead of 1.

        No window that counts reads such a position, and 1 is safe in a logarithm or a root. But
        Winograd's blocks mix in their neighbours, and the rounding of 1 would swamp small values.
        """
        zeroed, singular = set[int](), set[int]()
        for index in reversed(self.spec.phase.steps):
            op, inputs = self.stages[index].op, self.stages[index].inputs
            if _is_singular(op) or (index in singular and not ops.by_winograd(op)):
                singular.update(inputs)
            elif ops.by_winograd(op) or index in zeroed:
                zeroed.update(inputs)
        return zeroed - singular

    def seams(self, kind: str, indices: Sequence[int], sent: bool) -> list[Seam]:
        def region(index: int, axis: int) -> Region:
            own = self.geometry[index]
            return (own.sent if sent else own.received)[axis]

        return [
            Seam(Name(kind, a), ((i, self.stages[i], region(i, a)) for i in indices))
            for a in self.axes
        ]

    def scope(self, index: int, differentiated: bool = False) -> Scope:
        own, stage = self.geometry[index], self.stages[index]
        given = self.spec.wide, self._wanted[index], differentiated, index in self._masked
        return Scope(self.program, index, stage, *given, own.frame.within(own.cell), own.window)

    def framed(self, index: int, allocator: Allocator) -> TileBuffer:
        """Allocate a map's frame, and return the part of it that the tile holds."""
        own = self.geometry[index]
        return TileBuffer.for_stage(self.stages[index], own.frame, allocator).crop(own.held)

    def placed(self, name: Name) -> TileBuffer:
        return self.framed(name.of, functools.partial(self.program.placed, name))

    def saved(self, name: Name) -> TileBuffer:
        if not self.geometry[name.of].held.area:
            return self.placed(name)
        return self.framed(name.of, functools.partial(self.program.save, name))

    def loaded(self, name: Name, place: Name) -> TileBuffer:
        """Load a stored map or gradient. A reloaded one is assembled from other tiles' cells."""
        index, assembly = name.of, self._assemblies.get(name)
        if not assembly or assembly.is_spilled:
            held = self.framed(index, functools.partial(self.program.load, name, place=place))
        else:
            held = self.placed(place)
            if sum(piece.region.area for piece in assembly.pieces) < held.region.area:
                held.filled(0)
        pieces = enumerate(assembly.pieces, assembly.first) if assembly else ()
        for number, (region, frame) in pieces:
            load = functools.partial(self.program.load, Name("piece", number))
            theirs = TileBuffer.for_stage(self.stages[index], frame, load)
            convert(theirs.crop(region).view, Epilogue(held.crop(region).view))
        return held

    def inputs(self, index: int) -> list[TileBuffer]:
        pairs = zip(self.stages[index].inputs, self.geometry[index].shifts, strict=True)
        return [self.maps[source].moved(shift) for source, shift in pairs]

    def cell(self, index: int, held: TileBuffer | None) -> TileBuffer:
        """Return the cell of a map, counted from its own corner. A reducer's has no memory."""
        cell = self.geometry[index].cell
        view = held.crop(cell).view if held else View.of(None, (0, 0, 0))
        return TileBuffer(view, Region.at([0] * len(cell), cell.shape))

    def load(self, indices: Iterable[int]) -> None:
        """Make sources, stored maps and retained maps available, unless they already are."""
        for index in (index for index in indices if index not in self.maps):
            op, name = self.stages[index].op, Name("map", index)
            if not self.geometry[index].held.area or index in self.spec.retained:
                self.maps[index] = self.placed(name)
            elif isinstance(op, ops.Input):
                self.maps[index] = self._read(index, op)
            else:
                self.maps[index] = self.loaded(name, name)

    def _read(self, index: int, op: ops.Input) -> TileBuffer:
        held = self.placed(Name("map", index))
        planes, region = held.view.planes, held.region
        if index in self.spec.read_whole:
            pixels = whole_view(self.program, Name("whole", index), planes, region, op.read_as)
        else:
            load = functools.partial(self.program.load, Name("pixels", index))
            pixels = TileBuffer.new(planes, region, op.read_as, False, load).view
        affine = self.program.outside(Name("affine", index), (planes[1], 2), "float64")
        normalise(pixels, affine, held.view)
        return self._zero_frame(index, held)

    def _zero_frame(self, index: int, held: TileBuffer) -> TileBuffer:
        """Zero the frame around the held region if cuDNN reads the map, as its padding."""
        if self.stages[index].feeds_library and held.region.area:
            held.widened(self.geometry[index].frame).filled(0, but=held.region)
        return held

    def compute(self, index: int, differentiated: bool, is_stored: bool = False) -> TileBuffer:
        """Compute a map's cell, and then copy in its seams, since cuDNN writes around the cell."""
        own, name = self.geometry[index], Name("map", index)
        held = self.maps[index] = self.saved(name) if is_stored else self.placed(name)
        if own.cell.area:
            scope = self.scope(index, differentiated)
            forward(scope.stage.op, scope, self.inputs(index), self.cell(index, held))
        if self.spec.selected and own.has_gaps:
            held.filled(0 if index in self._zero_filled else 1, but=own.cell)
        for seam in self.arrived:
            if strip := seam.strips.get(index):
                convert(strip.view, Epilogue(held.crop(strip.region).view))
        return self._zero_frame(index, held)


def forward_program(spec: PhaseSpec, geometry: Geometry, tile: ForwardTile) -> TileProgram:
    own = _Lowering(spec, geometry, tile)
    program, leaving = own.program, own.seams("seams out", spec.phase.steps, sent=True)
    with recording(program):
        for seam in own.arrived:
            seam.load(program)
        for step, index in enumerate(spec.phase.steps):
            stage, is_stored = own.stages[index], index in spec.phase.stores and not tile.seams_only
            program.begin(step)
            own.load(stage.inputs)
            if not isinstance(stage.op, ops.Reducer):
                send(leaving, index, own.compute(index, index in spec.retained, is_stored))
            elif geometry[index].cell.area and not tile.seams_only:
                forward(stage.op, own.scope(index), own.inputs(index), own.cell(index, None))
        for seam in leaving:
            seam.save(program)
    return program.finish()


def backward_program(spec: PhaseSpec, geometry: Geometry, tile: BackwardTile) -> TileProgram:
    """Lower a program that recomputes a tile's maps, and differentiates its steps in reverse."""
    own = _BackwardLowering(spec, geometry, tile)
    with recording(own.program):
        own.recompute()
        own.differentiate()
    return own.program.finish()


class _BackwardLowering(_Lowering):
    def __init__(self, spec: PhaseSpec, geometry: Geometry, tile: BackwardTile) -> None:
        super().__init__(spec, geometry, tile)
        self._tile, self._grads = tile, dict[int, TileBuffer]()

    def recompute(self) -> None:
        work = self._tile.work
        for seam in self.arrived:
            if not work.computed.isdisjoint(seam.strips):
                seam.load(self.program)
        for step, index in enumerate(self.spec.phase.steps):
            self.program.begin(step)
            if not step:
                self._take_gradients()
            self.load(source for source in self.stages[index].inputs if source in work.loaded)
            if index in work.computed:
                self.compute(index, index in work.active)
            elif index in work.loaded and self.stages[index].gates_itself:
                self.load([index])

    def _take_gradients(self) -> None:
        """Load the gradients that later phases left. This phase adds to the first, in place.

        In float16 it adds to a copy, since a pass that overflows is repeated.
        """
        work, counts = self._tile.work, Counter[int]()
        for number, (maps, factor) in enumerate(zip(self._tile.left, work.factors, strict=True)):
            for index in maps:
                place = Name("gradient", index, counts[index] + work.is_scaled)
                part = self.loaded(Name("left", index, number), place)
                if place.part:
                    grad = self._grad(index).view
                    convert(part.view, Epilogue(grad, add=grad if counts[index] else None), factor)
                else:
                    self._grads[index] = part
                counts[index] += 1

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
            self._add_seam_gradients(index, arriving)
            if grad := self._grads.pop(index, None):
                send(leaving, index, grad)
                sent.add(index)
            else:  # a seam that goes on to a later map has a strip for this one too
                for seam in leaving:
                    if index in seam.strips and not sent.isdisjoint(seam.strips):
                        seam.strips[index].filled(0)
            if (grad or index in self._tile.seeded) and self.geometry[index].cell.area:
                self._step_back(index, grad)
            for source in dict.fromkeys(self.stages[index].inputs):
                if first_reader[source] == index and source not in steps:
                    self._emit_gradient(source)
        for seam in leaving:
            seam.keep(sent.intersection(seam.strips))
            seam.save(program)

    def _add_seam_gradients(self, index: int, arriving: Sequence[Seam]) -> None:
        """Add to a map's gradient the strips that later tiles sent back."""
        for seam in arriving:
            if strip := seam.strips.get(index):
                grad = self._grads.get(index) or self._grad(index).filled(0)
                view = grad.crop(strip.region).view
                convert(strip.view, Epilogue(view, add=view))

    def _grad(self, index: int) -> TileBuffer:
        if index not in self._grads:
            make = self.saved if index in self.spec.phase.loads else self.placed
            self._grads[index] = make(Name("gradient", index))
        return self._grads[index]

    def _step_back(self, index: int, grad: TileBuffer | None) -> None:
        stage = self.stages[index]

        def target(number: int) -> Epilogue | None:
            source = self.stages[own := stage.inputs[number]]
            held, bounds = self.maps[own], ops.bounds_of(source.op)
            if not source.requires_grad or not held.region.area:
                return None
            adds, out = own in self._grads, self._grad(own).view
            if bounds == ops.UNBOUNDED or source.gates_itself:
                return Epilogue(out, add=out if adds else None)
            return Epilogue(out, None, out if adds else None, held.view, bounds)

        scope = self.scope(index, differentiated=True)
        if stage.gates_itself and isinstance(stage.op, ops.Convolution):
            scope = scope._replace(result=self.cell(index, self.maps[index]))
        backward(stage.op, scope, self.inputs(index), self.cell(index, grad), target)

    def _emit_gradient(self, index: int) -> None:
        """Write out the finished gradient of a source, or of an earlier phase's map."""
        if not (grad := self._grads.pop(index, None)):
            return
        (planes, region), wide = (grad.view.planes, grad.region), self.spec.wide
        if index in self.spec.phase.loads:
            if self._tile.work.is_scaled:
                sizes = self.program.outside(Name("total", index), (*planes, 3), "float64")
                measure("peak", grad.view, sizes, sign=0)
            return
        if index in self.spec.written_whole:
            total = whole_view(self.program, Name("whole gradient", index), planes, region, wide)
            to = Epilogue(total, add=total)
        else:
            save = functools.partial(self.program.save, Name("result", index))
            to = Epilogue(TileBuffer.new(planes, region, wide, False, save).view)
        gains = Table.of(self.program.outside(Name("gain", index), planes[1:], wide), planes[1])
        evaluate([grad.view], [gains], [(of_map(0, planes[1]) * of_constant(0, planes[1]), to)])
