"""Kernels that treat each pixel alone: activations, LayerNorm, dropout, and work across planes.

With a gradient `dy`, the first two give the input's gradient in place of the result.
"""

from __future__ import annotations

from collections.abc import Sequence

import jittor as jt

from .launch import FLOATS, Written, allocate, launch_anywhere
from .operands import Epilogue, View

ACTIVATIONS = ("gelu", "silu", "sigmoid", "tanh", "hard_swish", "leaky_relu")

ACTIVATE = r"""
DEVICE Vec logistic(Vec x) { return 1 / (1 + exponential(-x)); }

struct Gelu {
    static DEVICE void at(Vec x, Vec& value, Vec& slope) {
        const T shrink = 1 / T(1.4142135623730951f);  // Jittor's two constants are float32
        const Vec z = x * shrink, bell = exponential(-z * z);
        Vec share;
        if (sizeof(T) == 8) share = per_lane([&](int i) { return std::erfc(-lane(z, i)) / 2; });
        else {  // Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7
            const Vec t = 1 / (1 + T(0.3275911) * (z < 0 ? -z : z));
            const Vec high = (T(1.061405429) * t - T(1.453152027)) * t + T(1.421413741);
            const Vec tail = ((high * t - T(0.284496736)) * t + T(0.254829592)) * t * bell * T(.5);
            share = z < 0 ? tail : 1 - tail;
        }
        value = x * share, slope = share + z * bell * T(0.56418958354775629f);
    }
};
struct Silu {
    static DEVICE void at(Vec x, Vec& value, Vec& slope) {
        const Vec s = logistic(x);
        value = x * s, slope = s + value * (1 - s);
    }
};
struct Sigmoid {
    static DEVICE void at(Vec x, Vec& value, Vec& slope) {
        value = logistic(x), slope = value * (1 - value);
    }
};
struct Tanh {
    static DEVICE void at(Vec x, Vec& value, Vec& slope) {
        const Vec q = x * x;
        const Vec series = x + x * q * (T(-1. / 3) + q * (T(2. / 15) - q * T(17. / 315)));
        if (sizeof(T) == 8) value = per_lane([&](int i) { return std::tanh(lane(x, i)); });
        else value = q < T(0.04) ? series : 2 * logistic(2 * x) - 1;
        slope = 1 - value * value;
    }
};
struct HardSwish {
    static DEVICE void at(Vec x, Vec& value, Vec& slope) {
        value = x <= -3 ? splat(0) : x >= 3 ? x : x * (x + 3) * T(1. / 6);
        slope = x <= -3 ? splat(0) : x >= 3 ? splat(1) : x * T(1. / 3) + T(.5);
    }
};

template <class Curve> struct Activated {
    Map x, dy;
    bool back;
    DEVICE Vec operator()(At p) const {
        Vec value, slope;
        Curve::at(grab(x, p), value, slope);
        return back ? slope * grab(dy, p) : value;
    }
};

struct Leaky {
    Map x, dy;  // the same, going forwards
    T leak;
    DEVICE Vec operator()(At p) const {
        const Vec v = grab(dy, p);
        return grab(x, p) > 0 ? v : v * leak;
    }
};

void activate(Map x, Map dy, I kind, T leak, bool back, Epilogue epilogue) {
    if (kind == 0) each_vector(epilogue, Activated<Gelu>{x, dy, back});
    if (kind == 1) each_vector(epilogue, Activated<Silu>{x, dy, back});
    if (kind == 2) each_vector(epilogue, Activated<Sigmoid>{x, dy, back});
    if (kind == 3) each_vector(epilogue, Activated<Tanh>{x, dy, back});
    if (kind == 4) each_vector(epilogue, Activated<HardSwish>{x, dy, back});
    if (kind == 5) each_vector(epilogue, Leaky{x, dy, leak});
}
"""

STANDARDISE = r"""
// Each pixel has four figures: its mean, its inverse deviation, and the means of dy and of dy times
// the result. Their rows are padded to whole vectors.
struct Figures {
    Map x, dy;
    bool back;
    T eps, *table;
    I pitch;
    DEVICE T* of(At p, int figure) const {
        return table + ((p.n * x.H + p.y) * 4 + figure) * pitch + p.x;
    }
    DEVICE void operator()(At p) const {
        const T share = T(1) / x.C;
        Vec mean = splat(0), squares = mean, slope = mean, overlap = mean;
        for (p.c = 0; p.c < x.C; p.c++) mean += grab(x, p);
        mean *= share;
        for (p.c = 0; p.c < x.C; p.c++) {
            const Vec centred = grab(x, p) - mean;
            squares += centred * centred;
            if (back) slope += grab(dy, p), overlap += grab(dy, p) * centred;
        }
        const Vec inverse =
            1 / per_lane([&](int i) { return std::sqrt(lane(squares, i) * share + eps); });
        store(of(p, 0), mean), store(of(p, 1), inverse);
        store(of(p, 2), slope * share), store(of(p, 3), overlap * inverse * share);
    }
};

struct Standardised {
    Figures f;
    DEVICE Vec operator()(At p) const {
        const Vec inverse = load(f.of(p, 1)), y = (grab(f.x, p) - load(f.of(p, 0))) * inverse;
        return f.back ? (grab(f.dy, p) - load(f.of(p, 2)) - y * load(f.of(p, 3))) * inverse : y;
    }
};

void standardise(Map x, Map dy, bool back, T eps, I pitch, Epilogue epilogue, T* table) {
    const Figures figures = {x, dy, back, eps, table, pitch};
    each_pixel(x, figures);
    each_vector(epilogue, Standardised{figures});
}
"""
WIDEST_VECTOR = 16

