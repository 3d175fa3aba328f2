"""C++ that stages a block of a map in the cache, for depthwise convolution and copies.

Staging applies the padding, widens half types and splits a strided window's input into one plane
per residue, so the arithmetic that follows sees unit strides, whole vectors and no borders. There
are two layouts. *By rows*, a vector holds neighbouring pixels of one channel. *By channels*, it
holds one pixel of neighbouring channels, which wastes no lanes on small maps.
"""

STAGING = r"""
// Staging a vector takes about as long as this many multiply-adds, which are what `Ahead` counts.
constexpr I STAGING_WORK = 4;

// target[r][j] = map[n][c][y + r * sy][x + j * sx] for r < rows and j < columns (whole vectors),
// or `fill` outside the map.
void stage(T* target, I pitch, I rows, I columns, const Map& map, I n, I c, I y, I x, I sy, I sx,
           T fill, Ahead& ahead) {
    const Vec filler = splat(fill);
    const I top = least(rows, most(0, ceil_div(-y, sy)));
    const I bottom = most(top, least(rows, ceil_div(map.H - y, sy)));
    const I from = least(columns, most(0, ceil_div(-x, sx)));
    const I to = most(from, least(columns, ceil_div(map.W - x, sx)));
    const I down = map.row * sy, start = map.at(n, c, y, x);
    const S* const data = map.data;
    // With this, no whole-vector read of the block leaves the Var.
    const bool roomy = sx <= 2 && start + top * down >= 0 &&
                       start + (bottom - 1) * down + columns * sx <= map.size;
    const I inner_from = round_up(from, L);
    const I inner_to = sx <= 2 && start + (bottom - 1) * down + to * sx <= map.size
                           ? most(inner_from, to / L * L) : inner_from;

    if (inner_from < inner_to)
        for (I r = top; r < bottom; r++) {
            ahead.step(columns / L * STAGING_WORK);
            const S* source = data + (start + r * down + inner_from * sx);
            T* cell = target + r * pitch + inner_from;
            T* const end = target + r * pitch + inner_to;
            if (sx == 1)
                UNROLL_4 for (; cell != end; cell += L, source += L)
                    store(cell, pinned(load(source)));
            else
                UNROLL_4 for (; cell != end; cell += L, source += 2 * L)
                    store(cell, load_alternate(source));
        }
    for (I j = 0; j < columns; j += L) {
        if (j == inner_from) j = inner_to;
        if (j == columns) break;
        const I first = least(L, most(0, from - j)), last = least(L, most(first, to - j));
        const Lanes inside = lanes_between(first, last);
        T* cell = target + top * pitch + j;
        I at = start + top * down + j * sx;
        if (first == last)
            for (I r = top; r < bottom; r++, cell += pitch) store(cell, filler);
        else if (roomy && sx == 1)
            for (I r = top; r < bottom; r++, cell += pitch, at += down)
                store(cell, inside ? load(data + at) : filler);
        else
            for (I r = top; r < bottom; r++, cell += pitch, at += down)
                store(cell, inside ? fetch(map, at, sx, first, last) : filler);
    }
    for (I r = 0; r < rows; r++) {
        if (r == top) r = bottom;
        if (r < rows)
            for (I j = 0; j < columns; j += L) store(target + r * pitch + j, pinned(filler));
    }
}

// How the taps of one axis fall into planes.
struct Residues {
    I step, first = 0, reach = 0;
    std::vector<I> offsets;  // from `first`, one per plane
    Residues(const Taps& taps, I step) : step(step) {
        if (!taps.empty()) first = taps[0].shift;
        for (const Tap& tap : taps) first = least(first, tap.shift);
        for (const Tap& tap : taps) {
            reach = most(reach, position(tap.shift));
            if (plane(tap.shift) == planes()) offsets.push_back((tap.shift - first) % step);
        }
    }
    I planes() const { return offsets.size(); }
    I position(I shift) const { return (shift - first) / step; }
    I plane(I shift) const {
        return std::find(offsets.begin(), offsets.end(), (shift - first) % step) - offsets.begin();
    }
};

// The cut of an H x W output into blocks whose staged input stays in the first-level cache. By
// channels there is one block, whose rows are W vectors long. Blocks are covered by columns of QUAD
// vectors or a multiple, or by rows of them if the map is a single row.
constexpr I QUAD = 4;
struct Blocks {
    bool one_row;
    I H, W, rows, columns, bands, strips, quad_rows, quad_columns;
    Blocks(I H, I W, I reach, I planes, bool by_channels = false)
        : one_row(H == 1 && reach == 0), H(H), W(by_channels ? W * L : W) {
        quad_rows = one_row ? 1 : QUAD, quad_columns = one_row ? QUAD * L : L;
        const I budget = 12288 / sizeof(T) / (planes > 1 ? 2 : 1), tall = one_row ? 1 : 3 * QUAD;
        const I widest = by_channels ? this->W : 3 * budget / tall;
        columns = round_up(ceil_div(this->W, ceil_div(this->W, widest)), quad_columns);
        rows = most(budget / columns / tall * tall, round_up(most(reach, 1), tall));
        rows = least(by_channels ? H + QUAD : rows, round_up(H, quad_rows));
        bands = ceil_div(H, rows), strips = ceil_div(this->W, columns);
    }
    I count() const { return bands * strips; }
};

// One block: its corner and size, and the size rounded up to whole quads.
struct Block {
    I y, x, rows, columns, full_rows, full_columns;
    INLINE Block(const Blocks& b, I band, I strip)
        : y(band * b.rows), x(strip * b.columns), rows(least(b.rows, b.H - y)),
          columns(least(b.columns, b.W - x)),
          full_rows((rows + b.quad_rows - 1) & -b.quad_rows),
          full_columns((columns + b.quad_columns - 1) & -b.quad_columns) {}
    INLINE I vectors() const { return full_rows * full_columns / L; }
};

// The layout of a staged block for a set of taps.
struct Stencil {
    Residues down, across;
    Blocks blocks;
    I unit, halo, pitch, plane, size;
    Stencil(const Taps& rows, const Taps& columns, I sy, I sx, I H, I W, bool by_channels,
            I phases = 1)
        : down(rows, sy),
          across(columns, sx),
          blocks(H, W, down.reach, down.planes() * across.planes() * phases, by_channels),
          unit(by_channels ? L : 1),
          halo(round_up(across.reach * unit, L)),
          pitch((blocks.columns + halo) | L),  // an odd number of vectors spreads over cache sets
          plane(pitch * (blocks.rows + down.reach)),
          size(plane * down.planes() * across.planes()) {}

    // Where the source's (y, x) lies for the first block.
    I offset(I y, I x) const {
        return (down.plane(y) * across.planes() + across.plane(x)) * plane +
               down.position(y) * pitch + across.position(x) * unit;
    }
    bool holds(I y, I x) const {
        return y >= down.first && x >= across.first && down.plane(y) < down.planes() &&
               across.plane(x) < across.planes() && down.position(y) < blocks.rows + down.reach &&
               across.position(x) * unit < blocks.columns + halo;
    }
    // From one vector of a quad to the next, in the staged block and in its result.
    I step() const { return blocks.one_row ? L : pitch; }
    I result_step() const { return blocks.one_row ? L : blocks.columns; }

    INLINE void load_block(T* target, const Map& map, I n, I c, const Block& b,
                           Ahead& ahead) const {
        for (I y : down.offsets)
            for (I x : across.offsets) {
                stage(target, pitch, b.full_rows + down.reach, b.full_columns + halo, map, n, c,
                      b.y * down.step + down.first + y, b.x * across.step + across.first + x,
                      down.step, across.step, 0, ahead);
                target += plane;
            }
    }
    INLINE I staging_work(const Block& b) const {
        return (b.full_rows + down.reach) * (b.full_columns + halo) / L * down.planes() *
               across.planes() * STAGING_WORK;
    }
    // Asks for what the block below this one reads. Past the map's end, that is the next slice
    // or channel.
    INLINE void look_below(Ahead& ahead, const Map& map, I n, I c, const Block& b) const {
        const bool last = b.y + b.rows == blocks.H;
        const I y = last ? least(map.D > 1 ? map.slice : map.plane, map.sample) / map.row
                         : (b.y + b.rows + down.reach) * down.step + down.first;
        ahead.add(map, map.at(n, c, y, b.x * across.step + across.first),
                  least(map.H, (blocks.rows + (last ? down.reach : 0)) * down.step),
                  (b.columns + across.reach) * across.step);
    }
};
"""

