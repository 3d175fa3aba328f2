"""Dense and grouped convolution in C++: forward and input gradient."""

from .patches import PATCHES
from .pointwise import POINTWISE

_LAYOUT = r"""
// The product's rows are the channels written, in blocks of MR; its depth is channels read x taps.
// Arranged filters are [group][class][block][channel read][tap of the class][MR]. A class holds the
// taps that reach one phase of a strided input gradient; the forward pass has a single class.
constexpr I MR = REGISTERS == 32 ? 8 : 4;

// Along one axis: the class of a tap, and how many taps are in the classes before a given one.
INLINE I class_of(I tap, I dilation, I stride) { return tap * dilation % stride; }
inline I taps_before(I which, I kernel, I dilation, I stride) {
    I count = 0;
    for (I tap = 0; tap < kernel; tap++) count += class_of(tap, dilation, stride) < which;
    return count;
}
inline I class_start(const Window& k, I row_class, I column_class) {
    const I above = taps_before(row_class, k.kh, k.dy, k.sy);
    const I rows = taps_before(row_class + 1, k.kh, k.dy, k.sy) - above;
    return above * k.kw + rows * taps_before(column_class, k.kw, k.dx, k.sx);
}
"""

_ARRANGE = r"""
// Winograd's kernels take `wide` blocks, of two vectors.
void arrange(const T* w, I groups, I outs, I ins, Window k, I transposed, I wide, T* arranged) {
    const I rows = wide ? 2 * L : MR;
    if (!transposed) k.sy = k.sx = 1;
    const I M = transposed ? ins : outs, depth = transposed ? outs : ins;
    const I taps = k.kh * k.kw, blocks = ceil_div(M, rows);
    const I m_step = transposed ? taps : ins * taps, c_step = transposed ? ins * taps : taps;
    std::vector<I> start(taps), rank(taps), members(taps);
    for (I t = 0; t < taps; t++) {
        start[t] = class_start(k, class_of(t / k.kw, k.dy, k.sy), class_of(t % k.kw, k.dx, k.sx));
        rank[t] = members[start[t]]++;
    }
    #pragma omp parallel for collapse(2) schedule(static)
    for (I g = 0; g < groups; g++) for (I block = 0; block < blocks; block++)
        for (I c = 0; c < depth; c++) for (I t = 0; t < taps; t++) {
            T* target = arranged + ((g * taps + start[t]) * blocks * depth +
                                    (block * depth + c) * members[start[t]] + rank[t]) * rows;
            const T* source = w + g * outs * ins * taps + c * c_step + t;
            for (I i = 0, m = block * rows; i < rows; i++, m++)
                target[i] = m < M ? source[m * m_step] : 0;
        }
}
"""

_MULTIPLY = r"""
constexpr I NV = 3, PANEL = NV * L;      // a register tile is MR channels x PANEL pixels
constexpr I PIXELS = 10 * 96 / sizeof(T);  // most pixels of a task, before rounding to panels
constexpr I DEPTH = 192;                 // filter elements per pass; PIXELS x DEPTH stays in L2

// c (+)= a b, for a of [depth][MR] and b of [depth][PANEL].
INLINE void multiply(T* c, I pitch, bool add, const T* a, const T* b, I depth) {
    Vec sums[MR][NV] = {};
    _Pragma("GCC unroll 2") for (const T* end = a + depth * MR; a != end; a += MR, b += PANEL) {
        Vec pixels[NV];
        UNROLL for (int v = 0; v < NV; v++) pixels[v] = load(b + v * L);
        UNROLL for (int m = 0; m < MR; m++) {
            const Vec weight = splat(a[m]);
            UNROLL for (int v = 0; v < NV; v++) sums[m][v] += weight * pixels[v];
        }
    }
    UNROLL for (int m = 0; m < MR; m++)
        UNROLL for (int v = 0; v < NV; v++) {
            T* at = c + m * pitch + v * L;
            store(at, add ? sums[m][v] + load(at) : sums[m][v]);
        }
}
"""

