"""The GPU's half of kernels that are written once for both devices. A vector has one lane.

With the channels last, a thread moves 16 bytes of a pixel at a time, and `grab` and `put` take
packed views only. Otherwise it moves one element, and they take any view.
"""

from ..places import PLACES

_TYPES = r"""
typedef T Vec;
constexpr int L = 1, V = !CHANNELS_LAST ? 1 : sizeof(S) == 2 ? 8 : 4;
"""

_ACCESS = r"""
template <class E> DEVICE T widen(E value) { return T(value); }
DEVICE T widen(Half value) { return float(value); }
DEVICE T widen(Brain value) { return float(value); }
template <class E> DEVICE T element(const View<E>& map, I at) { return widen(map.data[at]); }

// N neighbours, from an address that is aligned to them or to 16 bytes.
template <int N, class E> DEVICE void load_packs(const E* from, T* to) {
    constexpr int WIDE = N * sizeof(E) > 16 ? 16 / sizeof(E) : N;
    UNROLL for (int i = 0; i < N; i += WIDE) {
        const Pack<E, WIDE> pack = *(const Pack<E, WIDE>*)(from + i);
        UNROLL for (int e = 0; e < WIDE; e++) to[i + e] = widen(pack.at[e]);
    }
}
template <int N, class E> DEVICE void store_packs(E* to, const T* from) {
    constexpr int WIDE = N * sizeof(E) > 16 ? 16 / sizeof(E) : N;
    UNROLL for (int i = 0; i < N; i += WIDE) {
        Pack<E, WIDE> pack;
        UNROLL for (int e = 0; e < WIDE; e++) pack.at[e] = E(from[i + e]);
        *(Pack<E, WIDE>*)(to + i) = pack;
    }
}

template <class E> DEVICE I place_of(const View<E>& map, At p) {
    return map.at(p.n, p.c, p.z, p.y, p.x);
}

// One channel of any view.
template <class E> DEVICE Vec grab_one(const View<E>& map, At p) {
    return element(map, place_of(map, p));
}
template <class E> DEVICE Run grab(const View<E>& map, At p) {
    Run run;
    load_packs<V>(map.data + place_of(map, p), run.at);
    return run;
}
// A run of a view that is not packed.
template <class E> DEVICE Run gather(const View<E>& map, At p) {
    const I at = place_of(map, p);
    Run run;
    EACH(i) run[i] = i < p.count ? element(map, at + i * map.plane) : 0;
    return run;
}
// Of a table for C channels.
DEVICE Run grab(const Table<T>& table, I C, At p) {
    Run run;
    const bool packed = table.step == 1 && C % 8 == 0 && uintptr_t(table.data) % 16 == 0;
    if (V > 1 && packed) load_packs<V>(&table.of(p.n, p.c), run.at);
    else EACH(i) run[i] = i < p.count ? table.of(p.n, p.c + i) : 0;
    return run;
}

template <class E> DEVICE void put_one(const Destination<E>& to, At p, Vec v) {
    if (to.has_bias) v += to.bias[p.c];
    if (to.has_add) v += grab_one(to.add, p);
    const I at = place_of(to.out, p);
    to.out.data[at] = E(finished(to, v, to.has_gate ? grab_one(to.gate, p) : 0));
    if (p.c == to.out.C - 1) zero_padding(to.out, at);
}

// N channels of one pixel, of which `p.count` exist. The others are padding.
template <int N, class E> DEVICE void put_packs(const Destination<E>& to, At p, T* values) {
    T other[N] = {};
    if (to.has_bias) UNROLL for (int i = 0; i < N; i++)
        if (i < p.count) values[i] += to.bias[p.c + i];
    if (to.has_add) {
        load_packs<N>(to.add.data + place_of(to.add, p), other);
        UNROLL for (int i = 0; i < N; i++) values[i] += other[i];
    }
    if (to.has_gate) load_packs<N>(to.gate.data + place_of(to.gate, p), other);
    UNROLL for (int i = 0; i < N; i++)
        values[i] = i < p.count ? finished(to, values[i], other[i]) : 0;
    store_packs<N>(to.out.data + place_of(to.out, p), values);
}
template <class E> DEVICE void put(const Destination<E>& to, At p, Run run) {
    if (CHANNELS_LAST) put_packs<V>(to, p, run.at);
    else put_one(to, p, run[0]);
}
// For views that are not packed.
template <class E> DEVICE void scatter(const Destination<E>& to, At p, Run run) {
    EACH(i) if (i < p.count) put_one(to, At{p.n, p.c + i, p.z, p.y, p.x, 1}, run[i]);
}

DEVICE Vec splat(T value) { return value; }
DEVICE T lane(Vec v, int) { return v; }
DEVICE bool any_lane(bool holds) { return holds; }
template <class Value> DEVICE Vec per_lane(Value value) { return value(0); }
DEVICE I channel_of(At p, int i) { return p.c + i; }
// For a sum over a plane, or one over the channels: `v`, or `nothing` where it has no element.
DEVICE Vec in_plane(At, Vec v, Vec) { return v; }
DEVICE Vec in_pixel(At p, int i, Vec v, Vec nothing) { return i < p.count ? v : nothing; }

DEVICE Vec exponential(Vec v) { return sizeof(T) == 8 ? std::exp(double(v)) : __nv_expf(v); }
DEVICE Vec logarithm(Vec v) { return sizeof(T) == 8 ? std::log(double(v)) : __nv_logf(v); }
DEVICE Vec power(Vec x, Vec y) {
    return sizeof(T) == 8 ? std::pow(double(x), double(y)) : __nv_powf(x, y);
}
"""

