"""Depthwise convolution with the channels last in CUDA, for images and volumes: all three passes.

A thread owns a few channels of a *patch* of results, in registers, and a warp's lanes are
neighbouring channels. Each value is loaded once for all the results that it reaches, and no map
passes through shared memory. The filter's rows and columns are compiled in, and its slices are a
loop. With `KH` 0 so are its rows, for filters that registers cannot hold.
"""

from .depthwise_general import LOOSE_AXIS
from .filter_axis import AXIS
from .sums import SUMS

_PATCHES = r"""
// The patches along one axis. Under a dilation, a patch's positions lie that far apart.
template <int OUTS> struct PatchAxis {
    Divider count, apart;
    I overhang;
    PatchAxis(I length, I dilation, I overhang)
        : count(ceil_div(length + overhang, OUTS * dilation) * dilation), apart(dilation),
          overhang(overhang) {}
    // Where the next digit of a patch's number puts its first position.
    DEVICE I take(I& number) const {
        I own = count.take(number);
        const I phase = apart.take(own);
        return own * OUTS * apart.by + phase - overhang;
    }
};

template <int KH, int KW, int SY, int SX, bool BACK, bool CLAMPS> struct Patches {
    static constexpr int BAND = KH ? KH : 1, TAPS = BAND * KW;
    static constexpr int TH = KH > 1 ? 4 : KH ? SY : 1, TW = KH > 1 ? 4 : 16 / SY / SX;
    static constexpr int N = (TAPS <= 9 && KH ? 16 : 8) / sizeof(T);  // channels of a thread
    typedef Axis<BAND, KH ? SY : 1, TH, BACK> Y;
    typedef Axis<KW, SX, TW, BACK> X;
    // The rows whose loads are in flight together. Without a branch after that many, the compiler
    // starts all loads at once, and runs out of registers.
    static constexpr int FLYING = 1 + (TAPS > 25 ? 96 : 192) / (X::SPAN * N * sizeof(T));

    Map source;
    LooseAxis deep, down;
    PatchAxis<TH> rows;
    PatchAxis<TW> columns;
    Divider slices;
    I left, count;
    T ceiling;

    // `results` is the map that the patches cover.
    Patches(const Map& source, const Map& results, Window k, T ceiling)
        : source(source), deep(LooseAxis::deep(k, source)), down(LooseAxis::down(k, source)),
          rows(results.H, KH ? k.dy : 1, Y::overhang(k.top)),
          columns(results.W, k.dx, X::overhang(k.left)), slices(results.D), left(k.left),
          count(results.N * results.D * rows.count.by * columns.count.by), ceiling(ceiling) {}

    // The filter's slices, or with KH 0 all its rows.
    INLINE I bands() const { return KH ? deep.taps : deep.taps * down.taps; }

    DEVICE At patch(I number, I c) const {
        const I x = columns.take(number), y = rows.take(number), z = slices.take(number);
        return {number, c, z, y, x, most(least(source.C - c, N), 0)};
    }

    // Calls `visit(r, j, place)` for each position of a patch that a map has.
    template <class Visit> DEVICE void each_result(const Map& map, At p, Visit visit) const {
        const I corner = place_of(map, p), below = rows.apart.by * map.row;
        const I beside = columns.apart.by * map.column;
        UNROLL for (int r = 0; r < TH; r++) UNROLL for (int j = 0; j < TW; j++)
            if (map.holds(p.y + r * rows.apart.by, p.x + j * columns.apart.by))
                visit(r, j, corner + r * below + j * beside);
    }

    // Calls `meet(values, r, j, tap)` for each result of a patch and each tap of one band.
    template <class Meet> DEVICE void sweep(At p, int band, Meet meet) const {
        const int kz = KH ? band : band / int(down.taps);
        const I z = deep.meets<BACK>(p.z, kz);
        const I y = KH ? Y::source(p.y, down.pad) - Y::HALO * (rows.apart.by - 1)
                       : down.meets<BACK>(p.y, band - kz * int(down.taps));
        const I x = X::source(p.x, left) - X::HALO * (columns.apart.by - 1);
        if (z < 0 || (!KH && y < 0)) return;
        uint64_t inside = 0;
        UNROLL for (int e = 0; e < X::SPAN; e++)
            inside |= uint64_t(within(x + e * columns.apart.by, source.W)) << e;
        const I corner = source.at(p.n, p.c, z, y, x), below = rows.apart.by * source.row;
        const I beside = columns.apart.by * source.column;
        UNROLL for (int i = 0; i < Y::SPAN; i++) {
            if (i && i % FLYING == 0 && y + i * rows.apart.by >= source.H) return;
            const uint64_t real = within(y + i * rows.apart.by, source.H) ? inside : 0;
            UNROLL for (int e = 0; e < X::SPAN; e++) {
                T values[N] = {};
                const S* at = source.data + corner + i * below + e * beside;
                if (real >> e & 1) load_packs<N>(at, values);
                if (CLAMPS) UNROLL for (int v = 0; v < N; v++)
                    values[v] = ceiling < values[v] ? ceiling : values[v];
                UNROLL for (int r = 0; r < TH; r++) UNROLL for (int j = 0; j < TW; j++) {
                    const int ky = Y::tap(r, i), kx = X::tap(j, e);
                    if (ky >= 0 && ky < BAND && kx >= 0 && kx < KW)
                        meet(values, r, j, ky * KW + kx);
                }
            }
        }
    }
};
"""

