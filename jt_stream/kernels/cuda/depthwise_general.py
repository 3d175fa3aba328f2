"""Depthwise convolution in CUDA for any window, channel multiplier and view."""

from .sums import SUMS

LOOSE_AXIS = r"""
// An axis whose filter size, stride and dilation are known only at run time.
struct LooseAxis {
    Divider stride;
    I taps, dilation, pad, size;  // the last is the source's

    // The source position that a result meets through a tap, or -1.
    template <bool BACK> DEVICE I meets(I at, I tap) const {
        I position = BACK ? at + pad - tap * dilation : at * stride.by - pad + tap * dilation;
        if (position < 0 || (BACK && stride.take(position))) return -1;
        return position < size ? position : -1;
    }

    static LooseAxis deep(Window k, const Map& map) { return {k.sz, k.kd, k.dz, k.front, map.D}; }
    static LooseAxis down(Window k, const Map& map) { return {k.sy, k.kh, k.dy, k.top, map.H}; }
    static LooseAxis across(Window k, const Map& map) { return {k.sx, k.kw, k.dx, k.left, map.W}; }
};
"""

_GATHER = r"""
// A multiplier needs runs of one channel. The filters' table has a row for each tap.
template <bool BACK> struct Gather {
    Map source;
    Table<T> w;
    I filters;
    LooseAxis deep, down, across;
    Divider multiplier;

    DEVICE Run operator()(At p) const {
        const I terms = BACK ? multiplier.by : 1;
        I read = p.c;
        multiplier.take(read);
        Run sum = {};
        for (I o = p.c * terms; o < (p.c + 1) * terms; o++)
        for (int kz = 0; kz < deep.taps; kz++) for (int ky = 0; ky < down.taps; ky++) {
            const I z = deep.meets<BACK>(p.z, kz), y = down.meets<BACK>(p.y, ky);
            for (int kx = 0; kx < across.taps && (z | y) >= 0; kx++) {
                const I x = across.meets<BACK>(p.x, kx);
                if (x < 0) continue;
                const I tap = (kz * down.taps + ky) * across.taps + kx;
                const Run values = grab(source, At{p.n, BACK ? o : read, z, y, x, p.count});
                const Run weights = grab(w, filters, At{tap, o, 0, 0, 0, p.count});
                EACH(i) sum[i] += weights[i] * values[i];
            }
        }
        return sum;
    }
};

template <bool BACK> void start(Map source, Table<T> w, Window k, Epilogue to) {
    const I filters = BACK ? source.C : to.out.C, channels = BACK ? to.out.C : source.C;
    each_run(to, Gather<BACK>{source, w, filters, LooseAxis::deep(k, source),
                              LooseAxis::down(k, source), LooseAxis::across(k, source),
                              filters / channels});
}

// Both directions are in one op, so that they compile once.
void depthwise_general(Map source, Table<T> w, Window k, I back, Epilogue to) {
    back ? start<true>(source, w, k, to) : start<false>(source, w, k, to);
}
"""

_FILTER_GRAD = r"""
// The whole of dy, once for each tap and once more for the bias.
struct EachTap : OneBox {
    I taps;
    EachTap(const Map& dy, I taps) : OneBox(dy), taps(taps) {}
    I count() const { return taps + 1; }
};

struct TapSums {
    Map x, dy;
    LooseAxis deep, down, across;
    Divider multiplier;
    T* sums;  // [sample][channel][tap], as `add_shares` takes them

    struct State { Run sum; I c; int kz, ky, kx; };
    typedef double Total;
    DEVICE State start(At p, I tap) const {
        multiplier.take(p.c);
        const int kx = int(tap) % int(across.taps), line = int(tap) / int(across.taps);
        return {{}, p.c, line / int(down.taps), line % int(down.taps), kx};
    }
    DEVICE void visit(State& s, At p) const {
        const Run grads = grab(dy, p);
        const At q = {p.n, s.c, deep.meets<false>(p.z, s.kz), down.meets<false>(p.y, s.ky),
                      across.meets<false>(p.x, s.kx), p.count};
        if (s.kz == deep.taps) EACH(i) s.sum[i] += grads[i];
        else if ((q.z | q.y | q.x) >= 0) {
            const Run values = grab(x, q);
            EACH(i) s.sum[i] += grads[i] * values[i];
        }
    }
    static DEVICE Total nothing() { return 0; }
    static DEVICE Total join(Total a, Total b) { return a + b; }
    DEVICE Total total(const State& s, int i, int) const { return s.sum[i]; }
    DEVICE void finish(I n, I c, I tap, Total total) const {
        sums[(n * dy.C + c) * (deep.taps * down.taps * across.taps + 1) + tap] = total;
    }
};

void depthwise_general_filter_grad(Map x, Map dy, Window k, I add, double* dw, double* db) {
    const I taps = k.kd * k.kh * k.kw;
    const Scratch<T> sums(dy.N * dy.C * (taps + 1));
    reduce_planes(dy.N, dy.C, EachTap(dy, taps),
                  TapSums{x, dy, LooseAxis::deep(k, x), LooseAxis::down(k, x),
                          LooseAxis::across(k, x), dy.C / x.C, sums.data});
    add_shares(sums.data, dy.N, dy.C, taps, add, dw, db);
}
"""

CONVOLVE = LOOSE_AXIS + _GATHER
FILTER_GRAD = LOOSE_AXIS + SUMS + _FILTER_GRAD
