"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) in C++: 36 products for 16 outputs, not 144.

For each position, the products are one matrix product over channels, or for the filter gradient,
over blocks. Transformed filters are four times as large as the filters, so they are made in the
cache as they are needed, and their gradient leaves the domain there too.
"""

from .winograd_blocks import BLOCKS

_MULTIPLY = r"""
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

inline I tune(const char* name, I usual) { const char* s = getenv(name); return s ? atoi(s) : usual; }
// The blocks that a thread takes at a time.
inline I blocks_at_once(I channels) {
    return channels <= 64 ? tune("T1", 48) : channels <= 128 ? tune("T2", 72) : tune("T3", 144);
}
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
template <int P> NOINLINE void take_filters(Vec* u, I position, const T* w, I tap, I channels) {
    for (I c = 0; c < channels; c++, w += 9 * WIDE) UNROLL for (int v = 0; v < 2; v++, u++) {
        Vec g[3];
        UNROLL for (int j = 0; j < 3; j++) {
            const T* column = w + v * L + j * tap;
            g[j] = filter_position<P>(load(column), load(column + 3 * tap), load(column + 6 * tap));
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
// on how the work is shared. Filters are [group of outputs][channel][tap][WIDE]; going `back`, they
// are turned round.
void convolve(Map x, const T* filters, Window k, I back, Epilogue epilogue) {
    const Map& out = epilogue.out;
    const Tiling tiling(out, back ? 2 - k.top : k.top, back ? 2 - k.left : k.left);
    const I threads = omp_get_max_threads(), groups = ceil_div(out.C, WIDE);
    I ranges = ceil_div(tiling.count, blocks_at_once(x.C)), shares = 1;
    if (ranges < 2 * threads && ranges % threads && out.C >= 128) shares = least(threads, out.C / 64);
    else ranges = round_up(ranges, threads);
    const I blocks = round_up(ceil_div(tiling.count, ranges), 2), pitch = round_up(4 * blocks, L) | L;
    const I chunk = round_up(ceil_div(x.C, ceil_div(x.C, DEPTH)), WIDE), slab = 2 * chunk + 2;
    ranges = ceil_div(tiling.count, blocks);
    void (*const take_row[])(Vec*, I, const T*, I, I) = {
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
            if (tainted)
                for (const Segment& run : runs) find_taint(taint + 4 * run.at, pitch, x, tiling, run);
            for (I group = groups * share / shares; group < groups * (share + 1) / shares; group++) {
                for (I c = 0; c < x.C; c += chunk) {
                    const I depth = least(chunk, x.C - c);
                    const T* w = filters + (group * x.C + c) * 9 * WIDE;
                    Ahead ahead;
                    ahead.add(w, depth * 9 * WIDE, 1, chunk * 9 * WIDE, 0), ahead.spread_over(36);
                    for (I p = 0; p < 36; p++) {
                        if (p % 6 == 0)
                            take_row[p / 6](row, slab, w + back * 8 * WIDE, back ? -WIDE : WIDE, depth);
                        ahead.step(1);
                        product<true>(sums.at(p, 0), c > 0, inputs.at(p, c / WIDE), inputs.group,
                                      row + p % 6 * slab, count + count % 2, depth);
                    }
                }
                for (I first = group * WIDE; first < least(out.C, (group + 1) * WIDE); first += L)
                    for (const Segment& run : runs) {
                        const I y = 4 * run.y, left = 4 * run.x;
                        const I height = least(4, out.H - y), width = least(4 * run.count, out.W - left);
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

_FILTER_GRAD = r"""
constexpr I TAPS = 2 * 9 * WIDE;  // vectors of the taps of a group of outputs and one of inputs

// Transforms one group of the output gradient's channels, from `first`, for a run of blocks.
NOINLINE void take_grads(Vec* stack, I position, const Map& dy, I first, const Segment& run) {
    Reader<4> reader(dy, run.n, 4 * run.y, 4 * run.x, dy.H, dy.W, false);
    const I last = least(first + WIDE, dy.C) - 1;
    for (I vector = 0; vector * ABREAST < run.count; vector++) {
        reader.seek(vector, first, last);
        for (int half = 0; half < 2; half++) {
            Vec columns[ABREAST][6][4];
            for (I i = 0; i < L && vector * L * sizeof(S) % 64 == 0; i++)
                reader.ask_ahead(first + half * L + i);
            for (int r = 0; r < 4; r++) {
                Vec v[L];
                if (reader.whole)
                    UNROLL for (int i = 0; i < L; i++)
                        v[i] = reader.get(least(first + half * L + i, last), r);
                else
                    UNROLL for (int i = 0; i < L; i++)
                        v[i] = reader.at_edge(least(first + half * L + i, last), r);
                transpose(v);
                UNROLL for (int j = 0; j < ABREAST; j++) from_four(v + 4 * j, &columns[j][0][r], 4);
            }
            for (I j = 0, block = vector * ABREAST; j < ABREAST && block < run.count; j++, block++)
                UNROLL for (int i = 0; i < 6; i++)
                    from_four(columns[j][i], stack + i * position + 2 * block + half, 6 * position);
        }
    }
}

// One axis of the filter transform's transpose.
INLINE void to_three(const Vec* u, I from, Vec* out, I step) {
    const Vec a = (u[from] + u[2 * from]) * T(-1. / 6), b = (u[from] - u[2 * from]) * T(-1. / 6);
    const Vec c = u[3 * from] + u[4 * from], e = u[3 * from] - u[4 * from];
    out[0] = u[0] * T(.25) + a + c * T(1. / 24), out[step] = b + e * T(1. / 12);
    out[2 * step] = a + c * T(1. / 6) + u[5 * from];
}
// taps[output][half][9] = what came `before`, if anything, plus the stack's.
NOINLINE void give_taps(Vec* taps, const Vec* before, const Vec* stack, I position) {
    for (I i = 0; i < 2 * WIDE; i++) {
        Vec rows[3][6], g[9];
        UNROLL for (int j = 0; j < 6; j++) to_three(stack + i + j * position, 6 * position, &rows[0][j], 6);
        UNROLL for (int r = 0; r < 3; r++) to_three(rows[r], 1, g + 3 * r, 1);
        UNROLL for (int t = 0; t < 9; t++) taps[9 * i + t] = before ? before[9 * i + t] + g[t] : g[t];
    }
}

// The corner of dw that a group of outputs and one of inputs make up.
struct Corner {
    double* dw;
    I outs, count, pitch;
    Corner(double* all, I out, I in, I all_outs, I all_ins)
        : dw(all + 9 * (out * all_ins + in)), outs(least(WIDE, all_outs - out)),
          count(9 * least(WIDE, all_ins - in)), pitch(9 * all_ins) {}
    NOINLINE void put(const Vec* taps, bool add) const {
        typedef double Wide __attribute__((vector_size(VECTOR_BYTES)));
        typedef T Narrow __attribute__((vector_size(VECTOR_BYTES / 2)));
        T values[TAPS * L + L];
        for (I i = 0; i < 2 * outs; i++, taps += 9) {
            T* const channels = values + 9 * L * i;
            UNROLL for (int first = 0; first < 8; first += L) {
                Vec v[L];
                UNROLL for (int t = 0; t < L; t++) v[t] = taps[least(first + t, 8)];
                transpose(v);
                UNROLL for (int c = 0; c < L; c++) store(channels + 9 * c + first, v[c]);
            }
            if (L < 9) UNROLL for (int c = 0; c < L; c++) channels[9 * c + 8] = taps[8][c];
        }
        for (I o = 0; o < outs; o++) {
            double* const target = dw + o * pitch;
            const T* const source = values + 9 * WIDE * o;
            I i = 0;
            for (; i + L / 2 <= count; i += L / 2) {
                Wide sum = __builtin_convertvector(read<Narrow>(source + i), Wide);
                if (add) sum += read<Wide>(target + i);
                memcpy(target + i, &sum, sizeof sum);
            }
            for (; i < count; i++) target[i] = add ? target[i] + source[i] : source[i];
        }
    }
};

// A thread owns a share of the ranges of blocks, and a band of the input channels, at a time.
// Ranges and shares depend on the shape alone and are added in order.
void add_blocks(const Map& x, const Map& dy, const Tiling& tiling, I start, I total, bool add,
                double* dw, double* db) {
    const I ins = ceil_div(x.C, WIDE), outs = ceil_div(dy.C, WIDE), size = ins * outs * TAPS;
    const I wanted = ceil_div(total, blocks_at_once(dy.C));
    I shares = 1;
    while (2 * shares <= least(wanted, 32) && 2 * shares * size * L <= 1 << 20) shares *= 2;
    const I ranges = round_up(wanted, shares), blocks = ceil_div(total, ranges);
    const I bands = least(ins, ceil_div(omp_get_max_threads(), shares));
    Scratch<Vec> partial(ranges > 1 ? shares * size : 0);
    std::vector<double> biases(shares * outs * WIDE);
    #pragma omp parallel
    {
        const AtWork at_work;
        const Stack inputs(WIDE, blocks), grads(dy.C, blocks), sums(WIDE, WIDE);
        Scratch<Vec> taps(TAPS);
        Segments runs;
        #pragma omp for collapse(2) schedule(dynamic)
        for (I share = 0; share < shares; share++) for (I band = 0; band < bands; band++)
        for (I each = ranges / shares, turn = 0; turn < each; turn++) {
            const I range = share * each + turn, first = total * range / ranges;
            const I count = total * (range + 1) / ranges - first;
            const bool finishing = shares == 1 && turn == each - 1;
            find_segments(runs, start + first, count, tiling.down, tiling.across);
            for (I out = 0; out < outs; out++) {
                for (const Segment& run : runs)
                    take_grads(grads.at(0, out, run.at), grads.position, dy, out * WIDE, run);
                for (I half = 0; half < 2 && !band; half++) {
                    Vec sum = {};  // position (1, 1) is the sum of a block
                    for (I i = 0; i < count; i++) sum += grads.at(7, out, i)[half];
                    for (I i = 0; i < L; i++) biases[(share * outs + out) * WIDE + half * L + i] += sum[i];
                }
            }
            for (I in = ins * band / bands; in < ins * (band + 1) / bands; in++) {
                for (const Segment& run : runs)
                    take_inputs(inputs.at(0, 0, run.at), inputs.position, x, in * WIDE, tiling, run, false);
                for (I out = 0; out < outs; out++) {
                    const Corner corner(dw, out * WIDE, in * WIDE, dy.C, x.C);
                    Vec* const own = ranges > 1 ? partial + share * size + (in * outs + out) * TAPS : taps;
                    Ahead ahead;
                    if (finishing) ahead.add(corner.dw, 0, corner.outs, corner.count, corner.pitch);
                    ahead.add(own, 0, 1, TAPS, 0), ahead.spread_over(36);
                    for (I p = 0; p < 36; p++) {
                        ahead.step(1);
                        product<false>(sums.at(p, 0), false, grads.at(p, out), 0, inputs.at(p, 0), WIDE, count);
                    }
                    give_taps(finishing ? taps : own, turn ? own : nullptr, sums.at(0, 0), sums.position);
                    if (finishing) corner.put(taps, add);
                }
            }
        }
        #pragma omp for schedule(static) nowait
        for (I pair = 0; pair < (shares > 1 ? ins * outs : 0); pair++) {
            Vec* const own = partial + pair * TAPS;
            for (I share = 1; share < shares; share++)
                for (I i = 0; i < TAPS; i++) own[i] += own[share * size + i];
            Corner(dw, pair % outs * WIDE, pair / outs * WIDE, dy.C, x.C).put(own, add);
        }
    }
    for (I o = 0; o < dy.C; o++) {
        if (!add) db[o] = 0;
        for (I share = 0; share < shares; share++) db[o] += biases[share * outs * WIDE + o];
    }
}

void filter_grad(Map x, Map dy, Window k, I add, double* dw, double* db) {
    constexpr I IN_FLOAT = 1 << 15;  // blocks whose sum stays accurate before it goes to double
    const Tiling tiling(dy, k.top, k.left);
    for (I start = 0; start < tiling.count; start += IN_FLOAT)
        add_blocks(x, dy, tiling, start, least(IN_FLOAT, tiling.count - start), add || start, dw, db);
}
"""

CONVOLVE = BLOCKS + _MULTIPLY + _CONVOLVE
FILTER_GRAD = BLOCKS + _MULTIPLY + _FILTER_GRAD
