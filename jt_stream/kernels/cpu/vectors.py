"""The CPU's half of kernels written once for both devices. A vector is a stretch of one row."""

from ..places import PLACES

_ACCESS = r"""
INLINE Vec load(const uint8_t* p) {
    typedef uint8_t Bytes __attribute__((vector_size(L)));
    typedef int32_t Integers __attribute__((vector_size(L * 4)));
    return __builtin_convertvector(__builtin_convertvector(read<Bytes>(p), Integers), Vec);
}

template <class E> NOINLINE Vec load_some(const E* from, I count) {
    E lanes[L] = {};
    memcpy(lanes, from, count * sizeof(E));
    return load(lanes);
}

// One channel, which is all that a run has here.
template <class E> INLINE Vec grab_one(const View<E>& map, At p) {
    const I at = map.at(p.n, p.c, p.z, p.y, p.x);
    return p.count == L || at + L <= map.size ? load(map.data + at)
                                              : load_some(map.data + at, p.count);
}
template <class E> INLINE Run grab(const View<E>& map, At p) { return {{grab_one(map, p)}}; }
INLINE Run grab(const Table<T>& table, I, At p) { return {{splat(table.of(p.n, p.c))}}; }

template <class E> INLINE void put_one(const Destination<E>& to, At p, Vec v) {
    if (to.has_bias) v += to.bias[p.c];
    if (to.has_add) v += grab_one(to.add, p);
    if (to.has_gate) {
        const Vec gating = grab_one(to.gate, p);
        v = (gating <= to.low) | (gating >= to.high) ? Vec{} : v;
    } else {  // NaN passes a clamp
        v = to.low > v ? splat(to.low) : v;
        v = to.high < v ? splat(to.high) : v;
    }
    E* const place = to.out.data + to.out.at(p.n, p.c, p.z, p.y, p.x);
    if (p.count == L) store(place, v);
    else store_some(place, v, p.count);
}
template <class E> INLINE void put(const Destination<E>& to, At p, Run v) { put_one(to, p, v[0]); }

INLINE T widen(T value) { return value; }
template <class E> INLINE T widen(E half) {
    const E lanes[L] = {half};
    return load(lanes)[0];
}
template <class E> INLINE T element(const View<E>& map, I at) { return widen(map.data[at]); }

INLINE T lane(Vec v, int i) { return v[i]; }
INLINE bool any_lane(Lanes mask) { return any(mask); }
template <class Value> INLINE Vec per_lane(Value value) {
    Vec v;
    UNROLL for (int i = 0; i < L; i++) v[i] = value(i);
    return v;
}
// The channel of a run's vector i. Its lane j is in the column `p.x + j`.
INLINE I channel_of(At p, int) { return p.c; }
// For a sum over a plane, or one over the channels: `v`, or `nothing` where it has no element.
INLINE Vec in_plane(At p, Vec v, Vec nothing) {
    return p.count == L ? v : lanes_between(0, p.count) ? v : nothing;
}
INLINE Vec in_pixel(At, int, Vec v, Vec) { return v; }

// In float32: 2^k, made from its bits in two halves, times a Taylor series on the remainder.
INLINE Vec exponential(Vec v) {
    if (sizeof(T) == 8) return per_lane([&](int i) { return std::exp(v[i]); });
    Floats x = __builtin_convertvector(v, Floats);
    x = x < -104.f ? Floats{} - 104.f : x;
    x = x > 89.f ? Floats{} + 89.f : x;
    const float ROUND = 12582912.f;  // adding it leaves the nearest integer in the low bits
    const Floats shifted = x * 1.44269504f + ROUND, k = shifted - ROUND;
    const Floats r = x - k * 0.693359375f + k * 2.12194440e-4f;
    Floats sum = r * (1.f / 5040) + 1.f / 720;
    sum = ((((sum * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f) * r * r + r + 1.f;
    const Words biased = (Words)shifted + 254, half = biased >> 1;
    sum = sum * (Floats)(half << 23) * (Floats)((biased - half) << 23);
    return __builtin_convertvector(sum, Vec);
}

// In float32: the exponent, and a series in (m - 1) / (m + 1) for a mantissa m near 1.
INLINE Vec logarithm(Vec v) {
    if (sizeof(T) == 8) return per_lane([&](int i) { return std::log(v[i]); });
    typedef int32_t Integers __attribute__((vector_size(L * 4)));
    const Floats x = __builtin_convertvector(v, Floats);
    const Integers exponent = ((Integers)x - 0x3f3504f3) >> 23;
    const Floats m = (Floats)((Words)x - ((Words)exponent << 23)), s = (m - 1) / (m + 1), q = s * s;
    const Floats series = s + s * q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9))));
    const Vec y = __builtin_convertvector(
        2 * series + __builtin_convertvector(exponent, Floats) * 0.693147181f, Vec);
    return v > 0 ? (v < INF ? y : v) : v == 0 ? splat(-INF) : splat(NAN);
}

INLINE Vec power(Vec x, Vec y) { return per_lane([&](int i) { return std::pow(x[i], y[i]); }); }
"""

