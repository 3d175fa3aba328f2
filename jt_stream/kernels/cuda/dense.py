"""Dense and grouped convolution in CUDA: forward and input gradient."""

from .product import PRODUCT

_CONVOLVE = r"""
// One axis of a product: `count` results, of which number p goes to `first + p * apart`. Its j-th
// tap is filter element `index + j * index_step`, and reads `p * stride + shift + j * shift_step`.
struct Line {
    Divider count, taps;
    I used, first, apart, stride, index, index_step, shift, shift_step;

    static Line forward(I size, I kernel, I stride, I dilation, I pad) {
        return {size, kernel, kernel, 0, 1, stride, 0, 1, -pad, dilation};
    }
    // Positions phase, phase + stride, ... of the input gradient meet evenly spaced taps.
    static Line backward(I size, I kernel, I stride, I dilation, I pad, I phase) {
        I used = 0, index = 0, step = 0;
        for (I tap = 0; tap < kernel; tap++) {
            if ((phase + pad - tap * dilation) % stride) continue;
            if (used == 0) index = tap;
            if (used++ == 1) step = tap - index;
        }
        return {ceil_div(size - phase, stride), used, used, phase, stride, 1, index, step,
                (phase + pad - index * dilation) / stride, -step * dilation / stride};
    }
};

// Rows are the channels written, columns are pixels, and the depth is channels read x taps. A
// thread fetches and writes one pixel, so a warp's accesses are to neighbours.
struct Convolve {
    static constexpr int THREADS = PRODUCT_THREADS, RESIDENT = 2;
    typedef Step<T> L;
    Map source;
    const T* w;
    Epilogue epilogue;
    Line down, across;
    Divider bands, groups;
    I M, depth, kw, row_step, channel_step, group_step;

    DEVICE void run(I block) const {
        const I top = bands.take(block) * ROWS, g = groups.take(block);
        I n = block * COLUMNS + threadIdx.x;
        const I x = across.count.take(n), y = down.count.take(n);
        const bool real = n < source.N;
        const I end = depth * down.used * across.used;
        const I y0 = y * down.stride + down.shift, x0 = x * across.stride + across.shift;

        const auto fetch = [&](I first, L& step) {
            I c = first + L::own_depth(), jx = across.taps.take(c), jy = down.taps.take(c);
            const I element = g * group_step + c * channel_step + across.index +
                              jx * across.index_step + (down.index + jy * down.index_step) * kw;
            UNROLL for (int i = 0; i < L::DEPTH / 2; i++) {
                const I m = top + L::own_row(i);
                step.a[i] = c < depth && m < M ? w[element + m * row_step] : 0;
            }
            c = first, jx = across.taps.take(c), jy = down.taps.take(c);
            I row = y0 + jy * down.shift_step, column = x0 + jx * across.shift_step;
            I line = source.at(n, g * depth + c, row, 0);
            int left = real ? least(end - first, L::DEPTH) : 0, tx = jx, ty = jy;
            UNROLL for (int i = 0; i < L::DEPTH; i++) {
                step.b[i] =
                    i < left && source.holds(row, column) ? T(source.data[line + column]) : 0;
                column += across.shift_step;
                if (++tx < across.used) continue;
                tx = 0, column = x0, row += down.shift_step;
                if (++ty == down.used) ty = 0, row = y0, c++;
                line = source.at(n, g * depth + c, row, 0);
            }
        };
        const auto place = [](int i) { return i * L::B_PITCH + threadIdx.x; };
        product<T>(0, end, fetch, place, [](const L&) {}, [&](int row, T sum) {
            if (real && top + row < M)
                epilogue.put(n, g * M + top + row, down.first + y * down.apart,
                         across.first + x * across.apart, sum);
        });
    }
};

// The input gradient is one product for each of the stride x stride phases.
void convolve(Map source, const T* w, I groups, Window k, I back, Epilogue epilogue) {
    const Map& out = epilogue.out;
    const I M = out.C / groups, depth = source.C / groups, taps = k.kh * k.kw;
    const auto start = [&](Line down, Line across) {
        const I bands = ceil_div(M, ROWS), pixels = out.N * down.count.by * across.count.by;
        launch(Convolve{source, w, epilogue, down, across, bands, groups, M, depth, k.kw,
                        back ? taps : depth * taps, back ? M * taps : taps, M * depth * taps},
               bands * groups * ceil_div(pixels, COLUMNS), PRODUCT_BYTES);
    };
    if (!back)
        return start(Line::forward(out.H, k.kh, k.sy, k.dy, k.top),
                     Line::forward(out.W, k.kw, k.sx, k.dx, k.left));
    for (I y = 0; y < least(k.sy, out.H); y++)
        for (I x = 0; x < least(k.sx, out.W); x++)
            start(Line::backward(out.H, k.kh, k.sy, k.dy, k.top, y),
                  Line::backward(out.W, k.kw, k.sx, k.dx, k.left, x));
}
"""

CONVOLVE = PRODUCT + _CONVOLVE