_DRIVERS = r"""
// The runs that the channels of a pixel make, padding included.
inline I runs_of(I C) { return CHANNELS_LAST ? round_up(C, 8) / V : C; }
DEVICE I count_from(I c, I C) { return most(least(C - c, V), 0); }

// A block owns a range of one box, in `across` runs of channels. Each run has `rows` threads, and
// each thread every `rows`-th position. Neighbouring threads are neighbours in memory.
template <class Boxes> struct Ranges {
    static constexpr int THREADS = 256;
    Boxes boxes;
    I N, C, runs;
    int across, rows;
    Divider groups, ranges, samples, inner;
    I length;

    // A thread makes up to `visits`, as far as the blocks still fill the GPU.
    Ranges(I N, I C, Boxes boxes, I visits)
        : boxes(boxes), N(N), C(C), runs(runs_of(C)), groups(1), ranges(1), samples(N), inner(1) {
        const I area = most(boxes.area(), 1);
        const I widest = CHANNELS_LAST ? WARP : most(THREADS / area, 1);
        groups = ceil_div(runs, widest), across = ceil_div(runs, groups.by);
        rows = THREADS / across, inner = CHANNELS_LAST ? across : rows;
        const I others = groups.by * N * boxes.count();
        length = rows * most(least(visits, others * area / rows / BLOCKS_WANTED), 1);
        ranges = ceil_div(area, length);
    }
    I blocks() const { return groups.by * ranges.by * N * boxes.count(); }

    struct Thread { At p; I box, range; int run, row; bool real; };
    DEVICE Thread thread(I block) const {
        const int outer = inner.quotient(threadIdx.x), rest = threadIdx.x - outer * int(inner.by);
        const int run = CHANNELS_LAST ? rest : outer, row = CHANNELS_LAST ? outer : rest;
        const I own = groups.take(block) * across + run, range = ranges.take(block);
        const I n = samples.take(block);
        const bool real = run < across && row < rows && own < runs;
        const I c = real ? own * V : 0;
        return {{n, c, 0, 0, 0, count_from(c, C)}, block, range, run, row, real};
    }

    template <class Work, class State>
    DEVICE void sweep(Thread t, const Work& work, State& state) const {
        const Box box = boxes(t.box);
        const I first = t.range * length + t.row, end = least(box.area(), (t.range + 1) * length);
        if (!t.real || first >= end) return;
        // Division is slow, so a thread steps from one position to the next.
        const I line = quotient(first, box.W), down = quotient(rows, box.W);
        const I along = rows - down * box.W;
        I x = first - line * box.W, z = quotient(line, box.H), y = line - z * box.H;
        ROLLED for (I i = first; i < end; i += rows) {
            work.visit(state, At{t.p.n, t.p.c, box.z + z, box.y + y, box.x + x, t.p.count});
            x += along, y += down;
            if (x >= box.W) x -= box.W, y++;
            while (y >= box.H && i + rows < end) y -= box.H, z++;
        }
    }
    static DEVICE I quotient(I a, I b) {
        return a < b ? 0 : (a | b) >> 32 ? a / b : I(uint32_t(a) / uint32_t(b));
    }
};

template <class Boxes, class Work> struct EachPlace {
    static constexpr int THREADS = 256, RESIDENT = 1;
    Ranges<Boxes> ranges;
    Work work;
    DEVICE void run(I block) const {
        const auto t = ranges.thread(block);
        auto state = work.start(t.p, t.box);
        ranges.sweep(t, work, state);
    }
};

// Calls `work.visit(state, p)` all over the boxes, with the state from `work.start(p, box)`.
template <class Boxes, class Work> void each_place(I N, I C, Boxes boxes, Work work) {
    const Ranges<Boxes> ranges(N, C, boxes, 8);
    if (C && boxes.area()) launch(EachPlace<Boxes, Work>{ranges, work}, ranges.blocks());
}

// The totals of a run's threads meet in a fixed tree.
template <class Boxes, class Work> struct ReducePlanes {
    typedef typename Work::Total Total;
    static constexpr int THREADS = 256, RESIDENT = 1;
    Ranges<Boxes> ranges;
    Work work;
    I boxes;
    Total* parts;
    DEVICE void run(I block) const {
        const auto t = ranges.thread(block);
        auto state = work.start(t.p, t.box);
        ranges.sweep(t, work, state);
        Total* const own = shared<Total>() + threadIdx.x;
        const int next = CHANNELS_LAST ? ranges.across : 1;
        EACH(i) {
            *own = work.total(state, i, 0);
            ROLLED for (int half = THREADS / 2; half; half /= 2) {
                if (half >= ranges.rows) continue;
                __syncthreads();  // the upper half is in place
                if (t.real && t.row < half && t.row + half < ranges.rows)
                    *own = Work::join(*own, own[half * next]);
            }
            if (t.real && !t.row && i < t.p.count)
                parts[((t.range * boxes + t.box) * ranges.N + t.p.n) * ranges.C + t.p.c + i] = *own;
            if (i < V - 1) __syncthreads();  // and read, before the next channel overwrites it
        }
    }
};

// The same, and joins `work.total(state, vector, lane)` over each box of each plane. A state
// lasts for at most 64 visits, so that no sum in working precision grows long.
template <class Boxes, class Work> void reduce_planes(I N, I C, Boxes boxes, Work work) {
    typedef ReducePlanes<Boxes, Work> Kernel;
    const Ranges<Boxes> ranges(N, C, boxes, 64);
    const I count = boxes.count();
    const Scratch<typename Work::Total> parts(ranges.ranges.by * count * N * C);
    launch(Kernel{ranges, work, count, parts.data}, ranges.blocks(),
           Kernel::THREADS * sizeof(typename Work::Total));
    join_ranges(work, parts.data, N, C, count, ranges.ranges.by);
}

// A pixel, whose channels a group of lanes in one warp shares. Each starts at its `first`.
struct Pixel {
    At p;
    I first, step, end;
    bool leads;
    DEVICE At at(I c) const { return {p.n, c, p.z, p.y, p.x, count_from(c, p.count)}; }
    DEVICE Vec sum(Vec v) const {
        for (int bit = step / V / 2; bit; bit /= 2) v += __shfl_xor_sync(~0u, v, bit);
        return v;
    }
    DEVICE Vec max(Vec v) const {
        for (int bit = step / V / 2; bit; bit /= 2) {
            const Vec other = __shfl_xor_sync(~0u, v, bit);
            v = other > v || other != other ? other : v;
        }
        return v;
    }
};

template <class Visit> struct EachPixel {
    static constexpr int THREADS = 256, RESIDENT = 1;
    Visit visit;
    I N, C, end;
    Divider group, width, height, depth;
    DEVICE void run(I block) const {
        I n = block * THREADS + threadIdx.x;
        const I own = group.take(n), x = width.take(n), y = height.take(n), z = depth.take(n);
        const bool real = n < N;  // the others stay, for the shuffles
        visit(Pixel{{real ? n : 0, 0, z, y, x, C}, own * V, group.by * V, real ? end : 0,
                    real && !own});
    }
};

template <class Visit> void each_pixel(I N, I C, OneBox all, Visit visit) {
    I group = 1;
    while (CHANNELS_LAST && group < least(runs_of(C), WARP)) group *= 2;
    launch(EachPixel<Visit>{visit, N, C, runs_of(C) * V, group, all.box.W, all.box.H, all.box.D},
           ceil_div(N * all.area() * group, 256));
}

template <class Value> struct PutRuns {
    Destination<S> to;
    Value value;
    DEVICE int start(At, I) const { return 0; }
    DEVICE void visit(int, At p) const { put(to, p, value(p)); }
};
// Puts the run value(p) all over the epilogue.
template <class Value> void each_run(const Epilogue& to, Value value) {
    each_place(to.out.N, to.out.C, OneBox(to.out), PutRuns<Value>{to, value});
}

template <class Value> struct RunOfElements {
    Value value;
    DEVICE Run operator()(At p) const {
        Run run;
        EACH(i) run[i] = i < p.count ? value(p.n, p.c + i, p.z, p.y, p.x) : 0;
        return run;
    }
};
// Puts value(n, c, z, y, x) at every position of the epilogue.
template <class Value> void each_element(const Epilogue& epilogue, Value value) {
    each_run(epilogue, RunOfElements<Value>{value});
}
"""

VECTORS = _TYPES + PLACES + _ACCESS + _DRIVERS
