"""What kernels take: rectangles of Vars, window geometry and the place where results go.

`View`, `Window` and `Epilogue` have twins of the same name and field order in C++: below, or in
each device's `common.py`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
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
    """A range of channels, rows and columns of an NCHW Var or Buffer. Nothing is copied."""

    var: jt.Var
    first_channel: int
    top: int
    left: int
    channels: int
    height: int
    width: int

    @classmethod
    def of(cls, var: jt.Var) -> View:
        _, channels, height, width = var.shape
        return cls(var, 0, 0, 0, channels, height, width)

    @property
    def dtype(self) -> str:
        name = str(self.var.dtype)
        return "bfloat16" if name == BFLOAT16_BITS else name

    def crop(self, top: int, left: int, height: int, width: int) -> View:
        assert 0 <= top <= top + height <= self.height and 0 <= left <= left + width <= self.width
        return self._replace(top=self.top + top, left=self.left + left, height=height, width=width)

    def select(self, first: int, count: int) -> View:
        assert 0 <= first <= first + count <= self.channels
        return self._replace(first_channel=self.first_channel + first, channels=count)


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
    I size, origin, row, plane, sample, N, C, H, W;
    View(E* data, I n, I c, I h, I w, I channel, I top, I left, I channels, I height, I width)
        : data(data), size(n * c * h * w), origin((channel * h + top) * w + left), row(w),
          plane(h * w), sample(c * h * w), N(n), C(channels), H(height), W(width) {}
    INLINE I at(I n, I c, I y, I x) const { return origin + n * sample + c * plane + y * row + x; }
    INLINE bool holds(I y, I x) const {
        return uint64_t(y) < uint64_t(H) && uint64_t(x) < uint64_t(W);
    }
};
typedef View<S> Map;

struct Window { I kh, kw, sy, sx, dy, dx, top, left; };
"""
