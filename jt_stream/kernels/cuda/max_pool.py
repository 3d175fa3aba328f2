"""Max-pool in CUDA, over five axes and in either format. Both directions are gathers."""

FORWARD = r"""
template <class Code> struct Maximum {
    Map x;
    Window k;
    View<Code> codes;
    bool coded;

    DEVICE Run operator()(At p) const {
        const I front = p.z * k.sz - k.front, top = p.y * k.sy - k.top, left = p.x * k.sx - k.left;
        Run best, winners = {};
        EACH(i) best[i] = -INF;
        int number = 0;
        bool found = false;
        At q = p;
        for (int kz = 0; kz < k.kd; kz++) for (int ky = 0; ky < k.kh; ky++)
            for (int kx = 0; kx < k.kw; kx++, number++) {
                q.z = front + kz * k.dz, q.y = top + ky * k.dy, q.x = left + kx * k.dx;
                if (!x.holds(q.z, q.y, q.x)) continue;
                const Run v = grab(x, q);
                // NaN beats every number, and nothing beats NaN.
                EACH(i) if (!found || (!(v[i] <= best[i]) && best[i] == best[i]))
                    best[i] = v[i], winners[i] = number;
                found = true;
            }
        if (coded) store_packs<V>(codes.data + place_of(codes, p), winners.at);
        return best;
    }
};

template <class Code> void max_pool(Map x, Window k, Epilogue epilogue, I coded, View<Code> codes) {
    each_run(epilogue, Maximum<Code>{x, k, codes, coded != 0});
}
"""

INPUT_GRAD = r"""
// The windows along one axis that hold a position.
struct Covering {
    Divider stride, dilation;
    I extent, pad, count;

    // How many windows start before a position of the padded map.
    DEVICE I before(I position) const {
        position = most(position, 0) + stride.by - 1;
        stride.take(position);
        return position;
    }
    DEVICE I first(I at) const { return before(at + pad - extent + 1); }
    DEVICE I end(I at) const { return least(count, before(at + pad + 1)); }
    // The tap by which a window reads the position, or -1 if it passes over it.
    DEVICE int tap(I at, I window) const {
        const int reach = at + pad - window * stride.by, own = dilation.quotient(reach);
        return own * int(dilation.by) == reach ? own : -1;
    }
};

// Adds over the windows that hold an element, in raster order.
template <class Code> struct Winnings {
    Map dy;
    View<Code> codes;
    Covering deep, down, across;
    int kh, kw;

    DEVICE Run operator()(At p) const {
        const I rear = deep.end(p.z), top = down.first(p.y), bottom = down.end(p.y);
        const I left = across.first(p.x), right = across.end(p.x);
        Run sum = {};
        At q = p;
        for (q.z = deep.first(p.z); q.z < rear; q.z++) for (q.y = top; q.y < bottom; q.y++)
            for (q.x = left; q.x < right; q.x++) {
                const int kz = deep.tap(p.z, q.z), ky = down.tap(p.y, q.y);
                const int kx = across.tap(p.x, q.x);
                if ((kz | ky | kx) < 0) continue;
                const Run winners = grab(codes, q), grads = grab(dy, q);
                const T number = (kz * kh + ky) * kw + kx;
                EACH(i) if (winners[i] == number) sum[i] += grads[i];
            }
        return sum;
    }
};

template <class Code> void max_pool_grad(Map dy, View<Code> codes, Window k, Epilogue epilogue) {
    const Covering deep = {k.sz, k.dz, (k.kd - 1) * k.dz + 1, k.front, dy.D};
    const Covering down = {k.sy, k.dy, (k.kh - 1) * k.dy + 1, k.top, dy.H};
    const Covering across = {k.sx, k.dx, (k.kw - 1) * k.dx + 1, k.left, dy.W};
    each_run(epilogue, Winnings<Code>{dy, codes, deep, down, across, int(k.kh), int(k.kw)});
}
"""
