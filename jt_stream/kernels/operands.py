"""What kernels take: rectangles of Vars, window geometry and the place where results go.

Each class has a twin of the same name and field order in the C++ of `cpu/common.py`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jittor as jt

Pair = tuple[int, int]
UNBOUNDED = (-math.inf, math.inf)


class View(NamedTuple):
    """A range of channels, rows and columns of an NCHW Var. Nothing is copied."""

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
        return str(self.var.dtype)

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


class Sink(NamedTuple):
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
