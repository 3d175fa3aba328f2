"""Depthwise convolution in C++: forward and input gradient."""

from .runs import RUNS

_CORRELATE = r"""
// Twelve sums, three weights and one input fill AVX2's sixteen registers. Eight sums with longer
// runs load less, but leave the multiply-add units waiting for their own results. With 32
// registers, runs are longer.
typedef Runs<REGISTERS == 32 ? 7 : 3> Filter;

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

template <int K, class Weight> NOINLINE void correlate_runs(T* out, bool add, const T* staged,
                                                            const Weight* w, const Filter& filter,
                                                            const Stencil& stencil,
                                                            const Block& block, Ahead& ahead) {
    const I step = stencil.step(), out_step = stencil.result_step();
    const I work = K * filter.of_length[K].size();
    const bool one_row = stencil.blocks.one_row;
    const I length = one_row ? block.full_columns / L : block.full_rows,
            width = one_row ? L : block.columns;
    for (I at = 0, rows; at < length; at += rows) {
        rows = length - at == 16 ? 8 : least(length - at, 12);
        for (I x = 0; x < width; x += L) {
            ahead.step(rows * work);
#define TILE_OF(ROWS) \
    correlate_tile<K, ROWS>(out + at * out_step + x, out_step, add, staged + at * step + x, step, \
                            w, filter.tap_step, filter.of_length[K])
            if (rows == 12) TILE_OF(12); else if (rows == 8) TILE_OF(8); else TILE_OF(4);
#undef TILE_OF
        }
    }
}

// out (+)= the staged block correlated with the filter w, which has a Vec per tap by channels.
template <class Weight>
void correlate(T* out, bool add, const T* staged, const Weight* w, const Filter& filter,
               const Stencil& stencil, const Block& block, Ahead& ahead) {
    filter.each_length([&](auto k) {
        correlate_runs<decltype(k)::value>(out, add, staged, w, filter, stencil, block, ahead);
        add = true;
    });
    if (!add) memset(out, 0, block.full_rows * stencil.blocks.columns * sizeof(T));
}

// Calls `visit(slice, tap, whether it is not the first)` for each tap from `z` that meets the map.
// If none does, that many `results` are zero.
template <class Visit>
INLINE void over_slices(const Taps& taps, I z, const Map& map, T* results, I count, Visit visit) {
    bool add = false;
    for (const Tap& tap : taps)
        if (within(z + tap.shift, map.D))
            visit(map.at_depth(z + tap.shift), tap.index, add), add = true;
    if (!add) memset(results, 0, count * sizeof(T));
}

// weights[group][tap] holds that tap of L channels.
void weights_by_channels(Vec* weights, const T* w, I channels, I taps) {
    for (I c = 0; c < round_up(channels, L); c++)
        for (I t = 0; t < taps; t++)
            weights[c / L * taps + t][c % L] = c < channels ? w[c * taps + t] : 0;
}
"""

