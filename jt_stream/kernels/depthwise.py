"""Depthwise convolution: forward, input gradient and filter gradient.

One kernel serves every size, stride and dilation. The filter is cut into *runs* of up to seven
vertically adjacent taps. A run slides down a tile of eight output vectors held in registers, so
each loaded vector feeds up to seven multiply-adds. Filters are `(C * multiplier, 1, KH, KW)`.
"""

from __future__ import annotations

import jittor as jt

from .launch import Written, launch
from .operands import Sink, View, Window
from .staging import STAGING

RUNS = r"""
constexpr I LONGEST_RUN = 7;
// Taps tap, tap + tap_step, ... read the staged block at `at`, one row further down each.
struct Run { I at, length, tap, tap_step; };
typedef std::vector<Run> Runs;

Runs find_runs(const Stencil& stencil, Taps rows, const Taps& columns, I kw) {
    const Residues& down = stencil.down;
    if (!rows.empty() && rows[0].shift > rows.back().shift) std::reverse(rows.begin(), rows.end());
    Runs runs;
    for (I plane = 0; plane < I(down.offsets.size()); plane++) {
        Taps taps;
        for (const Tap& tap : rows) if (down.plane(tap) == plane) taps.push_back(tap);
        const I count = taps.size();
        const bool adjacent = count > 1 && taps[1].shift - taps[0].shift == down.step;
        const I parts = adjacent ? ceil_div(count, LONGEST_RUN) : count;
        const I tap_step = adjacent ? (taps[1].index - taps[0].index) * kw : 0;
        for (I part = 0; part < parts; part++) {
            const I first = count * part / parts, length = count * (part + 1) / parts - first;
            for (const Tap& column : columns)
                runs.push_back({stencil.offset(taps[first], column), length,
                                taps[first].index * kw + column.index, tap_step});
        }
    }
    return runs;
}

#define FOR_LENGTH(length, CALL) \
    switch (length) { \
        case 1: CALL(1); break; case 2: CALL(2); break; case 3: CALL(3); break; \
        case 4: CALL(4); break; case 5: CALL(5); break; case 6: CALL(6); break; \
        default: CALL(7); \
    }
"""

CORRELATE = r"""
template <int K> INLINE void apply_run(Vec (&sums)[TILE], const T* x, I down, const T* w, I w_step) {
    Vec weights[K];
    UNROLL for (int k = 0; k < K; k++) weights[k] = splat(w[k * w_step]);
    UNROLL for (int i = 0; i < TILE + K - 1; i++, x += i < TILE + K - 1 ? down : 0) {
        const Vec v = K > 1 ? pinned(load(x)) : load(x);
        UNROLL for (int k = 0; k < K; k++)
            if (i - k >= 0 && i - k < TILE) sums[i - k] += weights[k] * v;
    }
}

// out (+)= the staged block correlated with filter w.
void correlate(T* out, bool add, const T* staged, const T* w, const Runs& runs,
               const Stencil& stencil, const Block& block) {
    const Blocks& b = stencil.blocks;
    const I down = b.one_row ? L : stencil.pitch, out_down = b.one_row ? L : b.columns;
    for (I y = 0; y < block.rows; y += b.tile_rows)
        for (I x = 0; x < block.columns; x += b.tile_columns) {
            T* tile = out + y * b.columns + x;
            const T* corner = staged + y * stencil.pitch + x;
            Vec sums[TILE];
            UNROLL for (int r = 0; r < TILE; r++) sums[r] = add ? load(tile + r * out_down) : Vec{};
            for (const Run& run : runs) {
#define CALL(K) apply_run<K>(sums, corner + run.at, down, w + run.tap, run.tap_step)
                FOR_LENGTH(run.length, CALL)
#undef CALL
            }
            UNROLL for (int r = 0; r < TILE; r++) store(tile + r * out_down, sums[r]);
        }
}
"""

FORWARD_CPU = r"""
// A thread owns one block of one output channel at a time.
void forward(Map x, const T* w, Window k, Sink sink) {
    const Map& out = sink.out;
    const Taps rows = forward_taps(k.kh, k.dy, k.top), columns = forward_taps(k.kw, k.dx, k.left);
    const Stencil stencil(rows, columns, k.sy, k.sx, out.H, out.W);
    const Runs runs = find_runs(stencil, rows, columns, k.kw);
    const Blocks& b = stencil.blocks;
    const I multiplier = out.C / x.C;
    #pragma omp parallel
    {
        const FlushSubnormals flush;
        Scratch<T> staged(stencil.size), result(b.rows * b.columns);
        #pragma omp for collapse(4) schedule(static)
        for (I n = 0; n < x.N; n++) for (I c = 0; c < x.C; c++)
        for (I band = 0; band < b.bands; band++) for (I strip = 0; strip < b.strips; strip++) {
            const Block block(b, band, strip);
            stencil.load_block(staged, x, n, c, block, 0);
            for (I o = c * multiplier; o < (c + 1) * multiplier; o++) {
                correlate(result, false, staged, w + o * k.kh * k.kw, runs, stencil, block);
                sink.put(n, o, block.y, block.x, block.rows, block.columns, result, b.columns);
            }
        }
    }
}
"""

