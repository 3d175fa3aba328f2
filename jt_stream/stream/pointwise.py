"""The node for per-pixel work that has no kernel of ours: Jittor's own ops, replayed on a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jittor as jt

from ..kernels.border import extend
from ..kernels.copy import copy
from ..kernels.launch import allocate
from ..kernels.operands import Sink, View
from ..ops.function import cast
from .nodes import Node, Sinks, State
from .piece import Piece


class Step(NamedTuple):
    """One recorded call, `function(maps, constants)`, that treats every pixel alone."""

    function: Callable[[Sequence[jt.Var], Sequence[jt.Var]], jt.Var]
    constants: tuple[jt.Var, ...]


class Instruction(NamedTuple):
    """A step and where its maps are: the node's inputs come first, then each step's result."""

    step: Step
    operands: tuple[int, ...]
    stopped: bool
    channels: int


@dataclass(frozen=True, eq=False)
class Pointwise(Node):
    program: tuple[Instruction, ...]

    @property
    def constants(self) -> tuple[jt.Var, ...]:
        return tuple(c for instruction in self.program for c in instruction.step.constants)

    def footprint(self, channels: int) -> tuple[int, int]:
        # Jittor fuses most steps away; a few maps of the widest and their gradients remain.
        return 0, 4 * max(instruction.channels for instruction in self.program)

    def _run(self, maps: Sequence[jt.Var], constants: Sequence[jt.Var], dtype: str) -> jt.Var:
        values, remaining = list(maps), iter(constants)
        for step, operands, stopped, _ in self.program:
            result = step.function(
                [values[i] for i in operands], [next(remaining) for _ in step.constants]
            )
            values.append(result.stop_grad() if stopped else result)
        return values[-1].cast(dtype)

    def forward(self, state: State, inputs: Sequence[Piece], out: Piece, keep: bool) -> None:
        maps = [_whole_var(x.crop(out.region)) for x in inputs]
        copy(View.of(self._run(maps, state.constants, out.view.dtype)), Sink(out.view))

    def backward(
        self, state: State, inputs: Sequence[Piece], grad: Piece, sinks: Sinks, kept: Any
    ) -> None:
        targets = {i: sink for i in range(len(inputs)) if (sink := sinks(i))}
        trained = [i for i, wanted in enumerate(state.wanted) if wanted]
        maps = [_whole_var(x.crop(grad.region)) for x in inputs]
        upstream = _whole_var(grad, repeat=False)
        with jt.enable_grad():
            # Fresh leaves, so that this inner graph has no link to the caller's.
            maps = [x.detach() for x in maps]
            constants = [c.detach() for c in state.constants if c is not None]
            loss = (self._run(maps, constants, grad.view.dtype) * upstream).sum()
            leaves = [maps[i] for i in targets] + [constants[i] for i in trained]
            grads = jt.grad(loss, leaves, False)
            del loss  # or a later sync might compute it
        grads[: len(targets)] = [g.cast(grad.view.dtype) for g in grads[: len(targets)]]
        jt.sync(grads, False, False)
        for (index, sink), result in zip(targets.items(), grads, strict=False):
            view = View.of(result).crop(0, 0, *grad.region.shape)
            copy(view, sink, at=inputs[index].position(grad.region))
        for index, result in zip(trained, grads[len(targets) :], strict=True):
            total, term = state.sums[index], cast(result, "float64")
            state.sums[index] = (term if total is None else total + term).sync(False, False)


def _whole_var(piece: Piece, repeat: bool = True) -> jt.Var:
    """The piece as a Var of its own, at least 2 x 2.

    Jittor compiles anew for an axis of length 1, so a single row or column is repeated, or else
    followed by zeros.
    """
    view, shape = piece.view, piece.region.shape
    full = (view.var.shape[0], view.channels, max(shape[0], 2), max(shape[1], 2))
    if full == tuple(view.var.shape) and min(shape) > 1:
        return view.var
    var = allocate(full, view.dtype)
    if repeat and min(shape) == 1:
        extend(view, Sink(View.of(var)), (0, 0), shape, ((0, 0), (0, 0)), reflect=False, back=False)
    else:
        copy(view, Sink(View.of(var)))
    return var
