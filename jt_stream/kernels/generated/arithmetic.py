"""The C++ for each primitive operation of an expression, shared by the CPU and CUDA."""

from __future__ import annotations

from ...expressions.tree import ARITHMETIC, COMPARISONS

_RARE = (
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh"),
)
_EXACT = "sqrt", "floor", "ceil", "round", "trunc"

#: A format string for each operation. `{0}`, `{1}` and `{2}` stand for the C++ of its arguments.
FORMULAS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in ARITHMETIC.items()},
    **{name: f"{{0}} {sign} {{1}} ? splat(1) : splat(0)" for name, sign in COMPARISONS.items()},
    **{
        name: f"per_lane([&](int j) {{{{ return std::{name}(lane({{0}}, j)); }}}})"
        for name in _EXACT
    },
    # These are computed in float64, because --use_fast_math makes the float32 versions inexact.
    **{
        name: f"per_lane([&](int j) {{{{ return T(std::{name}(double(lane({{0}}, j)))); }}}})"
        for name in _RARE
    },
    "fmod": "per_lane([&](int j) {{ return std::fmod(lane({0}, j), lane({1}, j)); }})",
    "negative": "-{0}",
    "abs": "{0} <= 0 ? 0 - {0} : {0}",
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "where": "{0} != 0 ? {1} : {2}",
    "stop_grad": "{0}",
    "straight_through": "{1}",
    "standardised": "{1}",
    "exp": "exponential({0})",
    "log": "logarithm({0})",
    "pow": "power({0}, {1})",
    "sigmoid": "logistic({0})",
    "tanh": "hyperbolic_tangent({0})",
    "normal": "normal({0})",
    "erf": "error_function({0})",
}

#: The C++ helpers that the formulas and the generated kernels call.
FUNCTIONS = r"""
DEVICE Vec logistic(Vec x) { return 1 / (1 + exponential(-x)); }

DEVICE Vec hyperbolic_tangent(Vec x) {
    if (sizeof(T) == 8) return per_lane([&](int i) { return std::tanh(double(lane(x, i))); });
    const Vec q = x * x;
    const Vec series = x + x * q * (T(-1. / 3) + q * (T(2. / 15) - q * T(17. / 315)));
    return q < T(0.04) ? series : 2 * logistic(2 * x) - 1;
}

// erfc(-x) / 2. In float32, by Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
DEVICE Vec normal(Vec x) {
    if (sizeof(T) == 8) return per_lane([&](int i) { return std::erfc(-double(lane(x, i))) / 2; });
    const Vec t = 1 / (1 + T(0.3275911) * (x < 0 ? -x : x));
    const Vec high = (T(1.061405429) * t - T(1.453152027)) * t + T(1.421413741);
    const Vec tail = ((high * t - T(0.284496736)) * t + T(0.254829592)) * t * exponential(-x * x);
    return x < 0 ? tail * T(.5) : 1 - tail * T(.5);
}

DEVICE Vec error_function(Vec x) {
    if (sizeof(T) == 8) return per_lane([&](int i) { return std::erf(double(lane(x, i))); });
    const Vec q = x * x, high = T(-1. / 42) + q * (T(1. / 216) - q * T(1. / 1320));
    const Vec series = x + x * q * (T(-1. / 3) + q * (T(.1) + q * high));
    return q < T(.25) ? series * T(1.1283791670955126) : 2 * normal(x) - 1;
}

DEVICE uint32_t scramble(uint32_t v) {  // the last step of MurmurHash3
    v = (v ^ v >> 16) * 0x85ebca6bu;
    v = (v ^ v >> 13) * 0xc2b2ae35u;
    return v ^ v >> 16;
}

// Where the views start in their whole maps.
struct Corner { I z, y, x; };

// 1 where dropout keeps an element. That follows from two uniform numbers and its place in the map.
DEVICE Vec kept(const T* draw, I threshold, Corner corner, I C, At p, int i) {
    const uint32_t z = corner.z + p.z, y = corner.y + p.y, x = corner.x + p.x;
    const uint32_t plane = uint32_t(p.n * C + channel_of(p, i)) ^ scramble(z);
    const uint32_t a = scramble(scramble(plane + uint32_t(draw[0] * (1 << 24))) ^ y);
    const uint32_t b = scramble(scramble(y + uint32_t(draw[1] * (1 << 24))) ^ plane);
    return per_lane([&](int j) { return T(I(scramble(scramble(x + j + a) ^ b)) >= threshold); });
}

// K sums for each plane, which the drivers join in double precision.
template <int K> struct Sums {
    struct Total { double at[K]; };
    static DEVICE Total nothing() { return {}; }
    static DEVICE Total join(Total a, Total b) {
        UNROLL for (int k = 0; k < K; k++) a.at[k] += b.at[k];
        return a;
    }
};

// A thread owns one number of the table, and gives it the sums of all planes that share it.
struct AddPlanes {
    const double* sums;
    I N, C;
    Table<double> to;
    bool add;
    DEVICE void operator()(I i) const {
        const I n = to.step ? i / C : i, c = to.step ? i % C : 0;
        double total = add ? to.of(n, c) : 0;
        for (I a = n; a < (to.sample ? n + 1 : N); a++)
            for (I b = c; b < (to.step ? c + 1 : C); b++) total += sums[a * C + b];
        to.of(n, c) = total;
    }
};
inline void add_planes(const double* sums, I N, I C, Table<double> to, bool add) {
    each_index((to.sample ? N : 1) * (to.step ? C : 1), AddPlanes{sums, N, C, to, add});
}
"""
