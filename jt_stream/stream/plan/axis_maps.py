"""Axis maps. Each answers one question: which input span does this output span need?"""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from ..ir import ops
from .regions import NOTHING, Span


@dataclass(frozen=True)
class WindowMap:
    """Output i reads `extent` inputs from `i * stride - pad`; those outside the map are padding."""

    extent: int = 1
    stride: int = 1
    pad: int = 0

    @property
    def pitch(self) -> Fraction:
        """Inputs from one output to the next."""
        return Fraction(self.stride)

    @property
    def width(self) -> int:
        """The most inputs that one output spans."""
        return self.extent

    @property
    def scales(self) -> tuple[int, int]:
        """The factors that bring a position of the input, and one of the output, to one scale."""
        return 1, self.stride

    def reach(self, stop: int) -> int:
        """Where the input that outputs before `stop` read ends, were the map endless."""
        return (stop - 1) * self.stride - self.pad + self.extent

    def frontier(self, known: int) -> int:
        """The furthest stop whose `reach` is within the `known` inputs."""
        return (known + self.pad - self.extent) // self.stride + 1

    def need(self, span: Span, size: int) -> Span:
        if not span.size:
            return NOTHING
        inside = Span(0, size)
        start = span.start * self.stride - self.pad
        return Span(inside.clamp(start), inside.clamp(self.reach(span.stop)))


@dataclass(frozen=True)
class PadMap(WindowMap):
    """Output i is input `i - pad`, reflected at the ends of the map or held there."""

    reflect: bool = False

    def reach(self, stop: int) -> int:
        first = self.pad if self.reflect else 0  # what output 0 reads, if it is in the border
        return max(stop - self.pad, first + 1) if stop > 0 and self.pad > 0 else stop - self.pad

    def frontier(self, known: int) -> int:
        stop = known + self.pad
        return stop if self.reach(stop) <= known else 0

    def need(self, span: Span, size: int) -> Span:
        if not span.size:
            return NOTHING
        first, last, edge = span.start - self.pad, span.stop - 1 - self.pad, size - 1

        def source(p: int) -> int:
            nearest = min(max(p, 0), edge)
            return 2 * nearest - p if self.reflect else nearest

        # The extremes are at the span's ends, or where it turns at an end of the map.
        read = [source(p) for p in (first, last, 0, edge) if first <= p <= last]
        return Span(min(read), max(read) + 1)


@dataclass(frozen=True)
class TransposedMap(WindowMap):
    """The reverse of a window: input i adds to `extent` outputs from `i * stride - pad`."""

    @property
    def pitch(self) -> Fraction:
        return Fraction(1, self.stride)

    @property
    def width(self) -> int:
        return -(-self.extent // self.stride)

    @property
    def scales(self) -> tuple[int, int]:
        return self.stride, 1

    def reach(self, stop: int) -> int:
        return (stop - 1 + self.pad) // self.stride + 1

    def frontier(self, known: int) -> int:
        return known * self.stride - self.pad

    def need(self, span: Span, size: int) -> Span:
        if not span.size:
            return NOTHING
        inside = Span(0, size)
        start = (span.start + self.pad - self.extent) // self.stride + 1
        return Span(inside.clamp(start), inside.clamp(self.reach(span.stop)))


def axis_maps(op: ops.Op, rank: int) -> tuple[WindowMap, ...]:
    """An operation's map for each spatial axis. All its inputs share them."""
    if isinstance(op, ops.Convolution | ops.MaxPool | ops.TransposedConvolution):
        kind = TransposedMap if isinstance(op, ops.TransposedConvolution) else WindowMap
        axes = zip(*op.window, strict=True)
        return tuple(kind((k - 1) * dilation + 1, step, pad) for k, step, dilation, pad in axes)
    if isinstance(op, ops.ConstantPad):
        return tuple(WindowMap(pad=pad) for pad in op.pad)
    if isinstance(op, ops.BorderPad):
        return tuple(PadMap(pad=pad, reflect=op.reflect) for pad in op.pad)
    if isinstance(op, ops.PointwiseGroup) and op.reach:
        return tuple(WindowMap(2 * reach + 1, 1, reach) for reach in op.reach)
    return (WindowMap(),) * rank
