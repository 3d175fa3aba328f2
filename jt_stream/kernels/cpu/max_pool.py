"""Max-pool in C++."""

from .staging import STAGING

_FORWARD = r"""
// For each of `count` windows along an axis, the position of its first tap inside the map, or -1.
std::vector<I> first_inside(I count, I kernel, I stride, I dilation, I pad, I size) {
    std::vector<I> firsts(count);
    for (I i = 0; i < count; i++) {
        const I start = i * stride - pad, tap = most(0, ceil_div(-start, dilation));
        firsts[i] = tap < kernel && start + tap * dilation < size ? start + tap * dilation : -1;
    }
    return firsts;
}

struct Candidate { I at; Lane distance; };  // in the staged block, and from the window's corner
constexpr Lane NOBODY = -1;

// A thread owns one block of one channel at a time. Padding is staged as minus infinity and a
// candidate must be greater to win, so padding never does and the first of equals stays. Windows
// in which nothing won are given their first real element afterwards.
template <class Index> void forward(Map x, Window k, Sink sink, I indexed, Index* indices) {
    typedef Index Indices __attribute__((vector_size(L * sizeof(Index))));
    const Map& out = sink.out;
    const Taps rows = forward_taps(k.kh, k.dy, k.top), columns = forward_taps(k.kw, k.dx, k.left);
    const Stencil stencil(rows, columns, k.sy, k.sx, out.H, out.W, false);
    const Blocks& b = stencil.blocks;
    std::vector<Candidate> candidates;
    for (const Tap& row : rows) for (const Tap& column : columns)
            candidates.push_back({stencil.offset(row.shift, column.shift),
                                  Lane(row.index * k.dy * x.W + column.index * k.dx)});
    const std::vector<I> first_row = first_inside(out.H, k.kh, k.sy, k.dy, k.top, x.H);
    const std::vector<I> first_column = first_inside(out.W, k.kw, k.sx, k.dx, k.left, x.W);
    const I down = stencil.step(), out_down = stencil.result_step();
    const Indices spacing = __builtin_convertvector(lane_numbers(), Indices) * Index(k.sx);
    #pragma omp parallel
    {
        const FlushSubnormals flush;
        Scratch<T> staged(stencil.size), maxima(b.rows * b.columns);
        Scratch<Lane> winners(b.rows * b.columns);
        #pragma omp for collapse(4) schedule(static)
        for (I n = 0; n < x.N; n++) for (I c = 0; c < x.C; c++)
        for (I strip = 0; strip < b.strips; strip++) for (I band = 0; band < b.bands; band++) {
            const Block block(b, band, strip);
            stencil.load_block(staged, x, n, c, block, -INF);
            const I place = ((n * x.C + c) * out.H + block.y) * out.W + block.x;
            Ahead ahead;
            stencil.look_below(ahead, x, n, c, block);
            sink.look_at(ahead, n, c, block.y, block.x, block.rows, block.columns);
            if (indexed) ahead.add(indices, place, block.rows, block.columns, out.W);
            ahead.spread_over(block.vectors());
            Lanes unclaimed = {};
            for (I y = 0; y < block.rows; y += b.quad_rows)
                for (I j = 0; j < block.columns; j += b.quad_columns) {
                    ahead.step(QUAD);
                    const T* corner = staged + y * stencil.pitch + j;
                    Vec best[QUAD];
                    Lanes winner[QUAD], nan = {};
                    UNROLL for (int r = 0; r < QUAD; r++)
                        best[r] = splat(-INF), winner[r] = Lanes{} + NOBODY;
                    for (const Candidate& candidate : candidates)
                        UNROLL for (int r = 0; r < QUAD; r++) {
                            const Vec v = pinned(load(corner + candidate.at + r * down));
                            nan |= v != v;
                            const Lanes wins = v > best[r];
                            best[r] = wins ? v : best[r];
                            winner[r] = wins ? Lanes{} + candidate.distance : winner[r];
                        }
                    if (any(nan))  // rare: backwards, so that the first NaN is the last to be taken
                        for (I i = candidates.size(); i--;)
                            UNROLL for (int r = 0; r < QUAD; r++) {
                                const Vec v = load(corner + candidates[i].at + r * down);
                                best[r] = v != v ? v : best[r];
                                winner[r] = v != v ? Lanes{} + candidates[i].distance : winner[r];
                            }
                    UNROLL for (int r = 0; r < QUAD; r++) {
                        const I at = y * b.columns + j + r * out_down;
                        store(maxima + at, best[r]);
                        memcpy(winners + at, &winner[r], sizeof(Lanes));
                    }
                }
            sink.put(n, c, block.y, block.x, block.rows, block.columns, maxima, b.columns);
            if (!indexed) continue;
            Index* const first = indices + place;
            for (I r = 0; r < block.rows; r++) {
                const I corner = ((block.y + r) * k.sy - k.top) * x.W + block.x * k.sx - k.left;
                const Lane* row = winners + r * b.columns;
                Index* target = first + r * out.W;
                if (block.columns < L)
                    for (I j = 0; j < block.columns; j++)
                        target[j] = corner + j * k.sx + row[j], unclaimed[0] |= -(row[j] == NOBODY);
                else
                    for (I next = 0; next < block.columns; next += L) {
                        const I j = least(next, block.columns - L);
                        const Lanes winner = read<Lanes>(row + j);
                        unclaimed |= winner == NOBODY;
                        const Indices index = __builtin_convertvector(winner, Indices) + spacing +
                                              Index(corner + j * k.sx);
                        memcpy(target + j, &index, sizeof index);
                    }
            }
            if (any(unclaimed))
                for (I r = 0; r < block.rows; r++) for (I j = 0; j < block.columns; j++) {
                    const I y = first_row[block.y + r], column = first_column[block.x + j];
                    if (winners[r * b.columns + j] == NOBODY)
                        first[r * out.W + j] = y < 0 || column < 0 ? -1 : y * x.W + column;
                }
        }
    }
}
"""

