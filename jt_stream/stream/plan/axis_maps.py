"""Axis maps. Each answers one question: which input span does this output span need?"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from ..ir import ops
from ..ir.tables import BandMatrix
from .regions import NOTHING, Span


@dataclass(frozen=True)
class WindowMap:
    """Output i reads `extent` inputs from `i * stride - pad`; those outside the map are padding."""

    extent: int = 1
    stride: int = 1
    pad: int = 0

    @property
    def pitch(self) -> Fraction:
        """The distance in inputs from one output to the next."""
        return Fraction(self.stride)

    @property
    def width(self) -> int:
        """The most inputs that one output spans."""
        return self.extent

    @property
    def scales(self) -> tuple[int, int]:
        """The factors that bring input positions and output positions to a common scale."""
        return 1, self.stride

    def reach(self, stop: int) -> int:
        """Return the end of the inputs that outputs before `stop` read, if the map never ended."""
        return (stop - 1) * self.stride - self.pad + self.extent

    def frontier(self, known: int) -> int:
        """Return the largest stop whose `reach` is within the first `known` inputs."""
        return (known + self.pad - self.extent) // self.stride + 1

    def _first_read(self, output: int) -> int:
        return output * self.stride - self.pad

    def need(self, span: Span, size: int) -> Span:
        """Return the span that these outputs read of an input of length `size`."""
        if not span.size:
            return NOTHING
        inside = Span(0, size)
        return Span(inside.clamp(self._first_read(span.start)), inside.clamp(self.reach(span.stop)))


@dataclass(frozen=True)
class PadMap(WindowMap):
    """Output i is input `i - pad`, reflected or replicated at the ends of the map."""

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

    def _first_read(self, output: int) -> int:
        return (output + self.pad - self.extent) // self.stride + 1


def nominal(ratio: Fraction) -> Fraction:
    """Round a ratio of sizes to the nearby whole factor, up or down, which odd sides obscure."""
    larger = max(ratio, 1 / ratio)
    power = Fraction(2 ** round(math.log2(larger)))
    whole = power if larger.denominator > 1 and 0.8 < larger / power < 1.25 else round(larger)
    return Fraction(whole) if ratio >= 1 else 1 / Fraction(whole)


@dataclass(frozen=True, kw_only=True)
class BandMap(WindowMap):
    """Output i reads row i of a banded matrix. Past both ends, bands go on at their mean slope."""

    bands: BandMatrix

    @cached_property
    def _line(self) -> tuple[int, int, Fraction]:
        """The first output that reads anything, the end of its band, and the inputs per output."""
        bands = self.bands
        reading = np.flatnonzero(bands.starts < bands.stops)
        first, last = map(int, reading[[0, -1]]) if reading.size else (0, len(bands) - 1)
        return first, int(bands.stops[first]), Fraction(bands.size, last + 1 - first)

    @property
    def pitch(self) -> Fraction:
        return nominal(self._line[2])

    @property
    def width(self) -> int:
        return int(self.bands.weights.shape[1])

    @property
    def scales(self) -> tuple[int, int]:
        return 0, 0  # its kernels get both corners when they run

    def reach(self, stop: int) -> int:
        (first, end, slope), bands = self._line, self.bands
        if stop <= first:
            return end + math.ceil((stop - 1 - first) * slope)
        if stop > len(bands):
            return bands.size + math.ceil((stop - len(bands)) * slope)
        return int(bands.stops[stop - 1])

    def frontier(self, known: int) -> int:
        (first, end, slope), bands = self._line, self.bands
        if known < end:
            return first + 1 + (known - end) // slope
        if known >= bands.size:
            return len(bands) + (known - bands.size) // slope
        return int(bands.stops.searchsorted(np.int32(known), "right"))

    def need(self, span: Span, size: int) -> Span:
        if not span.size:
            return NOTHING
        return Span(int(self.bands.starts[span.start]), int(self.bands.stops[span.stop - 1]))


_TRANSPOSED = ops.TransposedConvolution | ops.Fold | ops.Unpool


def axis_maps(op: ops.Op, ndim: int) -> tuple[WindowMap, ...]:
    """Return an operation's axis map for each spatial axis. All its inputs share them."""
    if isinstance(op, ops.Resample):
        return tuple(BandMap(bands=bands) if bands else WindowMap() for bands in op.bands)
    if isinstance(op, ops.Convolution | ops.MaxPool | ops.Winners | ops.Unfold | _TRANSPOSED):
        kind = TransposedMap if isinstance(op, _TRANSPOSED) else WindowMap
        axes = zip(*op.window, strict=True)
        return tuple(kind((k - 1) * dilation + 1, step, pad) for k, step, dilation, pad in axes)
    if isinstance(op, ops.ConstantPad):
        return tuple(WindowMap(pad=pad) for pad in op.pad)
    if isinstance(op, ops.BorderPad):
        return tuple(PadMap(pad=pad, reflect=op.reflect) for pad in op.pad)
    if isinstance(op, ops.Replay) and op.reach:
        return tuple(WindowMap(2 * reach + 1, 1, reach) for reach in op.reach)
    return (WindowMap(),) * ndim
