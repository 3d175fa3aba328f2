"""C++ that copies what one tap sees at a range of output pixels into the cache.

Dense convolutions are matrix products over these rows. Pixels are numbered through rows, slices
and samples, so small maps fill vectors as well as large ones. The copy is planned once per range
and tap and then repeated for every channel; the unfolded image never exists.
"""

SEGMENTS = r"""
// Pixels [at, at + count) of a range are (n, z, y, x) and its neighbours to the right.
struct Segment { I at, count, n, z, y, x; };
typedef std::vector<Segment> Segments;

void find_segments(Segments& segments, I first, I count, I D, I H, I W) {
    segments.clear();
    I x = first % W, y = first / W % H, z = first / W / H % D, n = first / W / H / D;
    for (I at = 0; at < count; x = 0) {
        const I some = least(W - x, count - at);
        segments.push_back({at, some, n, z, y, x});
        at += some;
        if (++y == H) y = 0, z++;
        if (z == D) z = 0, n++;
    }
}
"""

_PATCHES = r"""
struct Steps { I z, y, x; };

// Asks for `channels` channels at a range of pixels, seen through a window. Ranges that span
// samples are of small maps, which the hardware fetches well enough.
INLINE void look_at(Ahead& ahead, const Map& map, const Segments& segments, I channel, I channels,
                    Steps step = {1, 1, 1}, I shift = 0) {
    const Segment &a = segments.front(), &z = segments.back();
    if (a.n != z.n || channels < 1) return;
    const I first = map.at(a.n, channel, a.z * step.z, a.y * step.y, a.x * step.x);
    const I span =
        map.at(z.n, channel, z.z * step.z, z.y * step.y, (z.x + z.count) * step.x) - first;
    if (span <= 4 * (z.at + z.count) * step.x)
        ahead.add(map.data, first + shift, channels, span, map.plane);
}

// The target is a series of panels of `width` vectors that start `apart` elements from each other.
struct Panels { I vectors, width, apart; };

struct Patch {
    struct Whole { I source; int32_t target, vectors; };
    // The `lanes` of one vector, as bits, all in [from, to); `blend` keeps what an earlier piece
    // wrote. Rows of a narrow map are one piece, with gaps for their padding.
    struct Piece { I source; int32_t target; int8_t from, to, blend; int32_t lanes; };
    std::vector<Whole> wholes;
    std::vector<Piece> pieces;
    I step, lowest, highest;

    // Along each axis, position i reads i * stride + shift. Padding and spare lanes are zero.
    void plan(const Segments& segments, const Map& map, Steps stride, Steps shift, Panels panels) {
        const I sx = stride.x, shift_x = shift.x;
        wholes.clear(), pieces.clear();
        step = sx, lowest = map.size, highest = 0;
        const I left = ceil_div(-shift_x, sx), right = ceil_div(map.W - shift_x, sx);
        I next = 0, column = 0, panel = 0;  // the first vector that nothing has written yet
        auto claim = [&] {
            const int32_t target = panel + column * L;
            next++;
            if (++column == panels.width) column = 0, panel += panels.apart;
            return target;
        };
        auto add = [&](I from, I to, I origin) {  // pixel p reads origin + p * sx
            while (next < from / L) pieces.push_back({0, claim(), 0, 0, 0, 0});
            lowest = least(lowest, origin + from / L * L * sx);
            highest = most(highest, origin + round_up(to, L) * sx);
            for (I v = from / L; v * L < to; v++) {
                const I first = most(from - v * L, 0), last = least(to - v * L, L);
                const I source = origin + v * L * sx;
                if (last - first < L) {
                    const bool blend = v < next;
                    const int32_t lanes = (1 << last) - (1 << first);
                    if (blend && pieces.back().source == source) {
                        pieces.back().to = last, pieces.back().lanes |= lanes;
                        continue;
                    }
                    const int32_t target = blend ? pieces.back().target : claim();
                    pieces.push_back({source, target, int8_t(first), int8_t(last), blend, lanes});
                    continue;
                }
                const int32_t target = claim();
                Whole* w = wholes.empty() ? nullptr : &wholes.back();
                if (w && w->source + w->vectors * L * sx == source &&
                    w->target + w->vectors * L == target)
                    w->vectors++;
                else wholes.push_back({source, target, 1});
            }
        };
        I from = 0, to = 0, origin = 0;  // rows that follow each other in memory are joined
        for (const Segment& s : segments) {
            const I z = s.z * stride.z + shift.z, y = s.y * stride.y + shift.y;
            const I first = most(s.x, left), last = least(s.x + s.count, right);
            if (!within(z, map.D) || !within(y, map.H) || first >= last) continue;
            const I start = s.at + first - s.x,
                    base = map.at(s.n, 0, z, y, first * sx + shift_x) - start * sx;
            if (start != to || base != origin) {
                if (from < to) add(from, to, origin);
                from = start, origin = base;
            }
            to = start + last - first;
        }
        if (from < to) add(from, to, origin);
        while (next < panels.vectors) pieces.push_back({0, claim(), 0, 0, 0, 0});
    }

    // HALF is 0 for whole elements of the target, and 1 or 2 for the first or second of a pair.
    template <int HALF = 0, class E>
    NOINLINE void copy(E* target, const Map& map, I channel) const {
        const I offset = channel * map.plane;
        const S* const data = map.data;
        const bool roomy = lowest + offset >= 0 && highest + offset <= map.size;
        if (roomy && step == 1)
            copy_with<HALF>(target, offset, 1, [=](I at, I, I) { return load(data + at); });
        else if (roomy && step == 2)
            copy_with<HALF>(target, offset, 2,
                            [=](I at, I, I) { return load_alternate(data + at); });
        else
            copy_with<HALF>(target, offset, step,
                            [&](I at, I from, I to) { return fetch(map, at, step, from, to); });
    }

    template <int HALF, class E, class Get>
    INLINE void copy_with(E* target, I offset, I stride, Get get) const {
        const auto put = [](E* to, Vec v, bool blends) {
            Lanes bits = HALF == 1 ? (Lanes)v >> 16 & 0xffff : (Lanes)v;
            if (blends || HALF == 2) bits |= (Lanes)load(to);
            store(to, (Vec)bits);
        };
        for (const Whole& w : wholes) {
            E* to = target + w.target;
            I at = w.source + offset;
            for (I v = w.vectors; v; v--, to += L, at += L * stride) put(to, get(at, 0, L), false);
        }
        const Lanes bits = (Lanes{} + 1) << lane_numbers();
        for (const Piece& p : pieces) {
            const Vec v = p.to ? get(p.source + offset, p.from, p.to) : Vec{};
            put(target + p.target, (bits & p.lanes) != 0 ? v : Vec{}, p.blend);
        }
    }
};
"""

PATCHES = SEGMENTS + _PATCHES
