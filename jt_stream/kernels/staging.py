"""C++ that stages a block of one channel in the cache, for depthwise convolution and pooling.

Staging applies the padding, widens half types and splits a strided window's input into one plane
per residue, so the arithmetic that follows sees unit strides, whole vectors and no borders.
"""

STAGING = r"""
// target[r][j] = map[n][c][y + r * sy][x + j * sx] for r < rows and j < columns (whole vectors),
// or `fill` outside the map.
void stage(T* target, I pitch, I rows, I columns, const Map& map, I n, I c, I y, I x, I sy, I sx,
           T fill) {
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
    const I inner_from = roomy ? round_up(from, L) : 0;
    const I inner_to = roomy ? most(inner_from, to / L * L) : 0;

    if (inner_from < inner_to)
        for (I r = top; r < bottom; r++) {
            const S* source = data + (start + r * down);
            T* row = target + r * pitch;
            if (sx == 1) for (I j = inner_from; j < inner_to; j += L) store(row + j, load(source + j));
            else for (I j = inner_from; j < inner_to; j += L) store(row + j, load_even(source + 2 * j));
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
        if (r < rows) for (I j = 0; j < columns; j += L) store(target + r * pitch + j, filler);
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
            reach = most(reach, position(tap));
            if (plane(tap) == I(offsets.size())) offsets.push_back((tap.shift - first) % step);
        }
    }
    I position(const Tap& tap) const { return (tap.shift - first) / step; }
    I plane(const Tap& tap) const {
        return std::find(offsets.begin(), offsets.end(), (tap.shift - first) % step) - offsets.begin();
    }
};

// The cut of an H x W output into blocks whose staged input stays in the first-level cache.
// A block is covered by tiles of TILE vectors: a column of them, or a row if the map is one row.
constexpr I TILE = 8;
struct Blocks {
    bool one_row;
    I H, W, rows, columns, bands, strips, tile_rows, tile_columns;
    Blocks(I H, I W, I reach, I planes) : one_row(H == 1 && reach == 0), H(H), W(W) {
        tile_rows = one_row ? 1 : TILE, tile_columns = one_row ? TILE * L : L;
        const I budget = most(8192 / sizeof(T) / most(planes, 1), 64 * L);
        const I widest = one_row ? budget : most(budget / 4, 16 * L);
        columns = round_up(ceil_div(W, ceil_div(W, widest)), tile_columns);
        rows = most(budget / columns / tile_rows * tile_rows, round_up(most(reach, 1), tile_rows));
        rows = least(rows, round_up(H, tile_rows));
        bands = ceil_div(H, rows), strips = ceil_div(W, columns);
    }
};

// One block: its corner and size, and the size rounded up to whole tiles.
struct Block {
    I y, x, rows, columns, full_rows, full_columns;
    INLINE Block(const Blocks& b, I band, I strip)
        : y(band * b.rows), x(strip * b.columns), rows(least(b.rows, b.H - y)),
          columns(least(b.columns, b.W - x)),
          full_rows((rows + b.tile_rows - 1) & -b.tile_rows),
          full_columns((columns + b.tile_columns - 1) & -b.tile_columns) {}
};

// The layout of a staged block for a set of taps.
struct Stencil {
    Residues down, across;
    Blocks blocks;
    I halo, pitch, plane, size;
    Stencil(const Taps& rows, const Taps& columns, I sy, I sx, I H, I W)
        : down(rows, sy), across(columns, sx),
          blocks(H, W, down.reach, down.offsets.size() * across.offsets.size()),
          halo(round_up(across.reach, L)), pitch(blocks.columns + halo),
          plane(pitch * (blocks.rows + down.reach)),
          size(plane * down.offsets.size() * across.offsets.size()) {}

    I offset(const Tap& row, const Tap& column) const {
        return (down.plane(row) * across.offsets.size() + across.plane(column)) * plane +
               down.position(row) * pitch + across.position(column);
    }
    INLINE void load_block(T* target, const Map& map, I n, I c, const Block& b, T fill) const {
        for (I y : down.offsets)
            for (I x : across.offsets) {
                stage(target, pitch, b.full_rows + down.reach, b.full_columns + halo, map, n, c,
                      b.y * down.step + down.first + y, b.x * across.step + across.first + x,
                      down.step, across.step, fill);
                target += plane;
            }
    }
};
"""
