"""Depthwise convolution of planar images in CUDA: filter gradient.

Space is cut into *shares*, so that one tile at batch 1 fills the GPU. Each block reduces its
share with warp shuffles, and a second kernel adds the shares. There are no atomics.
"""

from .filter_axis import AXIS
from .staging import STAGING
from .sums import SUMS

_BLOCK_SUMS = r"""
// Hands the block's total of each of a thread's N values to `put`, on one thread each.
template <int N, class Put> DEVICE void block_sums(T (&values)[N], Put put) {
    T* totals = shared<T>();
    UNROLL for (int i = 0; i < N; i++) {
        const T total = warp_sum(values[i]);
        if (threadIdx.x % WARP == 0) totals[threadIdx.x / WARP * N + i] = total;
    }
    __syncthreads();  // every warp's totals are in place
    for (int i = threadIdx.x; i < N; i += blockDim.x) {
        T total = 0;
        for (int warp = 0; warp < int(blockDim.x / WARP); warp++) total += totals[warp * N + i];
        put(i, total);
    }
}
"""

_TILES = r"""
// A block owns a share of the tiles of one channel, and a band of as many filter rows as fit in
// registers. A thread owns RY x RX elements of the output gradient in each tile.
template <int KH, int KW, int SY, int SX> struct FilterGrad {
    static constexpr int THREADS = 256, RY = KH > 1 ? 4 : 1, RX = KH > 1 ? 4 : 8;
    static constexpr int ROOM = (KW > 15 ? 256 : 200) / sizeof(T) / KW;
    static constexpr int BANDS = (KH + ROOM - 1) / ROOM;
    static constexpr int BAND = (KH + BANDS - 1) / BANDS, SUMS = BAND * KW + 1;
    static constexpr int RESIDENT = KW > 15 ? 1 : (SUMS <= 12 ? 12 : 8) / sizeof(T);
    typedef Axis<BAND, SY, RY, false> Y;
    typedef Axis<KW, SX, RX, false> X;

    Map x, dy;
    I top, left;
    Tiling<RY, RX> tiling;
    Rect staged, upstream;
    Divider multiplier, shares;
    I tiles_per_share;
    T* partial;

    DEVICE void add_tile(T (&sums)[SUMS], const T* corner, const T* own) const {
        Row<RX> grads[RY];
        UNROLL for (int r = 0; r < RY; r++) {
            grads[r] = Row<RX>(own + r * upstream.pitch);
            UNROLL for (int j = 0; j < RX; j++) sums[SUMS - 1] += grads[r][j];
        }
        UNROLL for (int i = 0; i < Y::SPAN; i++) {
            Row<X::SPAN, X::STEP> values(corner + i * staged.pitch);
            UNROLL for (int r = 0; r < RY; r++) {
                const int ky = Y::tap(r, i);
                if (ky < 0 || ky >= BAND) continue;
                UNROLL for (int j = 0; j < RX; j++)
                    UNROLL for (int kx = 0; kx < KW; kx++)
                        sums[ky * KW + kx] += grads[r][j] * values[j * SX + kx];
            }
        }
    }

    DEVICE void run(I block) const {
        const auto t = tiling.thread();
        const int threads = tiling.shape.group(), first_row = block % BANDS * BAND;
        I o = block / BANDS;
        const I share = shares.take(o);
        I c = o;
        multiplier.take(c);
        T* tile = shared<T>() + t.slot * (staged.size() + upstream.size());
        T* grads = tile + staged.size();

        T sums[SUMS] = {};
        const I end = least(tiling.count, (share + 1) * tiles_per_share);
        for (I i = share * tiles_per_share; i < end; i++) {
            const auto at = tiling.corner(i, t.slot);
            const bool real = at.plane < tiling.planes;
            stage(tile, staged, x, real, at.plane, c, Y::source(at.y, top) + first_row,
                  X::source(at.x, left), t.rank, threads);
            stage(grads, upstream, dy, real, at.plane, o, at.y, at.x, t.rank, threads);
            __syncthreads();  // both tiles are whole before anyone reads them
            add_tile(sums, tile + t.ty * Y::STEP * staged.pitch + t.tx * X::STEP,
                     grads + t.ty * RY * upstream.pitch + t.tx * RX);
            __syncthreads();  // and read by all before they are overwritten
        }
        T* row = partial + (share * dy.C + o) * (KH * KW + 1);
        block_sums(sums, [&](int i, T total) {
            const int tap = first_row * KW + i;
            if (i < SUMS - 1 && tap < KH * KW) row[tap] = total;
            if (i == SUMS - 1 && first_row == 0) row[KH * KW] = total;
        });
    }
};

template <int KH, int KW, int SY, int SX>
void filter_grad_tiles(Map x, Map dy, Window k, I add, double* dw, double* db) {
    typedef FilterGrad<KH, KW, SY, SX> F;
    const auto area = [](Shape s) {
        const int staged = Rect::size_of(F::Y::staged(s.down), F::X::staged(s.across));
        return I(staged + s.group() * F::RY * F::RX);
    };
    // Elements of dy cost their arithmetic, and staged rows 16 elements more than they hold.
    const auto work = [&](Shape s) {
        return area(s) + s.group() * F::RY * F::RX * F::SUMS / 16. +
               (F::Y::staged(s.down) + s.down * F::RY) * 16;
    };
    const auto tiling = best_tiling<F::RY, F::RX>(dy.N, dy.H, dy.W, work,
                                                  [&](Shape s) { return area(s) * I(sizeof(T)); });
    const Shape s = tiling.shape;
    const Rect staged(F::Y::staged(s.down), F::X::staged(s.across));
    const Rect upstream(s.down * F::RY, s.across * F::RX);
    // At most 64 tiles, so that no sum in working precision grows long.
    const I each = least(64, ceil_div(tiling.count, ceil_div(BLOCKS_WANTED, dy.C * F::BANDS)));
    const I shares = ceil_div(tiling.count, each);
    const I bytes = most(area(s) * s.planes, s.threads() / WARP * F::SUMS) * sizeof(T);
    const Scratch<T> partial(shares * dy.C * (KH * KW + 1));
    launch(
        F{x, dy, k.top, k.left, tiling, staged, upstream, dy.C / x.C, shares, each, partial.data},
        dy.C * shares * F::BANDS, bytes, s.threads());
    add_shares(partial.data, shares, dy.C, KH * KW, add, dw, db);
}
"""

TILES = AXIS + STAGING + SUMS + _BLOCK_SUMS + _TILES
