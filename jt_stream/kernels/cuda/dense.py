"""Dense and grouped convolution in CUDA: forward and input gradient."""

from .product import PRODUCT

_CONVOLVE = r"""
// One axis of a product: `count` results, of which number p goes to `first + p * apart`. Its j-th
// tap is filter element `index + j * index_step`, and reads `p * stride + shift + j * shift_step`.
struct Line {
    Divider count, taps;
    I used, first, apart, stride, index, index_step, shift, shift_step;

    DEVICE I place(I p) const { return first + p * apart; }
    DEVICE I tap(I j) const { return index + j * index_step; }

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
// thread fetches and writes one pixel, so in a planar map a warp's accesses are to neighbours.
struct Convolve {
    static constexpr int THREADS = PRODUCT_THREADS, RESIDENT = 2;
    typedef Step<T> Steps;
    Map source;
    const T* w;
    Epilogue epilogue;
    Line deep, down, across;
    Divider bands, groups;
    I M, ins, kh, kw, row_step, channel_step, group_step;

    DEVICE void run(I block) const {
        const I top = bands.take(block) * ROWS, g = groups.take(block);
        I n = block * COLUMNS + threadIdx.x;
        const I x = across.count.take(n), y = down.count.take(n), z = deep.count.take(n);
        const bool real = n < source.N;
        const I end = ins * deep.used * down.used * across.used;
        const I y0 = y * down.stride + down.shift, x0 = x * across.stride + across.shift;
        const I z0 = z * deep.stride + deep.shift;

        const auto fetch = [&](I first, Steps& step) {
            I c = first + Steps::own_depth();
            I jx = across.taps.take(c), jy = down.taps.take(c), jz = deep.taps.take(c);
            const I element = g * group_step + c * channel_step + across.tap(jx) +
                              (down.tap(jy) + deep.tap(jz) * kh) * kw;
            UNROLL for (int i = 0; i < Steps::DEPTH / 2; i++) {
                const I m = top + Steps::own_row(i);
                step.a[i] = c < ins && m < M ? w[element + m * row_step] : 0;
            }
            c = first, jx = across.taps.take(c), jy = down.taps.take(c), jz = deep.taps.take(c);
            I slice = z0 + jz * deep.shift_step, row = y0 + jy * down.shift_step;
            I column = x0 + jx * across.shift_step, line = source.at(n, g * ins + c, slice, row, 0);
            int left = real ? least(end - first, Steps::DEPTH) : 0, tx = jx, ty = jy, tz = jz;
            UNROLL for (int i = 0; i < Steps::DEPTH; i++) {
                const bool inside = i < left && source.holds(slice, row, column);
                step.b[i] = inside ? T(source.data[line + column * source.column]) : 0;
                column += across.shift_step;
                if (++tx < across.used) continue;
                tx = 0, column = x0, row += down.shift_step;
                if (++ty == down.used) ty = 0, row = y0, slice += deep.shift_step, tz++;
                if (tz == deep.used) tz = 0, slice = z0, c++;
                line = source.at(n, g * ins + c, slice, row, 0);
            }
        };
        const auto place = [](int i) { return i * Steps::B_PITCH + threadIdx.x; };
        product<T>(0, end, fetch, place, [](const Steps&) {}, [&](int row, T sum) {
            if (real && top + row < M)
                epilogue.put(n, g * M + top + row, deep.place(z), down.place(y), across.place(x),
                             sum);
        });
    }
};

// The input gradient is one product for each phase of the strides.
void convolve(Map source, const T* w, I groups, Window k, I back, Epilogue epilogue) {
    const Map& out = epilogue.out;
    const I M = out.C / groups, ins = source.C / groups, taps = k.kd * k.kh * k.kw;
    const auto start = [&](Line deep, Line down, Line across) {
        const I bands = ceil_div(M, ROWS);
        const I pixels = out.N * deep.count.by * down.count.by * across.count.by;
        launch(Convolve{source, w, epilogue, deep, down, across, bands, groups, M, ins, k.kh, k.kw,
                        back ? taps : ins * taps, back ? M * taps : taps, M * ins * taps},
               bands * groups * ceil_div(pixels, COLUMNS), PRODUCT_BYTES);
    };
    if (!back)
        return start(Line::forward(out.D, k.kd, k.sz, k.dz, k.front),
                     Line::forward(out.H, k.kh, k.sy, k.dy, k.top),
                     Line::forward(out.W, k.kw, k.sx, k.dx, k.left));
    for (I z = 0; z < least(k.sz, out.D); z++)
        for (I y = 0; y < least(k.sy, out.H); y++)
            for (I x = 0; x < least(k.sx, out.W); x++)
                start(Line::backward(out.D, k.kd, k.sz, k.dz, k.front, z),
                      Line::backward(out.H, k.kh, k.sy, k.dy, k.top, y),
                      Line::backward(out.W, k.kw, k.sx, k.dx, k.left, x));
}
"""

CONVOLVE = PRODUCT + _CONVOLVE
