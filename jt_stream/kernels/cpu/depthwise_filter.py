"""Depthwise convolution in C++: filter gradient."""

from .runs import RUNS

_FILTER_GRAD = r"""
// Each pair of loads feeds K multiply-adds, into K x CHAINS independent sums.
typedef Runs<REGISTERS == 32 ? 7 : 5> Filter;

template <int K, int ROWS, int CHAINS>
INLINE void gather_tile(Vec (&chains)[K][CHAINS], const T* x, I step, const T* dy, I dy_step) {
    Vec held[ROWS];
    UNROLL for (int i = 0; i < ROWS + K - 1; i++) {
        if (i) x = opaque(x + step);
        if (i && i < ROWS) dy = opaque(dy + dy_step);
        if (i < ROWS) held[i] = pinned(load(dy));
        const Vec v = K > 1 ? pinned(load(x)) : load(x);
        UNROLL for (int k = K - 1; k >= 0; k--)
            if (i - k >= 0 && i - k < ROWS) chains[k][(i - k) % CHAINS] += held[i - k] * v;
    }
}

// sums[tap] += dy * x over a block, lane by lane, for the runs of length K.
template <int K>
NOINLINE void gather_runs(Vec* sums, const T* staged, const T* dy, const Filter& filter,
                          const Stencil& stencil, const Block& block, Ahead& ahead) {
    constexpr int CHAINS = K > 3 ? 2 : K == 3 ? 3 : 4;
    const I step = stencil.step(), dy_step = stencil.result_step();
    const bool one_row = stencil.blocks.one_row;
    const I length = one_row ? block.full_columns / L : block.full_rows,
            width = one_row ? L : block.columns;
    for (const Run& run : filter.of_length[K]) {
        Vec chains[K][CHAINS] = {};
        for (I at = 0, rows; at < length; at += rows) {
            rows = length - at == 16 ? 8 : least(length - at, 12);
            const T *x = staged + run.at + at * step, *upstream = dy + at * dy_step;
#define TILES_OF(ROWS) for (I j = 0; j < width; j += L) \
            ahead.step(ROWS * K), gather_tile<K, ROWS>(chains, x + j, step, upstream + j, dy_step)
            if (rows == 12) TILES_OF(12); else if (rows == 8) TILES_OF(8); else TILES_OF(4);
#undef TILES_OF
        }
        UNROLL for (int k = 0; k < K; k++) {
            UNROLL for (int chain = 1; chain < CHAINS; chain++) chains[k][0] += chains[k][chain];
            sums[run.tap + k * filter.tap_step] += chains[k][0];
        }
    }
}

// The same for every tap of a slice.
void gather_block(Vec* sums, const T* staged, const T* dy, const Filter& filter,
                  const Stencil& stencil, const Block& block, Ahead& ahead) {
    filter.each_length([&](auto k) {
        gather_runs<decltype(k)::value>(sums, staged, dy, filter, stencil, block, ahead);
    });
}

Vec block_sum(const T* dy, const Stencil& stencil, const Block& block) {
    const Blocks& b = stencil.blocks;
    const I step = stencil.result_step();
    Vec bias[QUAD] = {};
    for (I y = 0; y < block.rows; y += b.quad_rows)
        for (I j = 0; j < block.columns; j += b.quad_columns) UNROLL for (int r = 0; r < QUAD; r++)
                bias[r] += load(dy + y * b.columns + j + r * step);
    return (bias[0] + bias[1]) + (bias[2] + bias[3]);
}

// A thread owns a fixed share of the blocks of one channel at a time, or of L channels. The shares
// depend on the shape alone and are added in order, in double precision, so the thread count
// cannot change a bit.
void filter_grad(Map x, Map dy, Window k, I by_channels, I add, double* dw, double* db) {
    const Taps rows = forward_taps(k.kh, k.dy, k.top), columns = forward_taps(k.kw, k.dx, k.left);
    const Stencil stencil(rows, columns, k.sy, k.sx, dy.H, dy.W, by_channels);
    const Filter filter(stencil, rows, columns, k.kw);
    const Blocks& b = stencil.blocks;
    const I multiplier = dy.C / x.C, each = k.kh * k.kw, taps = k.kd * each;
    const I count = dy.N * dy.D * b.count();
    const I together = by_channels ? L : 1, area = b.rows * b.columns;
    const I shares = least(ceil_div(256 * together, dy.C), ceil_div(count, 8));
    Scratch<double> partial(shares * (dy.C + L) * (taps + 1));
    auto totals_of = [&](I share, I o) { return partial + (share * (dy.C + L) + o) * (taps + 1); };
    #pragma omp parallel
    {
        const AtWork at_work;
        Scratch<T> staged(stencil.size + L), upstream(area + L);
        Scratch<Vec> sums(taps + 1);
        const Places from = by_channels ? Places(stencil, x) : Places();
        const Places above(by_channels ? dy.H : 0, dy.W, dy.row, area,
                           [&](I y, I j) { return y * b.columns + j * L; });
        if (by_channels)
            memset(staged, 0, stencil.size * sizeof(T)), memset(upstream, 0, area * sizeof(T));
#pragma omp for collapse(2) schedule(dynamic, batch_of(ceil_div(dy.C, together) * shares))
        for (I o = 0; o < dy.C; o += together) for (I share = 0; share < shares; share++) {
            double* totals = totals_of(share, o);
            std::fill(totals, totals + together * (taps + 1), 0.0);
            for (I t = 0; t <= taps; t++) sums[t] = Vec{};
            const I first = count * share / shares, last = count * (share + 1) / shares;
            I band = first % b.bands, strip = first / b.bands % b.strips;
            I z = first / b.count() % dy.D, n = first / b.count() / dy.D;
            for (I i = first; i < last; i++) {
                const Block block(b, band, strip);
                const Map grad = dy.at_depth(z);
                const I front = z * k.sz - k.front;
                Ahead ahead;
                if (by_channels) {
                    const I next_n = i + 1 < last ? n + 1 : 0, next_o = i + 1 < last ? o : o + L;
                    if (x.D == 1 && dy.D == 1)
                        ahead.add_planes(x, next_n, next_o), ahead.add_planes(dy, next_n, next_o);
                    ahead.spread_over(from.work() + above.work() + block.vectors() * taps);
                    above.take(upstream, grad, n, o, ahead);
                } else {
                    // After a channel's last block comes its next sample, or else the next channel.
                    const bool turns = band + 1 == b.bands && n + 1 < dy.N && dy.D == 1;
                    stencil.look_below(ahead, x.at_depth(front + (k.kd - 1) * k.dz), n + turns,
                                       o / multiplier - turns, block);
                    const I end = least(dy.D > 1 ? dy.slice : dy.plane, dy.sample) / dy.row;
                    const I below = band + 1 == b.bands ? end : block.y + block.rows;
                    ahead.add(dy, grad.at(n + turns, o - turns, below, block.x),
                              least(b.rows, dy.H), block.columns);
                    ahead.spread_over(block.vectors() * (taps + STAGING_WORK) +
                                      k.kd * stencil.staging_work(block));
                    stage(upstream, b.columns, block.full_rows, block.full_columns, grad, n, o,
                          block.y, block.x, 1, 1, 0, ahead);
                }
                for (I tap = 0; tap < k.kd; tap++) {
                    if (!within(front + tap * k.dz, x.D)) continue;
                    const Map image = x.at_depth(front + tap * k.dz);
                    if (by_channels) from.take(staged, image, n, o, ahead);
                    else stencil.load_block(staged, image, n, o / multiplier, block, ahead);
                    gather_block(sums + tap * each, staged, upstream, filter, stencil, block,
                                 ahead);
                }
                sums[taps] += block_sum(upstream, stencil, block);
                if ((i - first) % 64 == 63 || i + 1 == last)
                    for (I t = 0; t <= taps; t++) {
                        if (by_channels)
                            for (I lane = 0; lane < L; lane++)
                                totals[lane * (taps + 1) + t] += sums[t][lane];
                        else totals[t] += lane_sum(sums[t]);
                        sums[t] = Vec{};
                    }
                if (++band == b.bands) {
                    band = 0;
                    if (++strip == b.strips) strip = 0, z++;
                    if (z == dy.D) z = 0, n++;
                }
            }
        }
        #pragma omp for schedule(static)
        for (I o = 0; o < dy.C; o++)
            for (I t = 0; t <= taps; t++) {
                double& result = t < taps ? dw[o * taps + t] : db[o];
                double total = add ? result : 0;
                for (I share = 0; share < shares; share++) total += totals_of(share, o)[t];
                result = total;
            }
    }
}
"""

FILTER_GRAD = RUNS + _FILTER_GRAD
