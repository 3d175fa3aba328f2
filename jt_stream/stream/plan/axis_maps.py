"""Spans, regions, and the rules that say which input span an output span needs. No Jittor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple


class Span(NamedTuple):
    """The half-open range [start, stop), with start <= stop."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def clamp(self, position: int) -> int:
        return min(max(position, self.start), self.stop)


NOTHING = Span(0, 0)


def hull(spans: Iterable[Span]) -> Span:
    filled = [span for span in spans if span.size]
    return Span(min(s.start for s in filled), max(s.stop for s in filled)) if filled else NOTHING


class Region(NamedTuple):
    rows: Span
    columns: Span

    @property
    def corner(self) -> tuple[int, int]:
        return self.rows.start, self.columns.start

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def area(self) -> int:
        return self.rows.size * self.columns.size

    def overlap(self, other: Region) -> Region:
        return Region(*(Span(*map(a.clamp, b)) for a, b in zip(self, other, strict=True)))


NOWHERE = Region(NOTHING, NOTHING)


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
    """The reverse of a slide: input i adds to `extent` outputs from `i * stride - pad`."""

    @property
    def pitch(self) -> Fraction:
        return Fraction(1, self.stride)

    @property
    def width(self) -> int:
        return -(-self.extent // self.stride)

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
