"""The host's side of reducers, which gives their results and seeds the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...ir import ops
from ...plan.schedule import Schedule
from . import outputs, statistics
from .base import HostReducer

_KINDS: dict[type, type[HostReducer]] = {
    ops.Product: statistics.Product,
    ops.Moments: statistics.Moments,
    ops.SoftmaxPool: statistics.SoftmaxPool,
    **dict.fromkeys((ops.Sum, ops.Mean), statistics.Statistic),
    **dict.fromkeys((ops.Bins, ops.MeanBins, ops.MaxBins), statistics.Bins),
    **dict.fromkeys((ops.Max, ops.Min), statistics.Extreme),
}


def reducer_for(
    schedule: Schedule, index: int, objects: Sequence[Any], training: bool
) -> HostReducer:
    """Return a new host reducer for one stage."""
    stage, graph = schedule.stages[index], schedule.graph
    parts = stage.op, graph.nodes[stage.node].spec, schedule.stages[stage.inputs[0]], graph.dtype
    if isinstance(stage.op, ops.Output) and stage.op.array is not None:
        return outputs.Written(objects[stage.op.array], *parts)
    if isinstance(stage.op, ops.Output):
        rounds_apart = any(ops.method_of(own.op) != "direct" for own in schedule.stages[:index])
        return outputs.Assembled(rounds_apart and stage.requires_grad and training, *parts)
    return _KINDS[type(stage.op)](*parts)
