"""Kernels for what happens at a map's border: reflection, replication and the counts of a mean.

They do little arithmetic, so one source serves both devices through `each_element`. A `corner` is
where a view lies in its whole map.
"""

from __future__ import annotations

from .launch import launch_anywhere
from .operands import Epilogue, Pair, View, Window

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
    Border down, across;
    bool back;
    DEVICE T operator()(I n, I c, I i, I j) const {
        if (!back) return element(x, x.at(n, c, down.source(i), across.source(j)));
        T sum = 0;
        I top, bottom, left, right;
        for (int rows = 0; rows < 3; rows++) {
            down.readers(i, rows, x.H, top, bottom);
            for (int columns = 0; columns < 3 && top < bottom; columns++) {
                across.readers(j, columns, x.W, left, right);
                for (I y = top; y < bottom; y++)
                    for (I at = left; at < right; at++) sum += element(x, x.at(n, c, y, at));
            }
        }
        return sum;
    }
};

void extend(Map x, I back, I reflect, I top, I left, I H, I W, I inner_y, I inner_x, I outer_y,
            I outer_x, Epilogue epilogue) {
    const Border down = {top, H, reflect, inner_y, outer_y};
    const Border across = {left, W, reflect, inner_x, outer_x};
    each_element(epilogue, Extended{x, down, across, back != 0});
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
    DEVICE T operator()(I n, I c, I i, I j) const {
        i -= shift_y, j -= shift_x;
        if (!sums.holds(i, j)) return 0;
        const I count = counted ? k.kh * k.kw
                                : inside((top + i) * k.sy - k.top, k.kh, H) *
                                      inside((left + j) * k.sx - k.left, k.kw, W);
        const double share = 1.0 / count;
        return element(sums, sums.at(n, c, i, j)) * (rounded ? float(share) : share);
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
    pad: Pair,
    size: Pair,
    corners: tuple[Pair, Pair],
    reflect: bool,
    back: bool,
) -> None:
    """Reflect or replicate a map of `size`, or going `back`, sum the gradients of the copies.

    `corners` are those of the view of the plain map and of the padded one.
    """
    geometry = *pad, *size, *corners[0], *corners[1]
    launch_anywhere(EXTEND, "extend", x.dtype, x, back, reflect, *geometry, epilogue)


def average(
    sums: View,
    corner: Pair,
    window: Window,
    size: Pair,
    epilogue: Epilogue,
    at: Pair,
    counted: bool,
    rounded: bool,
) -> None:
    """Divide the window sums over a map of `size` by their counts, and put them `at` a position.

    Padding is `counted` or not, and the reciprocal is `rounded` to float32 or not.
    """
    launch_anywhere(
        AVERAGE,
        "average",
        sums.dtype,
        sums,
        window,
        *size,
        *corner,
        *at,
        counted,
        rounded,
        epilogue,
    )
