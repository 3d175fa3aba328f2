"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) in C++: 36 products for 16 outputs, not 144.

For each position, the products are one matrix product over channels. Transformed filters are four
times as large as the filters, so they are made in the cache, a row of positions at a time.
"""

from .winograd_blocks import BLOCKS
from .winograd_flat import FLAT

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

// The same for any number of rows.
template <bool OVER_CHANNELS>
NOINLINE void product(Vec* c, bool add, const Vec* a, I apart, const Vec* b, I rows, I depth) {
    for (I row = 0; row < rows;) {
        const T* left = (const T*)a + (OVER_CHANNELS ? row * WIDE : row);
#define TILE_OF(ROWS) \
    (multiply<ROWS, OVER_CHANNELS>(c + 2 * row, add, left, apart * L, b, depth), row += ROWS)
        const I rest = rows - row;  // two rows have too few chains of multiply-adds
        if (rest >= MR && rest != MR + 2) TILE_OF(MR);
        else if (rest >= 4) TILE_OF(4);
        else if (rest >= 2) TILE_OF(2);
        else TILE_OF(1);
#undef TILE_OF
    }
}
"""

_CONVOLVE = r"""
constexpr I DEPTH = 128;  // channels per pass: one position's filters for them stay in L1

// One position along one axis of the filter transform.
template <int P> INLINE Vec filter_position(Vec a, Vec b, Vec c) {
    if (P == 1 || P == 2) return (P == 1 ? a + c + b : b - (a + c)) * T(1. / 3);
    if (P == 3) return (a + T(.5) * b + T(.25) * c) * T(-16. / 15);
    if (P == 4) return (a - 2 * b + 4 * c) * T(1. / 15);
    return P ? c : a;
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

// Adds NaN to four rows of a run's outputs, `pitch` apart, where a window holds what is not finite.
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
        T& sum = taint[r * pitch + i];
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

// Finishes a group of channels, from `first`, in one slice of a piece. `taint` may be null.
void put_slice(const Epilogue& epilogue, const Piece& piece, const Vec* sums, I position, I first,
               T* pixels, const T* taint, I pitch, const FlatWindows& flat, I slice) {
    const Map& out = epilogue.out;
    for (I half = 0; half < 2 && first < out.C; half++, first += L)
        for (const Segment& run : piece.runs) {
            const I y = 4 * run.y, left = 4 * run.x;
            const I height = least(4, out.H - y), width = least(4 * run.count, out.W - left);
            give_outputs(pixels, pitch, sums + 2 * run.at + half, position, run.count);
            if (flat.found) flat.replace(pixels, slice, run, first);
            for (I i = 0; i < least(L, out.C - first); i++) {
                T* const values = pixels + 4 * i * pitch;
                for (I r = 0; taint && r < height; r++) for (I j = 0; j < width; j++)
                    values[r * pitch + j] += taint[r * pitch + 4 * run.at + j];
                epilogue.put(run.n, first + i, y, left, height, width, values, pitch);
            }
        }
}

// Fills four rows, `pitch` apart, for each slice of a piece.
NOINLINE void taint_piece(T* taint, I pitch, const Map& x, const Tiling& tiling, const Piece& piece,
                          const Inputs& inputs) {
    std::fill(taint, taint + piece.slices * 4 * pitch, T(0));
    for (I s = 0; s < piece.slices; s++) for (I tap = 0; tap < inputs.taps; tap++) {
        const I z = piece.z + s - inputs.front + tap;
        if (inputs.tainted[floor_mod(z, inputs.slots)])
            for (const Segment& run : piece.runs)
                find_taint(taint + s * 4 * pitch + 4 * run.at, pitch, x.at_depth(z), tiling, run);
    }
}

// A thread owns a piece and a share of the output channels at a time. No output depends on how the
// work is shared. Filters come from `arrange`.
void convolve(Map x, const T* filters, Window k, I back, Epilogue epilogue) {
    const Map& out = epilogue.out;
    const Tiling tiling(out, back ? 2 - k.top : k.top, back ? 2 - k.left : k.left);
    const I threads = omp_get_max_threads(), groups = ceil_div(out.C, WIDE), taps = k.kd;
    I ranges = Pieces::ranges_for(tiling, x.C, taps), shares = 1;
    const I count = Pieces(tiling, out.D, x.C, taps, ranges).count();
    if (count < 2 * threads && count % threads && out.C >= 128) shares = least(threads, out.C / 64);
    else if (count == ranges) ranges = round_up(ranges, threads);
    const Pieces pieces(tiling, out.D, x.C, taps, ranges);
    const I pitch = round_up(4 * pieces.blocks, L) | L;
    const I chunk = round_up(ceil_div(x.C, ceil_div(x.C, DEPTH)), WIDE), slab = 2 * chunk + 2;
    void (*const take_row[])(Vec*, I, const T*, I) = {
        take_filters<0>, take_filters<1>, take_filters<2>,
        take_filters<3>, take_filters<4>, take_filters<5>};
    #pragma omp parallel
    {
        const AtWork at_work;
        Inputs inputs(x.C, pieces, taps, back ? taps - 1 - k.front : k.front);
        const Stack sums(WIDE, pieces.slices * pieces.blocks);
        Scratch<Vec> row(6 * slab);
        Scratch<T> pixels(4 * L * pitch), taint(pieces.slices * 4 * pitch);
        FlatWindows flat(x, tiling, filters, k, groups, pitch);
        Piece piece;
        #pragma omp for collapse(2) schedule(guided)
        for (I number = 0; number < pieces.count(); number++)
        for (I share = 0; share < shares; share++) {
            piece.take(pieces, tiling, number);
            inputs.hold(x, tiling, piece, true);
            const bool tainted = std::count(inputs.tainted.begin(), inputs.tainted.end(), true);
            if (tainted) taint_piece(taint, pitch, x, tiling, piece, inputs);
            if (!back) flat.find(piece);
            const I last_group = groups * (share + 1) / shares;
            for (I group = groups * share / shares; group < last_group; group++) {
                for (I c = 0; c < x.C; c += chunk) {
                    const I depth = least(chunk, x.C - c), size = depth * 9 * WIDE;
                    const T* w = filters + (group * x.C + c) * 9 * WIDE;
                    const I apart = groups * x.C * 9 * WIDE;
                    Ahead ahead;
                    ahead.add(w, size, taps, chunk * 9 * WIDE, apart), ahead.spread_over(36 * taps);
                    for (I first = 0; first < 36; first += 6) for (I tap = 0; tap < taps; tap++) {
                        take_row[first / 6](row, slab, w + tap * apart, depth);
                        for (I p = first; p < first + 6; p++) {
                            ahead.step(1);
                            inputs.each_span(piece, tap, [&](I from, I to, I blocks) {
                                product<true>(sums.at(p, 0, to), c || tap,
                                              inputs.at(p, c / WIDE, from), inputs.group,
                                              row + p % 6 * slab, blocks, depth);
                            });
                        }
                    }
                }
                for (I s = 0; s < piece.slices; s++)
                    put_slice(epilogue.at_depth(piece.z + s), piece, sums.at(0, 0, s * piece.count),
                              sums.position, group * WIDE, pixels,
                              tainted ? taint + s * 4 * pitch : nullptr, pitch, flat, s);
            }
        }
    }
}
"""

ARRANGE = r"""
// Filters as [tap along the depth][group of channels written][channel read][tap][2 L], turned round
// if they go `back`.
void arrange(const T* w, I outs, I ins, I depth, I back, T* arranged) {
    const I written = back ? ins : outs, read = back ? outs : ins, wide = 2 * L, taps = 9 * depth;
    const I groups = ceil_div(written, wide);
    #pragma omp parallel for collapse(2) schedule(static)
    for (I group = 0; group < groups; group++) for (I c = 0; c < read; c++)
        for (I z = 0; z < depth; z++) for (I i = 0, m = group * wide; i < wide; i++, m++) {
            T* const target = arranged + ((z * groups + group) * read + c) * 9 * wide + i;
            UNROLL for (int t = 0; t < 9; t++)
                target[t * wide] = m >= written ? 0
                                   : back       ? w[(c * ins + m + 1) * taps - 1 - 9 * z - t]
                                                : w[(m * ins + c) * taps + 9 * z + t];
        }
}
"""

CONVOLVE = BLOCKS + MULTIPLY + FLAT + _CONVOLVE
