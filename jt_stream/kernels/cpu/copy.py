"""Copies and conversions in C++."""

from .staging import STAGING

_COPY = r"""
// A thread owns one block of one channel at a time.
void copy(Map x, I top, I left, T fill, Epilogue epilogue) {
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
            stage(staged, b.columns, block.rows, block.full_columns, x, n, c, block.y - top,
                  block.x - left, 1, 1, fill, nothing);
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
