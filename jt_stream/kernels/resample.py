"""Resampling along one axis, from tables. With the transposed tables it is its own gradient."""

from __future__ import annotations

import jittor as jt

from .launch import launch_anywhere
from .operands import Epilogue, Pair, View

RESAMPLE = r"""
// Output p of the whole map reads the inputs from spans[2 * p] to spans[2 * p + 1]. Only those that
// the view holds are summed: for a gradient, other tiles add the rest.
template <class E> struct Resampled {
    View<E> x;
    const int32_t* spans;
    const T* weights;
    I taps, inner, outer;  // the last two are where the input's and the output's view start
    DEVICE const T* band(I at, I length, I& from, I& to) const {
        const I p = at + outer, start = spans[2 * p] - inner;
        from = most(start, 0), to = least(spans[2 * p + 1] - inner, length);
        return weights + p * taps + least(from - start, taps);
    }
};

template <class E> struct Down {
    Resampled<E> r;
    DEVICE Vec operator()(At p) const {
        I from, to;
        const T* weight = r.band(p.y, r.x.H, from, to);
        Vec sum = splat(0);
        for (p.y = from; p.y < to; p.y++) sum += grab(r.x, p) * *weight++;
        return sum;
    }
};

template <class E> struct Across {
    Resampled<E> r;
    DEVICE T operator()(I n, I c, I y, I j) const {
        I from, to;
        const T* weight = r.band(j, r.x.W, from, to);
        const I row = r.x.at(n, c, y, 0);
        T sum = 0;
        for (I i = from; i < to; i++) sum += element(r.x, row + i) * *weight++;
        return sum;
    }
};

template <class E>
void resample(View<E> x, I axis, const int32_t* spans, const T* weights, I taps, I inner, I outer,
              Epilogue epilogue) {
    const Resampled<E> r = {x, spans, weights, taps, inner, outer};
    if (axis) each_element(epilogue, Across<E>{r});
    else each_vector(epilogue, Down<E>{r});
}
"""


def resample(
    x: View, axis: int, spans: jt.Var, weights: jt.Var, corners: Pair, epilogue: Epilogue
) -> None:
    """`spans` is (outputs, 2) and `weights` (outputs, taps), for the whole map.

    `corners` are where x and the output start in their maps along the axis. Along the other they
    have one length. Where their dtypes differ, neither is float64.
    """
    out = epilogue.out
    assert (x.height == out.height) if axis else (x.width == out.width)
    arguments = x, axis, spans, weights, weights.shape[1], *corners, epilogue
    launch_anywhere(RESAMPLE, "resample", out.dtype, *arguments)
