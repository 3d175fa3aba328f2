"""Kernels that move maps: a shifted copy, and conversions between dtypes."""

from __future__ import annotations

from collections.abc import Sequence

import jittor as jt

from .cpu import copy as cpu
from .cuda import copy as cuda
from .launch import Written, launch, launch_anywhere, on_gpu
from .operands import Epilogue, View

NORMALISE = r"""
template <class Pixel> struct Normalised {
    View<Pixel> x;
    const double* affine;  // a scale and a shift per channel
    DEVICE T operator()(I n, I c, I i, I j) const {
        return x.data[x.at(n, c, i, j)] * affine[2 * c] + affine[2 * c + 1];
    }
};

template <class Pixel> void normalise(View<Pixel> x, const double* affine, Epilogue epilogue) {
    each_element(epilogue, Normalised<Pixel>{x, affine});
}
"""

CONVERT = r"""
template <class E> struct Converted {
    View<E> x;
    T gain;
    DEVICE Vec operator()(At p) const { return grab(x, p) * gain; }
};

template <class E> void convert(View<E> x, T gain, Epilogue epilogue) {
    each_vector(epilogue, Converted<E>{x, gain});
}
"""

PICK = r"""
struct Picked {
    Map x;
    const int32_t* places;
    I height, width;
    DEVICE T operator()(I n, I c, I i, I j) const {
        const int32_t place = places[((x.is_stack ? n * height : 0) + i) * width + j];
        if (place < 0) return 0;
        const int32_t row = place / int32_t(x.W), slice = x.is_stack ? row / int32_t(x.H) : 0;
        return element(x, x.at(x.is_stack ? slice : n, c, row - slice * x.H, place - row * x.W));
    }
};

void pick(Map x, const int32_t* places, Epilogue epilogue) {
    each_element(epilogue, Picked{x, places, epilogue.out.H, epilogue.out.W});
}
"""


FINITE = r"""
struct Finite {
    const double* sums;
    double* fault;
    DEVICE void operator()(I i) const { if (sums[i] - sums[i] != 0) *fault = 1; }
};

void finite(const double* sums, I count, double* fault) { each_index(count, Finite{sums, fault}); }
"""


def flag_overflow(sums: jt.Var, fault: jt.Var) -> None:
    """Set the one float64 of `fault` to 1 if any of the float64 sums is not finite."""
    launch_anywhere(FINITE, "finite", "float64", sums, sums.numel(), Written(fault))


def pick(x: View, places: jt.Var, epilogue: Epilogue) -> None:
    """Each position takes the pixel of x at its place in raster order, or 0 if that is -1."""
    launch_anywhere(PICK, "pick", x.dtype, x, places, epilogue)


def copy(x: View, epilogue: Epilogue, at: Sequence[int] = (), fill: float = 0.0) -> None:
    """Put `x` with its corner `at` a position of the output, and `fill` where it does not reach."""
    (front, *corner), count = (0, 0, 0, *at)[-3:], epilogue.out.samples
    first, last = (min(max(end, 0), count) for end in (front, front + x.samples))

    def put(part: View, slices: range) -> None:
        if slices:
            to = epilogue.through(lambda view: view.take(slices))
            launch(
                (cuda if on_gpu() else cpu).COPY, "copy", x.dtype, part, *corner, float(fill), to
            )

    put(x.take(range(first - front, last - front)), range(first, last))
    for slices in (range(first), range(last, count)):
        put(x.nothing(len(slices)), slices)


def normalise(pixels: View, affine: jt.Var, out: View) -> None:
    """`out = pixels * affine[channel, 0] + affine[channel, 1]`, computed in float64."""
    launch_anywhere(NORMALISE, "normalise", out.dtype, pixels, affine, Epilogue(out))


def convert(x: View, epilogue: Epilogue, gain: float = 1.0) -> None:
    """`x * gain`, for an epilogue of x's shape. Where the dtypes differ, neither is float64."""
    if x.dtype == epilogue.out.dtype and gain == 1:
        copy(x, epilogue)
    else:
        launch_anywhere(CONVERT, "convert", epilogue.out.dtype, x, float(gain), epilogue)


def narrow(sums: jt.Var, dtype: str, gain: float = 1.0) -> jt.Var:
    """Float64 sums times `gain`, rounded to the nearest `dtype`. Jittor's bfloat16 truncates."""
    if dtype == str(sums.dtype) and gain == 1:
        return sums
    out = jt.empty(sums.shape, dtype)
    source = (cuda if on_gpu() else cpu).NARROW
    launch(source, "narrow", dtype, sums, sums.numel(), float(gain), Written(out))
    return out
