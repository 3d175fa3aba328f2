"""CUDA that moves maps and filters between our layout and the dense blocks that libraries take."""

PACKING = r"""
// A thread moves a run of channels of one pixel: with the channels last, a sector of 32 bytes.
constexpr int PACK = 16 / sizeof(S), RUN = 2 * PACK;
// Tensor cores take channels in multiples of this.
constexpr I CHANNEL_STEP = 8;

// A block whose channels come `last` or first. Its element (n, c, i, j) stands for the map's at
// (first + n, c, top + i * sy, left + j * sx), or for 0 where the map has none.
struct Packed {
    I N, C, H, W;
    bool last;
    I sy, sx, left, first, top;
    S* data;
    I count() const { return N * C * H * W; }
    struct Run { Pack<S, PACK> packs[2]; };

    DEVICE void store(I n, I c, I i, I j, const Run& run) const {
        if (sizeof(S) == 2 || last) {
            Pack<S, PACK>* to = (Pack<S, PACK>*)(data + ((n * H + i) * W + j) * C + c);
            UNROLL for (int p = 0; p < 2; p++) if (c + p * PACK < C) to[p] = run.packs[p];
        } else {
            S* to = data + ((n * C + c) * H + i) * W + j;
            UNROLL for (int e = 0; e < RUN; e++)
                if (c + e < C) to[e * H * W] = run.packs[e / PACK].at[e % PACK];
        }
    }
    DEVICE void load(I n, I c, I i, I j, Run& run) const {
        if (sizeof(S) == 2 || last) {
            const Pack<S, PACK>* from = (Pack<S, PACK>*)(data + ((n * H + i) * W + j) * C + c);
            UNROLL for (int p = 0; p < 2; p++) if (c + p * PACK < C) run.packs[p] = from[p];
        } else {
            const S* from = data + ((n * C + c) * H + i) * W + j;
            UNROLL for (int e = 0; e < RUN; e++)
                if (c + e < C) run.packs[e / PACK].at[e % PACK] = from[e * H * W];
        }
    }
};

// Neighbouring threads own neighbouring pixels, so a warp reads or writes whole rows of a map.
struct Packing {
    static constexpr int THREADS = 256, RESIDENT = 3;
    Map map;
    Packed block;
    Divider columns, runs, rows;
    DEVICE void run(I number) const {
        I n = number * THREADS + threadIdx.x;
        const I j = columns.take(n), c = runs.take(n) * RUN, i = rows.take(n);
        if (n >= block.N) return;
        const I y = block.top + i * block.sy, x = block.left + j * block.sx;
        const int real = block.first + n < map.N && map.holds(y, x) ? least(map.C - c, RUN) : 0;
        const I at = map.at(block.first + n, c, y, x);
        Packed::Run values;
        UNROLL for (int e = 0; e < RUN; e++)
            values.packs[e / PACK].at[e % PACK] = e < real ? map.data[at + e * map.plane] : S();
        block.store(n, c, i, j, values);
    }
};
void pack(const Map& map, const Packed& block) {
    const I runs = ceil_div(block.C, RUN);
    launch(Packing{map, block, block.W, runs, block.H},
           ceil_div(block.N * block.H * runs * block.W, Packing::THREADS));
}

struct Unpacking {
    static constexpr int THREADS = 256, RESIDENT = 2;
    Packed block;
    Epilogue to;
    I samples, top;
    Divider columns, runs, rows, down, across;
    DEVICE void run(I number) const {
        I n = number * THREADS + threadIdx.x;
        const I x = columns.take(n), c = runs.take(n) * RUN, y = top + rows.take(n);
        if (n >= samples) return;
        I i = y - block.top, j = x - block.left;
        Packed::Run values = {};
        if (i >= 0 && j >= 0 && !down.take(i) && !across.take(j) && i < block.H && j < block.W)
            block.load(n, c, i, j, values);
        n += block.first;
        const int real = least(to.out.C - c, RUN);
        const I at = to.out.at(n, c, y, x), add = to.add.at(n, c, y, x);
        const I gate = to.gate.at(n, c, y, x);
        S addends[RUN], gates[RUN];  // all are read before any is stored, so that the loads overlap
        UNROLL for (int e = 0; e < RUN; e++) {
            addends[e] = to.has_add && e < real ? to.add.data[add + e * to.add.plane] : S();
            gates[e] = to.has_gate && e < real ? to.gate.data[gate + e * to.gate.plane] : S();
        }
        UNROLL for (int e = 0; e < RUN; e++) {
            if (e >= real) break;
            const T value = T(values.packs[e / PACK].at[e % PACK]) + to.bias_of(c + e);
            to.out.data[at + e * to.out.plane] = S(to.finish(value, addends[e], gates[e]));
        }
    }
};
// Puts `rows` rows from `top` of the block's samples through the epilogue.
void unpack(const Packed& block, const Epilogue& to, I top, I rows) {
    const Map& out = to.out;
    const I samples = least(block.N, out.N - block.first), runs = ceil_div(out.C, RUN);
    rows = least(rows, out.H - top);
    launch(Unpacking{block, to, samples, top, out.W, runs, rows, block.sy, block.sx},
           ceil_div(samples * rows * runs * out.W, Unpacking::THREADS));
}

// Filters (outs, ins, taps), and their block, whose channels are padded with zeros.
struct PackedFilters {
    I outs, ins, taps, padded_outs, padded_ins;
    bool last;
    I count() const { return padded_outs * padded_ins * taps; }
    // Of the block's element i, or -1.
    DEVICE I source(I i) const {
        const I o = i / (padded_ins * taps), rest = i % (padded_ins * taps);
        const I c = last ? rest % padded_ins : rest / taps;
        const I tap = last ? rest / padded_ins : rest % taps;
        return o < outs && c < ins ? (o * ins + c) * taps + tap : -1;
    }
};
struct PackFilters {
    PackedFilters form;
    const T* w;
    S* block;
    DEVICE void operator()(I i) const {
        const I from = form.source(i);
        block[i] = from < 0 ? S() : S(w[from]);
    }
};
template <class E> struct AddFilters {
    PackedFilters form;
    const E* block;
    bool add;
    double* dw;
    DEVICE void operator()(I i) const {
        const I to = form.source(i);
        if (to >= 0) dw[to] = (add ? dw[to] : 0) + T(block[i]);
    }
};
"""
