"""Chooses the maps that the forward pass *retains*, so the backward pass need not recompute them.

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

#: The work of moving one value through memory, and the extra work per value of some operations.
MOVE = 24
VALUE_WORK = dict.fromkeys((ops.MaxPool, ops.Winners, ops.Unpool, ops.Fold, ops.Resample), 80)
VALUE_WORK[ops.Replay] = 200
#: For each value, the work of a function such as `exp`, and of a sum over the channels.
FUNCTION_WORK, REDUCTION_WORK = 60, 40
#: The time of Winograd's algorithm, as a share of a direct convolution's.
WINOGRAD_SHARE = 0.4


def work(stage: Stage) -> float:
    """Estimate the work of computing a whole map once."""
    each: float = VALUE_WORK.get(type(stage.op), 0)
    if isinstance(stage.op, ops.AnyConvolution):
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
    """Yield the name and bytes of each buffer of a retained map, from its frame and cell areas."""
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
            trained = [index for index in phase.steps if stages[index].requires_grad]
            read = {source for index in trained for source in stages[index].inputs}
            read |= {index for index in trained if stages[index].gates_itself}
            frozen = made - read  # recomputed only for the sake of a later map
            for index in made & read:
                stage = stages[index]
                frame, cell = (math.prod(own[index] for own in part) for part in totals)
                spare = tiles * (stage.stored_planes * 8 + ALIGNMENT)  # padding and empty regions
                self.sizes[index] = sum(n + spare for _, n in buffers(index, stage, frame, cell))
                self.savings[index] = _work_behind(stages, index, frozen)

    def within(self, room: float) -> frozenset[int]:
        """Return the maps to retain in `room` bytes, preferring the most work saved per byte."""
        chosen = set()
        for index in sorted(self.sizes, key=lambda i: (-self.savings[i] / self.sizes[i], i)):
            if self.sizes[index] <= room:
                chosen.add(index)
                room -= self.sizes[index]
        return frozenset(chosen)
