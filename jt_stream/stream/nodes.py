"""The nodes of a streamed graph. Each computes one cell of its map, and the gradients from it.

A node sees all that its tile holds of each input, and whatever lies outside that is the padding at
the true border of the image. Gradients are taken with respect to a map *before* its clamp: the
sinks that `backward` writes to apply that gate and add to what is there.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..kernels import convolution, max_pool
from ..kernels.copy import copy, narrow
from ..kernels.launch import allocate
from ..kernels.operands import UNBOUNDED, Pair, Sink, Window
from .geometry import Border, Region, Slide, Span, Stretch
from .piece import Piece

#: Gives the sink for all that the tile holds of one input, or None if no gradient is wanted there.
Sinks = Callable[[int], Sink | None]


class State:
    """What a node keeps during one pass over the image: its constants and their gradients."""

    def __init__(self, constants: Sequence[jt.Var | None], wanted: Sequence[bool]) -> None:
        self.constants, self.wanted = constants, wanted
        self.filters: convolution.Filters | None = None

    @cached_property
    def sums(self) -> list[jt.Var]:
        """One float64 accumulator per constant. A missing bias has one too, which nobody reads."""
        rows = next(constant.shape[0] for constant in self.constants if constant is not None)
        sums = [allocate((rows,) if c is None else c.shape, "float64") for c in self.constants]
        for total in sums:
            total.data[...] = 0
        return sums

    def gradients(self) -> list[jt.Var | None]:
        return [
            narrow(self.sums[i], str(c.dtype)).sync(False, False)
            if wanted and c is not None
            else None
            for i, (c, wanted) in enumerate(zip(self.constants, self.wanted, strict=True))
        ]


class Node:
    bounds = UNBOUNDED

    @property
    def constants(self) -> tuple[jt.Var | None, ...]:
        """The Vars that the node reads and that do not come from the image."""
        return ()

    @property
    def rules(self) -> tuple[Slide, Slide]:
        return Slide(), Slide()

    def footprint(self, channels: int) -> tuple[int, int]:
        """Values per pixel that `forward` keeps for `backward`, and that either needs briefly."""
        return 0, 0

    def forward(self, state: State, inputs: Sequence[Piece], out: Piece, keep: bool) -> Any:
        """Write the cell `out`. With `keep`, the result is handed to `backward` as `kept`."""
        raise NotImplementedError

    def backward(
        self, state: State, inputs: Sequence[Piece], grad: Piece, sinks: Sinks, kept: Any
    ) -> None:
        """Pass the cell's gradient on to the inputs' sinks and the state's sums."""
        raise NotImplementedError


def _pass_on(grad: Piece, source: Piece, sink: Sink | None) -> None:
    if sink:
        copy(grad.view, sink, at=source.position(grad.region))


@dataclass(frozen=True, eq=False)
class WindowNode(Node):
    window: Window

    @property
    def rules(self) -> tuple[Slide, Slide]:
        w = self.window
        return Slide(w.extent(0), w.stride[0], w.pad[0]), Slide(w.extent(1), w.stride[1], w.pad[1])

    def between(self, source: Piece, cell: Piece) -> Window:
        """The window as seen from a cell and the piece it reads."""
        w = self.window
        top, left = (
            w.pad[a] + source.region[a].start - cell.region[a].start * w.stride[a] for a in (0, 1)
        )
        return w._replace(pad=(top, left))


POINT = Window((1, 1))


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

    def _filters(self, state: State) -> convolution.Filters:
        if state.filters is None:
            state.filters = convolution.Filters(state.constants[0], self.groups, self.window)
        return state.filters

    def forward(self, state: State, inputs: Sequence[Piece], out: Piece, keep: bool) -> None:
        x = inputs[0]
        residual = inputs[1].crop(out.region).view if len(inputs) > 1 else None
        sink = Sink(out.view, state.constants[1], residual, bounds=self.bounds)
        if self.weight is None:
            copy(x.view, sink, at=out.position(x.region))
        else:
            self._filters(state).forward(x.view, self.between(x, out), sink)

    def backward(
        self, state: State, inputs: Sequence[Piece], grad: Piece, sinks: Sinks, kept: Any
    ) -> None:
        x = inputs[0]
        window = self.between(x, grad)
        if len(inputs) > 1:
            _pass_on(grad, inputs[1], sinks(1))
        if self.weight is None:
            _pass_on(grad, x, sinks(0))
        elif sink := sinks(0):
            self._filters(state).input_grad(grad.view, window, sink)
        if any(state.wanted):
            dw, db = state.sums
            convolution.filter_grad(x.view, grad.view, window, dw, db, add=True)


