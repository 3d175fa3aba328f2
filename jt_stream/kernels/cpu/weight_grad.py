"""The tiled weight gradient in C++, a cache-sized range of pixels at a time.

The product's rows are the output channels, its columns the input channels times the taps, and its
depth the pixels.
"""

from .patches import PATCHES
from .staging import TRANSPOSE

_FILTER_GRAD = r"""
constexpr I MR = REGISTERS == 32 ? 12 : 6, WIDE = 2 * L;  // a register tile is MR x WIDE of dw
constexpr I PIXELS = PAIR * 1024 / sizeof(T);  // per range: WIDE columns of it stay in L1
constexpr I PITCH = (1024 + 64) / sizeof(T);   // in words
constexpr I ROWS = 192;        // of dw per task: that much of dy stays in L2
constexpr I COLUMNS = 1152;    // of dw per task

// dw[m][k] (+)= the sum over words of a[m][word] b[word][k], for m < R and k < columns.
template <int R, int NV, class Sum>
INLINE void multiply(Sum* dw, I dw_pitch, I rows, I columns, bool add, const T* a, const T* b,
                     I count) {
    Vec sums[R][NV] = {};
    for (I m = 0; m < rows; m++)
        UNROLL for (I k = 0; k < NV * L + 1; k += 64 / sizeof(Sum))
            __builtin_prefetch(dw + m * dw_pitch + least(k, columns - 1), 1);
    _Pragma("GCC unroll 2") for (const T* end = a + count; a != end; a++, b += WIDE) {
        Vec seen[NV];
        UNROLL for (int v = 0; v < NV; v++) seen[v] = load(b + v * L);
        UNROLL for (int m = 0; m < R; m++) {
            const Vec upstream = splat_word(a + m * PITCH);
            UNROLL for (int v = 0; v < NV; v++)
                sums[m][v] = multiply_add(upstream, seen[v], sums[m][v]);
        }
    }
    alignas(64) T values[R][NV * L];
    UNROLL for (int m = 0; m < R; m++)
        UNROLL for (int v = 0; v < NV; v++) store(values[m] + v * L, sums[m][v]);
    for (I m = 0; m < rows; m++, dw += dw_pitch) {
        if (columns == NV * L && add) {
            _Pragma("omp simd") for (int k = 0; k < NV * L; k++) dw[k] += values[m][k];
        } else if (columns == NV * L) {
            _Pragma("omp simd") for (int k = 0; k < NV * L; k++) dw[k] = values[m][k];
        } else
            for (I k = 0; k < columns; k++) dw[k] = add ? dw[k] + values[m][k] : values[m][k];
    }
}

// The same for any number of rows. Those past the last are computed from spare memory and dropped.
template <int NV, class Sum>
NOINLINE void product(Sum* dw, I dw_pitch, I rows, I columns, bool add, const T* a, const T* b,
                      I count, Ahead& near, Ahead& far) {
    for (I m = 0; m < rows;) {
#define TILE_OF(R) \
    (multiply<R, NV>(dw + m * dw_pitch, dw_pitch, least(R, rest), columns, add, a + m * PITCH, b, \
                     count), \
     m += R)
        near.step(1), far.step(1);
        const I rest = rows - m;
        if (rest > 2 * MR / 3 && rest != 4 * MR / 3) TILE_OF(MR);
        else TILE_OF(2 * MR / 3);
#undef TILE_OF
    }
}

// L rows, PITCH apart, become L columns of [word][WIDE].
NOINLINE void turn(T* columns, const T* rows, I count) {
    for (I pixel = 0; pixel < count; pixel += L) {
        Vec v[L];
        UNROLL for (int i = 0; i < L; i++) v[i] = load(rows + i * PITCH + pixel);
        transpose(v);
        UNROLL for (int i = 0; i < L; i++) store(columns + (pixel + i) * WIDE, v[i]);
    }
}

INLINE double row_sum(const Factor* row, I count) {
    Vec sums[2] = {};
    I i = 0;
    for (; i + 2 * L <= count; i += 2 * L) sums[0] += load(row + i), sums[1] += load(row + i + L);
    if (i < count) sums[0] += load(row + i);
    return lane_sum(sums[0] + sums[1]);
}

// A thread owns a rectangle of dw and a share of the pixels at a time. Ranges and shares depend on
// the shape alone and are added in order, in the type of dw, so the thread count cannot change
// a bit. Large filters have rectangles enough for all threads, and so a single share.
template <class Sum> void filter_grad(Map x, Map dy, I groups, Window k, I add, Sum* dw, Sum* db) {
    const I M = dy.C / groups, depth = x.C / groups, taps = k.kd * k.kh * k.kw;
    const I K = depth * taps;
    const Steps stride = {k.sz, k.sy, k.sx};
    const I total = dy.N * dy.D * dy.H * dy.W;
    const I pixels = round_up(ceil_div(total, ceil_div(total, PIXELS)), PAIR * L);
    const I ranges = ceil_div(total, pixels);
    const I rows = round_up(ceil_div(M, ceil_div(M, ROWS)), 2), bands = ceil_div(M, rows);
    I strips = ceil_div(K, COLUMNS);
    const I size = dy.C * (K + 1), wanted = ceil_div(32, groups * bands * strips);
    I shares = 1;
    while (2 * shares <= least(least(wanted, ranges / 4), (1 << 20) / size)) shares *= 2;
    // Columns are independent, so their cut may follow the threads.
    const I threads = omp_get_max_threads(), others = groups * bands * shares;
    while (others * strips < 4 * threads && others * strips % threads &&
           K >= 2 * WIDE * (strips + 1))
        strips++;
    const I columns = round_up(ceil_div(K, strips), WIDE);
    strips = ceil_div(K, columns);
    Scratch<Sum> partial((shares - 1) * size);  // the first share goes straight into dw and db
    #pragma omp parallel
    {
        const AtWork at_work;
        Scratch<T> upstream((rows + MR) * PITCH), seen(L * PITCH), turned(pixels / PAIR * WIDE);
        memset(seen, 0, L * PITCH * sizeof(T));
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
            for (I m = height; m < height + MR / 2; m++)
                memset(upstream + m * PITCH, 0, pixels * sizeof(Factor));
            for (I range = ranges * share / shares; range < ranges * (share + 1) / shares;
                 range++) {
                const I some = least(pixels, total - range * pixels);
                const I count = round_up(some, PAIR * L), words = ceil_div(some, PAIR);
                const Panels row = {count / L, count / L, 0};
                find_segments(segments, range * pixels, some, dy.D, dy.H, dy.W);
                plain.plan(segments, dy, {1, 1, 1}, {}, row);
                for (I t = 0; t < taps; t++)
                    patches[t].plan(segments, x, stride,
                                    {t / k.kw / k.kh * k.dz - k.front,
                                     t / k.kw % k.kh * k.dy - k.top, t % k.kw * k.dx - k.left},
                                    row);
                for (I m = 0; m < height; m++) {
                    Factor* const own = (Factor*)(upstream + m * PITCH);
                    plain.copy(own, dy, top + m);
                    if (strip == 0) biases[m] += row_sum(own, count);
                }
                const I next = least(range + 1, ranges - 1) * pixels, tiles = ceil_div(height, MR);
                find_segments(following, next, least(pixels, total - next), dy.D, dy.H, dy.W);
                Ahead far;
                look_at(far, dy, following, top, height);
                far.spread_over(tiles * ceil_div(right - left, WIDE));
                I channel = g * depth + left / taps, tap = left % taps;
                for (I j = left; j < right; j += WIDE) {
                    const I width = least(WIDE, right - j);
                    // The channels that the next columns start on, as the last row of taps sees
                    // them.
                    const I after = j + WIDE < right ? j + WIDE : left;
                    const I first = ceil_div(after, taps);
                    Ahead near;
                    look_at(near, x, after > j ? segments : following, g * depth + first,
                            ceil_div(least(after + WIDE, right), taps) - first, stride,
                            ((k.kh - 1) * k.dy - k.top) * x.row +
                                ((k.kd - 1) * k.dz - k.front) * x.slice);
                    near.spread_over(tiles);
                    for (I i = 0; i < width; i++) {
                        patches[tap].copy((Factor*)(seen + i % L * PITCH), x, channel);
                        if (++tap == taps) tap = 0, channel++;
                        if (i % L == L - 1 || i == width - 1)
                            turn(turned + i / L * L, seen, count / PAIR);
                    }
                    (width > L ? product<2, Sum> : product<1, Sum>)(
                        weights + j, K, height, width, started, upstream, turned, words, near, far);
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

FILTER_GRAD = PATCHES + TRANSPOSE + _FILTER_GRAD