INPUT_GRAD_CPU = r"""
// target[r][j * count + p] = phases[p][r][j], for `count` phases that are `apart` from each other.
void interleave(T* target, const T* phases, I count, I apart, I pitch, const Block& block) {
    const Lanes zip = lane_numbers() / 2 + (lane_numbers() & 1) * Lane(L);
    for (I r = 0; r < block.rows; r++, phases += pitch, target += pitch * count) {
        if (count == 2)
            for (I j = 0; j < block.columns; j += L) {
                const Vec even = load(phases + j), odd = load(phases + apart + j);
                store(target + 2 * j, shuffle(even, odd, zip));
                store(target + 2 * j + L, shuffle(even, odd, zip + Lane(L / 2)));
            }
        else
            for (I p = 0; p < count; p++)
                for (I j = 0; j < block.columns; j++) target[j * count + p] = phases[p * apart + j];
    }
}

// A gather. A thread owns one block of the output gradient at a time, and with it the
// stride x stride phases of the input gradient that lie over that block.
void input_grad(Map dy, const T* w, Window k, Sink sink) {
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
    const Stencil stencil(all_rows, all_columns, 1, 1, ceil_div(dx.H, k.sy), ceil_div(dx.W, k.sx));
    std::vector<Runs> runs;
    for (const Taps& r : rows) for (const Taps& c : columns) runs.push_back(find_runs(stencil, r, c, k.kw));
    const Blocks& b = stencil.blocks;
    const I multiplier = dy.C / dx.C, area = b.rows * b.columns;
    #pragma omp parallel
    {
        const FlushSubnormals flush;
        Scratch<T> staged(stencil.size * multiplier), phases(area * phases_x), woven(area * phases_x);
        #pragma omp for collapse(4) schedule(static)
        for (I n = 0; n < dx.N; n++) for (I c = 0; c < dx.C; c++)
        for (I band = 0; band < b.bands; band++) for (I strip = 0; strip < b.strips; strip++) {
            const Block block(b, band, strip);
            for (I m = 0; m < multiplier; m++)
                stencil.load_block(staged + m * stencil.size, dy, n, c * multiplier + m, block, 0);
            for (I py = 0; py < phases_y; py++) {
                for (I px = 0; px < phases_x; px++)
                    for (I m = 0; m < multiplier; m++)
                        correlate(phases + px * area, m > 0, staged + m * stencil.size,
                                  w + (c * multiplier + m) * k.kh * k.kw, runs[py * phases_x + px],
                                  stencil, block);
                if (phases_x > 1) interleave(woven, phases, phases_x, area, b.columns, block);
                const I y = block.y * k.sy + py, x = block.x * k.sx;
                sink.put(n, c, y, x, least(block.rows, ceil_div(dx.H - y, k.sy)),
                         least(block.columns * phases_x, dx.W - x), phases_x > 1 ? woven : phases,
                         b.columns * phases_x, k.sy);
            }
        }
    }
}
"""

