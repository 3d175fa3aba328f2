"""The tiled weight gradient in CUDA: an implicit matrix product, split over the pixels."""

from .product import PRODUCT
from .sums import SUMS

_FILTER_GRAD = r"""
// Where a column of dw reads x, from a window's corner. Columns past the last read nothing.
struct alignas(16) Reach { I offset; int dx; uint16_t ky, kz; };

// Rows are output channels, columns are channels read x taps, and the depth is a share of the
// pixels. A thread fetches one pixel of each step, so a warp's accesses are to neighbours.
struct FilterGrad {
    static constexpr int THREADS = PRODUCT_THREADS, RESIDENT = sizeof(T) == 8 ? 1 : 2;
    typedef Step<S> L;
    Map x, dy;
    Window k;
    Divider bands, strips, groups, kw, kh, kd, W, H, D;
    I M, depth, pixels_per_share;
    T* partial;

    DEVICE void run(I block) const {
        const I top = bands.take(block) * ROWS, left = strips.take(block) * COLUMNS;
        const I g = groups.take(block), share = block, K = depth * k.kd * k.kh * k.kw;
        const I first = share * pixels_per_share;
        const I end = least(dy.N * dy.D * dy.H * dy.W, first + pixels_per_share);
        const int rows = least(M - top, ROWS), columns = least(K - left, COLUMNS);

        Reach* reaches = (Reach*)(shared<char>() + PRODUCT_BYTES);
        I c = left + threadIdx.x;
        const int dx = kw.take(c) * k.dx;
        const uint16_t ky = kh.take(c), kz = kd.take(c);
        reaches[threadIdx.x] = {x.at(0, c, kz * k.dz, ky * k.dy, dx) - x.origin, dx, ky, kz};
        __syncthreads();  // every column's reach is in place

        T biases[L::DEPTH / 2] = {};
        const auto fetch = [&](I pixel, L& step) {
            I n = pixel + L::own_depth();
            const bool real = n < end;
            const I j = W.take(n), i = H.take(n), h = D.take(n);
            const I upstream = dy.at(n, g * M + top, h, i, j);
            UNROLL for (int r = 0; r < L::DEPTH / 2; r++) {
                const int m = L::own_row(r);
                step.a[r] = real && m < rows ? dy.data[upstream + m * dy.plane] : S();
            }
            const I slice = h * k.sz - k.front, row = i * k.sy - k.top, column = j * k.sx - k.left;
            const I corner = x.at(n, g * depth, slice, row, column);
            UNROLL for (int r = 0; r < L::DEPTH; r++) {
                const Reach reach = reaches[L::own_row(r)];
                const bool inside =
                    real && L::own_row(r) < columns &&
                    x.holds(slice + reach.kz * int(k.dz), row + reach.ky * int(k.dy),
                            column + reach.dx);
                step.b[r] = inside ? x.data[corner + reach.offset] : S();
            }
        };
        // The bias is summed as a step is stored, when its loads have long arrived.
        const auto stored = [&](const L& step) {
            UNROLL for (int r = 0; r < L::DEPTH / 2; r++) biases[r] += T(step.a[r]);
        };
        const auto place = [](int i) { return L::own_depth() * L::B_PITCH + L::own_row(i); };
        T* corner = partial + (share * dy.C + g * M + top) * (K + 1);
        product<S>(first, end, fetch, place, stored, [&](int row, T sum) {
            if (row < rows && int(threadIdx.x) < columns)
                corner[row * (K + 1) + left + threadIdx.x] = sum;
        });
        if (left) return;
        UNROLL for (int r = 0; r < L::DEPTH / 2; r++) {
            const T total = warp_sum<L::DEPTH>(biases[r]);
            if (L::own_depth() == 0 && L::own_row(r) < rows)
                corner[L::own_row(r) * (K + 1) + K] = total;
        }
    }
};

void filter_grad(Map x, Map dy, I groups, Window k, I add, double* dw, double* db) {
    const I M = dy.C / groups, depth = x.C / groups, K = depth * k.kd * k.kh * k.kw;
    const I size = dy.C * (K + 1);
    const I bands = ceil_div(M, ROWS), strips = ceil_div(K, COLUMNS),
            tiles = groups * bands * strips;
    // Shares enough to fill the GPU and to keep sums short, within 2^26 partial sums.
    const I total = dy.N * dy.D * dy.H * dy.W;
    const I wanted = most(ceil_div(BLOCKS_WANTED / 2, tiles), ceil_div(total, 16384));
    const I each = round_up(ceil_div(total, least(wanted, most(1, (1 << 26) / size))), 256);
    const I shares = ceil_div(total, each);
    const Scratch<T> partial(shares * size);
    launch(FilterGrad{x, dy, k, bands, strips, groups, k.kw, k.kh, k.kd, dy.W, dy.H, dy.D, M, depth,
                      each, partial.data},
           tiles * shares, PRODUCT_BYTES + COLUMNS * sizeof(Reach));
    add_shares(partial.data, shares, dy.C, K, add, dw, db);
}
"""

FILTER_GRAD = PRODUCT + SUMS + _FILTER_GRAD
