"""3 x 3 convolution of small maps by Winograd's F(2 x 2, 3 x 3), in C++.

It takes 16 products for four outputs in place of 36. Its constants are halves, so small integers
stay exact, and a NaN reaches only the outputs whose window holds it. A vector holds L channels.
"""

from .staging import STAGING, TRANSPOSING

_COMMON = r"""
constexpr I MR = REGISTERS == 32 && L >= 8 ? 8 : 4;

// Vectors as [16 positions of a transform][block of L channels][row]. Rows are tiles or channels.
struct Stack {
    I blocks, block, position;
    Stack(I channels, I rows)
        : blocks(ceil_div(channels, L)), block(round_up(rows, L) | 1),
          position(blocks * block | 1) {}
    I size() const { return 16 * position; }
};

// MR rows x NV blocks of c (+)= the sum over d of a(row, d) b[d]. Going ACROSS, d runs through the
// lanes of a's blocks and the rows are vectors; otherwise the reverse.
template <int NV, bool ACROSS>
INLINE void multiply(Vec* c, I c_block, bool add, const T* a, I a_block, const Vec* b, I b_block,
                     I depth) {
    Vec sums[MR][NV] = {};
    for (I first = 0, run = ACROSS ? L : depth; first < depth; first += run, a += a_block * L)
        for (I d = 0, stop = least(run, depth - first); d < stop; d++, b++) {
            Vec right[NV];
            UNROLL for (int v = 0; v < NV; v++) right[v] = b[v * b_block];
            UNROLL for (int r = 0; r < MR; r++) {
                const Vec left = splat(ACROSS ? a[r * L + d] : a[d * L + r]);
                UNROLL for (int v = 0; v < NV; v++) sums[r][v] += left * right[v];
            }
        }
    UNROLL for (int v = 0; v < NV; v++)
        UNROLL for (int r = 0; r < MR; r++)
            c[v * c_block + r] = add ? c[v * c_block + r] + sums[r][v] : sums[r][v];
}

template <bool ACROSS>
NOINLINE void products(Vec* c, const Stack& C, bool add, const Vec* a, const Stack& A, const Vec* b,
                       const Stack& B, I rows, I depth) {
    for (I p = 0; p < 16; p++, a += A.position, b += B.position, c += C.position)
        for (I v = 0; v < C.blocks; v += 2)
            for (I r = 0; r < rows; r += MR) {
                const T* left = (const T*)(a + (ACROSS ? r : r / L * A.block));
                if (!ACROSS) left += r % L;
                const Vec* right = b + v * B.block;
                Vec* target = c + v * C.block + r;
                if (v + 1 < C.blocks)
                    multiply<2, ACROSS>(target, C.block, add, left, A.block, right, B.block, depth);
                else
                    multiply<1, ACROSS>(target, C.block, add, left, A.block, right, B.block, depth);
            }
}

// The 2 x 2 tiles of an H x W output, and the samples that a thread takes at a time.
struct Tiles {
    I H, W, down, across, each, samples, chunks, pitch, area;
    Tiles(const Map& out, I channels)
        : H(out.H), W(out.W), down(ceil_div(H, 2)), across(ceil_div(W, 2)), each(down * across),
          samples(least(ceil_div(most(48, 4096 / channels), each), ceil_div(out.N, 4))),
          chunks(ceil_div(out.N, samples)), pitch(2 * across + 2), area((2 * down + 2) * pitch) {}
    // For a block of `area` vectors and a spare one.
    Places places(const Map& map, I row, I top, I left, I reach) const {
        return Places(map.H, map.W, row, area * L, [&](I y, I x) {
            y += top, x += left;
            return L * (y >= 0 && y < H + reach && x >= 0 && x < W + reach ? y * pitch + x : area);
        });
    }
    // visit(tile, where its corner is in a block)
    template <class Visit> INLINE void each_tile(Visit visit) const {
        for (I i = 0, t = 0; i < down; i++)
            for (I j = 0; j < across; j++) visit(t++, 2 * (i * pitch + j));
    }
};

// Rows [0, count * each) of the stack become the input transform of `count` samples from `first`.
NOINLINE void take_inputs(Vec* stack, const Stack& V, Vec* staged, const Places& from, const Map& x,
                          const Tiles& tiles, I first, I count) {
    const I pitch = tiles.pitch, apart = V.position;
    for (I s = 0; s < count; s++) for (I b = 0; b < V.blocks; b++) {
        from.take((T*)staged, x, first + s, b * L);
        Ahead ahead;
        ahead.add_planes(x, first + s, (b + 1) * L), ahead.spread_over(tiles.each);
        tiles.each_tile([&](I t, I corner) {
            ahead.step(1);
            Vec e[4][4];
            UNROLL for (int j = 0; j < 4; j++) {
                const Vec* d = staged + corner + j;
                e[0][j] = d[0] - d[2 * pitch], e[1][j] = d[pitch] + d[2 * pitch];
                e[2][j] = d[2 * pitch] - d[pitch], e[3][j] = d[pitch] - d[3 * pitch];
            }
            Vec* v = stack + b * V.block + s * tiles.each + t;
            UNROLL for (int i = 0; i < 4; i++, v += 4 * apart) {
                v[0] = e[i][0] - e[i][2], v[apart] = e[i][1] + e[i][2];
                v[2 * apart] = e[i][2] - e[i][1], v[3 * apart] = e[i][1] - e[i][3];
            }
        });
    }
}
"""

