"""Nodes that move values between pixels: convolutions, pools and padding. And concatenation."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jittor as jt

from ....kernels import border, convolution, max_pool
from ....kernels.copy import copy
from ....kernels.launch import allocate
from ....kernels.operands import UNBOUNDED, Epilogue, Pair, Window
from ...plan.axis_maps import PadMap, Span, TransposedMap, WindowMap
from ..tile_buffer import TileBuffer
from .base import Epilogues, Node, State, pass_on


@dataclass(frozen=True, eq=False)
class WindowNode(Node):
    window: Window

    @property
    def rules(self) -> tuple[WindowMap, WindowMap]:
        w = self.window
        return WindowMap(w.extent(0), w.stride[0], w.pad[0]), WindowMap(
            w.extent(1), w.stride[1], w.pad[1]
        )

    def between(self, source: TileBuffer, cell: TileBuffer) -> Window:
        """The window as seen from a cell and the piece it reads."""
        w = self.window
        top, left = (
            w.pad[a] + source.region[a].start - cell.region[a].start * w.stride[a] for a in (0, 1)
        )
        return w._replace(pad=(top, left))


POINT = Window((1, 1))


def _filters(state: State, groups: int, window: Window) -> convolution.Filters:
    state.memo = state.memo or convolution.Filters(state.constants[0], groups, window)
    filters: convolution.Filters = state.memo
    return filters


def _add_filter_grad(state: State, x: TileBuffer, grad: TileBuffer, window: Window) -> None:
    started = state.sums[0] is not None
    if not started:  # a missing bias has a sum too, which nobody reads
        shape = tuple(state.constants[0].shape)  # type: ignore[union-attr]
        state.sums = [allocate(shape, "float64"), allocate(shape[:1], "float64")]
    dw, db = state.sums
    convolution.filter_grad(x.view, grad.view, window, dw, db, add=started)


@dataclass(frozen=True, eq=False)
class Convolution(WindowNode):
    """`clamp(conv(first input) + bias + second input)`, each part optional.

    With no weight the first input passes as it is, which makes this a sum or an activation. Scales
    per channel are 1 x 1 depthwise weights.
    """

    weight: jt.Var | None = None
    bias: jt.Var | None = None
    groups: int = 1
    bounds: tuple[float, float] = UNBOUNDED

    @property
    def constants(self) -> tuple[jt.Var | None, ...]:
        return self.weight, self.bias

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        x = inputs[0]
        residual = inputs[1].crop(out.region).view if len(inputs) > 1 else None
        epilogue = Epilogue(out.view, state.constants[1], residual, bounds=self.bounds)
        if self.weight is None:
            copy(x.view, epilogue, at=out.position(x.region))
        else:
            _filters(state, self.groups, self.window).forward(
                x.view, self.between(x, out), epilogue
            )

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        x = inputs[0]
        window = self.between(x, grad)
        if len(inputs) > 1:
            pass_on(grad, inputs[1], epilogues(1))
        if self.weight is None:
            pass_on(grad, x, epilogues(0))
        elif epilogue := epilogues(0):
            _filters(state, self.groups, self.window).input_grad(grad.view, window, epilogue)
        if any(state.wanted):
            _add_filter_grad(state, x, grad, window)


@dataclass(frozen=True, eq=False)
class Transposed(WindowNode):
    """A convolution's input gradient, as a forward pass. Upsampling is one with fixed filters."""

    weight: jt.Var
    groups: int

    @property
    def constants(self) -> tuple[jt.Var | None, ...]:
        return self.weight, None

    @property
    def rules(self) -> tuple[WindowMap, WindowMap]:
        down, across = (TransposedMap(s.extent, s.stride, s.pad) for s in super().rules)
        return down, across

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        (x,) = inputs
        if x.region.area:
            filters = _filters(state, self.groups, self.window)
            filters.input_grad(x.view, self.between(out, x), Epilogue(out.view))
        else:
            out.zeroed()

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        (x,) = inputs
        window = self.between(grad, x)
        if epilogue := epilogues(0):
            _filters(state, self.groups, self.window).forward(grad.view, window, epilogue)
        if state.wanted[0] and x.region.area:
            _add_filter_grad(state, grad, x, window)


