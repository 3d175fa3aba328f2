"""C++ that takes maps to and from the domain of Winograd's F(4 x 4, 3 x 3).

A *block* is 4 x 4 outputs, and has 36 *positions* in that domain. The points are 0, 1, -1, 1/2,
-2 and infinity, which round a third less than the usual ones. Maps have their pixels innermost and
the domain its channels, so each transform also transposes. In a volume, each slice is transformed
once, and the taps along the depth are summed in the domain.
"""

from .patches import SEGMENTS
from .staging import TRANSPOSE

_BLOCKS = r"""
constexpr I WIDE = 2 * L;      // channels of a group
constexpr I ABREAST = L / 4;   // blocks that one vector of a map's row spans

// Vectors as [position][group of channels][block][2]. An odd number of cache lines lies between
// positions, so that their streams meet different sets.
struct Stack {
    I group, position;
    Scratch<Vec> vectors;
    Stack(I channels, I blocks)
        : group(2 * blocks), position((ceil_div(channels, WIDE) * blocks | 1) * 2),
          vectors(36 * position) {}
    INLINE Vec* at(I position_, I group_, I block = 0) const {
        return vectors + position_ * position + group_ * group + 2 * block;
    }
};

// One axis of the input transform. All but position 1 are made of differences, so that flat input
// gives exact zeros there, and a flat result.
INLINE void from_six(const Vec* d, Vec* out, I step) {
    const Vec even = d[4] - d[2], odd = d[3] - d[1];
    out[0] = (d[0] - d[2]) + even + T(1.5) * odd;
    out[step] = even + odd + T(1.5) * (d[3] + d[2]);
    out[2 * step] = even - odd + T(1.5) * (d[3] - d[2]);
    out[3 * step] = even + 2 * odd;
    out[4 * step] = even - T(.5) * odd;
    out[5 * step] = (d[5] - d[3]) - odd + T(1.5) * even;
}
// One axis of the output transform, and of its transpose, which the output gradient takes.
INLINE void to_four(const Vec* m, I from, Vec* out, I step) {
    const Vec a = m[from] + m[2 * from], b = m[from] - m[2 * from];
    const Vec half = m[3 * from], two = m[4 * from];
    out[0] = m[0] + a + (half + two), out[step] = b + T(.5) * half - 2 * two;
    out[2 * step] = a + T(.25) * half + 4 * two;
    out[3 * step] = b + m[5 * from] + T(.125) * half - 8 * two;
}
INLINE void from_four(const Vec* d, Vec* out, I step) {
    const Vec a = d[0] + d[2], b = d[1] + d[3];
    out[0] = d[0], out[step] = a + b, out[2 * step] = a - b, out[5 * step] = d[3];
    out[3 * step] = d[0] + T(.5) * d[1] + T(.25) * d[2] + T(.125) * d[3];
    out[4 * step] = d[0] - 2 * d[1] + 4 * d[2] - 8 * d[3];
}

// The ROWS rows of a map that a run of blocks reads, from (y, x), a vector at a time. The outputs
// read nothing from (bottom, right) on. There the last row and column repeat if `repeats`, so that
// a flat map stays flat; all else outside the map is zero.
template <int ROWS> struct Reader {
    const Map& map;
    I rows[ROWS], x, right, from, to, column;
    Lanes present[ROWS], inside, picks;
    bool repeats, all_rows = true, whole, roomy;
    INLINE Reader(const Map& map, I n, I y, I x, I bottom, I right, bool repeats)
        : map(map), x(x), right(right), repeats(repeats) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            const I row = repeats ? least(y + r, bottom - 1) : y + r;
            const bool there = row >= 0 && row < map.H;
            rows[r] = map.at(n, 0, most(0, least(row, map.H - 1)), 0);
            present[r] = Lanes{} - Lane(there), all_rows &= there;
        }
    }
    // Moves to the vector with this number, for the channels from `first` to `last`.
    INLINE void seek(I vector, I first, I last) {
        column = x + vector * L;
        whole = all_rows && column >= 0 && column + L <= least(map.W, right);
        if (whole) return;
        const Lanes wanted = lane_numbers() + Lane(most(column - right, -L));
        picks = lane_numbers();
        if (repeats && column + L > right) {
            const Lanes before = lane_numbers() - wanted - 1;
            picks = column >= right ? Lanes{} : wanted < 0 ? picks : before;
            column = least(column, right - 1);
        }
        from = least(L, most(0, -column)), to = most(from, least(L, map.W - column));
        inside = (picks >= Lane(from)) & (picks < Lane(to));
        roomy = rows[0] + first * map.plane + column >= 0 &&
                rows[ROWS - 1] + last * map.plane + column + L <= map.size;
    }
    INLINE Vec at_edge(I channel, int r) const {
        const I at = rows[r] + channel * map.plane + column;
        const I stop = present[r][0] ? to : 0;
        const Vec v = roomy ? load(map.data + at) : gather(map.data, at, 1, from, stop);
        return (Vec)((Lanes)shuffle(v, v, picks) & inside & present[r]);
    }
    INLINE Vec get(I channel, int r) const {
        if (!whole) return at_edge(channel, r);
        return load(map.data + (rows[r] + channel * map.plane + column));
    }
    // Asks for the next lines of these rows, and for the same place in the next group's channels.
    INLINE void ask_ahead(I channel) const {
        UNROLL for (int r = 0; r < ROWS; r++) {
            const I at = rows[r] + channel * map.plane + column;
            __builtin_prefetch((const void*)(uintptr_t(map.data) + at * sizeof(S) + 128));
            ask_for(map.data, at + WIDE * map.plane);
        }
    }
};

// Where the blocks of an H x W output lie in its input, whose padding is (top, left).
struct Tiling {
    I H, W, top, left, down, across, count;
    Tiling(const Map& out, I top, I left)
        : H(out.H), W(out.W), top(top), left(left), down(ceil_div(H, 4)), across(ceil_div(W, 4)),
          count(out.N * down * across) {}
    INLINE Reader<6> inputs(const Map& x, const Segment& run) const {
        const I right = least(W, 4 * (run.x + run.count)) + 2 - left;
        return Reader<6>(x, run.n, 4 * run.y - top, 4 * run.x - left, H + 2 - top, right, true);
    }
};

// Transforms one group of channels, from `first`, for a run of blocks. Channels past the last
// repeat it. Returns whether all was finite. If `cleaning`, what is not finite counts as zero.
NOINLINE bool take_inputs(Vec* stack, I position, const Map& x, I first, const Tiling& tiling,
                          const Segment& run, bool cleaning) {
    Reader<6> reader = tiling.inputs(x, run);
    Vec earlier[2][6][4] = {}, probes[2] = {};
    const I last = least(first + WIDE, x.C) - 1, count = run.count;
    for (I vector = 0; vector * L < 4 * count + 2; vector++) {
        reader.seek(vector, first, last);
        for (int half = 0; half < 2; half++) {
            Vec rows[6][L], d[6];
            for (I i = 0; i < L; i++) {
                const I channel = least(first + half * L + i, last);
                if (vector * L * sizeof(S) % 64 == 0) reader.ask_ahead(channel);
                if (reader.whole) UNROLL for (int r = 0; r < 6; r++) d[r] = reader.get(channel, r);
                else UNROLL for (int r = 0; r < 6; r++) d[r] = reader.at_edge(channel, r);
                if (cleaning) UNROLL for (int r = 0; r < 6; r++) d[r] = d[r] * 0 == 0 ? d[r] : 0;
                from_six(d, &rows[0][i], L);
                probes[0] += rows[0][i] * 0, probes[1] += rows[5][i] * 0;  // they hold all six
            }
            for (int r = 0; r < 6; r++) {
                Vec v[4 + L];
                UNROLL for (int i = 0; i < 4; i++) v[i] = earlier[half][r][i];
                UNROLL for (int i = 0; i < L; i++) v[4 + i] = rows[r][i];
                transpose(v + 4);
                UNROLL for (int i = 0; i < 4; i++) earlier[half][r][i] = v[L + i];
                UNROLL for (int j = 0; j < ABREAST; j++) {
                    const I block = vector * ABREAST + j - 1;
                    if (block >= 0 && block < count)
                        from_six(v + 4 * j, stack + 6 * r * position + 2 * block + half, position);
                }
            }
        }
    }
    return !any(probes[0] + probes[1] != 0);
}

// The cut of an output into *pieces*, each a range of the blocks of a slice in a few slices. Pieces
// that follow each other go down the depth.
struct Pieces {
    I D, blocks, ranges, slices, layers;
    // Fewer blocks pay more for transforming the filters. On 2 Zen 3 cores, in GFLOP/s of direct
    // work: 64 channels, 253 at 24 blocks and 285 at 96; 512 channels, 386 at 72 and 279 at 144.
    static I at_once(I channels, I taps) { return channels <= 128 && taps == 1 ? 96 : 72; }
    static I ranges_for(const Tiling& tiling, I channels, I taps) {
        return ceil_div(tiling.count, at_once(channels, taps) / taps);
    }
    Pieces(const Tiling& tiling, I D, I channels, I taps, I wanted)
        : D(D), blocks(least(round_up(ceil_div(tiling.count, wanted), 2), tiling.count)),
          ranges(ceil_div(tiling.count, blocks)),
          slices(ceil_div(D, ceil_div(D, most(at_once(channels, taps) / blocks, 1)))),
          layers(ceil_div(D, slices)) {}
    I count() const { return ranges * layers; }
};

struct Piece {
    I range, count, z, slices;
    Segments runs;
    void take(const Pieces& all, const Tiling& tiling, I number) {
        range = number / all.layers, z = number % all.layers * all.slices;
        count = least(all.blocks, tiling.count - range * all.blocks);
        slices = least(all.slices, all.D - z);
        find_segments(runs, range * all.blocks, count, 1, tiling.down, tiling.across);
    }
};

// The transformed slices that a piece reads, in a ring. Those that the next piece shares stay.
struct Inputs : Stack {
    I taps, front, slots, range = -1, first = 0, end = 0;
    std::vector<char> tainted;
    Inputs(I channels, const Pieces& all, I taps, I front)
        : Stack(channels, (all.slices + taps - 1) * all.blocks), taps(taps), front(front),
          slots(all.slices + taps - 1), tainted(slots) {}

    // If it `cleans`, what is not finite counts as zero, and taints its slice.
    void hold(const Map& x, const Tiling& tiling, const Piece& piece, bool cleans) {
        const I from = piece.z - front, to = from + piece.slices + taps - 1;
        for (I z = piece.range == range && from >= first ? most(from, end) : from; z < to; z++) {
            const I slot = floor_mod(z, slots);
            const Map image = x.at_depth(z);
            tainted[slot] = false;
            for (I c = 0; c < x.C; c += WIDE) {
                Vec* const start = at(0, c / WIDE, slot * piece.count);
                for (I p = 0; p < 36 && !within(z, x.D); p++)
                    memset(start + p * position, 0, 2 * piece.count * sizeof(Vec));
                for (const Segment& run : piece.runs) {
                    Vec* const target = start + 2 * run.at;
                    if (!within(z, x.D)) break;
                    if (!take_inputs(target, position, image, c, tiling, run, false) && cleans)
                        take_inputs(target, position, image, c, tiling, run, tainted[slot] = true);
                }
            }
        }
        range = piece.range, first = from, end = to;
    }
    // Calls `visit(first block here, first block of the piece, blocks)` on what one tap reads.
    template <class Visit> INLINE void each_span(const Piece& piece, I tap, Visit visit) const {
        const I slot = floor_mod(piece.z - front + tap, slots);
        const I some = least(piece.slices, slots - slot) * piece.count;
        visit(slot * piece.count, 0, some);
        if (const I rest = piece.slices * piece.count - some) visit(0, some, rest);
    }
};
"""

BLOCKS = SEGMENTS + TRANSPOSE + _BLOCKS
