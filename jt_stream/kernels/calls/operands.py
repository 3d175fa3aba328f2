"""The arguments of kernels: strided views of maps, window geometry, and where results go.

`OPERANDS` below declares `View`, `Table`, `Window` and `Epilogue` (as `Destination`) in C++. Keep
the order of the fields in step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

Pair = tuple[int, int]
Sizes = tuple[int, ...]
UNBOUNDED = (-math.inf, math.inf)
#: NumPy has no bfloat16, so a bfloat16 map that may pass through NumPy is stored in this dtype.
BFLOAT16_BITS = "int16"
#: A channels-last map pads its channels to a multiple of this, as tensor cores need.
CHANNEL_STEP = 8


class Variable(NamedTuple):
    """A placeholder for an integer in a recorded call. Each run of the program gives its value."""

    name: Hashable


class Buffer(NamedTuple):
    """A placeholder for a Var in a recorded call. The program gets the memory when it runs.

    The buffer starts `offset` bytes into the block that `slot` names, or into the program's arena
    if `slot` is None. A buffer whose length differs between runs has one `Variable` as its shape.
    """

    slot: Hashable
    offset: int
    shape: tuple[Any, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape)) * np.dtype(self.dtype).itemsize


def length_of(var: jt.Var) -> Any:
    """Return the number of elements of a Var or Buffer. A Buffer's may be a `Variable`."""
    return var.shape[0] if len(var.shape) == 1 else math.prod(var.shape)


def three(values: Sequence[Any], missing: Any) -> tuple[Any, ...]:
    """Extend per-axis values to (depth, rows, columns), with `missing` for the leading axes."""
    return (missing, missing, missing, *values)[-3:]


def stored_as(dtype: str) -> str:
    """Return the dtype of the buffer that stores a map of `dtype`."""
    return BFLOAT16_BITS if dtype == "bfloat16" else dtype


def padded(channels: int) -> int:
    """Round a number of channels up to a multiple of `CHANNEL_STEP`."""
    return channels + -channels % CHANNEL_STEP


class View(NamedTuple):
    """A strided (N, C, D, H, W) view of a Var or Buffer. Making one copies nothing.

    A *planar* view has its columns innermost (NCHW), and a *channels-last* view its channels. A
    *plane* is one channel of one sample.
    """

    var: jt.Var
    #: The offset of the first element, and then the stride of each of the five axes, in elements.
    origin: int
    sample: int
    plane: int
    slice: int
    row: int
    column: int
    samples: int
    channels: int
    depth: int
    height: int
    width: int
    #: The number of unused channels after each pixel's last. A kernel that writes it zeroes them.
    padding: int = 0

    @classmethod
    def of(cls, var: jt.Var, shape: Sequence[int] = ()) -> View:
        """View a whole planar Var with 1 to 3 spatial axes, in its own shape or in `shape`."""
        samples, channels, *size = shape or var.shape
        depth, height, width = three(size, 1)
        plane = depth * height * width
        steps = channels * plane, plane, height * width, width, 1
        return cls(var, 0, *steps, samples, channels, depth, height, width)

    @classmethod
    def channels_last(cls, var: jt.Var, shape: Sequence[int], pitch: int = 0) -> View:
        """View a Var with `pitch` numbers per pixel as a map of `shape`, (N, C, *size)."""
        samples, channels, *size = shape
        (depth, height, width), pitch = three(size, 1), pitch or padded(channels)
        row = width * pitch
        steps = depth * height * row, 1, height * row, row, pitch
        return cls(var, 0, *steps, samples, channels, depth, height, width, pitch - channels)

    @property
    def dtype(self) -> str:
        name = str(self.var.dtype)
        return "bfloat16" if name == BFLOAT16_BITS else name

    @property
    def planes(self) -> Pair:
        return self.samples, self.channels

    @property
    def size(self) -> tuple[int, int, int]:
        return self.depth, self.height, self.width

    @property
    def is_channels_last(self) -> bool:
        return self.column != 1

    @property
    def is_packed(self) -> bool:
        """Whether the view is channels-last, and each pixel is whole, aligned vectors."""
        sizes = self.column, self.origin, self.channels + self.padding
        return self.is_channels_last and not any(n % CHANNEL_STEP for n in sizes)

    @property
    def nbytes(self) -> int:
        """The bytes that a kernel moves to read or write the whole view."""
        itemsize = 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize
        return self.samples * (self.channels + self.padding) * math.prod(self.size) * itemsize

    def shifted(self, corner: Sequence[int], shape: Sequence[int]) -> View:
        """Return a box of the last axes, which may reach into the memory around this view."""
        front, top, left = three(corner, 0)
        depth, height, width = *self.size[: 3 - len(shape)], *shape
        origin = self.origin + front * self.slice + top * self.row + left * self.column
        return self._replace(origin=origin, depth=depth, height=height, width=width)

    def crop(self, corner: Sequence[int], shape: Sequence[int]) -> View:
        """Return a box of the last axes, which must lie inside this view."""
        sides = zip(corner, shape, self.size[3 - len(shape) :], strict=True)
        assert all(0 <= start <= start + n <= size for start, n, size in sides)
        return self.shifted(corner, shape)

    def select(self, first: int, count: int) -> View:
        """Return `count` channels, starting at channel `first`."""
        assert 0 <= first <= first + count <= self.channels
        padding = self.padding * (first + count == self.channels)
        origin = self.origin + first * self.plane
        return self._replace(origin=origin, channels=count, padding=padding)

    def take(self, samples: range) -> View:
        """Return a range of the samples."""
        assert not samples or 0 <= samples[0] <= samples[-1] < self.samples
        origin, step = self.origin + samples.start * self.sample, samples.step * self.sample
        return self._replace(origin=origin, sample=step, samples=len(samples))

    def nothing(self, samples: int) -> View:
        """Return a view that has `samples` samples and no pixels."""
        return self._replace(origin=0, sample=0, samples=samples, height=0, width=0)

    def slices_of(self, sample: int, across: int = 0) -> View:
        """View one sample of a volume as a batch of 2-D slices, for the CPU's 2-D kernels.

        With `across` 0 there is an (H, W) slice per depth, and with 1 a (D, W) slice per row.
        """
        view = self.take(range(sample, sample + 1))
        if across:
            view = view._replace(
                slice=view.row, depth=view.height, row=view.slice, height=view.depth
            )
        return view._replace(sample=view.slice, samples=view.depth, depth=1)

    def one_sample(self) -> View:
        """Fold the batch into the channels. The view must be planar and have all channels."""
        assert self.sample == self.channels * self.plane
        count = self.samples * self.channels
        return self._replace(sample=count * self.plane, samples=1, channels=count)


