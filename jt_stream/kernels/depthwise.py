"""Depthwise convolution: forward, input gradient and filter gradient.

The same kernels serve every size, stride and dilation. The filter is cut into *runs* of vertically
adjacent taps. A run slides down a column of output vectors held in registers, so each vector loaded
feeds several multiply-adds. Filters are `(C * multiplier, 1, KH, KW)`.
"""

from __future__ import annotations

import jittor as jt

from .launch import Written, launch
from .operands import Sink, View, Window
from .staging import STAGING, TRANSPOSING, by_channels

RUNS = r"""
// Taps tap, tap + tap_step, ... read the staged block at `at`, one row further down each.
struct Run { int32_t at, tap; };
template <int LONGEST> struct Runs {
    std::vector<Run> of_length[LONGEST + 1];
    I tap_step = 0, lengths = 0;
    Runs(const Stencil& stencil, Taps rows, const Taps& columns, I kw) {
        const Residues& down = stencil.down;
        if (!rows.empty() && rows[0].shift > rows.back().shift) std::reverse(rows.begin(), rows.end());
        for (I plane = 0; plane < down.planes(); plane++) {
            Taps taps;
            for (const Tap& tap : rows) if (down.plane(tap.shift) == plane) taps.push_back(tap);
            const I count = taps.size();
            const bool adjacent = count > 1 && taps[1].shift - taps[0].shift == down.step;
            const I parts = adjacent ? ceil_div(count, LONGEST) : count;
            if (adjacent) tap_step = (taps[1].index - taps[0].index) * kw;
            for (I part = 0; part < parts; part++) {
                const I first = count * part / parts, length = count * (part + 1) / parts - first;
                for (const Tap& column : columns)
                    of_length[length].push_back({int32_t(stencil.offset(taps[first].shift, column.shift)),
                                                 int32_t(taps[first].index * kw + column.index)});
            }
        }
        for (const auto& runs : of_length) lengths += !runs.empty();
    }
};
"""

CORRELATE = r"""
// Twelve sums, three weights and one input fill AVX2's sixteen registers. Eight sums with longer
// runs load less, but leave the multiply-add units waiting for their own results.
typedef Runs<3> Filter;

template <int K, int ROWS, class Weight>
INLINE void correlate_tile(T* out, I out_step, bool add, const T* corner, I step, const Weight* w,
                           I tap_step, const std::vector<Run>& runs) {
    Vec sums[ROWS] = {};
    for (const Run& run : runs) {
        const T* x = corner + run.at;
        Vec weights[K];
        UNROLL for (int k = 0; k < K; k++) weights[k] = w[run.tap + k * tap_step] - Vec{};
        UNROLL for (int i = 0; i < ROWS + K - 1; i++) {
            if (i) x = opaque(x + step);
            const Vec v = K > 1 ? pinned(load(x)) : load(x);
            UNROLL for (int k = K - 1; k >= 0; k--)
                if (i - k >= 0 && i - k < ROWS) sums[i - k] += weights[k] * v;
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        if (r) out = opaque(out + out_step);
        store(out, add ? sums[r] + load(out) : sums[r]);
    }
}

template <int K, class Weight>
NOINLINE void correlate_runs(T* out, bool add, const T* staged, const Weight* w, const Filter& filter,
                             const Stencil& stencil, const Block& block, Ahead& ahead) {
    const I step = stencil.step(), out_step = stencil.result_step();
    const bool one_row = stencil.blocks.one_row;
    const I length = one_row ? block.full_columns / L : block.full_rows, width = one_row ? L : block.columns;
    for (I at = 0, rows; at < length; at += rows) {
        rows = length - at == 16 ? 8 : least(length - at, 12);
        for (I x = 0; x < width; x += L) {
            ahead.step(rows);
#define TILE_OF(ROWS) correlate_tile<K, ROWS>(out + at * out_step + x, out_step, add, \
                                              staged + at * step + x, step, w, filter.tap_step, filter.of_length[K])
            if (rows == 12) TILE_OF(12); else if (rows == 8) TILE_OF(8); else TILE_OF(4);
#undef TILE_OF
        }
    }
}

// out (+)= the staged block correlated with the filter w, which has a Vec per tap by channels.
template <class Weight>
void correlate(T* out, bool add, const T* staged, const Weight* w, const Filter& filter,
               const Stencil& stencil, const Block& block, Ahead& ahead) {
#define WITH_LENGTH(K) \
    if (!filter.of_length[K].empty()) correlate_runs<K>(out, add, staged, w, filter, stencil, block, ahead), add = true
    WITH_LENGTH(3); WITH_LENGTH(2); WITH_LENGTH(1);
#undef WITH_LENGTH
    if (!add) memset(out, 0, block.full_rows * stencil.blocks.columns * sizeof(T));
}

// weights[group][tap] holds that tap of L channels.
void weights_by_channels(Vec* weights, const T* w, I channels, I taps) {
    for (I c = 0; c < round_up(channels, L); c++)
        for (I t = 0; t < taps; t++) weights[c / L * taps + t][c % L] = c < channels ? w[c * taps + t] : 0;
}
"""