DROP = r"""
DEVICE uint32_t scramble(uint32_t v) {  // the last step of MurmurHash3
    v = (v ^ v >> 16) * 0x85ebca6bu;
    v = (v ^ v >> 13) * 0xc2b2ae35u;
    return v ^ v >> 16;
}

struct Dropped {
    Map x;
    I front, top, left, threshold;
    const T* draw;
    T gain;
    DEVICE Vec operator()(At p) const {
        const uint32_t slice = x.is_stack ? scramble(front + p.n + 1) : 0;
        const uint32_t plane = x.number(p.n, p.c) ^ slice, y = top + p.y, column = left + p.x;
        const uint32_t a = scramble(scramble(plane + uint32_t(draw[0] * (1 << 24))) ^ y);
        const uint32_t b = scramble(scramble(y + uint32_t(draw[1] * (1 << 24))) ^ plane);
        return grab(x, p) * per_lane([&](int i) {
            return I(scramble(scramble(column + i + a) ^ b)) < threshold ? T(0) : gain;
        });
    }
};

void drop(Map x, I front, I top, I left, const T* draw, I threshold, T gain, Epilogue epilogue) {
    each_vector(epilogue, Dropped{x, front, top, left, threshold, draw, gain});
}
"""

ACROSS_PLANES = r"""
struct Gathered {
    Map x;
    const int32_t *ends, *sources;
    DEVICE Vec operator()(At p) const {
        const I from = ends[p.c], to = ends[p.c + 1];
        Vec sum = splat(0);
        for (I i = from; i < to; i++) p.c = sources[i], sum += grab(x, p);
        return sum;
    }
};

void gather(Map x, const int32_t* ends, const int32_t* sources, Epilogue epilogue) {
    each_vector(epilogue, Gathered{x, ends, sources});
}

struct Multiplied {
    Map a, b;
    int rows, inner, columns;
    bool a_turned, b_turned;
    DEVICE Vec operator()(At p) const {
        const int plane = p.c, column = plane % columns, line = plane / columns;
        const int row = line % rows, group = line / rows;
        At q = p;
        p.c = I(group) * rows * inner + (a_turned ? row : row * inner);
        q.c = I(group) * inner * columns + (b_turned ? column * inner : column);
        Vec sum = splat(0);
        for (int k = 0; k < inner; k++, p.c += a_turned ? rows : 1, q.c += b_turned ? 1 : columns)
            sum += grab(a, p) * grab(b, q);
        return sum;
    }
};

void multiply(Map a, Map b, int rows, int inner, int columns, bool a_turned, bool b_turned,
              Epilogue epilogue) {
    each_vector(epilogue, Multiplied{a, b, rows, inner, columns, a_turned, b_turned});
}
"""


def gather(x: View, ends: jt.Var, sources: jt.Var, epilogue: Epilogue) -> None:
    """Channel c of the one sample is the sum of the channels `sources[ends[c] : ends[c + 1]]`."""
    launch_anywhere(ACROSS_PLANES, "gather", x.dtype, x, ends, sources, epilogue)


def multiply(
    a: View, b: View, sizes: tuple[int, int, int], turned: tuple[bool, bool], epilogue: Epilogue
) -> None:
    """At each pixel of the one sample, multiply the matrices that the channels hold, pair by pair.

    `sizes` are the rows, the inner length and the columns. One that is `turned` is stored
    transposed.
    """
    launch_anywhere(ACROSS_PLANES, "multiply", a.dtype, a, b, *sizes, *turned, epilogue)


def activate(
    x: View, kind: str, epilogue: Epilogue, dy: View | None = None, leak: float = 0
) -> None:
    arguments = x, dy or x, ACTIVATIONS.index(kind), float(leak), dy is not None, epilogue
    launch_anywhere(ACTIVATE, "activate", x.dtype, *arguments)


def standardise(x: View, eps: float, epilogue: Epilogue, dy: View | None = None) -> None:
    """Give each pixel's channels mean 0 and variance 1."""
    pitch = x.width + -x.width % WIDEST_VECTOR
    table = allocate((x.samples, x.height, 4, pitch), FLOATS[x.dtype][1])
    arguments = x, dy or x, dy is not None, float(eps), pitch, epilogue, Written(table)
    launch_anywhere(STANDARDISE, "standardise", x.dtype, *arguments)


def drop(x: View, corner: Sequence[int], draw: jt.Var, share: float, epilogue: Epilogue) -> None:
    """Zero a `share` of the values and scale the rest up.

    Which ones depends on the two uniform numbers of `draw`, and on their place in the whole map,
    where x has its `corner`.
    """
    gain = 1 / (1 - share) if share < 1 else 0.0
    arguments = x, *(0, *corner)[-3:], draw, round(share * 2**32), gain, epilogue
    launch_anywhere(DROP, "drop", x.dtype, *arguments)