_DRIVERS = r"""
// A thread owns this many positions of a box at a time.
constexpr I RANGE = 8192;

// Calls `visit` on the runs of a box from position `first` to `end`, in raster order.
template <class Visit> INLINE void sweep(At p, Box box, I first, I end, Visit visit) {
    const I line = first / box.W;
    I z = line / box.H, y = line % box.H, x = first % box.W;
    for (I left = end - first; left > 0; x = 0) {
        const I stop = box.x + least(box.W, x + left);
        left -= box.W - x;
        p.z = box.z + z, p.y = box.y + y;
        for (p.x = box.x + x; p.x + L <= stop; p.x += L) visit(At{p.n, p.c, p.z, p.y, p.x, L});
        if (p.x < stop) visit(At{p.n, p.c, p.z, p.y, p.x, (stop - p.x) & (L - 1)});
        if (++y == box.H) y = 0, z++;
    }
}

// Calls `task(p, box, number of the box, number of the range)` for all ranges of all planes.
template <class Boxes, class Task> void each_range(I N, I C, Boxes boxes, const Task task) {
    const I count = boxes.count(), ranges = ceil_div(boxes.area(), RANGE);
    #pragma omp parallel if (N * C * count * (boxes.area() + 64) > 16384)
    {
        const AtWork at_work;
        #pragma omp for collapse(4) schedule(static) nowait
        for (I n = 0; n < N; n++) for (I c = 0; c < C; c++)
        for (I b = 0; b < count; b++) for (I r = 0; r < ranges; r++)
            task(At{n, c, 0, 0, 0, L}, boxes(b), b, r);
    }
}

// Calls `work.visit(state, p)` all over the boxes, with the state from `work.start(p, box)`.
template <class Boxes, class Work> void each_place(I N, I C, Boxes boxes, const Work& given) {
    each_range(N, C, boxes, [&](At plane, Box box, I b, I r) {
        if (r * RANGE >= box.area()) return;
        const Work work = given;  // a copy that no store can reach stays in registers
        auto state = work.start(plane, b);
        sweep(plane, box, r * RANGE, least(box.area(), (r + 1) * RANGE),
              [&](At p) __attribute__((always_inline)) { work.visit(state, p); });
    });
}

// The same, and joins `work.total(state, vector, lane)` over each box of each plane. A state
// lasts for about 64 vectors, so that no sum in working precision grows long.
template <class Boxes, class Work> void reduce_planes(I N, I C, Boxes boxes, const Work& given) {
    const I count = boxes.count(), ranges = ceil_div(boxes.area(), RANGE);
    const Scratch<typename Work::Total> parts(ranges * count * N * C);
    each_range(N, C, boxes, [&](At plane, Box box, I b, I r) {
        const Work work = given;
        auto total = Work::nothing();
        const I end = least(box.area(), (r + 1) * RANGE), step = 64 * least(L, box.W);
        for (I first = r * RANGE; first < end; first += step) {
            auto state = work.start(plane, b);
            sweep(plane, box, first, least(end, first + step),
                  [&](At p) __attribute__((always_inline)) { work.visit(state, p); });
            const auto ended = state;
            for (int j = 0; j < L; j++) total = Work::join(total, work.total(ended, 0, j));
        }
        parts[((r * count + b) * N + plane.n) * C + plane.c] = total;
    });
    join_ranges(given, parts.data, N, C, count, ranges);
}

// Neighbouring pixels, whose channels a thread goes through from `first`, in steps.
struct Pixel {
    At p;
    static constexpr I first = 0, step = 1;
    static constexpr bool leads = true;
    I end;
    INLINE At at(I c) const { return {p.n, c, p.z, p.y, p.x, p.count}; }
    INLINE Vec sum(Vec v) const { return v; }
    INLINE Vec max(Vec v) const { return v; }
};

template <class Visit> void each_pixel(I N, I C, OneBox all, const Visit& given) {
    const I area = all.area(), each = most(RANGE / C / L, 8) * L;
    #pragma omp parallel if (N * C * area > 16384)
    {
        const AtWork at_work;
        const Visit visit = given;
        #pragma omp for collapse(2) schedule(static) nowait
        for (I n = 0; n < N; n++) for (I first = 0; first < area; first += each)
            sweep(At{n}, all.box, first, least(area, first + each), [&](At p) {
                visit(Pixel{p, C});
            });
    }
}

// Puts what `value.row` makes all over the epilogue. A thread owns a band of one plane at a time.
template <class Value> void each_row(const Epilogue& epilogue, const Value value) {
    const Map& out = epilogue.out;
    const I pitch = round_up(most(out.W, 1), L), rows = most(2048 / pitch, 1);
    #pragma omp parallel
    {
        const AtWork at_work;
        Scratch<T> band(rows * pitch);
        #pragma omp for collapse(4) schedule(static)
        for (I n = 0; n < out.N; n++) for (I c = 0; c < out.C; c++) for (I z = 0; z < out.D; z++)
        for (I top = 0; top < out.H; top += rows) {
            const I height = least(rows, out.H - top);
            for (I y = 0; y < height; y++) value.row(band + y * pitch, At{n, c, z, top + y}, out.W);
            epilogue.at_depth(z).put(n, c, top, 0, height, out.W, band, pitch);
        }
    }
}

template <class Value> struct RowOfRuns {
    Value value;
    INLINE void row(T* to, At p, I width) const {
        for (p.x = 0; p.x < width; p.x += L)
            p.count = least(L, width - p.x), store(to + p.x, value(p)[0]);
    }
};
// Puts the run value(p) all over the epilogue.
template <class Value> void each_run(const Epilogue& epilogue, Value value) {
    each_row(epilogue, RowOfRuns<Value>{value});
}

template <class Value> struct RowOfElements {
    Value value;
    INLINE void row(T* to, At p, I width) const {
        #pragma omp simd
        for (I x = 0; x < width; x++) to[x] = value(p.n, p.c, p.z, p.y, x);
    }
};
// Puts value(n, c, z, y, x) at every position of the epilogue.
template <class Value> void each_element(const Epilogue& epilogue, Value value) {
    each_row(epilogue, RowOfElements<Value>{value});
}
"""

VECTORS = (
    "\n#define DEVICE INLINE\n#define ROLLED\nconstexpr int V = 1;\n" + PLACES + _ACCESS + _DRIVERS
)