FORWARD_CPU = r"""
// A thread owns one block of one input channel at a time, or L whole channels.
void forward(Map x, const T* w, Window k, I by_channels, Sink sink) {
    const Map& out = sink.out;
    const Taps rows = forward_taps(k.kh, k.dy, k.top), columns = forward_taps(k.kw, k.dx, k.left);
    const Stencil stencil(rows, columns, k.sy, k.sx, out.H, out.W, by_channels);
    const Filter filter(stencil, rows, columns, k.kw);
    const Blocks& b = stencil.blocks;
    const I multiplier = out.C / x.C, taps = k.kh * k.kw;
    Scratch<Vec> weights(by_channels ? ceil_div(x.C, L) * taps : 0);
    if (by_channels) weights_by_channels(weights, w, x.C, taps);
    #pragma omp parallel
    {
        const FlushSubnormals flush;
        Scratch<T> staged(stencil.size + L), result(b.rows * b.columns);
        if (by_channels) {
            const Places from(stencil, x), to(out.H, out.W, out.W, 0, [&](I y, I j) { return y * b.columns + j * L; });
            const Block block(b, 0, 0);
            Scratch<T> planes(L * to.places.size() + L);
            memset(staged, 0, stencil.size * sizeof(T));
            #pragma omp for collapse(2) schedule(static)
            for (I n = 0; n < x.N; n++) for (I c = 0; c < x.C; c += L) {
                from.take(staged, x, n, c);
                Ahead ahead;
                ahead.add_planes(x, n, c + L), sink.look_at_planes(ahead, n, c);
                ahead.spread_over(block.vectors() * filter.lengths);
                correlate(result, false, staged, weights + c / L * taps, filter, stencil, block, ahead);
                to.put(sink, n, c, planes, result);
            }
        } else {
            #pragma omp for collapse(4) schedule(static)
            for (I n = 0; n < x.N; n++) for (I c = 0; c < x.C; c++)
            for (I strip = 0; strip < b.strips; strip++) for (I band = 0; band < b.bands; band++) {
                const Block block(b, band, strip);
                stencil.load_block(staged, x, n, c, block, 0);
                for (I o = c * multiplier; o < (c + 1) * multiplier; o++) {
                    Ahead ahead;
                    stencil.look_below(ahead, x, n, c, block);
                    sink.look_at(ahead, n, o, block.y, block.x, block.rows, block.columns);
                    ahead.spread_over(block.vectors() * filter.lengths);
                    correlate(result, false, staged, w + o * taps, filter, stencil, block, ahead);
                    sink.put(n, o, block.y, block.x, block.rows, block.columns, result, b.columns);
                }
            }
        }
    }
}
"""

