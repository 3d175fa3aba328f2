"""The tiled weight gradient in C++, a cache-sized range of pixels at a time."""

from .patches import PATCHES

_FILTER_GRAD = r"""
constexpr I MR = REGISTERS == 32 ? 6 : 3, KR = 4;  // a register tile is MR rows x KR columns of dw
// Machines with 32 registers have caches to match, and need longer sums to pay for adding up lanes.
constexpr I ROOM = REGISTERS == 32 ? 2 : 1;
constexpr I PIXELS = 3072 / sizeof(T);  // per range: KR patch rows stay in L1
constexpr I ROWS = 96;  // of dw per task: that much of dy stays in L2
constexpr I COLUMNS = 1152;             // of dw per task
typedef T Quad __attribute__((vector_size(4 * sizeof(T))));

// The sums of the lanes of four vectors.
INLINE Quad lane_sums(const Vec (&v)[4]) {
    Quad sums = {};
    if (L < 4) {
        UNROLL for (int i = 0; i < 4; i++) sums[i] = v[i][0] + v[i][1];
        return sums;
    }
    const Lanes n = lane_numbers(), even = (n & ~3) + (n & 1) * 2 + (n >> 1 & 1) * Lane(L);
    auto pairs = [&](Vec a, Vec b) { return shuffle(a, b, even) + shuffle(a, b, even + 1); };
    const Vec quads = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
    UNROLL for (int i = 0; i < L / 4; i++) sums += read<Quad>((const T*)&quads + 4 * i);
    return sums;
}

// dw[m][k] (+)= dot(a[m], b[k]) for m < R and k < columns; rows of a and b are `pitch` apart.
template <int R, class Sum>
INLINE void dot_tile(Sum* dw, I dw_pitch, I columns, bool add, const T* a, const T* b, I pitch,
                     I count) {
    typedef Sum Sums __attribute__((vector_size(4 * sizeof(Sum))));
    Vec sums[R][KR] = {};
    UNROLL for (int m = 0; m < R; m++) __builtin_prefetch(dw + m * dw_pitch + columns - 1, 1);
    for (const T* end = a + count; a != end; a += L, b += L) {
        Vec rows[R];
        UNROLL for (int m = 0; m < R; m++) rows[m] = pinned(load(a + m * pitch));
        UNROLL for (int k = 0; k < KR; k++) {
            const Vec column = pinned(load(b + k * pitch));
            UNROLL for (int m = 0; m < R; m++) sums[m][k] += rows[m] * column;
        }
    }
    UNROLL for (int m = 0; m < R; m++, dw += dw_pitch) {
        const Quad quad = lane_sums(sums[m]);
        Sums totals = {quad[0], quad[1], quad[2], quad[3]};
        if (columns == KR) {
            Sums before = {};
            if (add) memcpy(&before, dw, sizeof before), totals += before;
            memcpy(dw, &totals, sizeof totals);
        } else {
            UNROLL for (int k = 0; k < KR - 1; k++)
                if (k < columns) dw[k] = add ? dw[k] + totals[k] : totals[k];
        }
    }
}

double row_sum(const T* row, I count) {
    Vec sums[4] = {};
    I i = 0;
    for (; i + 4 * L <= count; i += 4 * L)
        UNROLL for (int j = 0; j < 4; j++) sums[j] += load(row + i + j * L);
    for (; i < count; i += L) sums[0] += load(row + i);
    const Quad q = lane_sums(sums);
    return double(q[0]) + q[1] + q[2] + q[3];
}

// A thread owns a rectangle of dw and a share of the pixels at a time. Ranges and shares depend on
// the shape alone and are added in order, in the type of dw, so the thread count cannot change
// a bit. Large filters have rectangles enough for all threads, and so a single share.
template <class Sum> void filter_grad(Map x, Map dy, I groups, Window k, I add, Sum* dw, Sum* db) {
    const I M = dy.C / groups, depth = x.C / groups, taps = k.kh * k.kw, K = depth * taps;
    // The room goes to longer ranges where arithmetic rules, and otherwise to more rows. On 2 Zen 4
    // cores, long against short: 3 x 3 on 256 channels, 92% against 84% of peak; 1 x 1 to 64, 47%
    // against 65%.
    const I longer = taps > 1 && M >= 32 ? ROOM : 1, total = dy.N * dy.H * dy.W;
    const I pixels = round_up(ceil_div(total, ceil_div(total, PIXELS * longer)), L);
    const I ranges = ceil_div(total, pixels), pitch = PIXELS * ROOM + 64 / sizeof(T);
    // Few columns go through dy so fast that the next range of it must fit in L2 as well.
    const I tallest = ROWS * ROOM / longer / (K < 192 && longer == 1 ? 2 : 1);
    const I rows = round_up(ceil_div(M, ceil_div(M, tallest)), MR), bands = ceil_div(M, rows);
    const I columns = round_up(ceil_div(K, ceil_div(K, COLUMNS)), KR),
            strips = ceil_div(K, columns);
    const I rectangles = groups * bands * strips, size = dy.C * (K + 1);
    const I shares =
        least(ceil_div(ranges, 2), most(1, least(ceil_div(64, rectangles), (1 << 20) / size)));
    Scratch<Sum> partial((shares - 1) * size);  // the first share goes straight into dw and db
    #pragma omp parallel
    {
        const AtWork at_work;
        Scratch<T> upstream(rows * pitch), seen(KR * pitch);
        memset(seen, 0, KR * pitch * sizeof(T));
        std::vector<Patch> patches(taps);
        Patch plain;
        Segments segments, following;
        #pragma omp for collapse(4) schedule(dynamic)
        for (I g = 0; g < groups; g++) for (I band = 0; band < bands; band++)
        for (I strip = 0; strip < strips; strip++) for (I share = 0; share < shares; share++) {
            const I top = g * M + band * rows, height = least(rows, M - band * rows);
            const I left = strip * columns, right = least(K, left + columns);
            Sum* weights = (share ? partial + (share - 1) * size : dw) + top * K;
            Sum* biases = (share ? partial + (share - 1) * size + dy.C * K : db) + top;
            bool started = add && !share;
            if (!started && strip == 0) std::fill(biases, biases + height, 0.0);
            for (I range = ranges * share / shares; range < ranges * (share + 1) / shares;
                 range++) {
                const I some = least(pixels, total - range * pixels), count = round_up(some, L);
                const Panels row = {count / L, count / L, 0};
                find_segments(segments, range * pixels, some, dy.H, dy.W);
                plain.plan(segments, dy, 1, 1, 0, 0, row);
                for (I t = 0; t < taps; t++)
                    patches[t].plan(segments, x, k.sy, k.sx, t / k.kw * k.dy - k.top,
                                    t % k.kw * k.dx - k.left, row);
                for (I m = 0; m < height; m++) {
                    plain.copy(upstream + m * pitch, dy, top + m);
                    if (strip == 0) biases[m] += row_sum(upstream + m * pitch, count);
                }
                const I next = least(range + 1, ranges - 1) * pixels, tiles = ceil_div(height, MR);
                find_segments(following, next, least(pixels, total - next), dy.H, dy.W);
                Ahead far;
                look_at(far, dy, following, top, height);
                far.spread_over(tiles * ceil_div(right - left, KR));
                for (I j = left; j < right; j += KR) {
                    const I width = least(KR, right - j);
                    // The channels that the next columns start on, as the last row of taps sees
                    // them.
                    const I after = j + KR < right ? j + KR : left, first = ceil_div(after, taps);
                    Ahead near;
                    look_at(near, x, after > j ? segments : following, g * depth + first,
                            ceil_div(least(after + KR, right), taps) - first, k.sy, k.sx,
                            ((k.kh - 1) * k.dy - k.top) * x.row);
                    near.spread_over(tiles);
                    for (I i = 0; i < width; i++)
                        patches[(j + i) % taps].copy(seen + i * pitch, x,
                                                     g * depth + (j + i) / taps);
                    for (I m = 0; m < height;) {
#define TILE_OF(R) \
    (dot_tile<R>(weights + m * K + j, K, width, started, upstream + m * pitch, seen, pitch, \
                 count), \
     m += R)
                        near.step(1), far.step(1);
                        const I rest =
                            height - m;  // 4 goes as 2 + 2: a single row has too few chains
                        if (rest >= MR && rest != 4) TILE_OF(MR);
                        else if (rest >= 2) TILE_OF(2);
                        else TILE_OF(1);
#undef TILE_OF
                    }
                }
                started = true;
            }
        }
        if (shares > 1) {
            #pragma omp for schedule(static)
            for (I o = 0; o < dy.C; o++)
                for (I share = 1; share < shares; share++) {
                    const Sum* part = partial + (share - 1) * size;
                    #pragma omp simd
                    for (I j = 0; j < K; j++) dw[o * K + j] += part[o * K + j];
                    db[o] += part[dy.C * K + o];
                }
        }
    }
}
"""

FILTER_GRAD = PATCHES + _FILTER_GRAD
