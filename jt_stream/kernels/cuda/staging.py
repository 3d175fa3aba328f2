"""CUDA that moves a rectangle between a map and shared memory.

Views start anywhere and have any pitch, so each row is covered by the aligned packs that it
touches. Global accesses are then whole, coalesced vectors whatever the view.
"""

STAGING = r"""
constexpr int V = sizeof(S) == 8 ? 2 : 4;
typedef Pack<S, V> Packed;

DEVICE int clamped(I value, int limit) { return least(most(value, 0), limit); }

// A rectangle in shared memory. Rows start on 16 bytes, and have room to be read that far.
struct Rect {
    int rows, columns, pitch;
    Divider packs;  // that a row can touch
    Rect(int rows, int columns)
        : rows(rows), columns(columns), pitch(round_up(columns, 4)),
          packs(ceil_div(columns + V - 1, V)) {}
    static int size_of(int rows, int columns) { return rows * ((columns + 3) & ~3); }
    INLINE int size() const { return rows * pitch; }
};

// The part of a rectangle at (y, x) that lies inside a map: rows [top, bottom), columns [from, to).
struct Overlap {
    int top, bottom, from, to;
    I start;  // of the rectangle in the Var
    uint32_t past, row;
    DEVICE Overlap(const Rect& rect, const Map& map, I n, I c, I y, I x)
        : top(clamped(-y, rect.rows)), bottom(clamped(map.H - y, rect.rows)),
          from(clamped(-x, rect.columns)), to(clamped(map.W - x, rect.columns)),
          start(map.at(n, c, y, x)), past(uintptr_t(map.data) / sizeof(S) + start), row(map.row) {}
    // The column, from -V + 1 on, at which an aligned pack of a row starts.
    DEVICE int column(int r, int pack) const { return pack * V - (past + r * row) % V; }
};

// tile[r][j] = map[n][c][y + r][x + j], or zero outside the map or if the plane is not `real`.
// A group of `threads` shares the work, and each has four loads in flight.
DEVICE void stage(T* tile, const Rect& rect, const Map& map, bool real, I n, I c, I y, I x,
                  int rank, int threads) {
    Overlap o(rect, map, n, c, y, x);
    if (!real || o.from >= o.to) o.bottom = 0;
    // Whole packs would leave the Var at its two ends, and offsets in the tile are 32 bits here.
    const bool roomy = o.start + o.top * map.row + o.from >= V && rect.rows * map.row < (1 << 30) &&
                       o.start + (o.bottom - 1) * map.row + o.to + V <= map.size;
    if (!roomy && o.top < o.bottom) {
        ROLLED for (int i = rank; i < rect.size(); i += threads) {
            const int r = i / rect.pitch, j = i - r * rect.pitch;
            const bool inside = r >= o.top && r < o.bottom && j >= o.from && j < o.to;
            tile[i] = inside ? T(map.data[o.start + r * map.row + j]) : 0;
        }
        return;
    }
    const int packs = rect.packs.by;
    ROLLED for (int first = rank; first < rect.rows * packs; first += 4 * threads) {
        Packed held[4] = {};
        UNROLL for (int u = 0; u < 4; u++) {
            const int i = first + u * threads, r = rect.packs.quotient(i);
            const int j = o.column(r, i - r * packs);
            if (r >= o.top && r < o.bottom && j + V > o.from && j < o.to)
                held[u] = *(const Packed*)(map.data + (o.start + int(r * o.row + j)));
        }
        UNROLL for (int u = 0; u < 4; u++) {
            const int i = first + u * threads, r = rect.packs.quotient(i);
            if (r >= rect.rows) break;
            const int j = o.column(r, i - r * packs);
            T* cell = tile + r * rect.pitch + j;
            if (j >= o.from && j + V <= o.to) {
                UNROLL for (int e = 0; e < V; e++) cell[e] = T(held[u].at[e]);
            } else {
                UNROLL for (int e = 0; e < V; e++)
                    if (j + e >= 0 && j + e < rect.columns)
                        cell[e] = j + e >= o.from && j + e < o.to ? T(held[u].at[e]) : 0;
            }
        }
    }
}

template <class E> DEVICE Pack<E, V> read_pack(const E* from) {
    if (uintptr_t(from) % sizeof(Pack<E, V>) == 0) return *(const Pack<E, V>*)from;
    Pack<E, V> pack;
    UNROLL for (int e = 0; e < V; e++) pack.at[e] = from[e];
    return pack;
}

// The other way: the part of the tile that lies inside the epilogue goes through it.
DEVICE void unstage(const Epilogue& epilogue, const T* tile, const Rect& rect, I n, I c, I y, I x,
                    int rank, int threads) {
    const Overlap o(rect, epilogue.out, n, c, y, x);
    const I add_start = epilogue.add.at(n, c, y, x), gate_start = epilogue.gate.at(n, c, y, x);
    const T bias = epilogue.bias_of(c);
    const int packs = rect.packs.by;
    ROLLED for (int i = o.top * packs + rank; i < o.bottom * packs; i += threads) {
        const int r = rect.packs.quotient(i), j = o.column(r, i - r * packs);
        const I at = o.start + r * epilogue.out.row + j;
        const I add_at = add_start + r * epilogue.add.row + j,
                gate_at = gate_start + r * epilogue.gate.row + j;
        const T* cell = tile + r * rect.pitch + j;
        if (j < o.from || j + V > o.to) {
            ROLLED for (int e = 0; e < V; e++) if (j + e >= o.from && j + e < o.to)
                epilogue.put_at(at + e, add_at + e, gate_at + e, cell[e] + bias);
            continue;
        }
        const Pack<T, V> values = read_pack(cell);
        Packed addends = {}, gates = {}, result;
        if (epilogue.has_add) addends = read_pack(epilogue.add.data + add_at);
        if (epilogue.has_gate) gates = read_pack(epilogue.gate.data + gate_at);
        UNROLL for (int e = 0; e < V; e++)
            result.at[e] =
                S(finished(epilogue, values.at[e] + bias + T(addends.at[e]), T(gates.at[e])));
        *(Packed*)(epilogue.out.data + at) = result;
    }
}

// N values of shared memory in registers, from an address that is a multiple of STEP elements.
template <int N, int STEP = 4> struct Row {
    static constexpr int WIDE = STEP * sizeof(T) > 16 ? 16 / sizeof(T) : STEP;
    Pack<T, WIDE> packs[(N + WIDE - 1) / WIDE];
    DEVICE Row() : packs{} {}
    DEVICE explicit Row(const T* from) {
        UNROLL for (int i = 0; i * WIDE < N; i++) packs[i] = ((const Pack<T, WIDE>*)from)[i];
    }
    DEVICE void store(T* to) const {
        UNROLL for (int i = 0; i * WIDE < N; i++) ((Pack<T, WIDE>*)to)[i] = packs[i];
    }
    DEVICE T& operator[](int i) { return packs[i / WIDE].at[i % WIDE]; }
};
"""
