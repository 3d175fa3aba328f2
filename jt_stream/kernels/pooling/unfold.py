"""Unfold (im2col), fold (col2im) and max-unpool."""

from __future__ import annotations

from typing import Any

from ..calls.launch import all_packed, launch_anywhere
from ..calls.operands import Epilogue, Pair, View, Window

UNFOLD = r"""
// The windows [from, to) along one axis whose span holds position p.
DEVICE void covering(I p, I kernel, I stride, I dilation, I pad, I& from, I& to) {
    from = ceil_div(p + pad - (kernel - 1) * dilation, stride), to = floor_div(p + pad, stride) + 1;
}

struct Unfolded {
    Map x;
    Window k;
    T fill;
    DEVICE T operator()(I n, I c, I h, I i, I j) const {
        const I area = k.kh * k.kw, tap = c % (k.kd * area);
        const I z = h * k.sz - k.front + tap / area * k.dz;
        const I y = i * k.sy - k.top + tap % area / k.kw * k.dy;
        const I at = j * k.sx - k.left + tap % k.kw * k.dx;
        return x.holds(z, y, at) ? element(x, x.at(n, c / (k.kd * area), z, y, at)) : fill;
    }
};

struct Folded {
    Map x;
    Window k;
    DEVICE T operator()(I n, I c, I z, I y, I at) const {
        I front, rear, top, bottom, left, right;
        covering(z, k.kd, k.sz, k.dz, k.front, front, rear);
        covering(y, k.kh, k.sy, k.dy, k.top, top, bottom);
        covering(at, k.kw, k.sx, k.dx, k.left, left, right);
        T sum = 0;
        for (I h = most(front, 0); h < least(rear, x.D); h++)
        for (I i = most(top, 0); i < least(bottom, x.H); i++)
        for (I j = most(left, 0); j < least(right, x.W); j++) {
            I slice = z + k.front - h * k.sz;
            I row = y + k.top - i * k.sy, column = at + k.left - j * k.sx;
            if (k.dz * k.dy * k.dx > 1) {
                if (slice % k.dz || row % k.dy || column % k.dx) continue;
                slice /= k.dz, row /= k.dy, column /= k.dx;
            }
            sum += element(x, x.at(n, ((c * k.kd + slice) * k.kh + row) * k.kw + column, h, i, j));
        }
        return sum;
    }
};

struct Winner {  // the first of the greatest, which NaN is
    Map x;
    Window k;
    DEVICE T operator()(I n, I c, I, I i, I j) const {
        I winner = -1;
        T best = 0;
        for (I row = 0; row < k.kh; row++) for (I column = 0; column < k.kw; column++) {
            const I y = i * k.sy - k.top + row * k.dy, at = j * k.sx - k.left + column * k.dx;
            if (!x.holds(y, at)) continue;
            const T value = element(x, x.at(n, c, 0, y, at));
            if (winner < 0 || value > best || (value != value && best == best))
                winner = row * k.kw + column, best = value;
        }
        return winner;
    }
};

void windows(Map x, I job, Window k, T fill, Epilogue epilogue) {
    if (job == 0) each_element(epilogue, Unfolded{x, k, fill});
    if (job == 1) each_element(epilogue, Folded{x, k});
    if (job == 2) each_element(epilogue, Winner{x, k});
}

struct Corner { I y, x; };

// Positions are those of the whole maps.
struct Unpooled {
    Map x, winners;
    Window k, pool;
    I old_width, width;
    Corner of_x, of_winners, of_out;
    bool back;
    DEVICE I index(I n, I c, I i, I j) const {
        if (!winners.holds(i - of_winners.y, j - of_winners.x)) return -1;
        const int tap = element(winners, winners.at(n, c, 0, i - of_winners.y, j - of_winners.x));
        if (tap < 0) return -1;
        return (i * pool.sy - pool.top + tap / int(pool.kw) * pool.dy) * old_width +
               j * pool.sx - pool.left + tap % int(pool.kw) * pool.dx;
    }
    DEVICE T operator()(I n, I c, I, I row, I column) const {
        row += of_out.y, column += of_out.x;
        const I chosen = back ? index(n, c, row, column) : 0;
        const I y = back ? chosen / width : row, at = back ? chosen % width : column;
        I top, bottom, left, right;
        covering(y, k.kh, k.sy, k.dy, k.top, top, bottom);
        covering(at, k.kw, k.sx, k.dx, k.left, left, right);
        if (back) {
            const bool own = top <= row && row < bottom && left <= column && column < right;
            if (chosen < 0 || !own || !x.holds(y - of_x.y, at - of_x.x)) return 0;
            return element(x, x.at(n, c, 0, y - of_x.y, at - of_x.x));
        }
        T sum = 0;
        for (I i = top; i < bottom; i++) for (I j = left; j < right; j++)
            if (x.holds(i - of_x.y, j - of_x.x) && index(n, c, i, j) == y * width + at)
                sum += element(x, x.at(n, c, 0, i - of_x.y, j - of_x.x));
        return sum;
    }
};

void unpool(Map x, Map winners, Window k, Window pool, I old_width, I width, I ay, I ax, I by, I bx,
            I cy, I cx, bool back, Epilogue epilogue) {
    each_element(epilogue, Unpooled{x, winners, k, pool, old_width, width, {ay, ax}, {by, bx},
                                    {cy, cx}, back});
}
"""


def _launch(function: str, x: View, *arguments: Any) -> None:
    packed = all_packed(arguments[-1])
    launch_anywhere(UNFOLD, function, x.dtype, x, *arguments, channels_last=packed)


def unfold(x: View, window: Window, epilogue: Epilogue, fill: float = 0.0) -> None:
    """Copy tap t of the windows over channel c to output channel `c * taps + t`."""
    _launch("windows", x, 0, window, float(fill), epilogue)


def fold(x: View, window: Window, epilogue: Epilogue) -> None:
    """Sum the taps back into their positions, which is the gradient of `unfold`."""
    _launch("windows", x, 1, window, 0.0, epilogue)


def winners(x: View, window: Window, epilogue: Epilogue) -> None:
    """Write the index of each window's greatest tap, or -1 for a window of only padding."""
    _launch("windows", x, 2, window, 0.0, epilogue)


def unpool(
    x: View,
    taps: View,
    windows: tuple[Window, Window],
    widths: Pair,
    corners: tuple[Pair, Pair, Pair],
    back: bool,
    epilogue: Epilogue,
) -> None:
    """Put each value where its max-pool found it or, with `back`, fetch its gradient from there.

    `windows` holds the unpool's window and the pool's. `widths` holds the widths of the pool's
    input and of the unpooled map. `corners` says where `x`, `taps` and the output start in their
    whole maps.
    """
    geometry = *windows, *widths, *(n for corner in corners for n in corner)
    _launch("unpool", x, taps, *geometry, back, epilogue)