INPUT_GRAD = r"""
// A thread owns a band of rows of one channel of the input gradient at a time. It visits every
// window that touches the band in raster order, so overlapping windows add up in a fixed order.
template <class Index> void input_grad(Map dy, const Index* indices, Window k, Sink sink) {
    const Map& dx = sink.out;
    const I extent = (k.kh - 1) * k.dy + 1;
    const I rows = least(dx.H, round_up(most(16384 / sizeof(T) / dx.W, 4 * extent), k.sy));
    const I bands = ceil_div(dx.H, rows), size = round_up(rows * dx.W, L) + L;
    #pragma omp parallel
    {
        const FlushSubnormals flush;
        Scratch<T> sums(size), upstream(round_up(dy.W, L));
        #pragma omp for collapse(3) schedule(static)
        for (I n = 0; n < dx.N; n++)
            for (I c = 0; c < dx.C; c++)
                for (I band = 0; band < bands; band++) {
                    const I top = band * rows, height = least(rows, dx.H - top), start = top * dx.W;
                    const uint64_t count = height * dx.W;
                    T* const target = sums;
                    memset(target, 0, size * sizeof(T));
                    const I last = least(dy.H, ceil_div(top + height + k.top, k.sy));
                    const I first = most(0, ceil_div(top + k.top - extent + 1, k.sy));
                    Ahead ahead;
                    sink.look_at(ahead, n, c, top, 0, height, dx.W);
                    ahead.add(dy, dy.at(n, c, last, 0), last - first, dy.W);
                    ahead.add(indices, ((n * dy.C + c) * dy.H + last) * dy.W, last - first, dy.W,
                              dy.W);
                    ahead.spread_over((last - first) * dy.W);
                    for (I y = first; y < last; y++) {
                        const Index* index = indices + ((n * dy.C + c) * dy.H + y) * dy.W;
                        const I at = dy.at(n, c, y, 0);
                        const T* values = (const T*)(dy.data + at);
                        if (!std::is_same<S, T>::value) {
                            for (I j = 0; j < dy.W; j += L)
                                store(upstream + j, fetch(dy, at + j, 1, 0, least(L, dy.W - j)));
                            values = upstream;
                        }
                        // Winners in other bands go to a spare element, which is cheaper than a
                        // branch.
                        for (I from = 0; from < dy.W; from += 32) {
                            const I to = least(from + 32, dy.W);
                            ahead.step(to - from);
                            UNROLL_4 for (I j = from; j < to; j++)
                                target[std::min(uint64_t(index[j] - start), count)] += values[j];
                        }
                    }
                    sink.put(n, c, top, 0, height, dx.W, sums, dx.W);
                }
    }
}
"""

FORWARD = STAGING + _FORWARD
