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
DEVICE Vec exponential(Vec v) { return std::exp(v); }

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

// A block owns a plane. Its warps take rows in turn, and their sums meet in a fixed tree.
template <bool LARGEST, class Term> struct EachPlane {
    static constexpr int THREADS = 256, RESIDENT = 4;
    Term term;
    I C, H, W;
    bool add;
    double* results;
    static DEVICE double join(double a, double b) {
        return !LARGEST ? a + b : b > a || b != b ? b : a;
    }
    DEVICE void run(I plane) const {
        const I n = plane / C, c = plane % C;
        const int t = threadIdx.x;
        double total = LARGEST ? -INF : 0, *totals = shared<double>();
        for (I y = t / WARP; y < H; y += THREADS / WARP)
            for (I x = t % WARP; x < W; x += WARP) total = join(total, term(At{n, c, y, x, 1}));
        totals[t] = total;
        for (int half = THREADS / 2; half; half /= 2) {
            __syncthreads();  // the upper half is in place
            if (t < half) totals[t] = join(totals[t], totals[t + half]);
        }
        if (!t) results[plane] = add ? results[plane] + totals[0] : totals[0];
    }
};
template <bool LARGEST, class Term>
void each_plane(const Map& map, Term term, bool add, double* results) {
    typedef EachPlane<LARGEST, Term> Kernel;
    launch(Kernel{term, map.C, map.H, map.W, add, results}, map.N * map.C,
           Kernel::THREADS * sizeof(double));
}
"""
