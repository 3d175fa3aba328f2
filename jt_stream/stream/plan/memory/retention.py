"""Which maps the forward pass *retains* for the backward pass, which otherwise recomputes them.

Work is estimated in multiply-adds, or in what takes as long on a CPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ....expressions.derivatives import SMOOTH
from ....expressions.functions import expanded
from ....expressions.tree import REDUCTIONS, nodes_of
from ...ir import ops
from ...ir.graph import ancestry
from ..frames import Frames
from ..grid import Grid
from ..phases import Phase
from ..stages import Stage
from .arena import ALIGNMENT, Name, aligned, code_itemsize

#: The work of moving one value through memory, and for each value of the other kinds of map.
MOVE = 24
VALUE_WORK = {ops.Replay: 200} | dict.fromkeys(
    (ops.MaxPool, ops.Winners, ops.Unpool, ops.Fold, ops.Resample), 80
)
#: For each value, the work of a function such as `exp`, and of a sum over the channels.
FUNCTION_WORK, REDUCTION_WORK = 60, 40
#: What Winograd's algorithm takes of a direct convolution's time.
WINOGRAD_SHARE = 0.4


def work(stage: Stage) -> float:
    """Of computing a whole map once."""
    each: float = VALUE_WORK.get(type(stage.op), 0)
    if isinstance(stage.op, ops.Convolution | ops.TransposedConvolution):
        each = math.prod(stage.constants[0] or ()) / stage.channels
        if isinstance(stage.op, ops.TransposedConvolution):
            each /= math.prod(stage.op.window.stride)
        each *= WINOGRAD_SHARE if ops.by_winograd(stage.op) else 1
    elif isinstance(stage.op, ops.Pointwise):
        names = [node.op for node in nodes_of([expanded(stage.op.expression)]) if node.args]
        each = FUNCTION_WORK * sum(name in SMOOTH for name in names)
        each += REDUCTION_WORK * sum(name in REDUCTIONS for name in names)
    elif isinstance(stage.op, ops.PixelProduct):
        each = 4 * stage.op.inner
    return (each + MOVE) * stage.planes * math.prod(stage.size)


def buffers(index: int, stage: Stage, frame: int, cell: int) -> Iterator[tuple[Name, int]]:
    """The sizes of what a tile retains of a map, from the areas of its frame and its cell."""
    yield Name("map", index), aligned(stage.pixel_bytes * max(frame, 1))
    if isinstance(stage.op, ops.MaxPool):
        size = stage.stored_planes * code_itemsize(stage.op) * max(cell, 1)
        yield Name("codes", index), aligned(size)


def _work_behind(stages: Sequence[Stage], index: int, among: set[int]) -> float:
    behind = ancestry([index], lambda i: among.intersection(stages[i].inputs))
    return sum(work(stages[i]) for i in behind)


class Retention:
    """The maps that can be retained, with the bytes that each takes and the work that it saves."""

    def __init__(
        self, stages: Sequence[Stage], grid: Grid, frames: Frames, phases: Sequence[Phase]
    ) -> None:
        cells = [axis.lengths()[0] for axis in grid.axes]
        totals = [[own.sum(-1).tolist() for own in part] for part in (frames.lengths, cells)]
        tiles = math.prod(grid.counts)
        self.sizes, self.savings = dict[int, int](), dict[int, float]()
        for phase in phases:
            made = set(phase.steps).difference(phase.stores)
            read = {
                i for step in phase.steps if stages[step].requires_grad for i in stages[step].inputs
            }
            read |= {
                index
                for index in made
                if stages[index].gates_itself and stages[index].requires_grad
            }
            frozen = made - read  # computed again only for the sake of a later map
            for index in made & read:
                stage = stages[index]
                frame, cell = (math.prod(own[index] for own in part) for part in totals)
                spare = tiles * (
                    stage.stored_planes * 8 + ALIGNMENT
                )  # for rounding, and empty regions
                self.sizes[index] = sum(n + spare for _, n in buffers(index, stage, frame, cell))
                self.savings[index] = _work_behind(stages, index, frozen)

    def within(self, room: float) -> frozenset[int]:
        """The maps to retain in this many bytes, dearest to recompute per byte first."""
        chosen = set()
        for index in sorted(self.sizes, key=lambda i: (-self.savings[i] / self.sizes[i], i)):
            if self.sizes[index] <= room:
                chosen.add(index)
                room -= self.sizes[index]
        return frozenset(chosen)