@dataclass(frozen=True, eq=False)
class MaxPool(WindowNode):
    def footprint(self, channels: int) -> tuple[int, int]:
        return channels, 0

    def forward(self, state: State, inputs: Sequence[Piece], out: Piece, keep: bool) -> jt.Var:
        (x,) = inputs
        shape = (x.view.var.shape[0], x.view.channels, *out.region.shape) if keep else (1, 1, 1, 1)
        indices = allocate(shape, max_pool.index_dtype(*x.region.shape))
        max_pool.forward(x.view, self.between(x, out), Sink(out.view), indices, keep)
        return indices

    def backward(
        self, state: State, inputs: Sequence[Piece], grad: Piece, sinks: Sinks, kept: Any
    ) -> None:
        if sink := sinks(0):
            max_pool.input_grad(grad.view, kept, self.between(inputs[0], grad), sink)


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
    def rules(self) -> tuple[Slide, Slide]:
        return Slide(), Slide()

    def _shares(self, region: Region, rounded: bool) -> NDArray[Any]:
        w, counts = self.window, []
        for axis, span in enumerate(region):
            starts = np.arange(*span) * w.stride[axis] - w.pad[axis]
            inside = np.minimum(starts + w.kernel[axis], self.size[axis]) - np.maximum(starts, 0)
            counts.append(np.full(span.size, w.kernel[axis]) if self.counted else inside)
        return (1 / np.outer(*counts)).astype(np.float32 if rounded else np.float64)

    def forward(self, state: State, inputs: Sequence[Piece], out: Piece, keep: bool) -> None:
        shares = self._shares(out.region, rounded=self.ceil)
        np.multiply(inputs[0].crop(out.region).array, shares, out=out.array)

    def backward(
        self, state: State, inputs: Sequence[Piece], grad: Piece, sinks: Sinks, kept: Any
    ) -> None:
        scaled = grad.like()
        np.multiply(grad.array, self._shares(grad.region, rounded=not self.ceil), out=scaled.array)
        _pass_on(scaled, inputs[0], sinks(0))


@dataclass(frozen=True, eq=False)
class ConstantPad(WindowNode):
    fill: float

    def forward(self, state: State, inputs: Sequence[Piece], out: Piece, keep: bool) -> None:
        copy(inputs[0].view, Sink(out.view), self.between(inputs[0], out).pad, self.fill)

    def backward(
        self, state: State, inputs: Sequence[Piece], grad: Piece, sinks: Sinks, kept: Any
    ) -> None:
        if sink := sinks(0):
            top, left = self.between(inputs[0], grad).pad
            copy(grad.view, sink, at=(-top, -left))


@dataclass(frozen=True, eq=False)
class BorderPad(Node):
    """Reflection or replication around a map of `size`."""

    borders: tuple[Border, Border]
    size: Pair

    @property
    def rules(self) -> tuple[Slide, Slide]:
        return self.borders

    def footprint(self, channels: int) -> tuple[int, int]:
        return 0, channels

    def _parts(self, source: Piece, cell: Piece) -> Iterator[tuple[Any, Any, tuple[int, ...]]]:
        """Up to nine pairs of arrays, source and copy, and the axes along which it is repeated."""
        stretches: list[list[Stretch]] = [
            self.borders[a].stretches(cell.region[a], self.size[a]) for a in (0, 1)
        ]
        for down, across in itertools.product(*stretches):
            original = source.crop(Region(down.source, across.source)).array
            yield (
                original[:, :, :: down.step or 1, :: across.step or 1],
                cell.crop(Region(down.target, across.target)).array,
                tuple(axis for axis, part in ((2, down), (3, across)) if part.step == 0),
            )

    def forward(self, state: State, inputs: Sequence[Piece], out: Piece, keep: bool) -> None:
        for original, target, _ in self._parts(inputs[0], out):
            target[...] = original

    def backward(
        self, state: State, inputs: Sequence[Piece], grad: Piece, sinks: Sinks, kept: Any
    ) -> None:
        if sink := sinks(0):
            total = inputs[0].like()
            total.array[...] = 0
            for original, target, repeated in self._parts(total, grad):
                original += target.sum(repeated, keepdims=True) if repeated else target
            copy(total.view, sink)


class Concatenation(Node):
    """Along the channels."""

    @staticmethod
    def _slots(inputs: Sequence[Piece], joined: Piece) -> list[Piece]:
        ends = [0, *itertools.accumulate(x.view.channels for x in inputs)]
        spans = itertools.starmap(Span, itertools.pairwise(ends))
        return [Piece(joined.view.select(s.start, s.size), joined.region) for s in spans]

    def forward(self, state: State, inputs: Sequence[Piece], out: Piece, keep: bool) -> None:
        for x, slot in zip(inputs, self._slots(inputs, out), strict=True):
            copy(x.view, Sink(slot.view), at=out.position(x.region))

    def backward(
        self, state: State, inputs: Sequence[Piece], grad: Piece, sinks: Sinks, kept: Any
    ) -> None:
        for index, slot in enumerate(self._slots(inputs, grad)):
            _pass_on(slot, inputs[index], sinks(index))