_FORWARD = r"""
// A thread owns one block of one input channel in one slice at a time, or L whole channels there.
void forward(Map x, const T* w, Window k, I by_channels, Epilogue whole) {
    const Map& out = whole.out;
    const Taps rows = forward_taps(k.kh, k.dy, k.top), columns = forward_taps(k.kw, k.dx, k.left);
    const Taps slices = forward_taps(k.kd, k.dz, k.front);
    const Stencil stencil(rows, columns, k.sy, k.sx, out.H, out.W, by_channels);
    const Filter filter(stencil, rows, columns, k.kw);
    const Blocks& b = stencil.blocks;
    const I multiplier = out.C / x.C, area = k.kh * k.kw, taps = k.kd * area;
    Scratch<Vec> weights(by_channels ? ceil_div(x.C, L) * taps : 0);
    if (by_channels) weights_by_channels(weights, w, x.C, taps);
    #pragma omp parallel
    {
        const AtWork at_work;
        Scratch<T> staged(stencil.size + L), result(b.rows * b.columns);
        if (by_channels) {
            const Places from(stencil, x),
                to(out.H, out.W, out.W, 0, [&](I y, I j) { return y * b.columns + j * L; });
            const Block block(b, 0, 0);
            Scratch<T> planes(L * to.places.size() + L);
            memset(staged, 0, stencil.size * sizeof(T));
            #pragma omp for collapse(3) schedule(dynamic, batch_of(x.N * x.C * out.D / L + 1))
            for (I n = 0; n < x.N; n++) for (I c = 0; c < x.C; c += L)
            for (I z = 0; z < out.D; z++) {
                const Epilogue epilogue = whole.at_depth(z);
                Ahead ahead;
                if (out.D == 1 && x.D == 1)
                    ahead.add_planes(x, n, c + L), epilogue.look_at_planes(ahead, n, c + L);
                ahead.spread_over(from.work() + block.vectors() * filter.work + to.work());
                over_slices(slices, z * k.sz, x, result, b.rows * b.columns,
                            [&](const Map& image, I tap, bool add) {
                    from.take(staged, image, n, c, ahead);
                    correlate(result, add, staged, weights + c / L * taps + tap * area, filter,
                              stencil, block, ahead);
                });
                to.put(epilogue, n, c, planes, result, ahead);
            }
        } else {
            #pragma omp for collapse(5) schedule(dynamic, batch_of(x.N * x.C * out.D * b.count()))
            for (I n = 0; n < x.N; n++) for (I c = 0; c < x.C; c++) for (I z = 0; z < out.D; z++)
            for (I strip = 0; strip < b.strips; strip++) for (I band = 0; band < b.bands; band++) {
                const Epilogue epilogue = whole.at_depth(z);
                const Block block(b, band, strip);
                for (I o = c * multiplier; o < (c + 1) * multiplier; o++) {
                    Ahead ahead;
                    stencil.look_below(ahead, x.at_depth(z * k.sz + slices.back().shift), n, c,
                                       block);
                    epilogue.look_at(ahead, n, o, block.y, block.x, block.rows, block.columns);
                    ahead.spread_over(
                        k.kd * (block.vectors() * filter.work + stencil.staging_work(block)));
                    over_slices(slices, z * k.sz, x, result, b.rows * b.columns,
                                [&](const Map& image, I tap, bool add) {
                        if (o == c * multiplier || k.kd > 1)
                            stencil.load_block(staged, image, n, c, block, ahead);
                        correlate(result, add, staged, w + o * taps + tap * area, filter, stencil,
                                  block, ahead);
                    });
                    epilogue.put(n, o, block.y, block.x, block.rows, block.columns, result,
                                 b.columns);
                }
            }
        }
    }
}
"""