FILTER_GRAD_CPU = r"""
// sums[tap] += dy * x over a block, lane by lane, for the taps of one run. Short runs keep several
// sums per tap, to have eight independent chains of multiply-adds.
template <int K>
INLINE void gather_run(Vec* sums, I tap_step, const T* x, const T* dy, const Stencil& stencil,
                       const Block& block) {
    constexpr int CHAINS = K > 4 ? 1 : 8 / K;
    const Blocks& b = stencil.blocks;
    const I down = b.one_row ? L : stencil.pitch, dy_down = b.one_row ? L : b.columns;
    Vec chains[K][CHAINS] = {};
    for (I y = 0; y < block.rows; y += b.tile_rows)
        for (I j = 0; j < block.columns; j += b.tile_columns) {
            const T *source = x + y * stencil.pitch + j, *upstream = dy + y * b.columns + j;
            Vec held[TILE];
            UNROLL for (int i = 0; i < TILE + K - 1; i++) {
                if (i < TILE) held[i] = pinned(load(upstream + i * dy_down));
                const Vec v = K > 1 ? pinned(load(source + i * down)) : load(source + i * down);
                UNROLL for (int k = 0; k < K; k++)
                    if (i - k >= 0 && i - k < TILE) chains[k][(i - k) % CHAINS] += held[i - k] * v;
            }
        }
    UNROLL for (int k = 0; k < K; k++) {
        UNROLL for (int chain = 1; chain < CHAINS; chain++) chains[k][0] += chains[k][chain];
        sums[k * tap_step] += chains[k][0];
    }
}

// A thread owns a fixed share of one channel's blocks at a time. The shares depend on the shape
// alone and are added in order, in double precision, so the thread count cannot change a bit.
void filter_grad(Map x, Map dy, Window k, I add, double* dw, double* db) {
    const Taps rows = forward_taps(k.kh, k.dy, k.top), columns = forward_taps(k.kw, k.dx, k.left);
    const Stencil stencil(rows, columns, k.sy, k.sx, dy.H, dy.W);
    const Runs runs = find_runs(stencil, rows, columns, k.kw);
    const Blocks& b = stencil.blocks;
    const I multiplier = dy.C / x.C, taps = k.kh * k.kw, count = dy.N * b.bands * b.strips;
    const I shares = least(ceil_div(256, dy.C), ceil_div(count, 8));
    Scratch<double> partial(dy.C * shares * (taps + 1));
    #pragma omp parallel
    {
        const FlushSubnormals flush;
        Scratch<T> staged(stencil.size), upstream(b.rows * b.columns);
        Scratch<Vec> sums(taps + 1);  // the last is the bias
        #pragma omp for collapse(2) schedule(static)
        for (I o = 0; o < dy.C; o++) for (I share = 0; share < shares; share++) {
            double* totals = partial + (o * shares + share) * (taps + 1);
            for (I t = 0; t <= taps; t++) totals[t] = 0, sums[t] = Vec{};
            const I first = count * share / shares, last = count * (share + 1) / shares;
            I strip = first % b.strips, band = first / b.strips % b.bands, n = first / b.strips / b.bands;
            for (I i = first; i < last; i++) {
                const Block block(b, band, strip);
                stencil.load_block(staged, x, n, o / multiplier, block, 0);
                stage(upstream, b.columns, block.full_rows, block.full_columns, dy, n, o, block.y,
                      block.x, 1, 1, 0);
                for (const Run& run : runs) {
#define CALL(K) gather_run<K>(sums + run.tap, run.tap_step, staged + run.at, upstream, stencil, block)
                    FOR_LENGTH(run.length, CALL)
#undef CALL
                }
                const I down = b.one_row ? L : b.columns;
                Vec bias[TILE] = {};
                for (I y = 0; y < block.rows; y += b.tile_rows)
                    for (I j = 0; j < block.columns; j += b.tile_columns)
                        UNROLL for (int r = 0; r < TILE; r++)
                            bias[r] += load(upstream + y * b.columns + j + r * down);
                UNROLL for (int r = 1; r < TILE; r++) bias[0] += bias[r];
                sums[taps] += bias[0];
                if ((i - first) % 64 == 63 || i + 1 == last)
                    for (I t = 0; t <= taps; t++) {
                        for (I lane = 0; lane < L; lane++) totals[t] += sums[t][lane];
                        sums[t] = Vec{};
                    }
                if (++strip == b.strips) {
                    strip = 0;
                    if (++band == b.bands) band = 0, n++;
                }
            }
        }
        #pragma omp for schedule(static)
        for (I o = 0; o < dy.C; o++)
            for (I t = 0; t <= taps; t++) {
                double& result = t < taps ? dw[o * taps + t] : db[o];
                double total = add ? result : 0;
                for (I share = 0; share < shares; share++) total += partial[(o * shares + share) * (taps + 1) + t];
                result = total;
            }
    }
}
"""

_FORWARD = STAGING + RUNS + CORRELATE + FORWARD_CPU
_INPUT_GRAD = STAGING + RUNS + CORRELATE + INPUT_GRAD_CPU
_FILTER_GRAD = STAGING + RUNS + FILTER_GRAD_CPU


def forward(x: View, filters: jt.Var, window: Window, sink: Sink) -> None:
    launch(_FORWARD, "forward", x.dtype, x, filters, window, sink)


def input_grad(dy: View, filters: jt.Var, window: Window, sink: Sink) -> None:
    launch(_INPUT_GRAD, "input_grad", dy.dtype, dy, filters, window, sink)


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool) -> None:
    """Write, or with `add` add, the filter and bias gradients to the float64 `dw` and `db`."""
    launch(_FILTER_GRAD, "filter_grad", x.dtype, x, dy, window, add, Written(dw), Written(db))
