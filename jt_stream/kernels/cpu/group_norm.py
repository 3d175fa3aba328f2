"""GroupNorm of whole maps in C++. A thread owns one group of one sample at a time."""

from .vectors import VECTORS

ROWS = r"""
// Maps come with each plane as one row.
INLINE At in_row(I n, I c, I x, I count) { return {n, c, 0, 0, x, count}; }

template <class Term> INLINE double row_sum(I n, I c, I length, Term term) {
    double total = 0;
    for (I start = 0; start < length; start += 64 * L) {
        Vec a = {}, b = {};
        const I stop = least(length, start + 64 * L);
        I x = start;
        for (; x + 2 * L <= stop; x += 2 * L)
            a += term(in_row(n, c, x, L)), b += term(in_row(n, c, x + L, L));
        for (; x < stop; x += L)
            a += lanes_between(0, stop - x) ? term(in_row(n, c, x, least(L, stop - x))) : Vec{};
        total += lane_sum(a + b);
    }
    return total;
}
template <class Value> INLINE void put_row(const Map& map, I n, I c, Value value) {
    S* row = map.data + map.at(n, c, 0, 0);
    I x = 0;
    for (; x + L <= map.W; x += L) store(row + x, value(in_row(n, c, x, L)));
    if (x < map.W) store_some(row + x, value(in_row(n, c, x, map.W - x)), map.W - x);
}
"""

_FORWARD = r"""
// Each group's figures are its mean as a T, what that lacks, and its inverse deviation.
void forward(Map x, const T* weight, const T* bias, I groups, T eps, Map y, double* figures) {
    const I size = x.C / groups;
    #pragma omp parallel
    {
        const AtWork at_work;
        #pragma omp for schedule(static)
        for (I i = 0; i < x.N * groups; i++) {
            const I n = i / groups, first = i % groups * size;
            auto mean_of = [&](auto term) {
                double total = 0;
                for (I c = first; c < first + size; c++) total += row_sum(n, c, x.W, term);
                return total / (size * x.W);
            };
            const T corner = element(x, x.at(n, first, 0, 0));
            const double mean = corner + mean_of([&](At p) { return grab_one(x, p) - corner; });
            const T centre = mean;
            const double rest = mean - centre, squares = mean_of([&](At p) {
                const Vec v = grab_one(x, p) - centre;
                return v * v;
            });
            const double inverse = 1 / std::sqrt(std::max(squares - rest * rest, 0.) + eps);
            figures[3 * i] = centre, figures[3 * i + 1] = rest, figures[3 * i + 2] = inverse;
            for (I c = first; c < first + size; c++) {
                const T scale = weight[c] * inverse, shift = bias[c] - rest * scale;
                put_row(y, n, c, [&](At p) { return (grab_one(x, p) - centre) * scale + shift; });
            }
        }
    }
}
"""

_BACKWARD = r"""
// dweight and dbias have a row for each sample.
void backward(Map x, Map dy, const T* weight, const double* figures, I groups, Map dx, T* dweight,
              T* dbias) {
    const I size = x.C / groups;
    #pragma omp parallel
    {
        const AtWork at_work;
        #pragma omp for schedule(static)
        for (I i = 0; i < x.N * groups; i++) {
            const I n = i / groups, first = i % groups * size;
            const T centre = figures[3 * i];
            const double rest = figures[3 * i + 1], inverse = figures[3 * i + 2];
            double total = 0, overlap = 0;
            for (I c = first; c < first + size; c++) {
                const double plain = row_sum(n, c, x.W, [&](At p) { return grab_one(dy, p); });
                const double product = row_sum(n, c, x.W, [&](At p) {
                    return grab_one(dy, p) * (grab_one(x, p) - centre);
                });
                const double scaled = (product - rest * plain) * inverse;
                dweight[n * x.C + c] = scaled, dbias[n * x.C + c] = plain;
                total += weight[c] * plain, overlap += weight[c] * scaled;
            }
            const double share = -inverse / (size * x.W);
            const T slope = overlap * inverse * share, level = total * share - rest * slope;
            for (I c = first; c < first + size; c++) {
                const T scale = weight[c] * inverse;
                put_row(dx, n, c, [&](At p) {
                    return grab_one(dy, p) * scale + (grab_one(x, p) - centre) * slope + level;
                });
            }
        }
    }
}
"""

FORWARD = VECTORS + ROWS + _FORWARD
BACKWARD = VECTORS + ROWS + _BACKWARD
