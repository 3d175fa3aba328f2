"""Copies and conversions in CUDA."""

COPY = r"""
struct Shifted {
    Map x;
    I top, left;
    T fill;
    DEVICE T operator()(I n, I c, I i, I j) const {
        return x.holds(i - top, j - left) ? T(x.data[x.at(n, c, i - top, j - left)]) : fill;
    }
};

void copy(Map x, I top, I left, T fill, Epilogue epilogue) {
    each_element(epilogue, Shifted{x, top, left, fill});
}
"""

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
