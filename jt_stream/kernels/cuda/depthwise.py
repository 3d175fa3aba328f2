"""Depthwise convolution of planar images in CUDA: forward and input gradient. Both are gathers."""

from .filter_axis import AXIS
from .staging import STAGING

_TILES = r"""
// A group of threads stages the source of one tile of one plane, and each thread owns RY x RX
// results in registers. Every staged row is read once, and feeds all the results that it reaches.
// Going BACK there is no channel multiplier: a loop over it would double the registers in use.
template <int KH, int KW, int SY, int SX, bool BACK> struct Correlate {
    static constexpr int THREADS = 256, RY = KH > 1 ? 4 : SY, RX = KH > 1 ? 4 : 8;
    static constexpr int RESIDENT = (KH * KW <= 25 ? 12 : 8) / sizeof(T);
    static constexpr int FILTER_PITCH = (KW + 3) & ~3, FILTER = KH * FILTER_PITCH;
    typedef Axis<KH, SY, RY, BACK> Y;
    typedef Axis<KW, SX, RX, BACK> X;
    static constexpr int ROWS_UNROLLED = KH * KW <= 49 ? Y::SPAN : 1;

    Map source;
    const T* w;
    I top, left;
    Epilogue epilogue;
    Tiling<RY, RX> tiling;
    Rect staged, results;
    Divider channels, multiplier;
    int area;  // of a group's shared memory: the filter, then the staged tile or its results

    DEVICE void add_tile(Row<RX> (&sums)[RY], const T* corner, const T* filter) const {
        #pragma unroll ROWS_UNROLLED
        for (int i = 0; i < Y::SPAN; i++) {
            Row<X::SPAN, X::STEP> values(corner + i * staged.pitch);
            UNROLL for (int r = 0; r < RY; r++) {
                const int ky = Y::tap(r, i);
                if (ky < 0 || ky >= KH) continue;
                Row<KW> weights(filter + ky * FILTER_PITCH);
                UNROLL for (int e = 0; e < X::SPAN; e++)
                    UNROLL for (int j = 0; j < RX; j++) {
                        const int kx = X::tap(j, e);
                        if (kx >= 0 && kx < KW) sums[r][j] += weights[kx] * values[e];
                    }
            }
        }
    }

    DEVICE void run(I block) const {
        const auto t = tiling.thread();
        const auto corner = tiling.corner(block, t.slot);
        const int threads = tiling.shape.group();
        const bool real = corner.plane < tiling.planes;
        const I y = corner.y - Y::overhang(top), x = corner.x - X::overhang(left);
        I n = real ? corner.plane : 0;
        const I c = channels.take(n);
        I read = c;
        multiplier.take(read);
        T *filter = shared<T>() + t.slot * area, *tile = filter + FILTER;

        stage(tile, staged, source, real, n, read, Y::source(y, top), X::source(x, left), t.rank,
              threads);
        ROLLED for (int i = t.rank; i < KH * KW; i += threads)
            filter[i / KW * FILTER_PITCH + i % KW] = w[c * (KH * KW) + i];
        __syncthreads();  // the tile is whole before anyone reads it
        Row<RX> sums[RY];
        add_tile(sums, tile + t.ty * Y::STEP * staged.pitch + t.tx * X::STEP, filter);
        __syncthreads();  // and read by all before it is overwritten
        UNROLL for (int r = 0; r < RY; r++)
            sums[r].store(tile + (t.ty * RY + r) * results.pitch + t.tx * RX);
        __syncthreads();  // results leave through other threads than made them
        if (real) unstage(epilogue, tile, results, n, c, y, x, t.rank, threads);
    }

    static void start(Map source, const T* w, Window k, Epilogue epilogue) {
        const Map& out = epilogue.out;
        const auto area = [](Shape s) {
            const int staged = Rect::size_of(Y::staged(s.down), X::staged(s.across));
            return FILTER + int(most(staged, s.down * RY * s.across * RX));
        };
        // Results cost their arithmetic, and staged rows 16 elements more than they hold.
        const auto work = [](Shape s) {
            return s.group() * RY * RX * (1 + KH * KW / 16.) +
                   Y::staged(s.down) * (X::staged(s.across) + 16);
        };
        const auto tiling = best_tiling<RY, RX>(out.N * out.C, out.H + Y::overhang(k.top),
                                                out.W + X::overhang(k.left), work,
                                                [&](Shape s) { return I(area(s) * sizeof(T)); });
        const Shape s = tiling.shape;
        const Rect staged(Y::staged(s.down), X::staged(s.across));
        const Rect results(s.down * RY, s.across * RX);
        const I multiplier = out.C / source.C;
        launch(Correlate{source, w, k.top, k.left, epilogue, tiling, staged, results, out.C,
                         multiplier, area(s)},
               tiling.count, area(s) * s.planes * sizeof(T), s.threads());
    }
};

template <int KH, int KW, int SY, int SX>
void forward_tiles(Map x, const T* w, Window k, Epilogue epilogue) {
    Correlate<KH, KW, SY, SX, false>::start(x, w, k, epilogue);
}
template <int KH, int KW, int SY, int SX>
void input_grad_tiles(Map dy, const T* w, Window k, Epilogue epilogue) {
    Correlate<KH, KW, SY, SX, true>::start(dy, w, k, epilogue);
}
"""

TILES = AXIS + STAGING + _TILES
