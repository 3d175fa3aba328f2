"""What kernels take: rectangles of Vars, window geometry and the place where results go.

`View`, `Window` and `Epilogue` have twins of the same name and field order in C++: below, or in
each device's `common.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jittor as jt
import numpy as np

Pair = tuple[int, int]
UNBOUNDED = (-math.inf, math.inf)
#: NumPy has no bfloat16, so such maps lie in Vars of this dtype when they must travel through it.
BFLOAT16_BITS = "int16"


class Buffer(NamedTuple):
    """Stands for a Var in a call that is recorded: it is memory that the program gets later.

    It lies `offset` bytes into the block that `slot` names. The slot None is the program's arena.
    """

    slot: Hashable
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Variable(NamedTuple):
    """Stands for an integer in a call that is recorded. Each run of the program gives its value."""

    name: Hashable


class View(NamedTuple):
    """Samples, channels, rows and columns of a Var or Buffer. Nothing is copied.

    A *stack* is a box of a volume. Its samples are the slices, and its channels are the planes of
    all the volume's samples.
    """

    var: jt.Var
    #: In elements: where it starts, and the step to the next sample, channel and row.
    origin: int
    sample: int
    plane: int
    row: int
    samples: int
    channels: int
    height: int
    width: int
    is_stack: bool = False

    @classmethod
    def of(cls, var: jt.Var) -> View:
        """All of an NCL, NCHW or NCDHW Var."""
        samples, channels, *size = var.shape
        *depth, height, width = size if len(size) > 1 else (1, *size)
        area, plane = height * width, math.prod(size)
        if depth:
            return cls(
                var, 0, area, plane, width, depth[0], samples * channels, height, width, True
            )
        return cls(var, 0, channels * plane, plane, width, samples, channels, height, width)

    @property
    def dtype(self) -> str:
        name = str(self.var.dtype)
        return "bfloat16" if name == BFLOAT16_BITS else name

    @property
    def planes(self) -> Pair:
        """The shape of a table with a number for each plane."""
        return 1 if self.is_stack else self.samples, self.channels

    def crop(self, top: int, left: int, height: int, width: int) -> View:
        assert 0 <= top <= top + height <= self.height and 0 <= left <= left + width <= self.width
        return self._replace(origin=self.origin + top * self.row + left, height=height, width=width)

    def select(self, first: int, count: int) -> View:
        assert 0 <= first <= first + count <= self.channels
        return self._replace(origin=self.origin + first * self.plane, channels=count)

    def take(self, samples: range) -> View:
        assert not samples or 0 <= samples[0] <= samples[-1] < self.samples
        origin, step = self.origin + samples.start * self.sample, samples.step * self.sample
        return self._replace(origin=origin, sample=step, samples=len(samples))

    def nothing(self, samples: int) -> View:
        """That many samples without a pixel."""
        return self._replace(origin=0, sample=0, samples=samples, height=0, width=0)

    def sheets(self, across: int) -> View:
        """A stack as images: its slices, or across the axis 1, the depth and width of each row."""
        if across:
            turned = self._replace(sample=self.row, samples=self.height)
            return turned._replace(row=self.sample, height=self.samples, is_stack=False)
        return self._replace(is_stack=False)

    def one_sample(self) -> View:
        """A view of all channels, with the planes of all samples as the channels of one."""
        if self.is_stack:
            return self
        assert self.sample == self.channels * self.plane
        count = self.samples * self.channels
        return self._replace(sample=count * self.plane, samples=1, channels=count)


class Window(NamedTuple):
    """Output row y reads input rows `y * stride - pad + tap * dilation`; columns likewise.

    `pad` is the top and left padding, and crops when negative. The bottom and right padding
    follow from the size of the output.
    """

    kernel: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    pad: Pair = (0, 0)

    def extent(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1


class Epilogue(NamedTuple):
    """Where a kernel's result goes, and what happens to it on the way.

    `out = clamp(result + bias + add, *bounds)`. With a `gate`, nothing is clamped and the sum is
    kept only where the gate lies strictly inside the bounds, which is the gradient of that clamp.
    `add` may be `out` itself. Every element of `out` is written.
    """

    out: View
    bias: jt.Var | None = None
    add: View | None = None
    gate: View | None = None
    bounds: tuple[float, float] = UNBOUNDED

    def through(self, change: Callable[[View], View]) -> Epilogue:
        """With each of its views changed alike."""
        add, gate = (view and change(view) for view in (self.add, self.gate))
        return self._replace(out=change(self.out), add=add, gate=gate)


OPERANDS = r"""
typedef int64_t I;
typedef JTS_STORED S;    // a map's element in memory
typedef JTS_COMPUTED T;  // and in arithmetic

INLINE I least(I a, I b) { return a < b ? a : b; }
INLINE I most(I a, I b) { return a > b ? a : b; }
INLINE I floor_mod(I a, I b) { I r = a % b; return r < 0 ? r + b : r; }
INLINE I floor_div(I a, I b) { return b == 1 ? a : b == 2 ? a >> 1 : (a - floor_mod(a, b)) / b; }
INLINE I ceil_div(I a, I b) { return floor_div(a + b - 1, b); }
INLINE I round_up(I a, I b) { return ceil_div(a, b) * b; }

// Positions in a view are offsets from the start of the whole Var, so that a position in the
// padding can be named without forming a pointer to it.
template <class E> struct View {
    E* data;
    I size, origin, sample, plane, row, N, C, H, W, is_stack;
    // The place of a sample's channel in a table with a number for each plane.
    INLINE I number(I n, I c) const { return is_stack ? c : n * C + c; }
    INLINE I at(I n, I c, I y, I x) const { return origin + n * sample + c * plane + y * row + x; }
    INLINE bool holds(I y, I x) const {
        return uint64_t(y) < uint64_t(H) && uint64_t(x) < uint64_t(W);
    }
};
typedef View<S> Map;

struct Window { I kh, kw, sy, sx, dy, dx, top, left; };
"""
