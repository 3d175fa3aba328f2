"""Copies and conversions in C++."""

from .staging import STAGING

_COPY = r"""
INLINE void add_to(T& sum, T term) { sum += term; }
template <class E> INLINE void add_to(E&, E) {}  // half types take the general way

// For seams, which are too thin to repay staging. A thread owns whole planes. WIDTH is 0 for any.
template <bool ADD, int WIDTH> void copy_strip(const Map x, const Map out) {
    const I width = WIDTH ? WIDTH : x.W;
    #pragma omp parallel if (x.N * x.C * x.H * (width + 16) > 16384)
    {
        const AtWork at_work;
        #pragma omp for collapse(2) schedule(static) nowait
        for (I n = 0; n < x.N; n++) for (I c = 0; c < x.C; c++) {
            const S* from = x.data + x.at(n, c, 0, 0);
            S* to = out.data + out.at(n, c, 0, 0);
            for (I y = 0; y < x.H; y++) {
                if (!ADD) memcpy(to + y * out.row, from + y * x.row, width * sizeof(S));
                else {
                    #pragma omp simd
                    for (I i = 0; i < width; i++) add_to(to[y * out.row + i], from[y * x.row + i]);
                }
            }
        }
    }
}
template <bool ADD> void copy_thin(const Map& x, const Map& out) {
    if (x.W == 1) copy_strip<ADD, 1>(x, out);
    else if (x.W == 2) copy_strip<ADD, 2>(x, out);
    else copy_strip<ADD, 0>(x, out);
}

// A thread owns one block of one channel at a time.
void copy(Map x, Epilogue epilogue) {
    const Epilogue& e = epilogue;
    const bool plain = !e.has_bias && !e.has_gate && e.low == -INF && e.high == INF;
    if (plain && least(x.H, x.W) <= 8) {
        if (!e.has_add) return copy_thin<false>(x, e.out);
        if (sizeof(S) == sizeof(T) && e.add.data == e.out.data && e.add.origin == e.out.origin)
            return copy_thin<true>(x, e.out);
    }
    const Blocks b(epilogue.out.H, epilogue.out.W, 0, 1);
    #pragma omp parallel
    {
        const AtWork at_work;
        Ahead nothing;
        Scratch<T> staged(b.rows * b.columns);
        #pragma omp for collapse(4) schedule(static)
        for (I n = 0; n < x.N; n++) for (I c = 0; c < x.C; c++)
        for (I band = 0; band < b.bands; band++) for (I strip = 0; strip < b.strips; strip++) {
            const Block block(b, band, strip);
            stage(staged, b.columns, block.rows, block.full_columns, x, n, c, block.y, block.x, 1,
                  1, 0, nothing);
            epilogue.put(n, c, block.y, block.x, block.rows, block.columns, staged, b.columns);
        }
    }
}
"""

NARROW = r"""
// A thread owns a range of elements.
void narrow(const double* sums, I count, T gain, S* out) {
    #pragma omp parallel if (count > 16384)
    {
        const AtWork at_work;
        typedef double Wide __attribute__((vector_size(L * sizeof(double))));
        #pragma omp for schedule(static)
        for (I i = 0; i < count; i += L) {
            Wide wide = {};
            if (count - i >= L) {
                memcpy(&wide, sums + i, sizeof wide);
                store(out + i, __builtin_convertvector(wide, Vec) * gain);
            } else {
                memcpy(&wide, sums + i, (count - i) * sizeof(double));
                store_some(out + i, __builtin_convertvector(wide, Vec) * gain, count - i);
            }
        }
    }
}
"""

COPY = STAGING + _COPY
