"""Runs the opaque functions of a replay in Jittor, between the native segments of a program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jittor as jt

from ..ir.ops import Replay
from ..plan.stages import Stage

Vars = Sequence[jt.Var]


def replay(stage: Stage, objects: Sequence[Any], maps: Vars, constants: Vars) -> jt.Var:
    """Run a stage's replay on whole Vars. Between its calls, planes may take any shape."""
    assert isinstance(stage.op, Replay)
    values, taken = list(maps), 0
    for op, operands, count, stopped, _ in stage.op.program:
        own = constants[taken : taken + count]
        result = objects[op.function]([values[index] for index in operands], own)
        values.append(result.stop_grad() if stopped else result)
        taken += count
    result = values[-1].cast(maps[0].dtype)
    shape, ndim = list(result.shape), len(stage.size)
    if shape[:-ndim] != [stage.batch, stage.channels] and math.prod(shape[:-ndim]) == stage.planes:
        return result.reshape([stage.batch, stage.channels, *shape[-ndim:]])
    return result


def replay_backward(
    stage: Stage,
    objects: Sequence[Any],
    operands: tuple[Vars, Vars],
    upstream: jt.Var,
    wanted: Sequence[bool],
) -> list[jt.Var | None]:
    """Return the gradients of the maps and then the constants, with None where not `wanted`."""
    with jt.enable_grad():
        # Fresh leaves, so that this inner graph has no link to the caller's.
        maps, constants = ([var.detach() for var in part] for part in operands)
        loss = (replay(stage, objects, maps, constants) * upstream).sum()
        leaves = [var for var, own in zip((*maps, *constants), wanted, strict=True) if own]
        found = iter(jt.grad(loss, leaves, False))
        del loss  # or a later sync might compute it
    grads = [next(found) if own else None for own in wanted]
    grads[: len(maps)] = [g if g is None else g.cast(upstream.dtype) for g in grads[: len(maps)]]
    jt.sync([grad for grad in grads if grad is not None], False, False)
    return grads