TRANSPOSE = r"""
// Of L vectors. Squares of four go first, by the shuffles that stay within 16 bytes.
INLINE void transpose(Vec* v) {
    const Lanes n = lane_numbers(), quad = n & ~3;
    const Lanes singles = quad + (n >> 1 & 1) + (n & 1) * Lane(L);
    const Lanes pairs = quad + (n & 1) + (n >> 1 & 1) * Lane(L);
    UNROLL for (int i = 0; i + 4 <= L; i += 4) {
        const Vec a = shuffle(v[i], v[i + 1], singles), b = shuffle(v[i], v[i + 1], singles + 2);
        const Vec c = shuffle(v[i + 2], v[i + 3], singles);
        const Vec d = shuffle(v[i + 2], v[i + 3], singles + 2);
        v[i] = shuffle(a, c, pairs), v[i + 1] = shuffle(a, c, pairs + 2);
        v[i + 2] = shuffle(b, d, pairs), v[i + 3] = shuffle(b, d, pairs + 2);
    }
    UNROLL for (int bit = L < 4 ? 1 : 4; bit < L; bit *= 2) {
        const Lanes low = (n & bit) != 0 ? n - bit + Lane(L) : n;
        UNROLL for (int i = 0; i < L; i++)
            if (!(i & bit)) {
                const Vec a = v[i], b = v[i + bit];
                v[i] = shuffle(a, b, low), v[i + bit] = shuffle(a, b, low + bit);
            }
    }
}
"""

