"""Turns each plane's mean and variance into a norm's scale and shift, in float64.

`moments` has the shape (2, N, C): the means, and then the variances. The kernels call the planes
that share their statistics a *set*.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jittor as jt

from ..calls.launch import Written, launch_anywhere


class Grouping(NamedTuple):
    """Which planes share statistics: each group of channels, per sample or across the batch."""

    groups: int
    across_samples: bool = False


_SETS = r"""
struct Sets {
    const double* moments;
    I N, C, groups, across;
    INLINE I count() const { return across ? groups : N * groups; }
    INLINE I size() const { return C / groups * (across ? N : 1); }
    INLINE I plane(I set, I member) const {
        return member / (C / groups) * C + set * (C / groups) + member % (C / groups);
    }
    DEVICE void merge(I set, double& mean, double& variance) const {
        mean = variance = 0;
        for (I m = 0; m < size(); m++) mean += moments[plane(set, m)];
        mean /= size();
        for (I m = 0; m < size(); m++) {
            const double gap = moments[plane(set, m)] - mean;
            variance += moments[N * C + plane(set, m)] + gap * gap;
        }
        variance /= size();
    }
};
"""

FORWARD = (
    _SETS
    + r"""
// A thread owns a set. `figures` gets each plane's set's mean, and then its inverse deviation.
template <class W, class B> struct Coefficients {
    Sets sets;
    const W* weight;
    const B* bias;
    double eps;
    T *scale, *shift, *centre;
    double* figures;
    DEVICE void operator()(I set) const {
        double mean, variance;
        sets.merge(set, mean, variance);
        const double inverse = 1 / std::sqrt(variance + eps), rest = mean - double(T(mean));
        for (I m = 0; m < sets.size(); m++) {
            const I i = sets.plane(set, m), c = i % sets.C;
            const double factor = weight[c] * inverse;
            scale[i] = factor, shift[i] = bias[c] - rest * factor, centre[i] = mean;
            figures[i] = mean, figures[sets.N * sets.C + i] = inverse;
        }
    }
};

template <class W, class B>
void forward(const double* moments, I N, I C, I groups, I across, const W* weight, const B* bias,
             T eps, T* scale, T* shift, T* centre, double* figures) {
    const Sets sets = {moments, N, C, groups, across};
    each_index(sets.count(),
               Coefficients<W, B>{sets, weight, bias, eps, scale, shift, centre, figures});
}
"""
)

BACKWARD = (
    _SETS
    + r"""
// Thread i owns set i and channel i, where those exist.
template <class W> struct Gradients {
    Sets sets;
    const W* weight;
    const double* figures;
    const T *dscale, *dshift;
    double* dmoments;
    T *dweight, *dbias;
    DEVICE double inverse(I i) const { return figures[sets.N * sets.C + i]; }
    DEVICE double of_factor(I i) const {
        return dscale[i] - (figures[i] - double(T(figures[i]))) * dshift[i];
    }
    DEVICE void of_set(I set) const {
        double dmean = 0, dvariance = 0;
        for (I m = 0; m < sets.size(); m++) {
            const I i = sets.plane(set, m);
            const double part = weight[i % sets.C] * inverse(i) / sets.size();
            dmean -= dshift[i] * part;
            dvariance -= of_factor(i) * part * inverse(i) * inverse(i) / 2;
        }
        for (I m = 0; m < sets.size(); m++) {
            const I i = sets.plane(set, m);
            dmoments[i] = dmean + 2 * dvariance * (sets.moments[i] - figures[i]);
            dmoments[sets.N * sets.C + i] = dvariance;
        }
    }
    DEVICE void operator()(I own) const {
        if (own < sets.count()) of_set(own);
        if (own >= sets.C) return;
        double a = 0, b = 0;
        for (I i = own; i < sets.N * sets.C; i += sets.C)
            a += of_factor(i) * inverse(i), b += dshift[i];
        dweight[own] = a, dbias[own] = b;
    }
};

template <class W>
void backward(const double* moments, I N, I C, I groups, I across, const W* weight,
              const double* figures, const T* dscale, const T* dshift, double* dmoments, T* dweight,
              T* dbias) {
    const Sets sets = {moments, N, C, groups, across};
    each_index(most(sets.count(), C),
               Gradients<W>{sets, weight, figures, dscale, dshift, dmoments, dweight, dbias});
}
"""
)

FOLLOW = (
    _SETS
    + r"""
struct Follow {
    Sets sets;
    const T *old_mean, *old_variance;
    double momentum;
    T *new_mean, *new_variance;
    DEVICE void operator()(I c) const {
        double mean, variance;
        sets.merge(c, mean, variance);
        new_mean[c] = old_mean[c] + (mean - old_mean[c]) * momentum;
        new_variance[c] = old_variance[c] + (variance - old_variance[c]) * momentum;
    }
};

void follow(const double* moments, I N, I C, const T* mean, const T* variance, T momentum,
            T* new_mean, T* new_variance) {
    each_index(C, Follow{{moments, N, C, C, 1}, mean, variance, momentum, new_mean, new_variance});
}
"""
)


def forward(
    moments: jt.Var, grouping: Grouping, weight: jt.Var, bias: jt.Var, eps: float, dtype: str
) -> list[jt.Var]:
    """Return the (N, C) scale, shift and centre, and the statistics saved for `backward`."""
    _, *planes = moments.shape
    results = [*(jt.empty(planes, dtype) for _ in range(3)), jt.empty(moments.shape, "float64")]
    given = moments, *planes, *grouping, weight, bias, float(eps)
    launch_anywhere(FORWARD, "forward", dtype, *given, *map(Written, results))
    return results


def backward(
    moments: jt.Var, grouping: Grouping, weight: jt.Var, saved: jt.Var, grads: Sequence[jt.Var]
) -> list[jt.Var]:
    """Return the gradients of the moments, weight and bias, given those of the scale and shift."""
    (_, *planes), dtype = moments.shape, str(grads[0].dtype)
    results = [jt.empty(moments.shape, "float64"), *(jt.empty(planes[1:], dtype) for _ in range(2))]
    given = moments, *planes, *grouping, weight, saved, *grads
    launch_anywhere(BACKWARD, "backward", dtype, *given, *map(Written, results))
    return results


def follow(moments: jt.Var, mean: jt.Var, variance: jt.Var, momentum: float) -> list[jt.Var]:
    """Return BatchNorm's updated running mean and variance, which must share a dtype."""
    (_, *planes), dtype = moments.shape, str(mean.dtype)
    results = [jt.empty(mean.shape, dtype) for _ in range(2)]
    given = moments, *planes, mean, variance, float(momentum)
    launch_anywhere(FOLLOW, "follow", dtype, *given, *map(Written, results))
    return results
