"""Kernels that depend on a map's border: reflect and replicate padding, and average pooling.

They do little arithmetic, so one source serves both devices. A `corner` is where a view starts in
its whole map.
"""

from __future__ import annotations

from ..calls.launch import all_packed, launch_anywhere
from ..calls.operands import Epilogue, Pair, Sizes, View, Window, three

EXTEND = r"""
// One axis. Position p of the padded map is position p - pad of a map of `size`, brought inside.
struct Border {
    I pad, size, reflect, inner, outer;  // the last two are where the two views start
    INLINE I source(I at) const {
        const I p = at + outer - pad, last = size - 1;
        return (p < 0      ? (reflect ? -p : 0)
                : p > last ? (reflect ? 2 * last - p : last)
                           : p) -
               inner;
    }
    // The positions [from, to) of the padded view that copy a position, before (0), over (1) or
    // after (2) the map.
    INLINE void readers(I at, int part, I length, I& from, I& to) const {
        const I p = at + inner, last = size - 1, shift = pad - outer;
        from = to = 0;
        if (part == 1) from = p + shift, to = from + 1;
        else if (p == (part ? last : 0)) {
            if (!reflect) from = part ? size + shift : 0, to = part ? length : shift;
        } else if (reflect) from = (part ? 2 * last - p : -p) + shift, to = from + 1;
        from = most(from, 0), to = least(to, length);
    }
};

struct Extended {
    Map x;
    Border deep, down, across;
    bool back;

    // The sum over the copies in one row.
    DEVICE T along(I n, I c, I z, I y, I j) const {
        T sum = 0;
        I left, right;
        for (int part = 0; part < 3; part++) {
            across.readers(j, part, x.W, left, right);
            for (I at = left; at < right; at++) sum += element(x, x.at(n, c, z, y, at));
        }
        return sum;
    }

    DEVICE T operator()(I n, I c, I k, I i, I j) const {
        if (!back) return element(x, x.at(n, c, deep.source(k), down.source(i), across.source(j)));
        T sum = 0;
        I front, rear, top, bottom;
        for (int slices = 0; slices < 3; slices++) {
            deep.readers(k, slices, x.D, front, rear);
            for (int rows = 0; rows < 3 && front < rear; rows++) {
                down.readers(i, rows, x.H, top, bottom);
                for (I z = front; z < rear; z++)
                    for (I y = top; y < bottom; y++) sum += along(n, c, z, y, j);
            }
        }
        return sum;
    }
};

void extend(Map x, I back, Border deep, Border down, Border across, Epilogue epilogue) {
    each_element(epilogue, Extended{x, deep, down, across, back != 0});
}
"""

AVERAGE = r"""
struct Averaged {
    Map sums;
    Window k;
    I H, W, top, left, shift_y, shift_x;
    bool counted, rounded;
    static INLINE I inside(I start, I kernel, I size) {
        return least(start + kernel, size) - most(start, 0);
    }
    DEVICE T operator()(I n, I c, I, I i, I j) const {
        i -= shift_y, j -= shift_x;
        if (!sums.holds(i, j)) return 0;
        const I count = counted ? k.kh * k.kw
                                : inside((top + i) * k.sy - k.top, k.kh, H) *
                                      inside((left + j) * k.sx - k.left, k.kw, W);
        const double share = 1.0 / count;
        return element(sums, sums.at(n, c, 0, i, j)) * (rounded ? float(share) : share);
    }
};

void average(Map sums, Window k, I H, I W, I top, I left, I y, I x, I counted, I rounded,
             Epilogue epilogue) {
    each_element(epilogue, Averaged{sums, k, H, W, top, left, y, x, counted != 0, rounded != 0});
}
"""


def extend(
    x: View,
    epilogue: Epilogue,
    pad: Sizes,
    size: Sizes,
    corners: tuple[Sizes, Sizes],
    reflect: bool,
    back: bool,
) -> None:
    """Pad a map of `size` by reflection or replication or, with `back`, compute the gradient.

    `corners` holds the corner of the unpadded map's view, and then that of the padded map's.
    """
    parts = three(pad, 0), three(size, 1), [reflect] * 3, *(three(own, 0) for own in corners)
    arguments = x, back, *map(list, zip(*parts, strict=True)), epilogue
    launch_anywhere(EXTEND, "extend", x.dtype, *arguments, channels_last=all_packed(epilogue))


def average(
    sums: View,
    corner: Pair,
    window: Window,
    size: Sizes,
    epilogue: Epilogue,
    at: Pair,
    counted: bool,
    rounded: bool,
) -> None:
    """Turn the window sums of a map of `size` into means, placed at `at` in the output.

    With `counted`, padding counts towards a window's size. With `rounded`, the reciprocal of the
    size is rounded to float32.
    """
    arguments = sums, window, *size, *corner, *at, counted, rounded, epilogue
    launch_anywhere(AVERAGE, "average", sums.dtype, *arguments, channels_last=all_packed(epilogue))