INPUT_GRAD_CPU = r"""
// target[r][j * count + p] = phases[p][r][j], for `count` phases that are `apart` from each other.
void interleave(T* target, const T* phases, I count, I apart, I pitch, I rows, I columns) {
    const Lanes zip = lane_numbers() / 2 + (lane_numbers() & 1) * Lane(L);
    for (I r = 0; r < rows; r++, phases += pitch, target += pitch * count) {
        if (count == 2)
            for (I j = 0; j < columns; j += L) {
                const Vec even = load(phases + j), odd = load(phases + apart + j);
                store(target + 2 * j, shuffle(even, odd, zip));
                store(target + 2 * j + L, shuffle(even, odd, zip + Lane(L / 2)));
            }
        else
            for (I p = 0; p < count; p++)
                for (I j = 0; j < columns; j++) target[j * count + p] = phases[p * apart + j];
    }
}

// A gather. A thread owns one block of the output gradient at a time, or L whole channels, and
// with it the stride x stride phases of the input gradient that lie over it.
void input_grad(Map dy, const T* w, Window k, I by_channels, Sink sink) {
    const Map& dx = sink.out;
    const I phases_y = least(k.sy, dx.H), phases_x = least(k.sx, dx.W);
    std::vector<Taps> rows, columns;
    Taps all_rows, all_columns;
    for (I p = 0; p < phases_y; p++) {
        rows.push_back(backward_taps(k.kh, k.dy, k.top, k.sy, p));
        for (const Tap& tap : rows.back()) all_rows.push_back(tap);
    }
    for (I p = 0; p < phases_x; p++) {
        columns.push_back(backward_taps(k.kw, k.dx, k.left, k.sx, p));
        for (const Tap& tap : columns.back()) all_columns.push_back(tap);
    }
    const I phases = phases_y * phases_x;
    const Stencil stencil(all_rows, all_columns, 1, 1, ceil_div(dx.H, k.sy), ceil_div(dx.W, k.sx), by_channels, phases);
    std::vector<Filter> filters;
    I lengths = 0;
    for (const Taps& r : rows) for (const Taps& c : columns) {
        filters.emplace_back(stencil, r, c, k.kw);
        lengths += filters.back().lengths;
    }
    const Blocks& b = stencil.blocks;
    const I multiplier = dy.C / dx.C, taps = k.kh * k.kw, area = b.rows * b.columns;
    Scratch<Vec> weights(by_channels ? ceil_div(dx.C, L) * taps : 0);
    if (by_channels) weights_by_channels(weights, w, dx.C, taps);
    #pragma omp parallel
    {
        const FlushSubnormals flush;
        Scratch<T> staged(stencil.size * multiplier + L), results(area * phases);
        if (by_channels) {
            const Places from(stencil, dy), to(dx.H, dx.W, dx.W, 0, [&](I y, I x) {
                return (y % k.sy * phases_x + x % k.sx) * area + y / k.sy * b.columns + x / k.sx * L;
            });
            const Block block(b, 0, 0);
            Scratch<T> planes(L * to.places.size() + L);
            memset(staged, 0, stencil.size * sizeof(T));
            #pragma omp for collapse(2) schedule(static)
            for (I n = 0; n < dx.N; n++) for (I c = 0; c < dx.C; c += L) {
                from.take(staged, dy, n, c);
                Ahead ahead;
                ahead.add_planes(dy, n, c + L), sink.look_at_planes(ahead, n, c);
                ahead.spread_over(block.vectors() * lengths);
                for (I p = 0; p < phases; p++)
                    correlate(results + p * area, false, staged, weights + c / L * taps, filters[p], stencil, block, ahead);
                to.put(sink, n, c, planes, results);
            }
        } else {
            Scratch<T> woven(b.columns * phases_x);
            #pragma omp for collapse(4) schedule(static)
            for (I n = 0; n < dx.N; n++) for (I c = 0; c < dx.C; c++)
            for (I strip = 0; strip < b.strips; strip++) for (I band = 0; band < b.bands; band++) {
                const Block block(b, band, strip);
                const I y = block.y * k.sy, height = least(block.rows * phases_y, dx.H - y);
                const I x = block.x * k.sx, width = least(block.columns * phases_x, dx.W - x);
                Ahead ahead;
                stencil.look_below(ahead, dy, n, c * multiplier, block);
                sink.look_at(ahead, n, c, y, x, height, width);
                ahead.spread_over(block.vectors() * lengths * multiplier);
                for (I m = 0, o = c * multiplier; m < multiplier; m++, o++) {
                    stencil.load_block(staged, dy, n, o, block, 0);
                    for (I p = 0; p < phases; p++)
                        correlate(results + p * area, m > 0, staged, w + o * taps, filters[p], stencil, block, ahead);
                }
                if (phases == 1) sink.put(n, c, y, x, height, width, results, b.columns);
                else
                    for (I r = 0, row = 0, py = 0; r < height; r++) {
                        interleave(woven, results + py * phases_x * area + row * b.columns, phases_x, area, b.columns, 1, block.columns);
                        sink.put(n, c, y + r, x, 1, width, woven, 0);
                        if (++py == phases_y) py = 0, row++;
                    }
            }
        }
    }
}
"""

