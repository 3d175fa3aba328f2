"""The filter gradient by Winograd's F(4 x 4, 3 x 3), in C++.

Each of the 36 transformed positions is one matrix product over the 4 x 4 blocks. The result is
transformed back while it is still in the cache.
"""

from .winograd import MULTIPLY
from .winograd_blocks import BLOCKS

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
    const Vec a = (u[from] - u[2 * from]) * T(1. / 3), b = (u[from] + u[2 * from]) * T(1. / 3);
    const Vec half = u[3 * from] * T(-4. / 15), two = u[4 * from] * T(1. / 15);
    out[0] = u[0] + a + 4 * half + two, out[step] = b + 2 * (half - two);
    out[2 * step] = a + half + 4 * two + u[5 * from];
}
// taps[output][half][9] = what came `before`, if anything, plus the stack's.
NOINLINE void give_taps(Vec* taps, const Vec* before, const Vec* stack, I position) {
    for (I i = 0; i < 2 * WIDE; i++) {
        Vec rows[3][6], g[9];
        UNROLL for (int j = 0; j < 6; j++)
            to_three(stack + i + j * position, 6 * position, &rows[0][j], 6);
        UNROLL for (int r = 0; r < 3; r++) to_three(rows[r], 1, g + 3 * r, 1);
        UNROLL for (int t = 0; t < 9; t++)
            taps[9 * i + t] = before ? before[9 * i + t] + g[t] : g[t];
    }
}

// The corner of dw that a group of outputs and one of inputs make up, at one of `depth` taps.
struct Corner {
    double* dw;
    I outs, count, pitch, depth;
    Corner(double* all, I out, I in, I tap, I all_outs, I all_ins, I depth)
        : dw(all + 9 * ((out * all_ins + in) * depth + tap)), outs(least(WIDE, all_outs - out)),
          count(9 * least(WIDE, all_ins - in)), pitch(9 * all_ins * depth), depth(depth) {}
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
            for (I first = 0, run = depth == 1 ? count : 9; first < count; first += run) {
                double* const target = dw + o * pitch + first * depth;
                const T* const source = values + 9 * WIDE * o + first;
                I i = 0;
                for (; i + L / 2 <= run; i += L / 2) {
                    Wide sum = __builtin_convertvector(read<Narrow>(source + i), Wide);
                    if (add) sum += read<Wide>(target + i);
                    memcpy(target + i, &sum, sizeof sum);
                }
                for (; i < run; i++) target[i] = add ? target[i] + source[i] : source[i];
            }
        }
    }
};

// A thread owns a share of the pieces, and a band of the output channels, at a time. Pieces and
// shares depend on the shape alone and are added in order.
void add_pieces(const Map& x, const Map& dy, const Window& k, const Tiling& tiling,
                const Pieces& pieces, I start, I total, bool add, double* dw, double* db) {
    const I ins = ceil_div(x.C, WIDE), outs = ceil_div(dy.C, WIDE), corners = outs * ins * k.kd;
    const I size = corners * TAPS;
    I shares = 1;
    while (2 * shares <= least(total, 32) && 2 * shares * size * L <= 1 << 20) shares *= 2;
    const I bands = least(outs, ceil_div(omp_get_max_threads(), shares));
    Scratch<Vec> partial(total > 1 ? shares * size : 0);
    std::vector<double> biases(shares * outs * WIDE);
    const auto corner_of = [&](I i) {
        return Corner(dw, i / k.kd / ins * WIDE, i / k.kd % ins * WIDE, i % k.kd, dy.C, x.C, k.kd);
    };
    #pragma omp parallel
    {
        const AtWork at_work;
        Inputs inputs(x.C, pieces, k.kd, k.front);
        const Stack grads(WIDE, pieces.slices * pieces.blocks), sums(WIDE, WIDE);
        Scratch<Vec> taps(TAPS);
        Piece piece;
        #pragma omp for collapse(2) schedule(dynamic)
        for (I share = 0; share < shares; share++) for (I band = 0; band < bands; band++)
        for (I first = total * share / shares, end = total * (share + 1) / shares, turn = first;
             turn < end; turn++) {
            const bool finishing = shares == 1 && turn == end - 1;
            piece.take(pieces, tiling, start + turn);
            inputs.hold(x, tiling, piece, false);
            for (I out = outs * band / bands; out < outs * (band + 1) / bands; out++) {
                for (I s = 0; s < piece.slices; s++) for (const Segment& run : piece.runs)
                    take_grads(grads.at(0, 0, s * piece.count + run.at), grads.position,
                               dy.at_depth(piece.z + s), out * WIDE, run);
                for (I half = 0; half < 2; half++) {
                    Vec sum = {};  // position (1, 1) is the sum of a block
                    for (I i = 0; i < piece.slices * piece.count; i++)
                        sum += grads.at(7, 0, i)[half];
                    double* const own = &biases[(share * outs + out) * WIDE + half * L];
                    for (I i = 0; i < L; i++) own[i] += sum[i];
                }
                for (I i = out * ins * k.kd; i < (out + 1) * ins * k.kd; i++) {
                    const Corner corner = corner_of(i);
                    Vec* const own = total > 1 ? partial + share * size + i * TAPS : taps;
                    Ahead ahead;
                    if (finishing)
                        ahead.add(corner.dw, 0, corner.outs, corner.count * k.kd, corner.pitch);
                    ahead.add(own, 0, 1, TAPS, 0), ahead.spread_over(36);
                    for (I p = 0; p < 36; p++) {
                        ahead.step(1);
                        inputs.each_span(piece, i % k.kd, [&](I from, I to, I blocks) {
                            product<false>(sums.at(p, 0), to > 0, grads.at(p, 0, to), 0,
                                           inputs.at(p, i / k.kd % ins, from), WIDE, blocks);
                        });
                    }
                    give_taps(finishing ? taps : own, turn > first ? own : nullptr, sums.at(0, 0),
                              sums.position);
                    if (finishing) corner.put(taps, add);
                }
            }
        }
        #pragma omp for schedule(static) nowait
        for (I i = 0; i < (shares > 1 ? corners : 0); i++) {
            Vec* const own = partial + i * TAPS;
            for (I share = 1; share < shares; share++)
                for (I j = 0; j < TAPS; j++) own[j] += own[share * size + j];
            corner_of(i).put(own, add);
        }
    }
    for (I o = 0; o < dy.C; o++) {
        if (!add) db[o] = 0;
        for (I share = 0; share < shares; share++) db[o] += biases[share * outs * WIDE + o];
    }
}

void filter_grad(Map x, Map dy, Window k, I add, double* dw, double* db) {
    constexpr I IN_FLOAT = 340;  // pieces whose sum stays accurate before it goes to double
    const Tiling tiling(dy, k.top, k.left);
    const I wanted = Pieces::ranges_for(tiling, x.C, k.kd);
    const Pieces pieces(tiling, dy.D, x.C, k.kd, wanted + (wanted > 1 && wanted % 2 && dy.D == 1));
    for (I start = 0; start < pieces.count(); start += IN_FLOAT)
        add_pieces(x, dy, k, tiling, pieces, start, least(IN_FLOAT, pieces.count() - start),
                   add || start, dw, db);
}
"""

FILTER_GRAD = BLOCKS + MULTIPLY + _FILTER_GRAD
