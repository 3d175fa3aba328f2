"""Dense and grouped convolution in C++: forward and input gradient.

The product's rows are the channels written, its columns are pixels, and its depth is the channels
read times the taps. Filters are read where they lie.
"""

from .patches import PATCHES
from .staging import TRANSPOSE

_MULTIPLY = r"""
constexpr I MR = REGISTERS == 32 ? 8 : 4;
constexpr I NV = 3, PANEL = NV * L;        // a register tile is MR channels x PANEL pixels
constexpr I PIXELS = PAIR * 960 / sizeof(T);  // most pixels of a task, before rounding to panels
constexpr I DEPTH = PAIR * 192;  // filter elements per pass; PIXELS x DEPTH stays in L2

// c = a b plus what came `before`, if anything, for words b of [depth][PANEL] and c of
// [MR][PANEL], in the first V vectors of each row.
template <int V>
NOINLINE void multiply(T* c, const T* before, const T* const (&a)[MR], const T* b, I depth) {
    Vec sums[MR][V] = {};
    _Pragma("GCC unroll 2") for (I d = 0; d < depth; d++, b += PANEL) {
        Vec pixels[V];
        UNROLL for (int v = 0; v < V; v++) pixels[v] = load(b + v * L);
        UNROLL for (int m = 0; m < MR; m++) {
            const Vec weight = splat_word(a[m] + d);
            UNROLL for (int v = 0; v < V; v++)
                sums[m][v] = multiply_add(weight, pixels[v], sums[m][v]);
        }
    }
    if (before)
        UNROLL for (int i = 0; i < MR * V; i++)
            sums[i / V][i % V] += load(before + i / V * PANEL + i % V * L);
    UNROLL for (int i = 0; i < MR * V; i++)
        store(c + i / V * PANEL + i % V * L, sums[i / V][i % V]);
}
"""

_OUTLET = r"""
// Along each axis of a grid of this `size`, position i reads the source with the `stride` and these
// taps, and is written to `first + i * gap`. With two sets of `columns`, those make the even and
// the odd columns of the output, which are woven together so that whole vectors are stored.
struct Product { Taps slices, rows; std::vector<Taps> columns; Steps stride, size, first, gap; };

// Where the pixels of a range go. It is planned once, and then serves every channel.
struct Outlet {
    // At most L pixels from `at` in a panel, and their places in the first channel of each map.
    struct Piece { I at, count, out, add, gate; };
    std::vector<Piece> pieces;
    std::vector<I> starts;  // each panel's first piece
    I step;

    void plan(const Segments& segments, const Product& p, const Epilogue& e) {
        pieces.clear(), starts.clear(), step = p.gap.x;
        const I woven = p.columns.size();
        const bool flat = p.gap.y * p.gap.x * woven == 1 && e.flat(p.size.x);
        for (size_t i = 0; i < segments.size(); i++) {
            Segment s = segments[i];
            if (woven == 2) s.at *= 2, s.x *= 2, s.count = least(2 * s.count, e.out.W - s.x);
            for (; flat && i + 1 < segments.size() && segments[i + 1].y; i++)
                s.count += segments[i + 1].count;
            for (I done = 0, some; done < s.count; done += some) {
                const I at = (s.at + done) % PANEL;
                const I z = p.first.z + s.z * p.gap.z, y = p.first.y + s.y * p.gap.y;
                const I x = p.first.x + (s.x + done) * step;
                if (I(starts.size()) <= (s.at + done) / PANEL) starts.push_back(pieces.size());
                some = least(least(L, PANEL - at), s.count - done);
                pieces.push_back({at, some, e.out.at(s.n, 0, z, y, x), e.add.at(s.n, 0, z, y, x),
                                  e.gate.at(s.n, 0, z, y, x)});
            }
        }
        starts.push_back(pieces.size());
    }

    // Finishes `rows` channels of a panel, and asks for its place `ahead` channels and `along`
    // elements on.
    template <int WORK>
    NOINLINE void put(const Epilogue& e, I panel, I first, I rows, const T* values, I ahead,
                    I along) const {
        const Piece* const begin = pieces.data() + starts[panel];
        const Piece* const end = pieces.data() + starts[panel + 1];
        const bool whole = step == 1 && end - begin == NV &&
                           std::all_of(begin, end, [](const Piece& p) { return p.count == L; });
        S* out = e.out.data + first * e.out.plane;
        const bool other = WORK == 2 && e.has_add && e.add.data != e.out.data;
        for (I c = first; c < first + rows; c++, values += PANEL, out += e.out.plane) {
            const Epilogue::Finish<WORK> finish(e, c);
            const I add = c * e.add.plane, gate = c * e.gate.plane;
            UNROLL for (int v = 0; v < NV; v += 64 / VECTOR_BYTES) {
                const I on = along + v * L * step;
                ask_for(out, begin->out + ahead * e.out.plane + on);
                if (other) ask_for(e.add.data, add + begin->add + ahead * e.add.plane + on);
                if (finish.gates)
                    ask_for(e.gate.data, gate + begin->gate + ahead * e.gate.plane + on);
            }
            const auto put_whole = [&](const Piece& p, I at) {
                store(out + p.out,
                      finish(load(values + at), [&] { return load(e.add.data + add + p.add); },
                             [&] { return load(e.gate.data + gate + p.gate); }));
            };
            if (whole) {
                UNROLL for (int v = 0; v < NV; v++) put_whole(begin[v], v * L);
                continue;
            }
            for (const Piece* p = begin; p != end; p++) {
                if (step == 1 && p->count == L) { put_whole(*p, p->at); continue; }
                const auto beside = [&](const Map& map, I at) {
                    return fetch(map, at, step, 0, p->count);
                };
                const Vec v = finish(load(values + p->at),
                                     [&] { return beside(e.add, add + p->add); },
                                     [&] { return beside(e.gate, gate + p->gate); });
                if (step == 1) { store_some(out + p->out, v, p->count); continue; }
                S lanes[L];
                store(lanes, v);
                for (I i = 0; i < p->count; i++) out[p->out + i * step] = lanes[i];
            }
        }
    }
};
"""