_CONVOLVE = r"""
template <int KH, int KW, int SY, int SX, bool BACK, bool CLAMPS> struct Correlate {
    typedef Patches<KH, KW, SY, SX, BACK, CLAMPS> P;
    static constexpr int THREADS = 128, RESIDENT = 2, N = P::N;
    P patches;
    Table<T> w;  // a row for each tap, with the channels' padding
    Destination<S> to;
    Divider runs;

    DEVICE void run(I block) const {
        I number = block * THREADS + threadIdx.x;
        const I c = runs.take(number) * N;
        if (number >= patches.count) return;
        const At p = patches.patch(number, c);
        T sums[P::TH][P::TW][N];
        UNROLL for (int v = 0; v < N; v++) {
            const T bias = to.has_bias && v < p.count ? to.bias[c + v] : 0;
            UNROLL for (int i = 0; i < P::TH * P::TW; i++) sums[i / P::TW][i % P::TW][v] = bias;
        }
        ROLLED for (int band = 0; band < patches.bands(); band++) {
            T weights[P::TAPS][N];
            UNROLL for (int t = 0; t < P::TAPS; t++)
                load_packs<N>(&w.of(band * P::TAPS + t, c), weights[t]);
            patches.sweep(p, band, [&](const T* values, int r, int j, int tap) {
                UNROLL for (int v = 0; v < N; v++) sums[r][j][v] += values[v] * weights[tap][v];
            });
        }
        // The epilogue loads all before it stores anything, so that the loads overlap.
        if (to.has_add) patches.each_result(to.add, p, [&](int r, int j, I at) {
            T other[N];
            load_packs<N>(to.add.data + at, other);
            UNROLL for (int v = 0; v < N; v++) sums[r][j][v] += other[v];
        });
        patches.each_result(to.has_gate ? to.gate : to.out, p, [&](int r, int j, I at) {
            T other[N] = {};
            if (to.has_gate) load_packs<N>(to.gate.data + at, other);
            UNROLL for (int v = 0; v < N; v++)
                sums[r][j][v] = v < p.count ? finished(to, sums[r][j][v], other[v]) : 0;
        });
        patches.each_result(to.out, p, [&](int r, int j, I at) {
            store_packs<N>(to.out.data + at, sums[r][j]);
        });
    }
};

template <int KH, int KW, int SY, int SX, bool CLAMPS, bool BACK>
void depthwise_patches(Map source, Table<T> w, Window k, T ceiling, Destination<S> to) {
    typedef Correlate<KH, KW, SY, SX, BACK, CLAMPS> Kernel;
    const typename Kernel::P patches(source, to.out, k, ceiling);
    const I runs = round_up(source.C, 8) / Kernel::N;
    launch(Kernel{patches, w, to, runs}, ceil_div(patches.count * runs, Kernel::THREADS));
}
"""