_CONVOLVE = r"""
// Going `back`, the filters are turned round and their channels change places.
void convolve(Map x, const T* w, Window k, I back, Epilogue epilogue) {
    const Map& out = epilogue.out;
    const Tiles tiles(out, x.C + out.C);
    const I rows = tiles.samples * tiles.each;
    const Stack U(out.C, x.C), V(x.C, rows), M(out.C, rows);
    const Places from =
        tiles.places(x, x.row, back ? 2 - k.top : k.top, back ? 2 - k.left : k.left, 2);
    const Places to = tiles.places(out, out.W, 0, 0, 0);
    Scratch<Vec> filters(U.size());
    #pragma omp parallel
    {
        const AtWork at_work;
        #pragma omp for collapse(2) schedule(static)
        for (I b = 0; b < U.blocks; b++) for (I c = 0; c < x.C; c++) {
            Vec g[9] = {}, e[4][3];
            for (I i = 0, o = b * L; i < L && o < out.C; i++, o++) {
                const T* taps = w + 9 * (back ? c * out.C + o : o * x.C + c);
                UNROLL for (int t = 0; t < 9; t++) g[t][i] = taps[back ? 8 - t : t];
            }
            UNROLL for (int j = 0; j < 3; j++) {
                e[0][j] = g[j], e[3][j] = g[6 + j];
                e[1][j] = (g[j] + g[6 + j] + g[3 + j]) / 2;
                e[2][j] = (g[j] + g[6 + j] - g[3 + j]) / 2;
            }
            Vec* u = filters + b * U.block + c;
            UNROLL for (int i = 0; i < 4; i++, u += 4 * U.position) {
                u[0] = e[i][0], u[3 * U.position] = e[i][2];
                u[U.position] = (e[i][0] + e[i][2] + e[i][1]) / 2;
                u[2 * U.position] = (e[i][0] + e[i][2] - e[i][1]) / 2;
            }
        }
        Scratch<Vec> staged(tiles.area + 1), result(tiles.area + 1), inputs(V.size());
        Scratch<Vec> sums(M.size());
        Scratch<T> planes(L * to.places.size() + L);
        memset(staged, 0, tiles.area * sizeof(Vec)), memset(inputs, 0, V.size() * sizeof(Vec));
        #pragma omp for schedule(dynamic)
        for (I first = 0; first < x.N; first += tiles.samples) {
            const I count = least(tiles.samples, x.N - first);
            take_inputs(inputs, V, staged, from, x, tiles, first, count);
            products<true>(sums, M, false, inputs, V, filters, U, count * tiles.each, x.C);
            for (I s = 0; s < count; s++) for (I b = 0; b < M.blocks; b++) {
                Ahead ahead;
                epilogue.look_at_planes(ahead, first + s, b * L), ahead.spread_over(tiles.each);
                tiles.each_tile([&](I t, I corner) {
                    ahead.step(1);
                    const Vec* m = sums + b * M.block + s * tiles.each + t;
                    const I apart = M.position;
                    Vec e[4][2];
                    UNROLL for (int i = 0; i < 4; i++, m += 4 * apart) {
                        e[i][0] = m[0] + m[apart] + m[2 * apart];
                        e[i][1] = m[apart] - m[2 * apart] - m[3 * apart];
                    }
                    UNROLL for (int j = 0; j < 2; j++) {
                        result[corner + j] = e[0][j] + e[1][j] + e[2][j];
                        result[corner + tiles.pitch + j] = e[1][j] - e[2][j] - e[3][j];
                    }
                });
                to.put(epilogue, first + s, b * L, planes, (const T*)result.data);
            }
        }
    }
}
"""

