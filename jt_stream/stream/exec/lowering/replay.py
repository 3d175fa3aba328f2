"""The node for work that has no kernel of ours: Jittor's own ops, replayed on a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jittor as jt

from ....kernels.border import extend
from ....kernels.copy import convert, copy
from ....kernels.launch import FLOATS, allocate
from ....kernels.operands import Epilogue, Pair, View
from ....ops.function import cast
from ...plan.axis_maps import Region, Span, WindowMap
from ..tile_buffer import TileBuffer
from .base import Epilogues, Node, State, pass_on


class Step(NamedTuple):
    """One recorded call, `function(maps, constants)`. Maps it must treat pixel by pixel.

    A constant is a Var or a traced summary.
    """

    function: Callable[[Sequence[jt.Var], Sequence[jt.Var]], Any]
    constants: tuple[Any, ...]


class Instruction(NamedTuple):
    """A step and where its maps are: the node's inputs come first, then each step's result."""

    step: Step
    operands: tuple[int, ...]
    stopped: bool
    channels: int


@dataclass(frozen=True, eq=False)
class Replay(Node):
    """With a `reach`, the program sees that many rows and columns around the cell as well."""

    program: tuple[Instruction, ...]
    reach: Pair = (0, 0)

    @property
    def constants(self) -> tuple[Any, ...]:
        return tuple(c for instruction in self.program for c in instruction.step.constants)

    @property
    def rules(self) -> tuple[WindowMap, WindowMap]:
        down, across = (WindowMap(2 * reach + 1, 1, reach) for reach in self.reach)
        return down, across

    def footprint(self, channels: int) -> tuple[int, int]:
        # Jittor fuses most steps away; a few maps of the widest and their gradients remain.
        return 0, 4 * max(instruction.channels for instruction in self.program)

    def _seen(self, source: TileBuffer, cell: Region) -> Region:
        sides = zip(source.region, cell, self.reach, strict=True)
        return Region(*(Span(held.clamp(a - r), held.clamp(b + r)) for held, (a, b), r in sides))

    def _var(self, piece: TileBuffer, region: Region, repeat: bool) -> jt.Var:
        """The piece as a Var for `region`, in the compute dtype. The rest is zero.

        Jittor compiles anew for an axis of length 1, so where pixels are treated alone a single row
        or column is doubled: with a `repeat` of itself, or with zeros.
        """
        piece = piece.cast(FLOATS[piece.view.dtype][1])
        view, shape = piece.view, region.shape
        least = 1 if any(self.reach) else 2
        full = (view.var.shape[0], view.channels, max(shape[0], least), max(shape[1], least))
        if full == tuple(view.var.shape) and piece.region.shape == full[2:]:
            return view.var
        whole = TileBuffer(View.of(allocate(full, view.dtype)), region)
        if repeat and full[2:] != shape:
            corners = (0, 0), (0, 0)
            extend(view, Epilogue(whole.view), (0, 0), shape, corners, reflect=False, back=False)
        else:
            copy(view, Epilogue(whole.view), at=whole.position(piece.region))
        return whole.view.var

    def _run(self, maps: Sequence[jt.Var], constants: Sequence[jt.Var]) -> jt.Var:
        values, remaining = list(maps), iter(constants)
        for step, operands, stopped, _ in self.program:
            result = step.function(
                [values[i] for i in operands], [next(remaining) for _ in step.constants]
            )
            values.append(result.stop_grad() if stopped else result)
        return values[-1].cast(maps[0].dtype)

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        seen = self._seen(inputs[0], out.region)
        result = self._run([self._var(x.crop(seen), seen, True) for x in inputs], state.constants)
        convert(TileBuffer(View.of(result), seen).crop(out.region).view, Epilogue(out.view))

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        targets = {i: epilogue for i in range(len(inputs)) if (epilogue := epilogues(i))}
        trained = [i for i, wanted in enumerate(state.wanted) if wanted]
        seen = self._seen(inputs[0], grad.region)
        maps = [self._var(x.crop(seen), seen, True) for x in inputs]
        upstream = self._var(grad, seen, False)
        with jt.enable_grad():
            # Fresh leaves, so that this inner graph has no link to the caller's.
            maps = [x.detach() for x in maps]
            constants = [c.detach() for c in state.constants if c is not None]
            loss = (self._run(maps, constants) * upstream).sum()
            leaves = [maps[i] for i in targets] + [constants[i] for i in trained]
            grads = jt.grad(loss, leaves, False)
            del loss  # or a later sync might compute it
        grads[: len(targets)] = [g.cast(upstream.dtype) for g in grads[: len(targets)]]
        jt.sync(grads, False, False)
        for (index, epilogue), result in zip(targets.items(), grads, strict=False):
            piece = TileBuffer(View.of(result), seen).crop(seen).cast(inputs[index].view.dtype)
            pass_on(piece, inputs[index], epilogue)
        for index, result in zip(trained, grads[len(targets) :], strict=True):
            total, term = state.sums[index], cast(result, "float64")
            state.sums[index] = (term if total is None else total + term).sync(False, False)
