"""Max-pool in CUDA. A thread owns a few elements of the result in both directions."""

FORWARD = r"""
template <class Index> struct Maximum {
    Map x;
    Window k;
    Index* indices;  // or null
    I H, W;
    DEVICE T operator()(I n, I c, I i, I j) const {
        const I plane = x.at(n, c, 0, 0);
        T best = -INF;
        Index winner = -1;
        I row = i * k.sy - k.top;
        for (int ky = 0; ky < k.kh; ky++, row += k.dy) {
            I column = j * k.sx - k.left;
            for (int kx = 0; kx < k.kw; kx++, column += k.dx) {
                if (!x.holds(row, column)) continue;
                const T v = T(x.data[plane + row * x.row + column]);
                if (winner < 0 || v > best || (v != v && best == best))
                    best = v, winner = row * x.W + column;
            }
        }
        if (indices) indices[((n * x.C + c) * H + i) * W + j] = winner;
        return best;
    }
};

template <class Index> void forward(Map x, Window k, Sink sink, I indexed, Index* indices) {
    each_element(sink, Maximum<Index>{x, k, indexed ? indices : nullptr, sink.out.H, sink.out.W});
}
"""

INPUT_GRAD = r"""
// A gather over the windows that cover an element, in raster order.
template <class Index> struct Winnings {
    Map dy;
    const Index* indices;
    Window k;
    Divider sy, sx;
    I W;
    // How many windows start before a position of the padded map.
    static DEVICE I before(I position, const Divider& stride) {
        position = most(position, 0) + stride.by - 1;
        stride.take(position);
        return position;
    }
    DEVICE T operator()(I n, I c, I y, I x) const {
        const I bottom = least(dy.H, before(y + k.top + 1, sy));
        const I right = least(dy.W, before(x + k.left + 1, sx));
        const I left = before(x + k.left - (k.kw - 1) * k.dx, sx);
        const Index own = y * W + x;
        T sum = 0;
        for (I i = before(y + k.top - (k.kh - 1) * k.dy, sy); i < bottom; i++) {
            const Index* winners = indices + ((n * dy.C + c) * dy.H + i) * dy.W;
            for (I j = left; j < right; j++)
                if (winners[j] == own) sum += T(dy.data[dy.at(n, c, i, j)]);
        }
        return sum;
    }
};

template <class Index> void input_grad(Map dy, const Index* indices, Window k, Sink sink) {
    each_element(sink, Winnings<Index>{dy, indices, k, k.sy, k.sx, sink.out.W});
}
"""