_FILTER_GRAD = r"""
// A thread owns a share of the samples at a time. Shares depend on the shape alone, and are added
// in order and in double.
void filter_grad(Map x, Map dy, Window k, I add, double* dw, double* db) {
    const Tiles tiles(dy, x.C + dy.C);
    const I rows = tiles.samples * tiles.each;
    const Stack U(dy.C, x.C), V(x.C, rows), M(dy.C, rows);
    const Places from = tiles.places(x, x.row, k.top, k.left, 2);
    const Places of = tiles.places(dy, dy.row, 0, 0, 0);
    const I wanted = most(ceil_div(x.N * tiles.each, 4096), most(4, least(16384 / U.size(), 64)));
    const I shares = least(tiles.chunks, wanted), size = U.size() + U.blocks;
    Scratch<Vec> partial(shares * size);
    #pragma omp parallel
    {
        const AtWork at_work;
        Scratch<Vec> staged(tiles.area + 1), given(tiles.area + 1), inputs(V.size());
        Scratch<Vec> grads(M.size());
        memset(staged, 0, tiles.area * sizeof(Vec)), memset(given, 0, tiles.area * sizeof(Vec));
        #pragma omp for schedule(dynamic)
        for (I share = 0; share < shares; share++) {
            Vec *const sums = partial + share * size, *const biases = sums + U.size();
            const I start = tiles.chunks * share / shares;
            const I stop = tiles.chunks * (share + 1) / shares;
            memset(biases, 0, U.blocks * sizeof(Vec));
            for (I chunk = start; chunk < stop; chunk++) {
                const I first = chunk * tiles.samples, count = least(tiles.samples, x.N - first);
                take_inputs(inputs, V, staged, from, x, tiles, first, count);
                for (I s = 0; s < count; s++) for (I b = 0; b < M.blocks; b++) {
                    of.take((T*)given.data, dy, first + s, b * L);
                    Ahead ahead;
                    ahead.add_planes(dy, first + s, (b + 1) * L), ahead.spread_over(tiles.each);
                    Vec total = {};
                    tiles.each_tile([&](I t, I corner) {
                        ahead.step(1);
                        const Vec *p = given + corner, *q = p + tiles.pitch;
                        const Vec e[4][2] = {{p[0], p[1]}, {p[0] + q[0], p[1] + q[1]},
                                             {p[0] - q[0], p[1] - q[1]}, {-q[0], -q[1]}};
                        Vec* m = grads + b * M.block + s * tiles.each + t;
                        const I apart = M.position;
                        UNROLL for (int i = 0; i < 4; i++, m += 4 * apart) {
                            m[0] = e[i][0], m[apart] = e[i][0] + e[i][1];
                            m[2 * apart] = e[i][0] - e[i][1], m[3 * apart] = -e[i][1];
                        }
                        total += e[1][0] + e[1][1];
                    });
                    biases[b] += total;
                }
                products<false>(sums, U, chunk > start, inputs, V, grads, M, x.C,
                                count * tiles.each);
            }
        }
        #pragma omp for collapse(2) schedule(static)
        for (I b = 0; b < U.blocks; b++) for (I c = 0; c < x.C; c++) {
            typedef double Wide __attribute__((vector_size(L * sizeof(double))));
            Wide u[16] = {}, e[3][4], g[9], bias = {};
            for (const Vec* sums = partial; sums < partial + shares * size; sums += size) {
                for (int p = 0; p < 16; p++)
                    u[p] += __builtin_convertvector(sums[p * U.position + b * U.block + c], Wide);
                bias += __builtin_convertvector(sums[U.size() + b], Wide);
            }
            for (int j = 0; j < 4; j++) {
                const Wide middle = (u[4 + j] + u[8 + j]) / 2;
                e[0][j] = u[j] + middle, e[2][j] = middle + u[12 + j];
                e[1][j] = (u[4 + j] - u[8 + j]) / 2;
            }
            for (int i = 0; i < 3; i++) {
                const Wide middle = (e[i][1] + e[i][2]) / 2;
                g[3 * i] = e[i][0] + middle, g[3 * i + 2] = middle + e[i][3];
                g[3 * i + 1] = (e[i][1] - e[i][2]) / 2;
            }
            for (I i = 0, o = b * L; i < L && o < dy.C; i++, o++) {
                double* taps = dw + 9 * (o * x.C + c);
                UNROLL for (int t = 0; t < 9; t++) taps[t] = add ? taps[t] + g[t][i] : g[t][i];
                if (c == 0) db[o] = add ? db[o] + bias[i] : bias[i];
            }
        }
    }
}
"""

CONVOLVE = STAGING + TRANSPOSING + _COMMON + _CONVOLVE
FILTER_GRAD = STAGING + TRANSPOSING + _COMMON + _FILTER_GRAD