@dataclass(frozen=True, eq=False)
class MaxPool(WindowNode):
    def footprint(self, channels: int) -> tuple[int, int]:
        return -(-channels // 4), 0  # a byte for each winner

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> jt.Var:
        (x,) = inputs
        shape = (x.view.var.shape[0], x.view.channels, *out.region.shape) if keep else (1, 1, 1, 1)
        codes = allocate(shape, max_pool.code_dtype(self.window))
        max_pool.forward(x.view, self.between(x, out), Epilogue(out.view), codes, keep)
        return codes

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        if epilogue := epilogues(0):
            max_pool.input_grad(grad.view, kept, self.between(inputs[0], grad), epilogue)


@dataclass(frozen=True, eq=False)
class Average(WindowNode):
    """Turns window sums into the means of Jittor's pool, rounded as Jittor rounds them.

    `window` is that of the sums, over a map of `size`; this node itself is pointwise. Unless the
    padding is `counted`, a window at the border is divided by the number of real pixels in it.
    Even in float64, Jittor takes the reciprocal in float32: for the output in `ceil` mode, and
    otherwise for the gradient.
    """

    size: Pair
    counted: bool
    ceil: bool

    @property
    def rules(self) -> tuple[WindowMap, WindowMap]:
        return WindowMap(), WindowMap()

    def _divide(self, sums: TileBuffer, epilogue: Epilogue, at: Pair, rounded: bool) -> None:
        corner = sums.region.corner
        border.average(
            sums.view, corner, self.window, self.size, epilogue, at, self.counted, rounded
        )

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        self._divide(inputs[0].crop(out.region), Epilogue(out.view), (0, 0), rounded=self.ceil)

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        if epilogue := epilogues(0):
            self._divide(grad, epilogue, inputs[0].position(grad.region), rounded=not self.ceil)


@dataclass(frozen=True, eq=False)
class ConstantPad(WindowNode):
    fill: float

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        copy(inputs[0].view, Epilogue(out.view), self.between(inputs[0], out).pad, self.fill)

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        if epilogue := epilogues(0):
            top, left = self.between(inputs[0], grad).pad
            copy(grad.view, epilogue, at=(-top, -left))


@dataclass(frozen=True, eq=False)
class BorderPad(Node):
    """Reflection or replication around a map of `size`."""

    borders: tuple[PadMap, PadMap]
    size: Pair

    @property
    def rules(self) -> tuple[WindowMap, WindowMap]:
        return self.borders

    def _extend(
        self, x: TileBuffer, epilogue: Epilogue, corners: tuple[Pair, Pair], back: bool
    ) -> None:
        down, across = self.borders
        border.extend(
            x.view, epilogue, (down.pad, across.pad), self.size, corners, down.reflect, back
        )

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        (x,) = inputs
        self._extend(x, Epilogue(out.view), (x.region.corner, out.region.corner), back=False)

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        if epilogue := epilogues(0):
            self._extend(grad, epilogue, (inputs[0].region.corner, grad.region.corner), back=True)


class Concatenation(Node):
    """Along the channels."""

    @staticmethod
    def _slots(inputs: Sequence[TileBuffer], joined: TileBuffer) -> list[TileBuffer]:
        ends = [0, *itertools.accumulate(x.view.channels for x in inputs)]
        spans = itertools.starmap(Span, itertools.pairwise(ends))
        return [TileBuffer(joined.view.select(s.start, s.size), joined.region) for s in spans]

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> None:
        for x, slot in zip(inputs, self._slots(inputs, out), strict=True):
            copy(x.view, Epilogue(slot.view), at=out.position(x.region))

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        for index, slot in enumerate(self._slots(inputs, grad)):
            pass_on(slot, inputs[index], epilogues(index))