FILTER_GRAD_CPU = r"""
// Each pair of loads feeds K multiply-adds, into K x CHAINS independent sums.
typedef Runs<5> Filter;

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
    const I length = one_row ? block.full_columns / L : block.full_rows, width = one_row ? L : block.columns;
    for (const Run& run : filter.of_length[K]) {
        Vec chains[K][CHAINS] = {};
        for (I at = 0, rows; at < length; at += rows) {
            rows = length - at == 16 ? 8 : least(length - at, 12);
            const T *x = staged + run.at + at * step, *upstream = dy + at * dy_step;
#define TILES_OF(ROWS) for (I j = 0; j < width; j += L) \
            ahead.step(ROWS), gather_tile<K, ROWS>(chains, x + j, step, upstream + j, dy_step)
            if (rows == 12) TILES_OF(12); else if (rows == 8) TILES_OF(8); else TILES_OF(4);
#undef TILES_OF
        }
        UNROLL for (int k = 0; k < K; k++) {
            UNROLL for (int chain = 1; chain < CHAINS; chain++) chains[k][0] += chains[k][chain];
            sums[run.tap + k * filter.tap_step] += chains[k][0];
        }
    }
}

// The same for every tap, and for the bias in sums[taps].
void gather_block(Vec* sums, I taps, const T* staged, const T* dy, const Filter& filter,
                  const Stencil& stencil, const Block& block, Ahead& ahead) {
    I runs = 0;
    for (const auto& some : filter.of_length) runs += some.size();
    ahead.spread_over(block.vectors() * runs);
#define WITH_LENGTH(K) \
    if (!filter.of_length[K].empty()) gather_runs<K>(sums, staged, dy, filter, stencil, block, ahead)
    WITH_LENGTH(5); WITH_LENGTH(4); WITH_LENGTH(3); WITH_LENGTH(2); WITH_LENGTH(1);
#undef WITH_LENGTH
    const Blocks& b = stencil.blocks;
    const I step = stencil.result_step();
    Vec bias[QUAD] = {};
    for (I y = 0; y < block.rows; y += b.quad_rows)
        for (I j = 0; j < block.columns; j += b.quad_columns)
            UNROLL for (int r = 0; r < QUAD; r++) bias[r] += load(dy + y * b.columns + j + r * step);
    sums[taps] += (bias[0] + bias[1]) + (bias[2] + bias[3]);
}

// A thread owns a fixed share of the blocks of one channel at a time, or of L channels. The shares
// depend on the shape alone and are added in order, in double precision, so the thread count
// cannot change a bit.
void filter_grad(Map x, Map dy, Window k, I by_channels, I add, double* dw, double* db) {
    const Taps rows = forward_taps(k.kh, k.dy, k.top), columns = forward_taps(k.kw, k.dx, k.left);
    const Stencil stencil(rows, columns, k.sy, k.sx, dy.H, dy.W, by_channels);
    const Filter filter(stencil, rows, columns, k.kw);
    const Blocks& b = stencil.blocks;
    const I multiplier = dy.C / x.C, taps = k.kh * k.kw, count = dy.N * b.bands * b.strips;
    const I together = by_channels ? L : 1, area = b.rows * b.columns;
    const I shares = least(ceil_div(256 * together, dy.C), ceil_div(count, 8));
    Scratch<double> partial(shares * (dy.C + L) * (taps + 1));
    auto totals_of = [&](I share, I o) { return partial + (share * (dy.C + L) + o) * (taps + 1); };
    #pragma omp parallel
    {
        const FlushSubnormals flush;
        Scratch<T> staged(stencil.size + L), upstream(area + L);
        Scratch<Vec> sums(taps + 1);
        const Places from = by_channels ? Places(stencil, x) : Places();
        const Places above(by_channels ? dy.H : 0, dy.W, dy.row, area, [&](I y, I j) { return y * b.columns + j * L; });
        if (by_channels) memset(staged, 0, stencil.size * sizeof(T)), memset(upstream, 0, area * sizeof(T));
        #pragma omp for collapse(2) schedule(static)
        for (I o = 0; o < dy.C; o += together) for (I share = 0; share < shares; share++) {
            double* totals = totals_of(share, o);
            std::fill(totals, totals + together * (taps + 1), 0.0);
            for (I t = 0; t <= taps; t++) sums[t] = Vec{};
            const I first = count * share / shares, last = count * (share + 1) / shares;
            I band = first % b.bands, strip = first / b.bands % b.strips, n = first / b.bands / b.strips;
            for (I i = first; i < last; i++) {
                const Block block(b, band, strip);
                Ahead ahead;
                if (by_channels) {
                    from.take(staged, x, n, o), above.take(upstream, dy, n, o);
                    const I next_n = i + 1 < last ? n + 1 : 0, next_o = i + 1 < last ? o : o + L;
                    ahead.add_planes(x, next_n, next_o), ahead.add_planes(dy, next_n, next_o);
                } else {
                    stencil.load_block(staged, x, n, o / multiplier, block, 0);
                    stage(upstream, b.columns, block.full_rows, block.full_columns, dy, n, o, block.y, block.x, 1, 1, 0);
                    // After a channel's last block comes its next sample, or else the next channel.
                    const bool turns = band + 1 == b.bands && n + 1 < dy.N;
                    stencil.look_below(ahead, x, n + turns, o / multiplier - turns, block);
                    const I below = band + 1 == b.bands ? dy.plane / dy.row : block.y + block.rows;
                    ahead.add(dy, dy.at(n + turns, o - turns, below, block.x), least(b.rows, dy.H), block.columns);
                }
                gather_block(sums, taps, staged, upstream, filter, stencil, block, ahead);
                if ((i - first) % 64 == 63 || i + 1 == last)
                    for (I t = 0; t <= taps; t++) {
                        if (by_channels) for (I lane = 0; lane < L; lane++) totals[lane * (taps + 1) + t] += sums[t][lane];
                        else totals[t] += lane_sum(sums[t]);
                        sums[t] = Vec{};
                    }
                if (++band == b.bands) {
                    band = 0;
                    if (++strip == b.strips) strip = 0, n++;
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

_SHARED = STAGING + TRANSPOSING + RUNS
_FORWARD = _SHARED + CORRELATE + FORWARD_CPU
_INPUT_GRAD = _SHARED + CORRELATE + INPUT_GRAD_CPU
_FILTER_GRAD = _SHARED + FILTER_GRAD_CPU


def forward(x: View, filters: jt.Var, window: Window, sink: Sink) -> None:
    launch(_FORWARD, "forward", x.dtype, x, filters, window, by_channels(x, sink.out, window), sink)


def input_grad(dy: View, filters: jt.Var, window: Window, sink: Sink) -> None:
    launch(_INPUT_GRAD, "input_grad", dy.dtype, dy, filters, window, by_channels(sink.out, dy, window), sink)


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool) -> None:
    """Write, or with `add` add, the filter and bias gradients to the float64 `dw` and `db`."""
    arguments = (x, dy, window, by_channels(x, dy, window), add, Written(dw), Written(db))
    launch(_FILTER_GRAD, "filter_grad", x.dtype, *arguments)
