"""`Schedule`: a graph's stages, tiles, phases and memory, as the executor follows them."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from ...expressions.functions import expanded
from ...expressions.tree import REDUCTIONS, nodes_of
from ..ir import ops
from ..ir.graph import Graph
from ..ir.spec import AXIS_NAMES, ITEMSIZES
from .frames import Frames
from .grid import cut
from .memory.arena import ArenaLayout, Arenas, Envelope, envelopes
from .memory.retention import Retention, work
from .memory.units import format_bytes
from .memory.waiting import Waiting, waiting_for
from .phases import split_into_phases
from .stages import Stage, stages_of
from .tile_shapes import tile_like

#: What each weight and each seam byte cost a tile, in the units of `retention.work`. Fitted to
#: steps of ResNet-18 and MobileNetV2 at tiles of 128 to 768, on 2 Zen 3 cores.
WEIGHT_WORK, SEAM_WORK = 100, 200
#: The scratch bytes of each thread, and what Winograd's kernels add for each channel.
THREAD_BYTES, WINOGRAD_BYTES = 2_000_000, 18_000

Number = TypeVar("Number", bound=float)


class Room(NamedTuple):
    """The bytes that seams and stored maps may take of a GPU, or of a CPU's spare memory."""

    gpu: float = 0
    host: float = 0


@functools.lru_cache(64)
def schedule(graph: Graph, masked: bool, tile: int | tuple[int, ...], limit: int) -> Schedule:
    """Return the cached schedule of a graph. An int `tile` is the side of a square.

    `masked` says that a mask or other ranks may leave each tile only a part of its work. `limit` is
    the bytes of stored maps that may stay in memory.
    """
    return Schedule(graph, masked, tile_like(graph, tile) if isinstance(tile, int) else tile, limit)


@functools.lru_cache(64)
def _variant(plain: Schedule, retained: frozenset[int], room: Room) -> Schedule:
    """Return a copy of a schedule that uses spare memory differently, and shares its grid."""
    if (retained, room) == (plain.retained, plain.room):
        return plain
    other = copy.copy(plain)
    other.retained, other.room = retained, room
    for name in ("peak_bytes", "arenas")[: 1 + (retained != plain.retained)]:
        vars(other).pop(name, None)
    return other


