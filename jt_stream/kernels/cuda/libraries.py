"""Dense convolution through cuDNN and cuBLAS: a band of rows is packed, convolved and unpacked.

Packing does the padding and cropping, and unpacking the epilogue. All bands of a call have one
shape, within a fixed workspace. A call that the libraries do not offer goes to our own kernel.
"""

from .dense import CONVOLVE as OWN_CONVOLVE
from .packing import PACKING
from .vectors import VECTORS
from .vendor import VENDOR
from .weight_grad import FILTER_GRAD as OWN_FILTER_GRAD

_BANDS = r"""
#ifndef JTS_BAND_BYTES
#define JTS_BAND_BYTES (128 << 20)
#endif

// One pass between the maps x and y. A band has `rows` rows of `cut`, which is x for the input
// gradient and else y.
struct Bands {
    Pass pass;
    Window k;
    I groups;
    bool tf32, product;
    Packed x, y;
    PackedFilters filters;
    I N, cut, y_rows, rows, bytes;

    Bands(Pass pass, const Map& in, const Map& out, Window k, I groups, bool tf32)
        : pass(pass), k(k), groups(groups), tf32(tf32), product(k.kh * k.kw * groups == 1),
          N(out.N), cut(pass == INPUT_GRAD ? in.H : out.H), y_rows(out.H), rows(cut) {
        const bool last = HALF || tf32 || product;
        const I ins = last ? round_up(in.C, CHANNEL_STEP) : in.C;
        const I outs = last ? round_up(out.C, CHANNEL_STEP) : out.C;
        filters = {out.C, in.C / groups, k.kh * k.kw, outs, ins / groups, last};
        y = {N, outs, 0, out.W, last, 1, 1, 0};
        // A product skips the pixels that its stride leaves out.
        x = product ? Packed{N, ins, 0, out.W, last, k.sy, k.sx, -k.left}
                    : Packed{N, ins, 0, reach(out.W, k.kw, k.sx, k.dx), last, 1, 1, -k.left};
        bytes = N && cut && out.H && out.W ? shrink() : NOT_OFFERED;
    }
    static I reach(I count, I kernel, I stride, I dilation) {
        return (count - 1) * stride + (kernel - 1) * dilation + 1;
    }

    // Halves the band until it fits, and returns the library's workspace.
    I shrink() {
        for (;;) {
            const I readers = least(ceil_div(reach(rows, k.kh, 1, k.dy), k.sy), y_rows);
            y.H = pass == INPUT_GRAD ? readers : rows;
            x.H = product ? y.H : reach(y.H, k.kh, k.sy, k.dy);
            // A filter gradient is one float32 sum over a band, which must not grow long.
            const I pixels = pass == FILTER_GRAD && !HALF && !tf32 ? 1 << 16 : 1 << 20;
            const bool short_enough = y.N * y.H * y.W <= pixels || y.N * rows == 1;
            if (short_enough && (x.count() + y.count()) * I(sizeof(S)) <= JTS_BAND_BYTES) {
                const I wanted =
                    product ? CUBLAS_BYTES : Cudnn::own().prepare(pass, x, y, k, groups, tf32);
                if (wanted <= CUDNN_BYTES) return wanted;
            }
            if (y.N > 1) x.N = y.N = ceil_div(y.N, 2);
            else if (rows > 1) rows = ceil_div(rows, 2);
            else return NOT_OFFERED;
        }
    }

    // Calls `before()`, the library and `after(top)` for each band. False if nothing was done.
    template <class Before, class After> bool run(void* w, Before before, After after) {
        const Scratch<S> in(x.count()), out(y.count());
        const Scratch<char> workspace(bytes);
        x.data = in.data, y.data = out.data;
        for (I first = 0; first < N; first += y.N)
            for (I top = 0; top < cut; top += rows) {
                const I earliest = ceil_div(top + k.top - (k.kh - 1) * k.dy, k.sy);
                y.top = pass != INPUT_GRAD ? top : most(least(earliest, y_rows - y.H), 0);
                x.first = y.first = first, x.top = y.top * k.sy - k.top;
                before();
                if (!(product ? multiply(pass, x, w, y, tf32, workspace.data)
                              : Cudnn::own().run(pass, x.data, w, y.data, workspace.data))) {
                    if (first || top) throw std::runtime_error("a library refused a later band");
                    return false;
                }
                after(top);
            }
        return true;
    }

    // A trial must not end in comparing our kernel with itself.
    void report(bool trial) const {
        if (trial) throw std::runtime_error("the library does not offer one of its passes");
        static bool reported = false;
        if (reported || !(N && cut && y_rows && y.W)) return;
        reported = true;
        const char* names[] = {"forward pass", "input gradient", "filter gradient"};
        fprintf(stderr,
                "jt_stream: cuDNN or cuBLAS does not offer the %s of a %ld x %ld convolution "
                "from %ld to %ld channels, so our slower kernel runs it.\n",
                names[pass], long(k.kh), long(k.kw), long(x.C), long(y.C));
    }
};
"""

