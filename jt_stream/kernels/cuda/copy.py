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

void copy(Map x, I top, I left, T fill, Sink sink) {
    each_element(sink, Shifted{x, top, left, fill});
}
"""

_UNPACK = r"""
void unpack(S* flat, I offset, Sink sink) {
    const Map& o = sink.out;
    copy(Map(flat + offset, o.N, o.C, o.H, o.W, 0, 0, 0, o.C, o.H, o.W), 0, 0, 0, sink);
}
"""

NORMALISE = r"""
template <class Pixel> struct Normalised {
    View<Pixel> x;
    const double* affine;  // a scale and a shift per channel
    DEVICE T operator()(I n, I c, I i, I j) const {
        return x.data[x.at(n, c, i, j)] * affine[2 * c] + affine[2 * c + 1];
    }
};

template <class Pixel> void normalise(View<Pixel> x, const double* affine, Map out) {
    each_element(Sink{out, nullptr, out, out, -INF, INF, 0, 0, 0}, Normalised<Pixel>{x, affine});
}
"""

NARROW = r"""
struct Narrow {
    const double* sums;
    S* narrowed;
    DEVICE void operator()(I i) const { narrowed[i] = S(T(sums[i])); }
};

void narrow(const double* sums, I count, S* narrowed) { each_index(count, Narrow{sums, narrowed}); }
"""

UNPACK = COPY + _UNPACK
