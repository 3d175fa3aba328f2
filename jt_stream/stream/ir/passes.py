"""Rewrites traced values so that each is the work of one node, and no more nodes than need be."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...kernels.operands import UNBOUNDED
from ...ops.function import derived
from ..exec.lowering.base import Node
from ..exec.lowering.pixels import Scale
from ..exec.lowering.replay import Instruction, Replay, Step
from ..exec.lowering.windows import POINT, Convolution
from ..exec.reducers.outputs import Reducer
from ..trace.proxy import Value, ancestry


def simplify(lasts: Sequence[Value]) -> list[Value]:
    """All that these need, each after its needs. `lasts` are ends and summaries, which stay."""

    def everything() -> list[Value]:
        return ancestry(lasts, lambda value: value.needs)

    _skip_copies(everything())
    _group_steps(everything())
    _merge_convolutions(everything())
    return everything()


def _skip_copies(values: Sequence[Value]) -> None:
    def original(value: Value) -> Value:
        node = value.maker
        if not isinstance(node, Convolution) or len(value.inputs) > 1:
            return value
        does_nothing = node.weight is None and node.bounds == UNBOUNDED
        return (
            value.inputs[0] if does_nothing and value.stopped <= value.inputs[0].stopped else value
        )

    for value in values:
        value.inputs = tuple(map(original, value.inputs))


def _group_steps(values: Sequence[Value]) -> None:
    """Give each step whose map a node reads a `Replay` node, of all the steps behind it."""
    stored = {value for value in values if not isinstance(value.maker, Step)}
    stored |= {source for v in values if isinstance(v.maker, Node) for source in v.inputs}
    for value in values:
        if value in stored and isinstance(value.maker, Step):
            behind = ancestry(value.inputs, lambda v: () if v in stored else v.inputs)
            inputs = [v for v in behind if v in stored]
            steps = [v for v in behind if v not in stored] + [value]
            value.maker, value.inputs = _program(inputs, steps), tuple(inputs)


def _program(inputs: Sequence[Value], steps: Sequence[Value]) -> Replay:
    places = {value: index for index, value in enumerate((*inputs, *steps))}
    program = []
    for value in steps:
        assert isinstance(value.maker, Step)
        operands = tuple(places[source] for source in value.inputs)
        channels = math.prod(value.shape) // math.prod(value.size) // inputs[0].shape[0]
        program.append(Instruction(value.maker, operands, value.stopped, channels))
    return Replay(tuple(program))


def _merge_convolutions(values: Sequence[Value]) -> None:
    """Fold norms, scales, sums and clamps into the node before, if only they read it."""
    readers = Counter(source for value in values for source in value.inputs)
    phases: dict[Value, int] = {}
    for value in values:
        phases[value] = phase_of(value, phases)
        for side, source in enumerate(value.inputs):
            if readers[source] > 1 or (source.stopped and not value.stopped):
                continue
            if phases[source] < phases[value]:  # its inputs would have to wait in its place
                continue
            if merged := _merge(source, value, side):
                others = value.inputs[:side] + value.inputs[side + 1 :]
                value.maker, value.inputs = merged, source.inputs + others
                break


def phase_of(value: Value, known: dict[Value, int]) -> int:
    """The first phase that can use the value. An end's result is there when its own is over."""
    return max((known[need] for need in value.needs), default=0) + isinstance(value.maker, Reducer)


def _merge(source: Value, value: Value, side: int) -> Node | None:
    first, then = source.maker, value.maker
    if not (isinstance(first, Convolution | Scale) and isinstance(then, Convolution)):
        return None
    channels = value.shape[1]
    per_channel = then.groups == channels == source.shape[1] and then.window == POINT
    if then.weight is not None and not (per_channel and value.size == source.size and side == 0):
        return None
    first_adds, then_adds = len(source.inputs) > 1, len(value.inputs) > 1
    if first.bounds != UNBOUNDED:
        low, high = max(first.bounds[0], then.bounds[0]), min(first.bounds[1], then.bounds[1])
        only_clamps = then.weight is None and not then_adds and low < high
        return dataclasses.replace(first, bounds=(low, high)) if only_clamps else None
    if first_adds and (then_adds or then.weight is not None):
        return None
    if then.weight is None:
        return dataclasses.replace(first, bounds=then.bounds)
    if isinstance(first, Scale):
        return None
    if first.weight is None:
        return then
    weight = derived(first.weight * then.weight, first.weight, then.weight)
    bias: Any = then.bias
    if first.bias is not None:
        scaled = first.bias * then.weight.reshape([channels])
        bias = derived(scaled if bias is None else scaled + bias, first.bias, then.weight, bias)
    return dataclasses.replace(first, weight=weight, bias=bias, bounds=then.bounds)
