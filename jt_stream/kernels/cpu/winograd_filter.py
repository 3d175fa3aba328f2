"""The filter gradient by Winograd's F(4 x 4, 3 x 3), in C++.

For each position, it is one matrix product over blocks. The result leaves the domain in the cache.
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
    const Vec a = (u[from] + u[2 * from]) * T(-1. / 6), b = (u[from] - u[2 * from]) * T(-1. / 6);
    const Vec c = u[3 * from] + u[4 * from], e = u[3 * from] - u[4 * from];
    out[0] = u[0] * T(.25) + a + c * T(1. / 24), out[step] = b + e * T(1. / 12);
    out[2 * step] = a + c * T(1. / 6) + u[5 * from];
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
                    double* const own = &biases[(share * outs + out) * WIDE + half * L];
                    for (I i = 0; i < L; i++) own[i] += sum[i];
                }
            }
            for (I in = ins * band / bands; in < ins * (band + 1) / bands; in++) {
                for (const Segment& run : runs)
                    take_inputs(inputs.at(0, 0, run.at), inputs.position, x, in * WIDE, tiling,
                                run, false);
                for (I out = 0; out < outs; out++) {
                    const Corner corner(dw, out * WIDE, in * WIDE, dy.C, x.C);
                    Vec* const own =
                        ranges > 1 ? partial + share * size + (in * outs + out) * TAPS : taps;
                    Ahead ahead;
                    if (finishing) ahead.add(corner.dw, 0, corner.outs, corner.count, corner.pitch);
                    ahead.add(own, 0, 1, TAPS, 0), ahead.spread_over(36);
                    for (I p = 0; p < 36; p++) {
                        ahead.step(1);
                        product<false>(sums.at(p, 0), false, grads.at(p, out), 0, inputs.at(p, 0),
                                       WIDE, count);
                    }
                    give_taps(finishing ? taps : own, turn ? own : nullptr, sums.at(0, 0),
                              sums.position);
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
        add_blocks(x, dy, tiling, start, least(IN_FLOAT, tiling.count - start), add || start, dw,
                   db);
}
"""

FILTER_GRAD = BLOCKS + MULTIPLY + _FILTER_GRAD
