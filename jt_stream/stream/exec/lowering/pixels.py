"""Nodes on our kernels that treat each pixel alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jittor as jt

from ....kernels import pixels, planes
from ....kernels.launch import allocate
from ....kernels.operands import UNBOUNDED, Epilogue, View
from ..tile_buffer import TileBuffer
from .base import Epilogues, Node, State, pass_on, write_grad


class _Curve(Node):
    """A node without constants whose kernel gives its result or, with `dy`, its input gradient."""

    def launch(self, x: View, epilogue: Epilogue, dy: View | None) -> None:
        raise NotImplementedError

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        self.launch(inputs[0].crop(out.region).view, Epilogue(out.view), None)

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        x = inputs[0].crop(grad.region).view
        write_grad(
            inputs[0],
            grad.region,
            epilogues(0),
            lambda epilogue: self.launch(x, epilogue, grad.view),
        )


@dataclass(frozen=True, eq=False)
class Activation(_Curve):
    kind: str

    def launch(self, x: View, epilogue: Epilogue, dy: View | None) -> None:
        pixels.activate(x, self.kind, epilogue, dy)


@dataclass(frozen=True, eq=False)
class ChannelNorm(_Curve):
    """LayerNorm over the channels, without its scale and shift."""

    eps: float

    def launch(self, x: View, epilogue: Epilogue, dy: View | None) -> None:
        pixels.standardise(x, self.eps, epilogue, dy)


@dataclass(frozen=True, eq=False)
class Dropout(Node):
    """The mask follows from two uniform numbers, drawn once per call, and each value's place."""

    share: float
    draw: jt.Var

    @property
    def constants(self) -> tuple[jt.Var]:
        return (self.draw,)

    def _drop(self, state: State, x: TileBuffer, epilogue: Epilogue) -> None:
        if state.memo is None:
            state.memo = tuple(int(u * 2**24) for u in state.constants[0].numpy())  # type: ignore[union-attr]
        pixels.drop(x.view, x.region.corner, state.memo, self.share, epilogue)

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        self._drop(state, inputs[0].crop(out.region), Epilogue(out.view))

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        write_grad(
            inputs[0], grad.region, epilogues(0), lambda epilogue: self._drop(state, grad, epilogue)
        )


@dataclass(frozen=True, eq=False)
class Scale(Node):
    """`clamp((first input - centre) * scale + shift + second input)`, each part optional.

    The constants have one value per sample and channel. The centre gets no gradient.
    """

    scale: Any = None
    shift: Any = None
    centre: Any = None
    bounds: tuple[float, float] = UNBOUNDED

    @property
    def constants(self) -> tuple[Any, ...]:
        return self.scale, self.shift, self.centre

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        x, *residual = (piece.crop(out.region).view for piece in inputs)
        scale, shift, centre = state.constants
        epilogue = Epilogue(out.view, add=residual[0] if residual else None, bounds=self.bounds)
        planes.apply(x, scale, shift, centre, epilogue)

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        scale, shift, centre = state.constants
        if len(inputs) > 1:
            pass_on(grad, inputs[1], epilogues(1))
        write_grad(
            inputs[0],
            grad.region,
            epilogues(0),
            lambda to: planes.apply(grad.view, scale, None, None, to),
        )
        if any(state.wanted):
            started = state.sums[0] is not None
            if not started:
                shape = tuple((shift if scale is None else scale).shape)  # type: ignore[union-attr]
                state.sums[:2] = allocate(shape, "float64"), allocate(shape, "float64")
            dscale, dshift, _ = state.sums
            x = inputs[0].crop(grad.region).view
            planes.apply_grad(x, grad.view, centre, dscale, dshift, add=started)
