"""BatchNorm of whole maps in C++. A thread owns one channel of one split of the batch at a time."""

from .group_norm import ROWS
from .vectors import VECTORS

_FIGURES = r"""
// The mean as a T and what that lacks, the variance and its inverse root, and what is applied.
struct Figures { double centre, rest, variance, inverse, scale, shift; };

// Both passes round alike, so they agree on where the ReLU is open.
struct Normalised {
    const Map& x;
    const T centre, scale, shift;
    Normalised(const Map& x, const Figures& f)
        : x(x), centre(f.centre), scale(f.scale), shift(f.shift) {}
    INLINE Vec operator()(At p) const { return (grab(x, p) - centre) * scale + shift; }
};
"""

_FORWARD = r"""
// With no splits, it normalises by the running statistics.
void forward(Map x, const T* weight, const T* bias, const T* mean, const T* variance, I splits,
             T eps, T momentum, I relu, Map y, double* table, T* new_mean, T* new_variance) {
    const I parts = most(splits, 1), size = x.N / parts;
    Figures* const figures = (Figures*)table;
    #pragma omp parallel
    {
        const AtWork at_work;
        #pragma omp for schedule(static)
        for (I i = 0; i < parts * x.C; i++) {
            const I first = i / x.C * size, c = i % x.C;
            Figures f = {mean[c], 0, variance[c]};
            if (splits) {
                double total = 0, squares = 0;
                for (I n = first; n < first + size; n++)
                    total += row_sum(n, c, x.W, [&](At p) { return grab(x, p); });
                const T centre = total / (size * x.W);
                for (I n = first; n < first + size; n++) {
                    f.rest += row_sum(n, c, x.W, [&](At p) { return grab(x, p) - centre; });
                    squares += row_sum(n, c, x.W, [&](At p) {
                        const Vec v = grab(x, p) - centre;
                        return v * v;
                    });
                }
                f.centre = centre, f.rest /= size * x.W;
                f.variance = std::max(squares / (size * x.W) - f.rest * f.rest, 0.);
            }
            f.inverse = 1 / std::sqrt(f.variance + eps);
            f.scale = weight[c] * f.inverse, f.shift = bias[c] - f.rest * f.scale;
            const Normalised normalised(x, figures[i] = f);
            const Vec floor = splat(relu ? 0 : -INF);
            for (I n = first; n < first + size; n++)
                put_row(y, n, c, [&](At p) {
                    const Vec v = normalised(p);
                    return floor > v ? floor : v;
                });
        }
    }
    for (I c = 0; c < x.C; c++) {
        double seen[2] = {};
        for (const Figures* f = figures + c; f < figures + parts * x.C; f += x.C)
            seen[0] += f->centre + f->rest, seen[1] += f->variance;
        new_mean[c] = mean[c] + (seen[0] / parts - mean[c]) * momentum;
        new_variance[c] = variance[c] + (seen[1] / parts - variance[c]) * momentum;
    }
}
"""

_BACKWARD = r"""
void backward(Map x, Map dy, const double* table, I splits, I relu, Map dx, T* dweight, T* dbias) {
    const I parts = most(splits, 1), size = x.N / parts;
    std::vector<double> plains(parts * x.C), products(parts * x.C);
    #pragma omp parallel
    {
        const AtWork at_work;
        #pragma omp for schedule(static)
        for (I i = 0; i < parts * x.C; i++) {
            const I first = i / x.C * size, c = i % x.C;
            const Figures f = ((const Figures*)table)[i];
            const Normalised normalised(x, f);
            const Vec floor = splat(relu ? 0 : -INF);
            const T centre = f.centre, scale = f.scale;
            auto grad = [&](At p) { return normalised(p) <= floor ? Vec{} : grab(dy, p); };
            double plain = 0, product = 0;
            for (I n = first; n < first + size; n++) {
                plain += row_sum(n, c, x.W, grad);
                product +=
                    row_sum(n, c, x.W, [&](At p) { return grad(p) * (grab(x, p) - centre); });
            }
            plains[i] = plain, products[i] = product = (product - f.rest * plain) * f.inverse;
            const double share = splits ? -f.scale / (size * x.W) : 0;
            const T slope = product * f.inverse * share, level = plain * share - f.rest * slope;
            for (I n = first; n < first + size; n++)
                put_row(dx, n, c, [&](At p) {
                    return grad(p) * scale + (grab(x, p) - centre) * slope + level;
                });
        }
    }
    for (I i = x.C; i < parts * x.C; i++)
        plains[i % x.C] += plains[i], products[i % x.C] += products[i];
    for (I c = 0; c < x.C; c++) dweight[c] = products[c], dbias[c] = plains[c];
}
"""

FORWARD = VECTORS + ROWS + _FIGURES + _FORWARD
BACKWARD = VECTORS + ROWS + _FIGURES + _BACKWARD