_CONVOLVE = r"""
constexpr I TURNED = 64 / sizeof(T) < MR ? MR : 64 / sizeof(T);  // rows that `turn` makes at once

// Going back, the filters are [channel read][channel written][tap]. This makes `count` rows,
// `pitch` apart, of the `taps` that are wanted of `depth` channels read.
NOINLINE void turn(T* rows, I pitch, const T* w, I apart, I all_taps, const std::vector<I>& taps,
                   I count, I depth) {
    const I each = taps.size();
    I d = 0;
    for (; all_taps * each == 1 && count % L == 0 && d + L <= depth; d += L)
        for (I m = 0; m < count; m += L) {
            Vec v[L];
            UNROLL for (int i = 0; i < L; i++) v[i] = load(w + (d + i) * apart + m);
            transpose(v);
            UNROLL for (int i = 0; i < L; i++) store(rows + (m + i) * pitch + d, v[i]);
        }
    for (; d < depth; d++) for (I t = 0; t < each; t++) {
        const T* source = w + d * apart + taps[t];
        T* target = rows + d * each + t;
        UNROLL_4 for (I m = 0; m < count; m++) target[m * pitch] = source[m * all_taps];
    }
}

// A row of filters as words, of which the last is filled up with zeros.
NOINLINE const T* in_pairs(T* words, const T* row, I length) {
    Factor* const factors = (Factor*)words;
    I i = 0;
    for (; i + L <= length; i += L) store(factors + i, load(row + i));
    if (i < length) {
        T rest[L] = {};
        memcpy(rest, row + i, (length - i) * sizeof(T));
        store(factors + i, load(rest));
    }
    return words;
}

// Two tiles become two panels of alternating pixels.
NOINLINE void weave(T* panels, const T* even, const T* odd) {
    for (I m = 0; m < MR; m++) UNROLL for (int v = 0; v < 2 * NV; v++) {
        const I at = m * PANEL + v / 2 * L;
        store(panels + (v / NV * MR + m) * PANEL + v % NV * L,
              interleave(load(even + at), load(odd + at), v % 2));
    }
}

// The taps that meet one set of a product's columns, and the channels that a pass takes of them.
struct Part {
    std::vector<I> indices;
    std::vector<Steps> shifts;
    I taps, chunk;
    Part(const Product& p, const Taps& columns, const Window& k, I depth) {
        for (const Tap& slice : p.slices) for (const Tap& row : p.rows)
            for (const Tap& column : columns) {
                indices.push_back((slice.index * k.kh + row.index) * k.kw + column.index);
                shifts.push_back({slice.shift, row.shift, column.shift});
            }
        taps = indices.size();
        const I passes = taps ? least(depth, ceil_div(depth * taps, DEPTH)) : 1;
        chunk = round_up(ceil_div(depth, passes), taps == 1 ? 16 : 1);
    }
};

// A thread owns a range of pixels and a share of the channels at a time. Every output is summed in
// the same order however the work is shared.
void run_product(const Map& source, const T* filters, I groups, const Window& k, bool back,
                 const Product& p, const Epilogue& target) {
    const I M = target.out.C / groups, depth = source.C / groups, bands = ceil_div(M, TURNED);
    const I all_taps = k.kd * k.kh * k.kw, threads = omp_get_max_threads();
    const I total = source.N * p.size.z * p.size.y * p.size.x;
    std::vector<Part> parts;
    I longest = 0, stashes = p.columns.size() - 1;
    for (const Taps& columns : p.columns) {
        parts.emplace_back(p, columns, k, depth);
        longest = most(longest, parts.back().chunk * parts.back().taps);
    }
    stashes += parts.back().chunk < depth;
    I ranges = ceil_div(total, PIXELS), shares = 1;
    if (ranges * groups < 8 * threads && ranges * groups % threads)
        shares = least(threads, ceil_div(M, 32));
    if (shares == 1 && groups % threads) ranges = round_up(ranges, threads);
    const I pixels = round_up(ceil_div(total, ranges), PANEL);
    ranges = ceil_div(total, pixels);
    const I apart = ceil_div(longest, PAIR) * PANEL + L, pitch = round_up(longest, L) | L;
    const I stash = ceil_div(bands, shares) * TURNED * pixels;
    const bool distant = M * depth * all_taps * sizeof(T) > 1 << 17;  // filters beyond L2
    const auto put = target.has_add || target.has_gate ? &Outlet::put<2> : &Outlet::put<1>;
    #pragma omp parallel
    {
        const AtWork at_work;
        const Epilogue epilogue = target;
        Scratch<T> packed(pixels / PANEL * apart), turned(back ? TURNED * pitch : 0);
        Scratch<T> sums(stashes * stash), paired(PAIR == 2 ? MR * pitch : 0);
        alignas(64) T tile[MR * PANEL + L] = {}, woven[2 * MR * PANEL + L] = {};
        std::vector<Patch> patches(all_taps);
        Segments segments, following;
        Outlet outlet;
        #pragma omp for collapse(3) schedule(guided)
        for (I g = 0; g < groups; g++) for (I range = 0; range < ranges; range++)
        for (I share = 0; share < shares; share++) {
            const I count = least(pixels, total - range * pixels), panels = ceil_div(count, PANEL);
            const I next = least(range + 1, ranges - 1) * pixels;
            find_segments(segments, range * pixels, count, p.size.z, p.size.y, p.size.x);
            find_segments(following, next, least(pixels, total - next), p.size.z, p.size.y,
                          p.size.x);
            outlet.plan(segments, p, epilogue);
            const I top = bands * share / shares * TURNED;
            const I bottom = least(M, bands * (share + 1) / shares * TURNED);
            const T* const w = filters + g * M * depth * all_taps;
            for (const Part& part : parts) for (I first = 0; first < depth; first += part.chunk) {
                const I taps = part.taps, channels = least(part.chunk, depth - first);
                const I length = channels * taps, number = &part - parts.data();
                for (I t = 0; t < taps && !first; t++)
                    patches[t].plan(segments, source, p.stride, part.shifts[t],
                                    {panels * NV, NV, apart});
                for (I c = 0, i = 0; c < channels; c++) for (I t = 0; t < taps; t++, i++) {
                    T* const words = packed + i / PAIR * PANEL;
                    if (i % PAIR) patches[t].copy<2>(words, source, g * depth + first + c);
                    else patches[t].copy<PAIR - 1>(words, source, g * depth + first + c);
                }
                const I after = first + channels == depth ? 0 : first + channels;
                const bool finishing = !after && &part == &parts.back();
                Ahead sources, weights;
                if (taps)
                    look_at(sources, source, after ? segments : following, g * depth + after,
                            least(part.chunk, depth - after), p.stride,
                            most(part.shifts[0].y, part.shifts.back().y) * source.row +
                                most(part.shifts[0].z, part.shifts.back().z) * source.slice);
                sources.spread_over(ceil_div(bottom - top, MR) * panels);
                for (I m = top; m < bottom; m += MR) {
                    if (m % TURNED == 0 && taps) {
                        const I at = (back ? first * M + m : m * depth + first) * all_taps;
                        if (back)
                            turn(turned, pitch, w + at, M * all_taps, all_taps, part.indices,
                                 least(TURNED, M - m), channels);
                        weights.count = 0;
                        if (distant && back)
                            weights.add(w, at + TURNED * all_taps, channels, TURNED * all_taps,
                                        M * all_taps);
                        else if (distant)
                            weights.add(w, at + TURNED * depth * taps, TURNED, length,
                                        depth * taps);
                        weights.spread_over(TURNED / MR * panels);
                    }
                    const T* rows[MR];
                    UNROLL for (int i = 0; i < MR; i++) {
                        const I row = least(m + i, M - 1);
                        rows[i] = back ? turned + row % TURNED * pitch
                                       : w + (row * depth + first) * taps;
                        if (PAIR == 2) rows[i] = in_pairs(paired + i * pitch, rows[i], length);
                    }
                    const bool last = m + MR >= bottom;
                    const auto finish = [&](I panel, const T* values) {
                        if (panel + 1 < I(outlet.starts.size()))
                            (outlet.*put)(epilogue, panel, g * M + m, least(MR, M - m), values,
                                          last ? top - m : MR, last ? pixels * (number + 1) : 0);
                    };
                    for (I i = 0; i < panels; i++) {
                        sources.step(1), weights.step(1);
                        const I at = (m - top) * pixels + i * MR * PANEL;
                        T* const partial = finishing && !first ? tile : sums + number * stash + at;
                        T* const into = finishing ? tile : partial;
                        const T* const seen = packed + i * apart;
                        const T* const before = first ? partial : nullptr;
                        const I rest = count - i * PANEL, words = ceil_div(length, PAIR);
                        if (rest > 2 * L) multiply<NV>(into, before, rows, seen, words);
                        else if (rest > L) multiply<2>(into, before, rows, seen, words);
                        else multiply<1>(into, before, rows, seen, words);
                        if (finishing && number) {
                            weave(woven, sums + at, tile);
                            finish(2 * i, woven), finish(2 * i + 1, woven + MR * PANEL);
                        } else if (finishing) finish(i, tile);
                    }
                }
            }
        }
    }
}

void convolve(Map source, const T* filters, I groups, Window k, I back, Epilogue epilogue) {
    const I D = epilogue.out.D, H = epilogue.out.H, W = epilogue.out.W;
    const Steps stride = {k.sz, k.sy, k.sx}, one = {1, 1, 1};
    const auto run = [&](const Product& p) {
        run_product(source, filters, groups, k, back, p, epilogue);
    };
    if (!back)
        return run({forward_taps(k.kd, k.dz, k.front), forward_taps(k.kh, k.dy, k.top),
                    {forward_taps(k.kw, k.dx, k.left)}, stride, {D, H, W}, {}, one});
    const I woven = k.sx == 2 ? 2 : 1;
    for (I z = 0; z < least(k.sz, D); z++) for (I y = 0; y < least(k.sy, H); y++)
        for (I x = 0; x < least(k.sx, W); x += woven) {
            std::vector<Taps> columns;
            for (I i = 0; i < woven; i++)
                columns.push_back(backward_taps(k.kw, k.dx, k.left, k.sx, x + i));
            run({backward_taps(k.kd, k.dz, k.front, k.sz, z),
                 backward_taps(k.kh, k.dy, k.top, k.sy, y), columns, one,
                 {ceil_div(D - z, k.sz), ceil_div(H - y, k.sy), ceil_div(W - x, k.sx)}, {z, y, x},
                 {k.sz, k.sy, k.sx / woven}});
        }
}
"""

CONVOLVE = PATCHES + TRANSPOSE + _MULTIPLY + _OUTLET + _CONVOLVE
