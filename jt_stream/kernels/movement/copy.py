"""Kernels that move maps: copies, fills, and conversions between dtypes and formats."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jittor as jt

from ...expressions.tree import number, of_map
from ..calls.launch import Written, all_packed, launch, launch_anywhere, on_gpu
from ..calls.operands import Epilogue, View, three
from ..cpu import copy as cpu
from ..cuda import copy as cuda
from ..generated.pointwise import evaluate

NORMALISE = r"""
template <class Pixel> struct Normalised {
    View<Pixel> x;
    const double* affine;  // a scale and a shift per channel
    DEVICE T operator()(I n, I c, I z, I i, I j) const {
        return x.data[x.at(n, c, z, i, j)] * affine[2 * c] + affine[2 * c + 1];
    }
};

template <class Pixel> void normalise(View<Pixel> x, const double* affine, Epilogue epilogue) {
    each_element(epilogue, Normalised<Pixel>{x, affine});
}
"""

FILL = r"""
// The six slabs of a view that lie before and after a box, along each axis in turn.
struct Around {
    Box all, inner;
    I count() const { return 6; }
    I area() const {
        I largest = 0;
        for (I b = 0; b < 6; b++) largest = most(largest, (*this)(b).area());
        return largest;
    }
    INLINE Box operator()(I b) const {
        const Box& i = inner;
        const I z = i.z + i.D, y = i.y + i.H, x = i.x + i.W;
        if (b < 2) return {b ? z : 0, 0, 0, b ? all.D - z : i.z, all.H, all.W};
        if (b < 4) return {i.z, b & 1 ? y : 0, 0, i.D, b & 1 ? all.H - y : i.y, all.W};
        return {i.z, i.y, b & 1 ? x : 0, i.D, i.H, b & 1 ? all.W - x : i.x};
    }
};

struct Filled {
    Destination<S> to;
    T value;
    DEVICE int start(At, I) const { return 0; }
    DEVICE void visit(int, At p) const {
        Run run;
        EACH(i) run[i] = splat(value);
        put(to, p, run);
    }
};

void fill_around(Destination<S> to, Box inner, T value) {
    each_place(to.out.N, to.out.C, Around{OneBox(to.out).box, inner}, Filled{to, value});
}
"""

FINITE = r"""
template <class E> struct Finite {
    const E* sums;
    double* fault;
    DEVICE void operator()(I i) const { if (sums[i] - sums[i] != 0) *fault = 1; }
};

template <class E> void finite(const E* sums, I count, double* fault) {
    each_index(count, Finite<E>{sums, fault});
}
"""


def flag_overflow(sums: jt.Var, fault: jt.Var) -> None:
    """Set `fault`, a single float64, to 1 if any element of `sums` is not finite."""
    launch_anywhere(FINITE, "finite", "float64", sums, sums.numel(), Written(fault))


def fill_around(
    view: View, corner: Sequence[int] = (), shape: Sequence[int] = (0,), value: float = 0.0
) -> None:
    """Fill a view with `value` outside a box. By default the box is empty, so all is filled."""
    inner, area = math.prod(shape), math.prod(view.size)
    if inner < area:
        box = [*three(corner, 0), *three(shape, 1)] if inner else [0] * 6
        arguments = FILL, "fill_around", view.dtype, Epilogue(view), box, float(value)
        traffic = view.nbytes * (area - inner) // area
        launch_anywhere(*arguments, channels_last=view.is_packed, traffic=traffic)


def copy(x: View, epilogue: Epilogue, at: Sequence[int] = (), fill: float = 0.0) -> None:
    """Copy `x` to position `at` of the output, and write `fill` to the rest of the output.

    The epilogue must have no bias. It may accumulate into its output, and then nothing is filled.
    """
    at, out = three(at, 0), epilogue.out
    starts = [min(max(own, 0), n) for own, n in zip(at, out.size, strict=True)]
    stops = [min(max(a + b, 0), n) for a, b, n in zip(at, x.size, out.size, strict=True)]
    shape = [stop - start for start, stop in zip(starts, stops, strict=True)]
    if not epilogue.add:
        fill_around(out, starts, shape, fill)
    if math.prod(shape):
        part = x.crop([start - own for start, own in zip(starts, at, strict=True)], shape)
        convert(part, epilogue.through(lambda view: view.crop(starts, shape)))


def convert(x: View, epilogue: Epilogue, gain: float = 1.0) -> None:
    """Write `x * gain` through an epilogue of the same shape, in any format and dtype.

    If the two dtypes differ, neither may be float64.
    """
    if on_gpu() or x.dtype != epilogue.out.dtype or gain != 1:
        evaluate([x], results=[(of_map(0, x.channels) * number(gain), epilogue)])
    elif x.depth == 1:
        launch(cpu.COPY, "copy", x.dtype, x, epilogue)
    else:
        for sample in range(x.samples):
            slices = functools.partial(View.slices_of, sample=sample)
            launch(cpu.COPY, "copy", x.dtype, slices(x), epilogue.through(slices))


def normalise(pixels: View, affine: jt.Var, out: View) -> None:
    """Compute `out = pixels * affine[channel, 0] + affine[channel, 1]` in float64."""
    arguments = pixels, affine, Epilogue(out)
    launch_anywhere(NORMALISE, "normalise", out.dtype, *arguments, channels_last=all_packed(out))


def narrow(sums: jt.Var, dtype: str, gain: float = 1.0) -> jt.Var:
    """Return float64 `sums * gain` rounded to `dtype`. Jittor's cast to bfloat16 would truncate."""
    if dtype == str(sums.dtype) and gain == 1:
        return sums
    out = jt.empty(sums.shape, dtype)
    source = (cuda if on_gpu() else cpu).NARROW
    launch(source, "narrow", dtype, sums, sums.numel(), float(gain), Written(out))
    return out