class Table(NamedTuple):
    """One number per plane of a map. Sample n and channel c use index `n * sample + c * step`."""

    var: jt.Var
    sample: int
    step: int

    @classmethod
    def of(cls, var: jt.Var, channels: int) -> Table:
        """Wrap a Var of any shape that holds `channels` numbers, either once or per sample."""
        if isinstance(var, Buffer):  # a fixed ndim, since the ndim is part of the compile key
            var = var._replace(shape=(1, length_of(var)))
        return cls(var, channels * (length_of(var) > channels), int(channels > 1))


class Window(NamedTuple):
    """Along each of 2 or 3 axes, output i reads the inputs `i * stride - pad + tap * dilation`.

    `pad` is the padding before the map, and crops when negative. The padding after the map follows
    from the size of the output.
    """

    kernel: Sizes
    stride: Sizes = (1, 1)
    dilation: Sizes = (1, 1)
    pad: Sizes = (0, 0)

    def extent(self, axis: int) -> int:
        """Return the number of input positions that one window spans along an axis."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    @property
    def flat(self) -> Window:
        """The 2-D window along the rows and columns."""
        return Window(*(own[-2:] for own in self))

    @property
    def solid(self) -> Window:
        """The 3-D form of this window. A 2-D window gets a depth of one tap."""
        return Window(*map(three, self, (1, 1, 1, 0)))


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

    @property
    def views(self) -> list[View]:
        return [view for view in (self.out, self.add, self.gate) if view]

    @property
    def accumulates(self) -> bool:
        """Whether the result is added to what `out` already holds."""
        return bool(self.add and self.add.var is self.out.var and self.add[1:] == self.out[1:])

    def through(self, change: Callable[[View], View]) -> Epilogue:
        """Return this epilogue with `change` applied to each of its views."""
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
INLINE bool within(I position, I size) { return uint64_t(position) < uint64_t(size); }

// Positions in a view are offsets from the start of the whole Var, so that a position in the
// padding can be named without forming a pointer to it.
template <class E> struct View {
    E* data;
    I size, origin, sample, plane, slice, row, column, N, C, D, H, W, padding;

    INLINE I at(I n, I c, I z, I y, I x) const {
        return at(n, c, y, JTS_ONLY_PLANAR ? x : x * column) + z * slice;
    }
    // As an image.
    INLINE View at_depth(I z) const {
        View own = *this;
        return own.origin += z * slice, own;
    }
    INLINE bool holds(I z, I y, I x) const { return within(z, D) && holds(y, x); }
    // For the kernels of planar images.
    INLINE I at(I n, I c, I y, I x) const { return origin + n * sample + c * plane + y * row + x; }
    INLINE bool holds(I y, I x) const { return within(y, H) && within(x, W); }
};
typedef View<S> Map;

template <class E> struct Table {
    E* data;
    I sample, step;
    INLINE E& of(I n, I c) const { return data[n * sample + c * step]; }
};

struct Window { I kh, kw, sy, sx, dy, dx, top, left, kd, sz, dz, front; };

// An epilogue's fields. `Epilogue` adds each device's way through them.
template <class E> struct Destination {
    View<E> out;
    const T* bias;
    View<E> add, gate;
    T low, high;
    I has_bias, has_add, has_gate;
};
"""
