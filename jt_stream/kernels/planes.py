"""Kernels between a map and one number per plane, that is, per sample and channel.

Numbers that are measured are float64, and numbers that are applied have the compute dtype.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jittor as jt

from .launch import FLOATS, Written, allocate, launch_anywhere, stand_in
from .operands import Epilogue, View

JOBS = ("SUMS", "EXTREME", "SCALE_GRAD", "SOFTMAX", "PEAK", "MAGNITUDE")

MEASURE = r"""
enum Job { SUMS, EXTREME, SCALE_GRAD, SOFTMAX, PEAK, MAGNITUDE };  // one compiled op does them all
enum Kind { SUM, SUM_FROM_CORNER, SQUARES, PRODUCT, LARGEST, SIZE, TIES, WEIGHTS, WEIGHTED };

template <int KIND, class Given> struct Term {
    Map x, y;
    const Given* given;
    double factor;
    DEVICE Vec operator()(At p) const {
        const Vec v = grab(x, p);
        if (KIND == SUM) return v;
        if (KIND == SUM_FROM_CORNER) return v - element(x, x.at(x.is_stack ? 0 : p.n, p.c, 0, 0));
        if (KIND == LARGEST) return v * T(factor);
        if (KIND == SIZE) return v < 0 ? -v : v;
        if (KIND == TIES) return v == T(given[x.number(p.n, p.c)]) ? splat(1) : splat(0);
        if (KIND == WEIGHTS) return exponential(v - T(given[x.number(p.n, p.c)]));
        if (KIND == WEIGHTED) {
            p.c /= x.C / y.C;
            return v * exponential(grab(y, p) - T(given[y.number(p.n, p.c)]));
        }
        const Vec centred = given ? v - T(given[x.number(p.n, p.c)] * factor) : v;
        return centred * (KIND == SQUARES ? centred : grab(y, p));
    }
};
// A thread owns a plane of a stack, and joins its slices in turn.
template <bool PICKS> struct Stacked {
    const double* parts;
    I slices, planes;
    bool add;
    double* results;
    DEVICE void operator()(I i) const {
        double total = add ? results[i] : PICKS ? -double(INF) : 0;
        for (I n = 0; n < slices; n++) {
            const double part = parts[n * planes + i];
            total = !PICKS ? total + part : part > total || part != part ? part : total;
        }
        results[i] = total;
    }
};
template <int KIND, class Given>
void measure(Map x, Map y, const Given* given, double factor, bool add, double* results) {
    constexpr bool PICKS = KIND == LARGEST || KIND == SIZE;
    const Term<KIND, Given> term = {x, y, given, factor};
    if (!x.is_stack) return each_plane<PICKS>(x, term, add, results);
    const Scratch<double> parts(x.N * x.C);
    each_plane<PICKS>(x, term, false, parts.data);
    each_index(x.C, Stacked<PICKS>{parts.data, x.N, x.C, add, results});
}

struct Corners {
    Map x;
    I area;
    double* sums;
    DEVICE void operator()(I i) const {
        sums[i] = double(element(x, x.at(i / x.C, i % x.C, 0, 0))) * area;
    }
};

void summarise(Map x, Map y, const T* centre, I job, I option, double* a, double* b, double* c) {
    const double* none = nullptr;
    const I slices = x.is_stack ? x.N : 1, area = slices * x.H * x.W;
    if (job == SUMS && !option) measure<SUM>(x, x, none, 1, false, a);
    if (job == SUMS && option) {  // differences keep a small spread around a large mean accurate
        each_index(x.N / slices * x.C, Corners{x, area, a});
        measure<SUM_FROM_CORNER>(x, x, none, 1, true, a);
        measure<SQUARES>(x, x, a, 1. / area, false, b);
    }
    if (job == EXTREME || job == PEAK) measure<LARGEST>(x, x, none, option, false, a);
    if (job == PEAK) measure<TIES>(x, x, a, 1, false, b);
    if (job == MAGNITUDE) measure<SIZE>(x, x, none, 1, true, a);
    if (job == SCALE_GRAD) {
        measure<PRODUCT>(x, y, option & 2 ? centre : nullptr, 1, option & 1, a);
        measure<SUM>(y, y, none, 1, option & 1, b);
    }
    if (job == SOFTMAX) {
        measure<LARGEST>(y, y, none, 1, false, a);
        measure<WEIGHTS>(y, y, a, 1, false, b);
        measure<WEIGHTED>(x, y, a, 1, false, c);
    }
}
"""

APPLY = r"""
struct Applied {
    Map x;
    const T *scale, *shift, *centre;
    bool matches;
    DEVICE Vec operator()(At p) const {
        const I i = x.number(p.n, p.c);
        const T a = scale ? scale[i] : 1, b = shift ? shift[i] : 0, c = centre ? centre[i] : 0;
        const Vec v = grab(x, p);
        return matches ? (v == c ? splat(a) : splat(0)) : (v - c) * a + b;
    }
};