_CONVOLVE = r"""
void library_convolve(Map source, const T* w, I groups, Window k, I back, I tf32, I trial,
                      Epilogue to) {
    Bands bands(back ? INPUT_GRAD : FORWARD, back ? to.out : source, back ? source : to.out, k,
                groups, tf32);
    if (bands.bytes != NOT_OFFERED) {
        const Scratch<S> filters(bands.filters.count());
        each_index(bands.filters.count(), PackFilters{bands.filters, w, filters.data});
        const auto before = [&] { pack(source, back ? bands.y : bands.x); };
        const auto after = [&](I top) { unpack(back ? bands.x : bands.y, to, top, bands.rows); };
        if (bands.run(filters.data, before, after)) return;
    }
    bands.report(trial);
    convolve(source, w, groups, k, back, to);
}
"""

_FILTER_GRAD = r"""
struct Value {
    Map map;
    DEVICE T operator()(At p) const { return grab(map, p); }
};
struct AddBiases {
    const double* sums;
    I N, C;
    bool add;
    double* db;
    DEVICE void operator()(I c) const {
        double sum = add ? db[c] : 0;
        for (I n = 0; n < N; n++) sum += sums[n * C + c];
        db[c] = sum;
    }
};

void library_filter_grad(Map x, Map dy, I groups, Window k, I tf32, I trial, I add, double* dw,
                         double* db) {
    Bands bands(FILTER_GRAD, x, dy, k, groups, tf32);
    const PackedFilters& form = bands.filters;
    // The last band may run past dy, and its zeros must not meet what no window holds.
    Map seen = x;
    seen.H = most(least(x.H, Bands::reach(dy.H, k.kh, k.sy, k.dy) - k.top), 0);
    bool done = false, adds = add;
    if (bands.bytes != NOT_OFFERED) {
        const Scratch<float> sums(form.count());
        done = bands.run(sums.data, [&] { pack(seen, bands.x), pack(dy, bands.y); }, [&](I) {
            const I count = form.count();
            if (bands.product) each_index(count, AddFilters<float>{form, sums.data, adds, dw});
            else each_index(count, AddFilters<S>{form, (S*)sums.data, adds, dw});
            adds = true;
        });
    }
    if (!done) return bands.report(trial), filter_grad(x, dy, groups, k, add, dw, db);
    const Scratch<double> planes(dy.N * dy.C);
    each_plane<false>(dy, Value{dy}, false, planes.data);
    each_index(dy.C, AddBiases{planes.data, dy.N, dy.C, add != 0, db});
}
"""

CONVOLVE = OWN_CONVOLVE + PACKING + VENDOR + _BANDS + _CONVOLVE
FILTER_GRAD = VECTORS + OWN_FILTER_GRAD + PACKING + VENDOR + _BANDS + _FILTER_GRAD