_PLACES = r"""
// Moves L channels between a small map and a block laid out by channels. `places` has the block's
// offset for each element of a channel, counted through the gaps between the map's rows.
struct Places {
    std::vector<int32_t> places;
    I count = 0;
    Places() {}
    template <class Where> Places(I H, I W, I row, I nowhere, Where where)
        : count(H ? (H - 1) * row + W : 0) {
        places.assign(round_up(count, L), nowhere);
        for (I y = 0; y < H; y++) for (I x = 0; x < W; x++) places[y * row + x] = where(y, x);
    }
    // For a staged block, with one spare vector behind it for what it does not hold.
    Places(const Stencil& s, const Map& map)
        : Places(map.H, map.W, map.row, s.size,
                 [&](I y, I x) { return s.holds(y, x) ? s.offset(y, x) : s.size; }) {}

    // Of moving them all, in the multiply-adds that `Ahead` counts.
    I work() const { return places.size() * STAGING_WORK; }

    // Channels past the last repeat it. The padding is left as it is.
    void take(T* block, const Map& map, I n, I c, Ahead& ahead) const {
        const I start = map.at(n, c, 0, 0), last = least(L, map.C - c) - 1, plane = map.plane;
        const bool roomy = start + last * plane + I(places.size()) <= map.size;
        const int32_t* place = places.data();
        for (I p = 0; p < count; p += L, place += L) {
            ahead.step(L * STAGING_WORK);
            Vec v[L];
            if (roomy) {
                const S* source = map.data + start + p;
                UNROLL for (int i = 0; i < L; i++)
                    v[i] = load(source), source = opaque(source + (i < last ? plane : 0));
            } else {
                UNROLL for (int i = 0; i < L; i++)
                    v[i] = gather(map.data, start + p + least(i, last) * plane, 1, 0,
                                  least(L, count - p));
            }
            transpose(v);
            UNROLL for (int i = 0; i < L; i++) store(block + place[i], v[i]);
        }
    }
    // The other way, into L rows. It goes backwards, so that a row may start where one ends.
    void give(T* rows, I pitch, const T* block, Ahead& ahead) const {
        for (I p = places.size() - L; p >= 0; p -= L) {
            ahead.step(L * STAGING_WORK);
            Vec v[L];
            UNROLL for (int i = 0; i < L; i++) v[i] = load(block + places[p + i]);
            transpose(v);
            UNROLL for (int i = 0; i < L; i++) store(rows + i * pitch + p, v[i]);
        }
    }
    void put(const Epilogue& e, I n, I c, T* rows, const T* block, Ahead& ahead) const {
        const I channels = least(L, e.out.C - c);
        const bool joined = !e.has_bias && e.flat(e.out.W) && e.out.plane == count &&
                            (!e.has_add || e.add.plane == count) &&
                            (!e.has_gate || e.gate.plane == count);
        const I pitch = joined ? count : places.size();
        give(rows, pitch, block, ahead);
        if (joined) return e.put(n, c, 0, 0, 1, channels * count, rows, 0);
        for (I i = 0; i < channels; i++)
            e.put(n, c + i, 0, 0, e.out.H, e.out.W, rows + i * pitch, e.out.W);
    }
};
"""

TRANSPOSING = TRANSPOSE + _PLACES
