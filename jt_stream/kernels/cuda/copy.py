"""CUDA that rounds float64 sums to a narrower dtype."""

NARROW = r"""
struct Narrow {
    const double* sums;
    T gain;
    S* narrowed;
    DEVICE void operator()(I i) const { narrowed[i] = S(T(sums[i]) * gain); }
};

void narrow(const double* sums, I count, T gain, S* narrowed) {
    each_index(count, Narrow{sums, gain, narrowed});
}
"""