void apply(Map x, const T* scale, const T* shift, const T* centre, I has_scale, I has_shift,
           I has_centre, bool matches, Epilogue epilogue) {
    each_vector(epilogue, Applied{x, has_scale ? scale : nullptr, has_shift ? shift : nullptr,
                              has_centre ? centre : nullptr, matches});
}
"""

AIM = r"""
struct Aim {
    const double *largest, *ties;
    T sign, *slope, *centre;
    DEVICE void operator()(I i) const {
        centre[i] = largest[i] * sign;
        if (ties && ties[i] > 1) slope[i] /= ties[i];
    }
};

void aim(I planes, const double* largest, const double* ties, I shared, T sign, T* slope,
         T* centre) {
    each_index(planes, Aim{largest, shared ? ties : nullptr, sign, slope, centre});
}
"""

ATTENTION_GRAD = r"""
// A sample's row of the table holds the largest score, the result's product with its gradient, and
// that gradient. The last two are divided by the sum of the weights.
struct AttentionGrad {
    Map x, scores;
    const T* table;
    bool of_scores;
    DEVICE Vec operator()(At p) const {
        const I C = x.C / scores.C, channel = p.c % C;
        if (!of_scores) p.c /= C;
        const T* row = table + scores.number(p.n, p.c) * (C + 2);
        const Vec weight = exponential(grab(scores, p) - row[0]);
        if (!of_scores) return weight * row[2 + channel];
        Vec sum = splat(0);
        p.c *= C;
        for (I c = 0; c < C; c++, p.c++) sum += grab(x, p) * row[2 + c];
        return weight * (sum - row[1]);
    }
};

void attention_grad(Map x, Map scores, const T* table, bool of_scores, Epilogue epilogue) {
    each_vector(epilogue, AttentionGrad{x, scores, table, of_scores});
}
"""


def _summarise(
    x: View, y: View, centre: jt.Var | None, job: str, option: int, *results: jt.Var
) -> None:
    spare = [allocate((1, 1), "float64") for _ in range(3 - len(results))]
    given = stand_in(FLOATS[x.dtype][1], 2) if centre is None else centre
    written = map(Written, (*results, *spare))
    launch_anywhere(MEASURE, "summarise", x.dtype, x, y, given, JOBS.index(job), option, *written)


def per_plane(x: View) -> jt.Var:
    return allocate(x.planes, "float64")


def sums(x: View, squares: bool = False) -> list[jt.Var]:
    """The sums, and if asked for, the sums of squared differences from the planes' means."""
    results = [per_plane(x) for _ in range(1 + squares)]
    _summarise(x, x, None, "SUMS", squares, *results)
    return results


def largest(x: View, sign: int) -> jt.Var:
    """Of `sign * x`."""
    result = per_plane(x)
    _summarise(x, x, None, "EXTREME", sign, result)
    return result


def largest_and_ties(x: View) -> list[jt.Var]:
    results = [per_plane(x), per_plane(x)]
    _summarise(x, x, None, "PEAK", 1, *results)
    return results


def aim(measures: Sequence[jt.Var], sign: int, grads: jt.Var) -> jt.Var:
    """The centre that `apply` matches, from `largest`. With ties, `grads` is divided among them."""
    dtype, planes = str(grads.dtype), math.prod(grads.shape)
    centre = allocate(tuple(grads.shape), dtype)
    given = measures[0], measures[-1], len(measures) > 1, float(sign)
    launch_anywhere(AIM, "aim", dtype, planes, *given, Written(grads), Written(centre))
    return centre


def raise_magnitudes(x: View, magnitudes: jt.Var) -> None:
    """To at least the largest magnitude in each plane. NaN stays."""
    _summarise(x, x, None, "MAGNITUDE", 0, magnitudes)


def softmax_sums(x: View, scores: View) -> list[jt.Var]:
    """The largest score, and the sums of `w` and `w * x`, for `w = exp(scores - largest)`."""
    results = [per_plane(scores), per_plane(scores), per_plane(x)]
    _summarise(x, scores, None, "SOFTMAX", 0, *results)
    return results


def apply(
    x: View,
    scale: jt.Var | None,
    shift: jt.Var | None,
    centre: jt.Var | None,
    epilogue: Epilogue,
    matches: bool = False,
) -> None:
    """`(x - centre) * scale + shift`, or with `matches`, `(x == centre) * scale`."""
    parts = scale, shift, centre
    given = [stand_in(FLOATS[x.dtype][1], 2) if part is None else part for part in parts]
    present = [part is not None for part in parts]
    launch_anywhere(APPLY, "apply", x.dtype, x, *given, *present, matches, epilogue)


def apply_grad(
    x: View, dy: View, centre: jt.Var | None, dscale: jt.Var, dshift: jt.Var, add: bool
) -> None:
    """Write, or with `add` add, the gradients of `apply`'s scale and shift."""
    _summarise(x, dy, centre, "SCALE_GRAD", add + 2 * (centre is not None), dscale, dshift)


def attention_grad(
    x: View, scores: View, table: jt.Var, of_scores: bool, epilogue: Epilogue
) -> None:
    """The gradient of x, or `of_scores`, under a softmax-weighted mean of x."""
    launch_anywhere(
        ATTENTION_GRAD, "attention_grad", x.dtype, x, scores, table, of_scores, epilogue
    )