_INPUT_GRAD = r"""
// target[r][j * count + p] = phases[p][r][j], for `count` phases that are `apart` from each other.
void interleave(T* target, const T* phases, I count, I apart, I pitch, I rows, I columns) {
    for (I r = 0; r < rows; r++, phases += pitch, target += pitch * count) {
        if (count == 2)
            for (I j = 0; j < columns; j += L) {
                const Vec even = load(phases + j), odd = load(phases + apart + j);
                store(target + 2 * j, interleave(even, odd, 0));
                store(target + 2 * j + L, interleave(even, odd, 1));
            }
        else
            for (I p = 0; p < count; p++)
                for (I j = 0; j < columns; j++) target[j * count + p] = phases[p * apart + j];
    }
}

// A gather. A thread owns one block of the output gradient at a time, or L whole channels, and
// with it the stride x stride phases of the input gradient that lie over it.
void input_grad(Map dy, const T* w, Window k, I by_channels, Epilogue whole) {
    const Map& dx = whole.out;
    const I phases_y = least(k.sy, dx.H), phases_x = least(k.sx, dx.W);
    std::vector<Taps> slices, rows, columns;
    for (I p = 0; p < least(k.sz, dx.D); p++)
        slices.push_back(backward_taps(k.kd, k.dz, k.front, k.sz, p));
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
    const Stencil stencil(all_rows, all_columns, 1, 1, ceil_div(dx.H, k.sy), ceil_div(dx.W, k.sx),
                          by_channels, phases);
    std::vector<Filter> filters;
    for (const Taps& r : rows)
        for (const Taps& c : columns) filters.emplace_back(stencil, r, c, k.kw);
    const Blocks& b = stencil.blocks;
    const I multiplier = dy.C / dx.C, each = k.kh * k.kw, taps = k.kd * each;
    const I area = b.rows * b.columns;
    Scratch<Vec> weights(by_channels ? ceil_div(dx.C, L) * taps : 0);
    if (by_channels) weights_by_channels(weights, w, dx.C, taps);
    #pragma omp parallel
    {
        const AtWork at_work;
        Scratch<T> staged(stencil.size * multiplier + L), results(area * phases);
        if (by_channels) {
            const Places from(stencil, dy), to(dx.H, dx.W, dx.W, 0, [&](I y, I x) {
                return (y % k.sy * phases_x + x % k.sx) * area + y / k.sy * b.columns +
                       x / k.sx * L;
            });
            const Block block(b, 0, 0);
            Scratch<T> planes(L * to.places.size() + L);
            memset(staged, 0, stencil.size * sizeof(T));
            #pragma omp for collapse(3) schedule(dynamic, batch_of(dx.N * dx.C * dx.D / L + 1))
            for (I n = 0; n < dx.N; n++) for (I c = 0; c < dx.C; c += L)
            for (I z = 0; z < dx.D; z++) {
                const Epilogue epilogue = whole.at_depth(z);
                Ahead ahead;
                if (dx.D == 1 && dy.D == 1)
                    ahead.add_planes(dy, n, c + L), epilogue.look_at_planes(ahead, n, c + L);
                ahead.spread_over(from.work() + block.vectors() * taps + to.work());
                over_slices(slices[floor_mod(z, k.sz)], floor_div(z, k.sz), dy, results,
                            area * phases, [&](const Map& image, I tap, bool add) {
                    from.take(staged, image, n, c, ahead);
                    for (I p = 0; p < phases; p++)
                        correlate(results + p * area, add, staged,
                                  weights + c / L * taps + tap * each, filters[p], stencil, block,
                                  ahead);
                });
                to.put(epilogue, n, c, planes, results, ahead);
            }
        } else {
            Scratch<T> woven(b.columns * phases_x);
            #pragma omp for collapse(5) schedule(dynamic, batch_of(dx.N * dx.C * dx.D * b.count()))
            for (I n = 0; n < dx.N; n++) for (I c = 0; c < dx.C; c++) for (I z = 0; z < dx.D; z++)
            for (I strip = 0; strip < b.strips; strip++) for (I band = 0; band < b.bands; band++) {
                const Epilogue epilogue = whole.at_depth(z);
                const Block block(b, band, strip);
                const I y = block.y * k.sy, height = least(block.rows * phases_y, dx.H - y);
                const I x = block.x * k.sx, width = least(block.columns * phases_x, dx.W - x);
                Ahead ahead;
                stencil.look_below(ahead, dy.at_depth(floor_div(z + k.front, k.sz)), n,
                                   c * multiplier, block);
                epilogue.look_at(ahead, n, c, y, x, height, width);
                ahead.spread_over((block.vectors() * taps + stencil.staging_work(block)) *
                                  multiplier);
                over_slices(slices[floor_mod(z, k.sz)], floor_div(z, k.sz), dy, results,
                            area * phases, [&](const Map& image, I tap, bool add) {
                    for (I m = 0, o = c * multiplier; m < multiplier; m++, o++) {
                        stencil.load_block(staged, image, n, o, block, ahead);
                        for (I p = 0; p < phases; p++)
                            correlate(results + p * area, add || m, staged,
                                      w + o * taps + tap * each, filters[p], stencil, block, ahead);
                    }
                });
                if (phases == 1) epilogue.put(n, c, y, x, height, width, results, b.columns);
                else
                    for (I r = 0, row = 0, py = 0; r < height; r++) {
                        interleave(woven, results + py * phases_x * area + row * b.columns,
                                   phases_x, area, b.columns, 1, block.columns);
                        epilogue.put(n, c, y + r, x, 1, width, woven, 0);
                        if (++py == phases_y) py = 0, row++;
                    }
            }
        }
    }
}
"""

FORWARD = RUNS + _CORRELATE + _FORWARD
INPUT_GRAD = RUNS + _CORRELATE + _INPUT_GRAD
