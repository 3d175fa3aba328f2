"""Separable resampling from tables of weights. Transposed tables give its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jittor as jt

from ..calls.launch import FLOATS, all_packed, launch_anywhere, on_gpu, stand_in
from ..calls.operands import Epilogue, View, three

RESAMPLE = r"""
// Along one axis, output p of the whole map reads the inputs from spans[2 * p] to spans[2 * p + 1].
// Only those that the view holds are summed: for a gradient, other tiles add the rest.
struct AxisTables {
    const int32_t* spans;
    const T* weights;
    I taps, inner, outer;  // the last two are where the input's and the output's view start

    // Without taps, an output is the input at its own place, and has no weights.
    DEVICE const T* band(I at, I length, I& from, I& to) const {
        if (!taps) return from = at, to = at + 1, nullptr;
        const I p = at + outer, start = spans[2 * p] - inner;
        from = most(start, 0), to = least(spans[2 * p + 1] - inner, length);
        return weights + p * taps + least(from - start, taps);
    }
};

// A vector of several lanes lies along a row, so there it serves only if the columns stay.
template <class E> struct Resampled {
    View<E> x;
    AxisTables deep, down, across;
    DEVICE Run operator()(At p) const {
        I front, rear, top, bottom, left, right;
        const T *a = deep.band(p.z, x.D, front, rear), *b = down.band(p.y, x.H, top, bottom);
        const T* c = L > 1 ? (left = p.x, right = left + 1, nullptr)
                           : across.band(p.x, x.W, left, right);
        Run sum = {};
        for (p.z = front; p.z < rear; p.z++) for (p.y = top; p.y < bottom; p.y++) {
            const T share = (a ? a[p.z - front] : 1) * (b ? b[p.y - top] : 1);
            for (p.x = left; p.x < right; p.x++) {
                const Run values = grab(x, p);
                EACH(i) sum[i] += values[i] * (c ? share * c[p.x - left] : share);
            }
        }
        return sum;
    }
};

template <class E> struct AlongRows {
    View<E> x;
    AxisTables across;
    DEVICE T operator()(I n, I c, I z, I y, I j) const {
        I from, to;
        const T* weight = across.band(j, x.W, from, to);
        const I row = x.at(n, c, z, y, 0);
        T sum = 0;
        for (I i = from; i < to; i++) sum += element(x, row + i) * *weight++;
        return sum;
    }
};

template <class E>
void resample(View<E> x, AxisTables deep, AxisTables down, AxisTables across, Epilogue to) {
    if (L > 1 && across.taps) each_element(to, AlongRows<E>{x, across});
    else each_run(to, Resampled<E>{x, deep, down, across});
}
"""


class AxisTables(NamedTuple):
    """The resampling of one axis of a whole map.

    `spans` (outputs, 2) holds each output's range of inputs, and `weights` (outputs, taps) their
    weights.
    """

    spans: jt.Var
    weights: jt.Var
    #: Where the input's view and the output's view start along this axis.
    inner: Any
    outer: Any


def resample(x: View, bands: Sequence[AxisTables | None], epilogue: Epilogue) -> None:
    """Resample the last axes of `x`. An axis whose tables are None keeps its length.

    On a CPU, a call that resamples the last axis must resample no other. If the dtypes of input and
    output differ, neither may be float64.
    """
    out, axes = epilogue.out, three(bands, None)
    assert all(own or a == b for own, a, b in zip(axes, x.size, out.size, strict=True))
    assert on_gpu() or not axes[2] or not any(axes[:2])
    idle = [stand_in("int32", 2), stand_in(FLOATS[out.dtype][1], 2), 0, 0, 0]
    tables = ([*own[:2], own.weights.shape[1], *own[2:]] if own else idle for own in axes)
    packed = all_packed(x, epilogue)
    launch_anywhere(RESAMPLE, "resample", out.dtype, x, *tables, epilogue, channels_last=packed)