_FILTER_GRAD = r"""
// A block owns one band of the filter, `across` runs of channels and a share of the patches. Each
// run has `rows` threads. Neighbouring blocks read the same patches, and find them in the cache.
template <int KH, int KW, int SY, int SX, bool CLAMPS> struct PatchSums {
    typedef Patches<KH, KW, SY, SX, false, CLAMPS> P;
    static constexpr int THREADS = 128, RESIDENT = 2, N = P::N, SUMS = P::TAPS + 1, CHUNK = 8;
    P patches;
    Map dy;
    Divider bands, groups, across;
    I runs, rows, each;
    T* partial;

    DEVICE void run(I block) const {
        const int band = bands.take(block), t = threadIdx.x, row = across.quotient(t);
        const I first_run = groups.take(block) * across.by, share = block;
        const I own = first_run + t - row * across.by;
        const bool works = row < rows && own < runs;
        const I end = works ? least(patches.count, (share + 1) * rows * each) : 0;
        T sums[SUMS][N] = {};  // the bias's are last
        ROLLED for (I number = share * rows * each + row; number < end; number += rows) {
            const At p = patches.patch(number, own * N);
            T grads[P::TH][P::TW][N] = {};
            patches.each_result(dy, p, [&](int r, int j, I at) {
                load_packs<N>(dy.data + at, grads[r][j]);
                UNROLL for (int v = 0; v < N; v++) sums[P::TAPS][v] += grads[r][j][v];
            });
            patches.sweep(p, band, [&](const T* values, int r, int j, int tap) {
                UNROLL for (int v = 0; v < N; v++) sums[tap][v] += values[v] * grads[r][j][v];
            });
        }
        const I taps = bands.by * P::TAPS;
        UNROLL for (int first = 0; first < SUMS; first += CHUNK) {
            if (first) __syncthreads();  // the last chunk has been added
            UNROLL for (int i = 0; i < CHUNK * N; i++)
                if (first + i / N < SUMS) shared<T>()[i * THREADS + t] = sums[first + i / N][i % N];
            __syncthreads();  // all threads' sums of this chunk are in place
            ROLLED for (int i = t; i < least(SUMS - first, CHUNK) * N * across.by; i += THREADS) {
                const int slot = across.quotient(i), run = i - slot * int(across.by);
                const I tap = first + slot / N, c = (first_run + run) * N + slot % N;
                if (c >= dy.C || (tap == P::TAPS && band)) continue;
                T total = 0;
                for (int r = 0; r < rows; r++)
                    total += shared<T>()[slot * THREADS + r * across.by + run];
                const I column = tap < P::TAPS ? band * P::TAPS + tap : taps;
                partial[(share * dy.C + c) * (taps + 1) + column] = total;
            }
        }
    }
};

template <int KH, int KW, int SY, int SX, bool CLAMPS>
void depthwise_patches_filter_grad(Map x, Map dy, Window k, T ceiling, I add, double* dw,
                                   double* db) {
    typedef PatchSums<KH, KW, SY, SX, CLAMPS> Kernel;
    // A patch may run past dy, and its zeros must not meet what no window holds.
    x.H = most(least(x.H, (dy.H - 1) * k.sy + (k.kh - 1) * k.dy + 1 - k.top), 0);
    x.W = most(least(x.W, (dy.W - 1) * k.sx + (k.kw - 1) * k.dx + 1 - k.left), 0);
    const typename Kernel::P patches(x, dy, k, ceiling);
    const I runs = ceil_div(dy.C, Kernel::N), groups = ceil_div(runs, WARP);
    const I across = ceil_div(runs, groups), rows = Kernel::THREADS / across;
    const I others = patches.bands() * groups, taps = k.kd * k.kh * k.kw;
    // At most 32 patches for a thread, so that no sum in working precision grows long.
    const I each = most(least(32, patches.count * others / rows / BLOCKS_WANTED), 1);
    const I shares = ceil_div(patches.count, rows * each);
    const Scratch<T> partial(shares * dy.C * (taps + 1));
    launch(Kernel{patches, dy, patches.bands(), groups, across, runs, rows, each, partial.data},
           shares * others, Kernel::CHUNK * Kernel::N * Kernel::THREADS * sizeof(T));
    add_shares(partial.data, shares, dy.C, taps, add, dw, db);
}
"""

CONVOLVE = AXIS + LOOSE_AXIS + _PATCHES + _CONVOLVE
FILTER_GRAD = AXIS + LOOSE_AXIS + SUMS + _PATCHES + _FILTER_GRAD
