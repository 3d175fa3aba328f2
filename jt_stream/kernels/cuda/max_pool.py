"""Max-pool in CUDA. A thread owns a few elements of the result in both directions."""

FORWARD = r"""
template <class Code> struct Maximum {
    Map x;
    Window k;
    Code* codes;  // or null
    I H, W;
    DEVICE T operator()(I n, I c, I i, I j) const {
        const I plane = x.at(n, c, 0, 0);
        T best = -INF;
        int winner = -1, number = 0;
        I row = i * k.sy - k.top;
        for (int ky = 0; ky < k.kh; ky++, row += k.dy) {
            I column = j * k.sx - k.left;
            for (int kx = 0; kx < k.kw; kx++, number++, column += k.dx) {
                if (!x.holds(row, column)) continue;
                const T v = T(x.data[plane + row * x.row + column]);
                if (winner < 0 || v > best || (v != v && best == best)) best = v, winner = number;
            }
        }
        if (codes) codes[((n * x.C + c) * H + i) * W + j] = most(winner, 0);
        return best;
    }
};

template <class Code> void forward(Map x, Window k, Epilogue epilogue, I coded, Code* codes) {
    each_element(epilogue,
                 Maximum<Code>{x, k, coded ? codes : nullptr, epilogue.out.H, epilogue.out.W});
}
"""

INPUT_GRAD = r"""
// A gather over the windows that cover an element, in raster order.
template <class Code> struct Winnings {
    Map dy;
    const Code* codes;
    Window k;
    Divider sy, sx, kw;
    // How many windows start before a position of the padded map.
    static DEVICE I before(I position, const Divider& stride) {
        position = most(position, 0) + stride.by - 1;
        stride.take(position);
        return position;
    }
    DEVICE T operator()(I n, I c, I y, I x) const {
        y += k.top, x += k.left;
        const I bottom = least(dy.H, before(y + 1, sy)), right = least(dy.W, before(x + 1, sx));
        const I left = before(x - (k.kw - 1) * k.dx, sx);
        T sum = 0;
        for (I i = before(y - (k.kh - 1) * k.dy, sy); i < bottom; i++) {
            const Code* winners = codes + ((n * dy.C + c) * dy.H + i) * dy.W;
            const int down = y - i * k.sy;
            for (I j = left; j < right; j++) {
                const int ky = kw.quotient(winners[j]), kx = winners[j] - ky * int(k.kw);
                if (ky * int(k.dy) == down && kx * int(k.dx) == int(x - j * k.sx))
                    sum += T(dy.data[dy.at(n, c, i, j)]);
            }
        }
        return sum;
    }
};

template <class Code> void input_grad(Map dy, const Code* codes, Window k, Epilogue epilogue) {
    each_element(epilogue, Winnings<Code>{dy, codes, k, k.sy, k.sx, k.kw});
}
"""
