"""Statistics that accumulate from tile to tile, in float64 and on the device in use.

A *running* statistic has three numbers for each plane, or each of its bins, and starts as zeros:

| kind | weight | value | extra |
| --- | --- | --- | --- |
| sum, mean | the number of values | their sum | |
| moments | the number of values | their mean | the sum of squared deviations |
| softmax | the sum of weights | the weighted sum of values | the score whose weight is 1 |
| peak | the number of ties | the maximum (NaN wins) | the position of its first occurrence |

For a sum, a mean or a peak, each row of `groups` lists the entries that merge into one result.
"""

from __future__ import annotations

from typing import Any

import jittor as jt

from ..calls.launch import Written, launch_anywhere
from ..calls.operands import length_of

KINDS = ("sum", "mean", "moments", "softmax", "peak")

JOINED = r"""
enum Kind { SUM, MEAN, MOMENTS, SOFTMAX, PEAK };
struct Running { double weight, value, extra; };

DEVICE bool exceeds(double a, double b) { return a > b || (a != a && b == b); }

DEVICE Running joined(I kind, Running a, Running b) {
    if (b.weight == 0) return a;
    if (a.weight == 0) return b;
    const double weight = a.weight + b.weight;
    if (kind == MOMENTS) {  // as Chan, Golub and LeVeque do
        const double gap = b.value - a.value, share = b.weight / weight;
        return {weight, a.value + gap * share, a.extra + b.extra + gap * gap * (a.weight * share)};
    }
    if (kind == PEAK) {
        if (exceeds(a.value, b.value)) return a;
        if (exceeds(b.value, a.value)) return b;
        return {weight, a.value, a.extra < b.extra ? a.extra : b.extra};
    }
    if (kind != SOFTMAX) return {weight, a.value + b.value, 0};
    const double top = exceeds(b.extra, a.extra) ? b.extra : a.extra;
    const double older = std::exp(a.extra - top), newer = std::exp(b.extra - top);
    return {a.weight * older + b.weight * newer, a.value * older + b.value * newer, top};
}
"""

JOIN = (
    JOINED
    + r"""
// With a count of 0, `found` is another running statistic.
struct Join {
    I kind, count;
    const double* found;
    Running* running;
    DEVICE void operator()(I i) const {
        const Running own =
            count ? Running{double(count), found[i], 0} : ((const Running*)found)[i];
        running[i] = joined(kind, running[i], own);
    }
};

void join(I kind, I count, I length, const double* found, double* running) {
    each_index(length / 3, Join{kind, count, found, (Running*)running});
}
"""
)

_GROUPS = (
    JOINED
    + r"""
// A group of one is the entry of its own number.
struct Groups {
    I kind, count, terms;
    const double* figures;
    const int32_t* members;
    DEVICE I member(I group, I term) const {
        return terms > 1 ? members[group * terms + term] : group;
    }
    DEVICE Running entry(I i) const { return ((const Running*)figures)[i]; }
    DEVICE Running whole(I group) const {
        Running total = {};
        for (I t = 0; t < terms; t++) total = joined(kind, total, entry(member(group, t)));
        return total;
    }
};
"""
)

RESULT = (
    _GROUPS
    + r"""
struct Result {
    Groups groups;
    T sign, *out;
    DEVICE void operator()(I i) const {
        const Running own = groups.whole(i);
        if (groups.kind == MOMENTS) out[groups.count + i] = own.extra / own.weight;
        if (groups.kind == SOFTMAX) out[i] = own.value / own.weight;
        else out[i] = groups.kind == MEAN && own.weight ? own.value / own.weight : own.value * sign;
    }
};

void result(Groups groups, T sign, T* out) { each_index(groups.count, Result{groups, sign, out}); }
"""
)

SEED = (
    _GROUPS
    + r"""
// A thread owns a group.
template <class E> struct Seed {
    Groups groups;
    const E* upstream;
    double gain;
    bool shared;
    T *slope, *level, *centre;

    DEVICE void operator()(I i) const {
        const Running all = groups.whole(i);
        const double grad = upstream[i] * gain, share = all.weight ? grad / all.weight : 0;
        if (groups.kind == MOMENTS) {
            const double steep = 2 * gain / all.weight * upstream[groups.count + i];
            const T rounded = all.value;
            slope[i] = steep, centre[i] = rounded, level[i] = share + steep * (rounded - all.value);
        } else if (groups.kind == SOFTMAX) {
            slope[i] = share, level[i] = all.extra, centre[i] = all.value / all.weight;
        } else for (I t = 0; t < groups.terms; t++) {
            const I own = groups.member(i, t);
            const bool loses = groups.kind == PEAK && exceeds(all.value, groups.entry(own).value);
            slope[own] = centre[own] = 0;
            level[own] = loses ? 0 : groups.kind == MEAN || shared ? share : grad;
        }
    }
};

template <class E>
void seed(Groups groups, const E* upstream, T gain, bool shared, T* slope, T* level, T* centre) {
    each_index(groups.count, Seed<E>{groups, upstream, gain, shared, slope, level, centre});
}
"""
)


def join(kind: str, found: jt.Var, count: Any, running: jt.Var) -> None:
    """Merge `found` into `running`: sums of `count` values, or for count 0 a running statistic."""
    arguments = KINDS.index(kind), count, length_of(running), found, Written(running)
    launch_anywhere(JOIN, "join", "float64", *arguments)


def _groups(kind: str, running: jt.Var, groups: jt.Var) -> list[Any]:
    terms = groups.shape[1]
    return [KINDS.index(kind), length_of(running) // 3 // terms, terms, running, groups]


def result(kind: str, running: jt.Var, groups: jt.Var, dtype: str, sign: int = 1) -> jt.Var:
    """Return the final statistic as (1, results), or for moments as (2, results): mean, variance.

    An entry that saw no values gives 0. A peak is multiplied by `sign`.
    """
    given = _groups(kind, running, groups)
    out = jt.empty([1 + (kind == "moments"), given[1]], dtype)
    launch_anywhere(RESULT, "result", dtype, given, float(sign), Written(out))
    return out


def seed(
    kind: str,
    running: jt.Var,
    groups: jt.Var,
    upstream: jt.Var,
    gain: float,
    dtype: str,
    shared: bool = False,
) -> list[jt.Var]:
    """Return the slope, level and centre of each entry, from which a tile computes its gradient.

    | kind | the gradient of x |
    | --- | --- |
    | sum, mean, moments | `(x - centre) * slope + level` |
    | softmax | the gradient of `exp(scores - level) * (x - centre) * slope` |
    | peak | `level` where x equals the peak. With `shared`, ties split the gradient |
    """
    tables = [jt.empty(list(running.shape)[:2], dtype) for _ in range(3)]
    given = _groups(kind, running, groups), upstream.reshape([1, -1]), float(gain), shared
    launch_anywhere(SEED, "seed", dtype, *given, *map(Written, tables))
    return tables
