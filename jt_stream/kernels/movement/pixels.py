"""Kernels that work across the channels of each pixel: gathers and small matrix products."""

from __future__ import annotations

import jittor as jt

from ..calls.launch import all_packed, launch_anywhere
from ..calls.operands import Epilogue, View

ACROSS_PLANES = r"""
struct Gathered {
    Map x;
    const int32_t *ends, *sources;
    I C;
    DEVICE Run operator()(At p) const {
        Run sums;
        EACH(i) {
            const I plane = p.n * C + channel_of(p, i), from = i < p.count ? ends[plane] : 0;
            sums[i] = splat(0);
            for (I k = from, to = i < p.count ? ends[plane + 1] : 0; k < to; k++) {
                const int32_t source = sources[k], n = source < x.C ? 0 : source / int32_t(x.C);
                sums[i] += grab_one(x, At{n, source - n * x.C, p.z, p.y, p.x, p.count});
            }
        }
        return sums;
    }
};

void gather_planes(Map x, const int32_t* ends, const int32_t* sources, Epilogue epilogue) {
    each_run(epilogue, Gathered{x, ends, sources, epilogue.out.C});
}

struct Multiplied {
    Map a, b;
    int rows, inner, columns;
    bool a_turned, b_turned;
    DEVICE Run operator()(At p) const {
        const int plane = p.c, column = plane % columns, line = plane / columns;
        const int row = line % rows, group = line / rows;
        At q = p;
        p.c = I(group) * rows * inner + (a_turned ? row : row * inner);
        q.c = I(group) * inner * columns + (b_turned ? column * inner : column);
        Vec sum = splat(0);
        for (int k = 0; k < inner; k++, p.c += a_turned ? rows : 1, q.c += b_turned ? 1 : columns)
            sum += grab_one(a, p) * grab_one(b, q);
        return {{sum}};
    }
};

void multiply(Map a, Map b, int rows, int inner, int columns, bool a_turned, bool b_turned,
              Epilogue epilogue) {
    each_run(epilogue, Multiplied{a, b, rows, inner, columns, a_turned, b_turned});
}
"""


def gather(x: View, ends: jt.Var, sources: jt.Var, epilogue: Epilogue) -> None:
    """Set output plane i to the sum of the planes `sources[ends[i] : ends[i + 1]]` of `x`.

    Planes are numbered through the batch, as `sample * channels + channel`.
    """
    arguments = ACROSS_PLANES, "gather_planes", x.dtype, x, ends, sources, epilogue
    launch_anywhere(*arguments, channels_last=all_packed(epilogue))


def multiply(
    a: View, b: View, sizes: tuple[int, int, int], turned: tuple[bool, bool], epilogue: Epilogue
) -> None:
    """Compute a batched matrix product at each pixel, with the matrices held in the channels.

    The views have one sample. `sizes` is (rows, inner length, columns). `turned` says which of `a`
    and `b` is stored transposed.
    """
    launch_anywhere(ACROSS_PLANES, "multiply", a.dtype, a, b, *sizes, *turned, epilogue)