class Schedule:
    def __init__(self, graph: Graph, masked: bool, tile: tuple[int, ...], limit: int) -> None:
        self.graph, self.masked, self.tile, self.limit = graph, masked, tile, limit
        self.stages = stages_of(graph)
        self.grid = cut(self.stages, tile, longest_first=graph.spatial_ndim != 2)
        self.phases, self.stored_maps = split_into_phases(self.stages)
        self.frames = Frames(self.stages, self.grid, masked)
        self._wide, self._envelopes = ITEMSIZES[graph.dtype], envelopes(self.grid, self.frames)
        #: The stages whose maps the forward pass leaves for the backward pass.
        self.retained = frozenset[int]()
        self.room = Room()

    @cached_property
    def _retention(self) -> Retention:
        return Retention(self.stages, self.grid, self.frames, self.phases)

    def retaining(self, room: float) -> Schedule:
        """Return this schedule, retaining the maps that save the most work within `room` bytes."""
        return _variant(self, self._retention.within(room), self.room)

    def keeping_on_gpu(self, room: float) -> Schedule:
        return _variant(self, self.retained, Room(gpu=room))

    def keeping_off_disk(self, room: float) -> Schedule:
        return _variant(self, self.retained, Room(host=room))

    @property
    def retained_bytes(self) -> int:
        return sum(self._retention.sizes[index] for index in self.retained)

    @property
    def work(self) -> float:
        """The estimated work of a training step, for comparing schedules of one graph."""
        saved = sum(self._retention.savings[index] for index in self.retained)
        weights = self.constant_bytes // self._wide * math.prod(self.grid.counts)
        cutting = WEIGHT_WORK * weights + SEAM_WORK * self.waiting(True).seams
        return 4 * sum(map(work, self.stages)) - saved + cutting

    @cached_property
    def arenas(self) -> list[tuple[ArenaLayout, ArenaLayout]]:
        """For each phase, the layouts of its forward and its backward programs."""
        arenas = Arenas(self.stages, self._envelopes, self._wide)
        layout = functools.partial(arenas.layout, retained=self.retained)
        return [(layout(phase, False), layout(phase, True)) for phase in self.phases]

    @property
    def largest_frame(self) -> int:
        """The most elements in one sample of any buffer that cuDNN reads or writes."""
        pairs = zip(self.stages, self._envelopes, strict=True)
        framed = ((s, own) for s, own in pairs if s.feeds_library or ops.by_library(s.op))
        sizes = (s.stored_planes // s.batch * math.prod(own.frame) for s, own in framed)
        return max(sizes, default=0)

    def arena_bytes(self, training: bool) -> int:
        return max(layout.size for pair in self.arenas for layout in pair[: 1 + training])

    @cached_property
    def _waiting(self) -> list[Waiting]:
        parts = self.stages, self.grid, self.frames, self.stored_maps
        return [waiting_for(*parts, training, self.limit) for training in (False, True)]

    def waiting(self, training: bool) -> Waiting:
        return self._waiting[training].on_gpu(self.room.gpu).off_disk(self.room.host)

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [self._shape_of(index) for index in self.graph.outputs]

    def _shape_of(self, node: int) -> tuple[int, ...]:
        spec = self.graph.nodes[node].spec
        return (*spec.shape[:2], *self.by_axis(spec.size)) if spec.is_map else spec.shape

    def by_axis(self, values: Iterable[Number]) -> tuple[Number, ...]:
        """Return the values for the axes that the module sees, dropping a signal's single row."""
        return tuple(values)[-self.graph.spatial_ndim :]

    @cached_property
    def output_bytes(self) -> int:
        """The bytes of the output maps that are assembled in memory."""
        specs = (node.spec for node in self.graph.nodes if node.op == ops.Output())
        return sum(math.prod(spec.shape) for spec in specs) * self._wide

    @cached_property
    def held_bytes(self) -> int:
        """The bytes of constants that vary over space, and of pooled bins with float64 sums."""
        nodes = self.graph.nodes
        read = (node for node in nodes if isinstance(node.op, ops.Input) and node.constants)
        pooled = (node for node in nodes if isinstance(node.op, ops.Bins | ops.Product))
        sizes = (sum(math.prod(node.spec.shape) for node in own) for own in (read, pooled))
        return 2 * self._wide * next(sizes) + 48 * next(sizes)

    @cached_property
    def constant_bytes(self) -> int:
        shapes = (shape for stage in self.stages for shape in stage.constants if shape)
        return sum(map(math.prod, shapes)) * self._wide

    @cached_property
    def peak_bytes(self) -> int:
        """The memory of a training step, beyond the process, the model and the image."""
        stages, sizes = self.stages, self._envelopes
        beside = max(self._bytes_outside_arena(stage, sizes[i]) for i, stage in enumerate(stages))
        # The pixels of this tile and the next, and a copy while they are decoded.
        reading = sum(
            stage.planes * math.prod(sizes[i].held) * np.dtype(stage.op.read_as).itemsize * 3
            for i, stage in enumerate(stages)
            if isinstance(stage.op, ops.Input)
        )
        # Folded weights, their gradients and float64 sums, and filters rearranged for kernels.
        weights = self.constant_bytes * 2 + self.constant_bytes // self._wide * 8
        weights += sum(8 * math.prod(s.constants[0] or ()) for s in stages if ops.by_winograd(s.op))
        weights += sum(4 * math.prod(s.constants[0] or ()) for s in stages if ops.by_library(s.op))
        resampled = (b for s in stages if isinstance(s.op, ops.Resample) for b in s.op.bands if b)
        weights += sum(4 * (bands.weights.nbytes + 8 * bands.size) for bands in resampled)
        # Each tile's bookkeeping: where its seams and stored maps are, and its masked cells.
        bookkeeping = (
            1500 + 32 * len(stages) + 600 * sum(len(phase.stores) for phase in self.phases)
        )
        bookkeeping *= math.prod(self.grid.counts)
        whole = self.waiting(True).resident + 2 * self.output_bytes + self.held_bytes
        whole += weights + bookkeeping + sum(self.waiting(True).kept)
        return self.arena_bytes(True) + self.retained_bytes + beside + reading + whole

    def unplanned_bytes(self, threads: int) -> int:
        """Return what `peak_bytes` omits: the image's gradient and a bound on kernel scratch."""
        stages = self.stages
        learning = (s for s in stages if isinstance(s.op, ops.Input) and s.requires_grad)
        blocked = (s for s in stages if ops.by_winograd(s.op))
        widest = max((max(s.channels, stages[s.inputs[0]].channels) for s in blocked), default=0)
        scratch = THREAD_BYTES + WINOGRAD_BYTES * widest
        return sum(s.planes * math.prod(s.size) for s in learning) * self._wide + threads * scratch

    def _bytes_outside_arena(self, stage: Stage, size: Envelope) -> int:
        """Return the memory of a step beside the arena: a replay's Vars, or channel reductions."""
        inputs = sum(self.stages[index].planes for index in stage.inputs)
        if isinstance(stage.op, ops.Pointwise | ops.Sum):
            trees = nodes_of([expanded(stage.op.expression)])
            reductions = sum(tree.op in REDUCTIONS for tree in trees)
            return 2 * reductions * stage.batch * math.prod(size.cell) * self._wide
        if not isinstance(stage.op, ops.Replay):
            return 0
        # Jittor fuses most of a replay away. A few of its widest maps and their gradients remain.
        widths = [instruction.values_per_pixel for instruction in stage.op.program]
        reach = stage.op.reach or (0,) * len(size.cell)
        area = math.prod(max(n + 2 * r, 2) for n, r in zip(size.cell, reach, strict=True))
        return (max(4 * max(widths), sum(widths)) + 2 * inputs + stage.planes) * area * self._wide

    @cached_property
    def whole_image_bytes(self) -> int:
        """The bytes of all maps without tiling, plus the largest gradients of any one stage."""
        maps = [stage.pixel_bytes * math.prod(stage.size) for stage in self.stages]
        busiest = (maps[i] + sum(maps[k] for k in s.inputs) for i, s in enumerate(self.stages))
        return sum(maps) + max(busiest)

    @property
    def stride(self) -> tuple[float, ...]:
        strides = (axis.stride for axis in self.grid.axes)
        return self.by_axis(int(s) if s.denominator == 1 else float(s) for s in strides)

    def __repr__(self) -> str:
        def by(sizes: Iterable[float]) -> str:
            return " x ".join(map(str, sizes))

        def waits(count: int, on_disk: bool) -> str:
            return format_bytes(count) + (", on disk" if on_disk else "")

        axes, waiting = self.grid.axes[-self.graph.spatial_ndim :], self.waiting(True)
        counts = self.by_axis(self.grid.counts)
        rows = {
            "image": by(self._shape_of(0)),
            "output": ", ".join(map(by, self.output_shapes)),
            "tiles": f"{by(counts)}, {by(a.step for a in axes)} pixels apart",
            "receptive field": by(axis.receptive_field for axis in axes),
            "stride": by(self.stride),
            "seams": waits(waiting.seams, waiting.seams_on_disk),
        }
        if self.graph.spatial_ndim == 3:
            rows["order of axes"] = ", ".join(AXIS_NAMES[axis] for axis in self.grid.order)
        if (count := len(self.phases)) > 1:
            rows["phases"] = f"{count}, which store {waits(waiting.maps, waiting.maps_on_disk)}"
            if waiting.maps_on_disk and waiting.kept.maps:
                rows["phases"] += f" but for {format_bytes(waiting.kept.maps)}"
        if self.room.gpu and any(waiting.kept):
            rows["kept on the GPU"] = f"{format_bytes(sum(waiting.kept))} of seams, maps and pixels"
        if self.retained:
            rows["retained maps"] = f"{len(self.retained)}, {format_bytes(self.retained_bytes)}"
        rows["peak memory"] = f"{format_bytes(self.peak_bytes)} predicted for a training step"
        rows["whole image"] = f"{format_bytes(self.whole_image_bytes)} or more"
        return "\n".join(f"{name:<17}{value}" for name, value in rows.items())
