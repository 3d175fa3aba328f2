"""Statistics of whole planes that run on from tile to tile, in float64 and on the device in use.

A *running* statistic has the shape (N, C, 3), and starts as zeros. A plane's three numbers are:

| kind | weight | value | extra |
| --- | --- | --- | --- |
| sum, mean | positions | their sum | |
| moments | positions | their mean | the sum of squared differences from it |
| softmax | the sum of weights | that of weighted values | the score whose weight is 1 |

For a sum or a mean, each row of `groups` lists the planes that make one result.
"""

from __future__ import annotations

from collections.abc import Sequence

import jittor as jt

from .launch import Written, launch_anywhere

KINDS = ("sum", "mean", "moments", "softmax")

_RUNNING = r"""
enum Kind { SUM, MEAN, MOMENTS, SOFTMAX };
struct Running { double weight, value, extra; };
"""

JOIN = (
    _RUNNING
    + r"""
DEVICE Running joined(I kind, Running a, Running b) {
    if (b.weight == 0) return a;
    if (a.weight == 0) return b;
    const double weight = a.weight + b.weight;
    if (kind == MOMENTS) {  // as Chan, Golub and LeVeque do
        const double gap = b.value - a.value, share = b.weight / weight;
        return {weight, a.value + gap * share, a.extra + b.extra + gap * gap * (a.weight * share)};
    }
    if (kind != SOFTMAX) return {weight, a.value + b.value, 0};
    const double top = b.extra > a.extra || b.extra != b.extra ? b.extra : a.extra;
    const double older = std::exp(a.extra - top), newer = std::exp(b.extra - top);
    return {a.weight * older + b.weight * newer, a.value * older + b.value * newer, top};
}

// With a count of 0, `a` is another running statistic.
struct Join {
    I kind, count, channels;
    const double *a, *b, *c;
    Running* running;
    DEVICE Running cell(I i) const {
        if (!count) return ((const Running*)a)[i];
        if (kind == MOMENTS) return {double(count), a[i] / count, b[i]};
        if (kind != SOFTMAX) return {double(count), a[i], 0};
        const double top = a[i / channels];  // a cell whose scores are all -inf adds nothing
        return {top == -INF ? 0 : b[i / channels], c[i], top};
    }
    DEVICE void operator()(I i) const { running[i] = joined(kind, running[i], cell(i)); }
};

void join(I kind, I count, I N, I C, const double* a, const double* b, const double* c,
          double* running) {
    each_index(N * C, Join{kind, count, C, a, b, c, (Running*)running});
}
"""
)

RESULT = (
    _RUNNING
    + r"""
struct Result {
    I kind, count, terms;
    const Running* running;
    const int32_t* groups;
    T* out;
    DEVICE void operator()(I i) const {
        if (kind == SOFTMAX) out[i] = running[i].value / running[i].weight;
        else if (kind == MOMENTS)
            out[i] = running[i].value, out[count + i] = running[i].extra / running[i].weight;
        else {
            double sum = 0;
            for (I t = 0; t < terms; t++) sum += running[groups[i * terms + t]].value;
            out[i] = kind == MEAN ? sum / (running->weight * terms) : sum;
        }
    }
};

void result(I kind, I count, I terms, const double* running, const int32_t* groups, T* out) {
    each_index(count, Result{kind, count, terms, (const Running*)running, groups, out});
}
"""
)

SEED = (
    _RUNNING
    + r"""
// The slope, level and centre of the gradient `(x - centre) * slope + level`.
template <class E> struct Line {
    I kind, planes, terms;
    const Running* running;
    const int32_t* groups;
    const E* upstream;
    double gain;
    T *slope, *level, *centre;
    DEVICE void operator()(I i) const {
        if (kind != MOMENTS) {
            const double share = kind == MEAN ? gain / (running->weight * terms) : gain;
            slope[i] = centre[i] = 0, level[groups[i]] = upstream[i / terms] * share;
            return;
        }
        const double share = gain / running[i].weight, steep = 2 * share * upstream[planes + i];
        const T rounded = running[i].value;
        slope[i] = steep, centre[i] = rounded;
        level[i] = upstream[i] * share + steep * (rounded - running[i].value);
    }
};

// The table that `planes.attention_grad` takes.
template <class E> struct Attention {
    I C;
    const Running* running;
    const E* upstream;
    double gain;
    T* table;
    DEVICE void operator()(I i) const {
        const I first = i / (C + 2) * C, column = i % (C + 2);
        const double share = gain / running[first].weight;
        double overlap = 0;
        for (I c = first; column == 1 && c < first + C; c++)
            overlap += upstream[c] * running[c].value / running[c].weight;
        table[i] = column == 0 ? running[first].extra
                               : share * (column == 1 ? overlap : upstream[first + column - 2]);
    }
};

template <class E>
void seed(I kind, I N, I C, I terms, const double* figures, const int32_t* groups,
          const E* upstream, T gain, T* a, T* b, T* c) {
    const Running* running = (const Running*)figures;
    if (kind == SOFTMAX) each_index(N * (C + 2), Attention<E>{C, running, upstream, gain, a});
    else each_index(N * C, Line<E>{kind, N * C, terms, running, groups, upstream, gain, a, b, c});
}
"""
)


def join(kind: str, measures: Sequence[jt.Var], count: int, running: jt.Var) -> None:
    """Take in what `planes.sums` or `planes.softmax_sums` measured of `count` positions.

    With a count of 0, the one measure is another running statistic.
    """
    a, b, c = (*measures, *measures, *measures)[:3]
    sizes = running.shape[0], running.shape[1]
    launch_anywhere(
        JOIN, "join", "float64", KINDS.index(kind), count, *sizes, a, b, c, Written(running)
    )


def result(kind: str, running: jt.Var, groups: jt.Var, dtype: str) -> jt.Var:
    """With the shape (1, results), or for moments the means and below them the variances."""
    count, terms = groups.shape
    out = jt.empty([1 + (kind == "moments"), count], dtype)
    launch_anywhere(
        RESULT, "result", dtype, KINDS.index(kind), count, terms, running, groups, Written(out)
    )
    return out


def seed(
    kind: str, running: jt.Var, groups: jt.Var, upstream: jt.Var, gain: float, dtype: str
) -> list[jt.Var]:
    """What `planes.apply`, or `planes.attention_grad`, spreads over a cell as its gradient."""
    batch, channels, _ = running.shape
    tables = [jt.empty([batch, channels + 2 * (kind == "softmax")], dtype) for _ in range(3)]
    given = running, groups, upstream.reshape([1, -1]), float(gain)
    sizes = batch, channels, groups.shape[1]
    launch_anywhere(SEED, "seed", dtype, KINDS.index(kind), *sizes, *given, *map(Written, tables))
    return tables[: 1 if kind == "softmax" else 3]
