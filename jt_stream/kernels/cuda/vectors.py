"""The CUDA side of kernels that are written once for both devices. A vector has one lane."""

VECTORS = r"""
typedef T Vec;
struct At { I n, c, y, x, count; };

template <class E> DEVICE Vec grab(const View<E>& map, At p) {
    return T(map.data[map.at(p.n, p.c, p.y, p.x)]);
}
template <class E> DEVICE T element(const View<E>& map, I at) { return T(map.data[at]); }
DEVICE Vec load(const T* p) { return *p; }
DEVICE void store(T* p, Vec v) { *p = v; }
DEVICE Vec splat(T value) { return value; }
DEVICE T lane(Vec v, int) { return v; }
template <class Value> DEVICE Vec per_lane(Value value) { return value(0); }
DEVICE Vec exponential(Vec v) {  // --use_fast_math would make `expf` the rough `__expf`
    return sizeof(T) == 8 ? std::exp(double(v)) : __nv_expf(v);
}

template <class Value> struct OneLane {
    Value value;
    DEVICE T operator()(I n, I c, I y, I x) const { return value(At{n, c, y, x, 1}); }
};
template <class Value> void each_vector(const Epilogue& epilogue, Value value) {
    each_element(epilogue, OneLane<Value>{value});
}

template <class Visit> struct OnePixel {
    Visit visit;
    Divider width, height;
    DEVICE void operator()(I i) const {
        const I x = width.take(i), y = height.take(i);
        visit(At{i, 0, y, x, 1});
    }
};
template <class Visit> void each_pixel(const Map& map, Visit visit) {
    each_index(map.N * map.H * map.W, OnePixel<Visit>{visit, map.W, map.H});
}

// A block owns a range of one plane, in raster order. Its threads' sums meet in a fixed tree.
template <bool LARGEST, class Term> struct EachRange {
    static constexpr int THREADS = 256, RESIDENT = 2, RUN = 4;
    Term term;
    Divider ranges, channels, width;
    I area, length;
    bool add;
    double* results;
    template <class E> static DEVICE E join(E a, E b) {
        return !LARGEST ? a + b : b > a || b != b ? b : a;
    }
    DEVICE void run(I block) const {
        typedef decltype(term(At{})) E;
        I n = block;
        const I start = ranges.take(n) * length, end = least(start + length, area);
        const I c = channels.take(n);
        const int t = threadIdx.x;
        const E nothing = LARGEST ? -INF : 0;
        double total = nothing, *totals = shared<double>();
        for (I first = start + t; first < end; first += RUN * THREADS) {
            E part = nothing;  // most cards are slow in double precision
            UNROLL for (int r = 0; r < RUN; r++) {
                I y = first + r * THREADS;
                const bool inside = y < end;
                const I x = width.take(y);
                part = join<E>(part, inside ? term(At{n, c, y, x, 1}) : nothing);
            }
            total = join<double>(total, part);
        }
        totals[t] = total;
        for (int half = THREADS / 2; half; half /= 2) {
            __syncthreads();  // the upper half is in place
            if (t < half) totals[t] = join(totals[t], totals[t + half]);
        }
        if (!t) results[block] = add ? join(results[block], totals[0]) : totals[0];
    }
};
template <bool LARGEST, class Term>
void each_range(Term term, I N, I C, I H, I W, I ranges, bool add, double* results) {
    typedef EachRange<LARGEST, Term> Kernel;
    launch(Kernel{term, ranges, C, W, H * W, ceil_div(H * W, ranges), add, results},
           N * C * ranges, Kernel::THREADS * sizeof(double));
}

struct OfRanges {
    const double* parts;
    I ranges;
    DEVICE double operator()(At p) const { return parts[p.n * ranges + p.x]; }
};
// Few planes are cut into ranges, so that they fill the card too.
template <bool LARGEST, class Term>
void each_plane(const Map& map, Term term, bool add, double* results) {
    const I planes = map.N * map.C;
    const I ranges = least(ceil_div(BLOCKS_WANTED, most(planes, 1)), map.H * map.W / 4096);
    if (ranges < 2) return each_range<LARGEST>(term, map.N, map.C, map.H, map.W, 1, add, results);
    const Scratch<double> parts(planes * ranges);
    each_range<LARGEST>(term, map.N, map.C, map.H, map.W, ranges, false, parts.data);
    each_range<LARGEST>(OfRanges{parts.data, ranges}, planes, 1, 1, ranges, 1, add, results);
}
"""