_CONVOLVE = r"""
// Pixel (y, x) of an H x W grid reads the source with steps (sy, sx) and these taps, and is
// written to (top + y * down, left + x * across).
struct Product { Taps rows, columns; I sy, sx, H, W, top, left, down, across, first_tap; };

// A thread owns a range of pixels and a range of channels at a time. Every output is summed in
// the same order however the work is shared.
void run_product(const Map& source, const T* filters, I groups, I all_taps, const Product& p,
                 const Epilogue& epilogue) {
    const I M = epilogue.out.C / groups, depth = source.C / groups, blocks = ceil_div(M, MR);
    const I taps = p.rows.size() * p.columns.size(), total = source.N * p.H * p.W;
    const I threads = omp_get_max_threads();
    I ranges = ceil_div(total, PIXELS), shares = 1;
    if (ranges * groups < 8 * threads && ranges * groups % threads)
        shares = least(threads, ceil_div(M, 32));
    if (shares == 1 && groups % threads) ranges = round_up(ranges, threads);
    const I pixels = round_up(ceil_div(total, ranges), PANEL), pitch = pixels + L;
    ranges = ceil_div(total, pixels);
    const I passes = taps ? least(depth, ceil_div(depth * taps, DEPTH)) : 1;
    const I chunk = ceil_div(depth, passes), apart = chunk * taps * PANEL + L;
    // Whether the output's rows follow each other in memory, so one sample's go out as one run.
    const bool flat = p.down * p.across == 1 && epilogue.flat(p.W);
    #pragma omp parallel
    {
        const AtWork at_work;
        Scratch<T> packed(pixels / PANEL * apart);
        Scratch<T> sums((passes > 1 ? ceil_div(blocks, shares) : 1) * MR * pitch);
        std::vector<Patch> patches(taps);
        Segments segments, following, runs;
        #pragma omp for collapse(3) schedule(guided)
        for (I g = 0; g < groups; g++) for (I range = 0; range < ranges; range++)
        for (I share = 0; share < shares; share++) {
            const I count = least(pixels, total - range * pixels), panels = ceil_div(count, PANEL);
            find_segments(segments, range * pixels, count, p.H, p.W);
            runs.clear();
            for (const Segment& s : segments)
                if (flat && !runs.empty() && runs.back().n == s.n) runs.back().count += s.count;
                else runs.push_back(s);
            Patch* patch = patches.data();
            for (const Tap& row : p.rows) for (const Tap& column : p.columns)
                    patch++->plan(segments, source, p.sy, p.sx, row.shift, column.shift,
                                  {panels * NV, NV, apart});
            const I first_block = blocks * share / shares,
                    last_block = blocks * (share + 1) / shares;
            const T* arranged = filters + (g * all_taps + p.first_tap) * blocks * depth * MR;
            for (I first = 0; first < depth; first += chunk) {
                const I channels = least(chunk, depth - first);
                for (I c = 0; c < channels; c++) for (I t = 0; t < taps; t++)
                    patches[t].copy(packed + (c * taps + t) * PANEL, source, g * depth + first + c);
                const bool finishing = first + channels == depth;
                const I next = least(range + 1, ranges - 1) * pixels,
                        after = finishing ? 0 : first + chunk;
                if (finishing)
                    find_segments(following, next, least(pixels, total - next), p.H, p.W);
                Ahead sources;
                if (taps)
                    look_at(sources, source, finishing ? following : segments, g * depth + after,
                            least(chunk, depth - after), p.sy, p.sx,
                            most(p.rows.front().shift, p.rows.back().shift) * source.row);
                sources.spread_over((last_block - first_block) * panels);
                for (I block = first_block; block < last_block; block++) {
                    Ahead targets;
                    if (finishing && p.down * p.across == 1)
                        epilogue.each_map([&](const Map& map) {
                            look_at(targets, map, segments, g * M + block * MR, MR);
                        });
                    targets.spread_over(panels);
                    T* c = sums + (passes > 1 ? (block - first_block) * MR * pitch : 0);
                    const T* a = arranged + (block * depth + first) * taps * MR;
                    for (I i = 0; i < panels; i++) {
                        sources.step(1), targets.step(1);
                        multiply(c + i * PANEL, pitch, first > 0, a, packed + i * apart,
                                 channels * taps);
                    }
                    if (!finishing) continue;
                    for (I m = block * MR; m < least(M, (block + 1) * MR); m++, c += pitch)
                        for (const Segment& s : runs) {
                            const I y = p.top + s.y * p.down, x = p.left + s.x * p.across;
                            if (p.across == 1)
                                epilogue.put(s.n, g * M + m, y, x, 1, s.count, c + s.at, 0);
                            else
                                epilogue.put_spread(s.n, g * M + m, y, x, s.count, c + s.at,
                                                    p.across);
                        }
                }
            }
        }
    }
}

void convolve(Map source, const T* filters, I groups, Window k, I transposed, Epilogue epilogue) {
    if (suits_pointwise(source, groups, k, epilogue)) {
        const bool plain = !epilogue.has_add && !epilogue.has_gate &&
                           epilogue.low == -INF && epilogue.high == INF;
        return (plain ? run_pointwise<0> : run_pointwise<2>)(source, filters, epilogue);
    }
    const I H = epilogue.out.H, W = epilogue.out.W;
    std::vector<Product> products;
    if (!transposed)
        products.push_back({forward_taps(k.kh, k.dy, k.top), forward_taps(k.kw, k.dx, k.left),
                            k.sy, k.sx, H, W, 0, 0, 1, 1, 0});
    else
        for (I y = 0; y < least(k.sy, H); y++) for (I x = 0; x < least(k.sx, W); x++)
                products.push_back(
                    {backward_taps(k.kh, k.dy, k.top, k.sy, y),
                     backward_taps(k.kw, k.dx, k.left, k.sx, x), 1, 1, ceil_div(H - y, k.sy),
                     ceil_div(W - x, k.sx), y, x, k.sy, k.sx,
                     class_start(k, floor_mod(y + k.top, k.sy), floor_mod(x + k.left, k.sx))});
    for (const Product& p : products)
        run_product(source, filters, groups, k.kh * k.kw, p, epilogue);
}
"""

ARRANGE = _LAYOUT + _ARRANGE
CONVOLVE = PATCHES + _LAYOUT + _MULTIPLY + POINTWISE + _CONVOLVE
