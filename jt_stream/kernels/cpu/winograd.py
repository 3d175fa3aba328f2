"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) in C++: 36 products for 16 outputs, not 144.

For each position, the products are one matrix product over channels. Transformed filters are four
times as large as the filters, so they are made in the cache, a row of positions at a time.
"""

from .winograd_blocks import BLOCKS

MULTIPLY = r"""
constexpr I MR = REGISTERS == 32 ? 8 : 6;  // a register tile is MR rows x 2 vectors

// c[row] (+)= the sum over d of a(row, d) b[d]. `OVER_CHANNELS`, a is [group][row][channel], with
// groups `apart`; otherwise it is [d][row].
template <int ROWS, bool OVER_CHANNELS>
INLINE void multiply(Vec* c, bool add, const T* a, I apart, const Vec* b, I depth) {
    Vec sums[ROWS][2] = {};
    const auto step = [&](const T* left) {
        const Vec low = b[0], high = b[1];
        b += 2;
        UNROLL for (int r = 0; r < ROWS; r++) {
            const Vec value = splat(left[OVER_CHANNELS ? r * WIDE : r]);
            sums[r][0] += value * low, sums[r][1] += value * high;
        }
    };
    if (OVER_CHANNELS) {
        for (; depth >= WIDE; depth -= WIDE, a += apart)
            UNROLL_4 for (I d = 0; d < WIDE; d++) step(a + d);
        for (I d = 0; d < depth; d++) step(a + d);
    } else {
        _Pragma("GCC unroll 2") for (I d = 0; d < depth; d++, a += WIDE) step(a);
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < 2; v++)
        c[2 * r + v] = add ? c[2 * r + v] + sums[r][v] : sums[r][v];
}

// The same for an even number of rows.
template <bool OVER_CHANNELS>
NOINLINE void product(Vec* c, bool add, const Vec* a, I apart, const Vec* b, I rows, I depth) {
    for (I row = 0; row < rows;) {
        const T* left = (const T*)a + (OVER_CHANNELS ? row * WIDE : row);
#define TILE_OF(ROWS) \
    (multiply<ROWS, OVER_CHANNELS>(c + 2 * row, add, left, apart * L, b, depth), row += ROWS)
        const I rest = rows - row;  // two rows have too few chains of multiply-adds
        if (rest >= MR && rest != MR + 2) TILE_OF(MR);
        else if (rest >= 4) TILE_OF(4);
        else TILE_OF(2);
#undef TILE_OF
    }
}

// The blocks that a thread takes at a time. Fewer pay more for transforming the filters. On 2 Zen 3
// cores, in GFLOP/s of direct work: 64 channels, 253 at 24 blocks and 285 at 96; 512 channels, 386
// at 72 and 279 at 144.
inline I blocks_at_once(I channels) { return channels <= 128 ? 96 : 72; }
"""

_CONVOLVE = r"""
constexpr I DEPTH = 128;  // channels per pass: one position's filters for them stay in L1

// One position along one axis of the filter transform.
template <int P> INLINE Vec filter_position(Vec a, Vec b, Vec c) {
    if (P == 0) return a * T(.25);
    if (P <= 2) return (P == 1 ? a + c + b : a + c - b) * T(-1. / 6);
    if (P <= 4) return a * T(1. / 24) + c * T(1. / 6) + b * T(P == 3 ? 1. / 12 : -1. / 12);
    return c;
}
// The six positions of row P, as [position][channel][2], from filters that are [channel][tap][2].
template <int P> NOINLINE void take_filters(Vec* u, I position, const T* w, I channels) {
    for (I c = 0; c < channels; c++, w += 9 * WIDE) UNROLL for (int v = 0; v < 2; v++, u++) {
        Vec g[3];
        UNROLL for (int j = 0; j < 3; j++) {
            const T* column = w + v * L + j * WIDE;
            g[j] = filter_position<P>(load(column), load(column + 3 * WIDE),
                                      load(column + 6 * WIDE));
        }
        u[0] = filter_position<0>(g[0], g[1], g[2]), u[5 * position] = g[2];
        u[position] = filter_position<1>(g[0], g[1], g[2]);
        u[2 * position] = filter_position<2>(g[0], g[1], g[2]);
        u[3 * position] = filter_position<3>(g[0], g[1], g[2]);
        u[4 * position] = filter_position<4>(g[0], g[1], g[2]);
    }
}

// Four rows of a run's outputs, `pitch` apart: NaN where a window holds what is not finite, else 0.
void find_taint(T* taint, I pitch, const Map& x, const Tiling& tiling, const Segment& run) {
    Reader<6> reader = tiling.inputs(x, run);
    const I width = round_up(4 * run.count + 2, L);
    std::vector<T> seen(6 * width);
    for (I column = 0; column < width; column += L) {
        reader.seek(column / L, 0, x.C - 1);
        for (int r = 0; r < 6; r++) {
            Vec probe = {};
            for (I c = 0; c < x.C; c++) probe += reader.get(c, r) * 0;
            store(&seen[r * width + column], probe);
        }
    }
    for (I r = 0; r < 4; r++) for (I i = 0; i < 4 * run.count; i++) {
        T& sum = taint[r * pitch + i] = 0;
        for (I tap = 0; tap < 9; tap++) sum += seen[(r + tap / 3) * width + i + tap % 3];
    }
}

