"""The C++ side of kernels that are written once for both devices, over vectors of a row."""

VECTORS = r"""
#define DEVICE INLINE

// `count` neighbours in a row, from column x. The vector's other lanes are arbitrary.
struct At { I n, c, y, x, count; };

template <class E> INLINE Vec grab(const View<E>& map, At p) {
    const I at = map.at(p.n, p.c, p.y, p.x);
    if (at + L <= map.size) return load(map.data + at);
    E lanes[L] = {};
    memcpy(lanes, map.data + at, p.count * sizeof(E));
    return load(lanes);
}
INLINE T widen(T value) { return value; }
template <class E> INLINE T widen(E half) {
    const E lanes[L] = {half};
    return load(lanes)[0];
}
template <class E> INLINE T element(const View<E>& map, I at) { return widen(map.data[at]); }
INLINE T lane(Vec v, int i) { return v[i]; }
template <class Value> INLINE Vec per_lane(Value value) {
    Vec v;
    UNROLL for (int i = 0; i < L; i++) v[i] = value(i);
    return v;
}

// In float32: 2^k, made from its bits, times a Taylor series on the remainder.
INLINE Vec exponential(Vec v) {
    if (sizeof(T) == 8) return per_lane([&](int i) { return std::exp(v[i]); });
    Floats x = __builtin_convertvector(v, Floats);
    x = x < -88.f ? Floats{} - 88.f : x > 88.f ? Floats{} + 88.f : x;
    const float ROUND = 12582912.f;  // adding it leaves the nearest integer in the low bits
    const Floats shifted = x * 1.44269504f + ROUND, k = shifted - ROUND;
    const Floats r = x - k * 0.693359375f + k * 2.12194440e-4f;
    Floats sum = r * (1.f / 5040) + 1.f / 720;
    sum = ((((sum * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f) * r * r + r + 1.f;
    return __builtin_convertvector(sum * (Floats)(((Words)shifted + 127) << 23), Vec);
}

// Puts value(at) all over the epilogue. A thread owns a band of one plane at a time.
template <class Value> void each_vector(const Epilogue& epilogue, const Value value) {
    const Map& out = epilogue.out;
    const I pitch = round_up(most(out.W, 1), L), rows = most(2048 / pitch, 1);
    #pragma omp parallel
    {
        const AtWork at_work;
        Scratch<T> band(rows * pitch);
        #pragma omp for collapse(3) schedule(static)
        for (I n = 0; n < out.N; n++) for (I c = 0; c < out.C; c++)
        for (I top = 0; top < out.H; top += rows) {
            const I height = least(rows, out.H - top);
            for (I y = 0; y < height; y++) for (I x = 0; x < out.W; x += L)
                store(band + y * pitch + x, value(At{n, c, top + y, x, least(L, out.W - x)}));
            epilogue.put(n, c, top, 0, height, out.W, band, pitch);
        }
    }
}

// Calls visit(at) all over the first channel. A thread owns one row at a time.
template <class Visit> void each_pixel(const Map& map, const Visit visit) {
    #pragma omp parallel
    {
        const AtWork at_work;
        #pragma omp for collapse(2) schedule(static)
        for (I n = 0; n < map.N; n++) for (I y = 0; y < map.H; y++)
            for (I x = 0; x < map.W; x += L) visit(At{n, 0, y, x, least(L, map.W - x)});
    }
}

// The sum of term(at) over each plane, or the LARGEST term, which NaN beats. A thread owns a plane.
template <bool LARGEST, class Term>
void each_plane(const Map& map, const Term term, bool add, double* results) {
    #pragma omp parallel
    {
        const AtWork at_work;
        #pragma omp for collapse(2) schedule(static)
        for (I n = 0; n < map.N; n++) for (I c = 0; c < map.C; c++) {
            const Vec nothing = splat(LARGEST ? -INF : 0);
            Vec part = nothing;
            double total = nothing[0];
            I terms = 0;
            for (I y = 0; y < map.H; y++) for (I x = 0; x < map.W; x += L) {
                Vec v = term(At{n, c, y, x, least(L, map.W - x)});
                if (x + L > map.W) v = lanes_between(0, map.W - x) ? v : nothing;
                if (LARGEST) part = (v > part) | (v != v) ? v : part;
                else part += v;
                if (!LARGEST && ++terms % 32 == 0) total += lane_sum(part), part = nothing;
            }
            if (!LARGEST) total += lane_sum(part);
            else for (int i = 0; i < L; i++)
                total = part[i] > total || part[i] != part[i] ? part[i] : total;
            double& result = results[n * map.C + c];
            if (add && !LARGEST) total += result;
            if (!add || !LARGEST || total > result || total != total) result = total;
        }
    }
}
"""
