"""BatchNorm of whole maps in C++. A thread owns a few channels of one split at a time."""

from .group_norm import ROWS
from .vectors import VECTORS

_FIGURES = r"""
// The mean as a T and what that lacks, the variance and its inverse root, and what is applied.
struct Figures { double centre, rest, variance, inverse, scale, shift; };

// Both passes round alike, so they agree on where the ReLU is open.
struct Normalised {
    const T centre, scale, shift;
    Normalised(const Figures& f) : centre(f.centre), scale(f.scale), shift(f.shift) {}
    INLINE Vec operator()(Vec v) const { return (v - centre) * scale + shift; }
};

// Samples [first, last) of channels [c, c + count). Small planes come several at a time, so that
// memory is read in runs long enough to prefetch.
constexpr I MOST = 32;
struct Task { I first, last, c, count, split; };
template <class Run> void each_task(const Map& x, I parts, Run run) {
    const I size = x.N / parts, count = most(1, least(least(1024 / x.W, MOST), x.C * parts / 8));
    #pragma omp parallel
    {
        const AtWork at_work;
        #pragma omp for collapse(2) schedule(dynamic)
        for (I split = 0; split < parts; split++) for (I c = 0; c < x.C; c += count)
            run(Task{split * size, (split + 1) * size, c, least(count, x.C - c), split});
    }
}

// totals[i] = the sums of the two terms that terms_for(i)(at, a, b) sets, over channel c + i.
template <class Terms>
INLINE void two_sums(const Task& task, I length, double (*totals)[2], Terms terms_for) {
    Vec sums[MOST][2];
    const I run = 64 * L, samples = most(run / round_up(length, L), 1);
    for (I i = 0; i < task.count; i++) totals[i][0] = totals[i][1] = 0;
    for (I first = task.first; first < task.last; first += samples)
        for (I start = 0; start < length; start += run) {
            const I stop = least(length, start + run);
            const Lanes tail = lanes_between(0, stop % L);
            memset(sums, 0, task.count * sizeof sums[0]);
            for (I n = first; n < least(first + samples, task.last); n++)
                for (I i = 0; i < task.count; i++) {
                    const auto terms = terms_for(i);
                    Vec p = sums[i][0], q = sums[i][1], a, b;
                    I x = start;
                    for (; x + L <= stop; x += L)
                        terms(in_row(n, task.c + i, x, L), a, b), p += a, q += b;
                    if (x < stop) {
                        terms(in_row(n, task.c + i, x, stop - x), a, b);
                        p += tail ? a : Vec{}, q += tail ? b : Vec{};
                    }
                    sums[i][0] = p, sums[i][1] = q;
                }
            for (I i = 0; i < task.count; i++)
                totals[i][0] += lane_sum(sums[i][0]), totals[i][1] += lane_sum(sums[i][1]);
        }
}
"""

_FORWARD = r"""
// With no splits, it normalises by the running statistics.
void forward(Map x, const T* weight, const T* bias, const T* mean, const T* variance, I splits,
             T eps, T momentum, I relu, Map y, double* table, T* new_mean, T* new_variance) {
    const I parts = most(splits, 1), count = x.N / parts * x.W;
    Figures* const figures = (Figures*)table;
    each_task(x, parts, [=](const Task task) {
        const Map in = x, out = y;
        Figures* const own = figures + task.split * x.C + task.c;
        double totals[MOST][2];
        for (I i = 0; i < task.count; i++)
            own[i] = {splits ? 0 : mean[task.c + i], 0, variance[task.c + i]};
        for (int pass = 0; splits && pass < 2; pass++) {  // the first only finds a centre
            for (I i = 0; i < task.count; i++) own[i].centre = T(own[i].rest);
            two_sums(task, x.W, totals, [&](I i) {
                return [&, centre = T(own[i].centre)](At p, Vec& a, Vec& b) {
                    a = grab_one(in, p) - centre, b = a * a;
                };
            });
            for (I i = 0; i < task.count; i++) {
                own[i].rest = totals[i][0] / count;
                own[i].variance = std::max(totals[i][1] / count - own[i].rest * own[i].rest, 0.);
            }
        }
        for (I i = 0; i < task.count; i++) {
            Figures& f = own[i];
            f.inverse = 1 / std::sqrt(f.variance + eps);
            f.scale = weight[task.c + i] * f.inverse, f.shift = bias[task.c + i] - f.rest * f.scale;
        }
        const Vec floor = splat(relu ? 0 : -INF);
        for (I n = task.first; n < task.last; n++) for (I i = 0; i < task.count; i++) {
            const Normalised normalised(own[i]);
            put_row(out, n, task.c + i, [&](At p) {
                const Vec v = normalised(grab_one(in, p));
                return floor > v ? floor : v;
            });
        }
    });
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
    const I parts = most(splits, 1), count = x.N / parts * x.W;
    std::vector<double> plains(parts * x.C), products(parts * x.C);
    each_task(x, parts, [&](const Task task) {
        const Map in = x, given = dy, out = dx;
        const I at = task.split * x.C + task.c;
        const Figures* const own = (const Figures*)table + at;
        const Vec floor = splat(relu ? 0 : NAN);  // nothing lies at or below NaN
        // The gradient before the ReLU, and x less its centre.
        auto terms_for = [&](I i) {
            return [&, normalised = Normalised(own[i])](At p, Vec& grad, Vec& centred) {
                const Vec v = grab_one(in, p), upstream = grab_one(given, p);
                grad = normalised(v) <= floor ? Vec{} : upstream, centred = v - normalised.centre;
            };
        };
        double totals[MOST][2];
        two_sums(task, x.W, totals, [&](I i) {
            return [terms = terms_for(i)](At p, Vec& a, Vec& b) { terms(p, a, b), b *= a; };
        });
        T slopes[MOST], levels[MOST];
        for (I i = 0; i < task.count; i++) {
            const Figures& f = own[i];
            const double share = splits ? -f.scale / count : 0, plain = totals[i][0];
            plains[at + i] = plain, products[at + i] = (totals[i][1] - f.rest * plain) * f.inverse;
            slopes[i] = products[at + i] * f.inverse * share;
            levels[i] = plain * share - f.rest * slopes[i];
        }
        for (I n = task.first; n < task.last; n++) for (I i = 0; i < task.count; i++) {
            const auto terms = terms_for(i);
            const T scale = own[i].scale, slope = slopes[i], level = levels[i];
            put_row(out, n, task.c + i, [&](At p) {
                Vec grad, centred;
                terms(p, grad, centred);
                return splits ? grad * scale + centred * slope + level : grad * scale;
            });
        }
    });
    for (I i = x.C; i < parts * x.C; i++)
        plains[i % x.C] += plains[i], products[i % x.C] += products[i];
    for (I c = 0; c < x.C; c++) dweight[c] = products[c], dbias[c] = plains[c];
}
"""

FORWARD = VECTORS + ROWS + _FIGURES + _FORWARD
BACKWARD = VECTORS + ROWS + _FIGURES + _BACKWARD