// L channels of a run of blocks go back to pixels, as [channel][4 rows][pitch].
NOINLINE void give_outputs(T* pixels, I pitch, const Vec* stack, I position, I count) {
    for (I first = 0; first < count; first += ABREAST, pixels += L) {
        Vec rows[4][ABREAST][6];
        for (I j = 0; j < ABREAST; j++) {
            const Vec* m = stack + 2 * least(first + j, count - 1);
            UNROLL for (int i = 0; i < 6; i++)
                to_four(m + i * position, 6 * position, &rows[0][j][i], ABREAST * 6);
        }
        for (int r = 0; r < 4; r++) {
            Vec v[L];
            UNROLL for (int j = 0; j < ABREAST; j++) to_four(rows[r][j], 1, v + 4 * j, 1);
            transpose(v);
            UNROLL for (int i = 0; i < L; i++) store(pixels + (4 * i + r) * pitch, v[i]);
        }
    }
}

// A thread owns a range of blocks and a share of the output channels at a time. No output depends
// on how the work is shared. Filters come from `arrange`.
void convolve(Map x, const T* filters, Window k, I back, Epilogue epilogue) {
    const Map& out = epilogue.out;
    const Tiling tiling(out, back ? 2 - k.top : k.top, back ? 2 - k.left : k.left);
    const I threads = omp_get_max_threads(), groups = ceil_div(out.C, WIDE);
    I ranges = ceil_div(tiling.count, blocks_at_once(x.C)), shares = 1;
    if (ranges < 2 * threads && ranges % threads && out.C >= 128)
        shares = least(threads, out.C / 64);
    else ranges = round_up(ranges, threads);
    const I blocks = round_up(ceil_div(tiling.count, ranges), 2);
    const I pitch = round_up(4 * blocks, L) | L;
    const I chunk = round_up(ceil_div(x.C, ceil_div(x.C, DEPTH)), WIDE), slab = 2 * chunk + 2;
    ranges = ceil_div(tiling.count, blocks);
    void (*const take_row[])(Vec*, I, const T*, I) = {
        take_filters<0>, take_filters<1>, take_filters<2>,
        take_filters<3>, take_filters<4>, take_filters<5>};
    #pragma omp parallel
    {
        const AtWork at_work;
        const Stack inputs(x.C, blocks), sums(WIDE, blocks);
        Scratch<Vec> row(6 * slab);
        Scratch<T> pixels(4 * L * pitch), taint(4 * pitch);
        Segments runs;
        #pragma omp for collapse(2) schedule(guided)
        for (I range = 0; range < ranges; range++) for (I share = 0; share < shares; share++) {
            const I count = least(blocks, tiling.count - range * blocks);
            find_segments(runs, range * blocks, count, tiling.down, tiling.across);
            bool tainted = false;
            for (I c = 0; c < x.C; c += WIDE) {
                for (const Segment& run : runs) {
                    Vec* target = inputs.at(0, c / WIDE, run.at);
                    if (take_inputs(target, inputs.position, x, c, tiling, run, false)) continue;
                    take_inputs(target, inputs.position, x, c, tiling, run, tainted = true);
                }
                for (I p = 0; p < 36 && count % 2; p++)
                    memset(inputs.at(p, c / WIDE, count), 0, 2 * sizeof(Vec));
            }
            for (const Segment& run : runs)
                if (tainted) find_taint(taint + 4 * run.at, pitch, x, tiling, run);
            const I last_group = groups * (share + 1) / shares;
            for (I group = groups * share / shares; group < last_group; group++) {
                for (I c = 0; c < x.C; c += chunk) {
                    const I depth = least(chunk, x.C - c);
                    const T* w = filters + (group * x.C + c) * 9 * WIDE;
                    Ahead ahead;
                    ahead.add(w, depth * 9 * WIDE, 1, chunk * 9 * WIDE, 0), ahead.spread_over(36);
                    for (I p = 0; p < 36; p++) {
                        if (p % 6 == 0) take_row[p / 6](row, slab, w, depth);
                        ahead.step(1);
                        product<true>(sums.at(p, 0), c > 0, inputs.at(p, c / WIDE), inputs.group,
                                      row + p % 6 * slab, count + count % 2, depth);
                    }
                }
                for (I first = group * WIDE; first < least(out.C, (group + 1) * WIDE); first += L)
                    for (const Segment& run : runs) {
                        const I y = 4 * run.y, left = 4 * run.x;
                        const I height = least(4, out.H - y);
                        const I width = least(4 * run.count, out.W - left);
                        give_outputs(pixels, pitch, sums.at(0, 0, run.at) + first / L % 2,
                                     sums.position, run.count);
                        for (I i = 0; i < least(L, out.C - first); i++) {
                            T* const values = pixels + 4 * i * pitch;
                            for (I r = 0; tainted && r < height; r++) for (I j = 0; j < width; j++)
                                values[r * pitch + j] += taint[r * pitch + 4 * run.at + j];
                            epilogue.put(run.n, first + i, y, left, height, width, values, pitch);
                        }
                    }
            }
        }
    }
}
"""

ARRANGE = r"""
// Filters as [group of channels written][channel read][tap][2 L], turned round if they go `back`.
void arrange(const T* w, I outs, I ins, I back, T* arranged) {
    const I written = back ? ins : outs, read = back ? outs : ins, wide = 2 * L;
    #pragma omp parallel for collapse(2) schedule(static)
    for (I group = 0; group < ceil_div(written, wide); group++) for (I c = 0; c < read; c++)
        for (I i = 0, m = group * wide; i < wide; i++, m++) {
            T* const target = arranged + (group * read + c) * 9 * wide + i;
            UNROLL for (int t = 0; t < 9; t++)
                target[t * wide] = m >= written ? 0 : back ? w[(c * ins + m) * 9 + 8 - t]
                                                           : w[(m * ins + c) * 9 + t];
        }
}
"""

CONVOLVE = BLOCKS + MULTIPLY + _CONVOLVE
