"""Max-pool in C++. Common window sizes are compile-time constants, and maps are read in place."""

_SHAPES = r"""
template <int KW_, int SX_> struct Shape { static constexpr int KW = KW_, SX = SX_; };

// Calls `visit` with the window's width and stride as constants, if it is one that we compile in.
template <class Visit> INLINE bool with_shape(const Window& k, Visit visit) {
    if (k.dx != 1) return false;
    if (k.kw == 2 && k.sx == 2) return visit(Shape<2, 2>());
    if (k.kw == 3 && k.sx == 2) return visit(Shape<3, 2>());
    if (k.kw == 3 && k.sx == 1) return visit(Shape<3, 1>());
    return false;
}

// Rows [top, bottom) of one channel.
struct Band { I n, c, top, bottom; };

// Gives each thread one band at a time, of about 16 kB.
template <class Worker> INLINE void each_band(const Map& map, I rows, Worker& worker) {
    const I bands = ceil_div(map.H, rows), planes = map.N * map.C, batch = batch_of(planes * bands);
    #pragma omp for schedule(dynamic)
    for (I first = 0; first < planes * bands; first += batch) {
        I band = first % bands, c = first / bands % map.C, n = first / bands / map.C;
        for (I left = least(batch, planes * bands - first); left; left--) {
            worker.run({n, c, band * rows, least(map.H, (band + 1) * rows)});
            if (++band < bands) continue;
            band = 0;
            if (++c == map.C) c = 0, n++;
        }
    }
}
// Whether the windows are 2 x 2 side by side from the corner, each starts inside the large map, and
// one vector holds a row of them. Such rows are too short to pay for the common windows' set-up.
inline bool narrow_squares(const Window& k, const Map& large, const Map& small) {
    return k.kh == 2 && k.kw == 2 && k.sy == 2 && k.sx == 2 && k.dy * k.dx == 1 && !k.top &&
           !k.left && large.W <= 2 * L && 2 * small.W <= large.W + 1 && 2 * small.H <= large.H + 1;
}
inline I band_rows(const Map& map, I at_least) {
    return least(map.H, most(at_least, 16384 / sizeof(T) / map.W));
}
"""

_FORWARD = r"""
// The taps [first, last) of a window that lie inside the map, along one axis.
struct Inside {
    I first, last;
    Inside(I start, I kernel, I dilation, I size)
        : first(most(0, ceil_div(-start, dilation))),
          last(least(kernel, ceil_div(size - start, dilation))) {}
};

// In the `real` lanes, v wins if it is greater than the best so far, or the first NaN.
INLINE void consider(Vec v, Lanes real, Lane tap, Vec& best, Lanes& winner) {
    const Lanes wins = real & ~(v <= best) & (best == best);
    best = wins ? v : best, winner = wins ? Lanes{} + tap : winner;
}

// A vector holds neighbouring windows. Padding is minus infinity and a candidate must be greater to
// win, so padding never does and the first of equals stays. The first real tap starts as the
// winner.
template <class Code> struct Pooler {
    typedef Code Codes __attribute__((vector_size(L * sizeof(Code))));
    const Map x;
    const Window k;
    const Epilogue& epilogue;
    Code* const codes;  // or null
    const I W;
    const bool squares = narrow_squares(k, x, epilogue.out);
    Scratch<T> maxima;
    Scratch<Code> winners;
    std::vector<Lane> first_taps;
    std::vector<I> from, to;  // for each column of taps, the windows in which it is real

    Pooler(Map x, Window k, const Epilogue& epilogue, Code* codes, I rows)
        : x(x), k(k), epilogue(epilogue), codes(codes), W(epilogue.out.W), maxima(rows * W + L),
          winners(rows * W + L), first_taps(W + L) {
        for (I j = 0; j < W; j++)
            first_taps[j] = least(Inside(j * k.sx - k.left, k.kw, k.dx, x.W).first, k.kw - 1);
        for (I kx = 0; kx < k.kw; kx++) {
            const Inside windows(kx * k.dx - k.left, W, k.sx, x.W);
            from.push_back(windows.first), to.push_back(windows.last);
        }
    }

    // `scan(at, j, taps, best, winner)` sees the real rows of the windows at j, which start at
    // `at`. Rows are kept one after the other, so each overwrites the spare lanes of the one
    // before.
    template <class Scan> INLINE void each_vector(const Band& b, Scan scan) {
        T* maximum = maxima;
        Code* won = winners;
        const Lane* const firsts = first_taps.data();
        const I width = W;
        const bool streams = epilogue.streams();
        I place = ((b.n * x.C + b.c) * epilogue.out.H + b.top) * W;
        for (I y = b.top; y < b.bottom; y++, maximum += width, won += width, place += width) {
            const Inside taps(y * k.sy - k.top, k.kh, k.dy, x.H);
            const I at = x.at(b.n, b.c, y * k.sy - k.top + taps.first * k.dy, -k.left), step = k.sx;
            const Lane start = least(taps.first, k.kh - 1) * k.kw;
            const I target = epilogue.out.at(b.n, b.c, y, 0);
            for (I j = 0; j < width; j += L) {
                if (!streams) ask_for(epilogue.out.data, target + j);
                if (codes) ask_for(codes, place + j);
                Vec best = splat(-INF);
                Lanes winner = read<Lanes>(firsts + j) + start;
                scan(at + j * step, j, taps, best, winner);
                store(maximum + j, best);
                const Codes narrow = __builtin_convertvector(winner, Codes);
                memcpy(won + j, &narrow, sizeof narrow);
            }
        }
    }

    NOINLINE void any_window(const Band& b) {
        each_vector(b, [&](I at, I j, const Inside& taps, Vec& best, Lanes& winner) {
            for (I ky = taps.first; ky < taps.last; ky++, at += k.dy * x.row)
                for (I kx = 0; kx < k.kw; kx++) {
                    const I first = most(from[kx] - j, 0), last = least(to[kx] - j, L);
                    if (first >= last) continue;
                    const Vec v = fetch(x, at + kx * k.dx, k.sx, first, last);
                    consider(v, lanes_between(first, last), ky * k.kw + kx, best, winner);
                }
        });
    }

    // Gives up where whole vectors would leave the Var, or if the band may hold a NaN.
    template <int KW, int SX> NOINLINE bool common_window(const Band& b) {
        const I top = most(b.top * k.sy - k.top, 0);
        const I bottom = least((b.bottom - 1) * k.sy - k.top + (k.kh - 1) * k.dy, x.H - 1);
        const I reach = round_up(W, L) * SX + KW - k.left;
        if (x.at(b.n, b.c, top, -k.left) < 0 || x.at(b.n, b.c, bottom, reach) > x.size)
            return false;
        const S* const data = x.data;
        const I down = k.dy * x.row, inner_from = from[0], inner_to = to[KW - 1] - L;
        const I *const starts = from.data(), *const ends = to.data();
        const I ahead = most(8192, down * k.sy * sizeof(S) * 2);
        Vec total = {};
        each_vector(b, [&](I at, I j, const Inside& taps, Vec& best, Lanes& winner) {
            Vec sum = {};
            const auto rows = [&](auto real) {
                Lanes number = Lanes{} + Lane(taps.first * KW);
                for (I ky = taps.first; ky < taps.last; ky++, at += down) {
                    UNROLL for (int line = 0; line < SX * VECTOR_BYTES; line += 64)
                        ask_for(data, at, ahead + line);
                    UNROLL for (int kx = 0; kx < KW; kx++, number += 1) {
                        Vec v = SX == 1 ? load(data + at + kx)
                                        : load_alternate(data + at + kx / 2 * 2, kx % 2);
                        sum += v;
                        v = real(kx, v);
                        winner = v > best ? number : winner;
                        best = v > best ? v : best;
                    }
                }
            };
            if (j >= inner_from && j <= inner_to) {
                rows([](int, Vec v) { return v; });
            } else {
                Vec ceilings[KW];
                UNROLL for (int kx = 0; kx < KW; kx++) {
                    const Lanes inside =
                        lanes_between(most(starts[kx] - j, 0), least(ends[kx] - j, L));
                    ceilings[kx] = inside ? splat(INF) : splat(-INF);
                }
                rows([&](int kx, Vec v) { return v < ceilings[kx] ? v : ceilings[kx]; });
            }
            total += sum;
        });
        return !any(total != total);
    }

    // For `narrow_squares`. Gives up where whole vectors would leave the Var.
    INLINE bool square_windows(const Band& b) {
        const I down = x.row, height = x.H, width = W;
        if (x.at(b.n, b.c, 2 * b.bottom - 1, 2 * L) > x.size) return false;
        const Lanes paired = lanes_between(0, x.W / 2), all = lanes_between(0, L);
        const S* row = x.data + x.at(b.n, b.c, 2 * b.top, 0);
        T* maximum = maxima;
        Code* won = winners;
        for (I y = 2 * b.top, end = 2 * b.bottom; y < end; y += 2, row += 2 * down) {
            ask_for(row, 0, 4096), ask_for(row, down, 4096), ask_for(row, down + L, 4096);
            Vec best = load_alternate(row);
            Lanes winner = {};
            consider(load_alternate(row, 1), paired, 1, best, winner);
            if (y + 1 < height) {
                consider(load_alternate(row + down), all, 2, best, winner);
                consider(load_alternate(row + down, 1), paired, 3, best, winner);
            }
            const Codes narrow = __builtin_convertvector(winner, Codes);
            store(maximum, best), memcpy(won, &narrow, sizeof narrow);
            maximum += width, won += width;
        }
        return true;
    }

    void run(const Band& b) {
        const auto common = [&](auto shape) {
            return this->template common_window<decltype(shape)::KW, decltype(shape)::SX>(b);
        };
        if (!(squares ? square_windows(b) : with_shape(k, common))) any_window(b);
        const I rows = b.bottom - b.top, place = ((b.n * x.C + b.c) * epilogue.out.H + b.top) * W;
        epilogue.put(b.n, b.c, b.top, 0, rows, W, maxima, W);
        if (codes) memcpy(codes + place, winners, rows * W * sizeof(Code));
    }
};

template <class Code> void forward(Map x, Window k, Epilogue epilogue, I coded, Code* codes) {
    #pragma omp parallel
    {
        const AtWork at_work;
        const I rows = band_rows(epilogue.out, 1);
        Pooler<Code> pooler(x, k, epilogue, coded ? codes : nullptr, rows);
        each_band(epilogue.out, rows, pooler);
    }
}
"""

_INPUT_GRAD = r"""
// A band of the input gradient takes from every window that touches it, in a fixed order.
template <class Code> struct Unpooler {
    typedef Code Codes __attribute__((vector_size(L * sizeof(Code))));
    const Map dy;
    const Code* const codes;
    const Window k;
    const Epilogue& epilogue;
    // The gather starts `lead` columns before the map, with a window. Rows of sums are kept one
    // after the other, so each overwrites the spare lanes of the one before.
    const I lead, skipped, pitch;
    const bool squares = narrow_squares(k, epilogue.out, dy);
    Scratch<T> sums;

    Unpooler(Map dy, const Code* codes, Window k, const Epilogue& epilogue, I rows)
        : dy(dy), codes(codes), k(k), epilogue(epilogue), lead(k.sx == 2 ? k.left & 1 : 0),
          skipped(floor_div(k.left, k.sx)), pitch(epilogue.out.W),
          sums(rows * pitch + 3 * L) {}

    INLINE I first_window(I y) const {
        return most(0, ceil_div(y + k.top - (k.kh - 1) * k.dy, k.sy));
    }
    INLINE I end_window(I y) const { return least(dy.H, ceil_div(y + k.top, k.sy)); }
    INLINE I code_row(const Band& b, I y) const { return ((b.n * dy.C + b.c) * dy.H + y) * dy.W; }

    // A scatter, one window at a time.
    NOINLINE void any_window(const Band& b) {
        memset(sums + lead, 0, (b.bottom - b.top) * pitch * sizeof(T));
        for (I i = first_window(b.top); i < end_window(b.bottom); i++)
            for (I start = 0; start < dy.W; start += L) {
                const I some = least(L, dy.W - start);
                const Vec values = fetch(dy, dy.at(b.n, b.c, i, start), 1, 0, some);
                const Code* won = codes + code_row(b, i) + start;
                for (I j = 0; j < some; j++) {
                    const uint32_t ky = uint32_t(won[j]) / uint32_t(k.kw), kx = won[j] - ky * k.kw;
                    const I y = i * k.sy - k.top + ky * k.dy,
                            x = (start + j) * k.sx - k.left + kx * k.dx;
                    if (y >= b.top && y < b.bottom && x >= 0 && x < epilogue.out.W)
                        sums[(y - b.top) * pitch + lead + x] += values[j];
                }
            }
    }

    // A gather: a vector of windows gives SX vectors of sums. Gives up where it would leave a Var.
    template <int KW, int SX> NOINLINE bool common_window(const Band& b) {
        constexpr int HALO = (KW - 1) / SX;
        const I top = first_window(b.top), bottom = end_window(b.bottom) - 1;
        const I count = ceil_div(epilogue.out.W + lead, SX), left = skipped - HALO;
        const I right = skipped + round_up(count, L);
        if (k.dy != 1 || least(dy.at(b.n, b.c, top, left), code_row(b, top) + left) < 0 ||
            dy.at(b.n, b.c, bottom, right) > dy.size ||
            code_row(b, bottom) + right > dy.N * dy.C * dy.H * dy.W)
            return false;
        const I W = dy.W, down = dy.row, offset = skipped, code_step = k.sy * KW;
        Ahead ahead;
        epilogue.look_at(ahead, b.n, b.c, b.top, 0, b.bottom - b.top, epilogue.out.W);
        ahead.spread_over(b.bottom - b.top);
        T* target = sums;
        for (I y = b.top; y < b.bottom; y++, target += pitch) {
            ahead.step(1);
            const T last_before = y > b.top ? target[0] : 0;
            const I first = first_window(y), windows = end_window(y + 1) - first;
            const S* const values = dy.data + (windows > 0 ? dy.at(b.n, b.c, first, offset) : 0);
            const Code* const winners = codes + (windows > 0 ? code_row(b, first) + offset : 0);
            const Lane first_code = (y + k.top - first * k.sy) * KW;
            for (I j = 0; j < count; j += L) {
                ask_for(values, j, 8192), ask_for(winners, j, 2048);
                Vec phases[SX] = {};
                const auto rows = [&](auto real) {
                    for (I i = 0; i < windows; i++)
                        UNROLL for (int back = 0; back <= HALO; back++) {
                            const Vec v = real(back, load(values + i * down + j - back));
                            const Lanes tap = widen(read<Codes>(winners + i * W + j - back)) -
                                              Lane(first_code - i * code_step);
                            UNROLL for (int p = 0; p < SX; p++)
                                if (back * SX + p < KW)
                                    phases[p] = tap == back * SX + p ? phases[p] + v : phases[p];
                        }
                };
                const I at = offset + j;
                if (at >= HALO && at + L <= W) rows([](int, Vec v) { return v; });
                else
                    rows([&](int back, Vec v) {
                        return lanes_between(most(back - at, 0), most(least(W + back - at, L), 0))
                                   ? v
                                   : Vec{};
                    });
                if (SX == 1) {
                    store(target + j, phases[0]);
                } else {
                    store(target + 2 * j, interleave(phases[0], phases[SX - 1], 0));
                    store(target + 2 * j + L, interleave(phases[0], phases[SX - 1], 1));
                }
            }
            if (lead) target[0] = last_before;
        }
        return true;
    }

    // For `narrow_squares`. Gives up where whole vectors would leave a Var.
    INLINE bool square_windows(const Band& b) {
        const I last = least((b.bottom - 1) / 2, dy.H - 1), height = dy.H, width = dy.W;
        if (dy.at(b.n, b.c, last, L) > dy.size || code_row(b, last) + L > dy.N * dy.C * dy.H * dy.W)
            return false;
        const Lanes real = lanes_between(0, width);
        const S* const values = dy.data + dy.at(b.n, b.c, 0, 0);
        const Code* const winners = codes + code_row(b, 0);
        const I down = dy.row, across = pitch, out = epilogue.out.at(b.n, b.c, 0, 0);
        T* target = sums;
        for (I y = b.top, end = b.bottom; y < end; y++, target += across) {
            ask_for(epilogue.out.data, out + y * across, 4096);
            if (across > L) ask_for(epilogue.out.data, out + y * across + L, 4096);
            Vec left = {}, right = {};
            if (y < 2 * height) {
                const Vec v = real ? load(values + (y >> 1) * down) : Vec{};
                const Lanes tap = widen(read<Codes>(winners + (y >> 1) * width)) - Lane(y & 1) * 2;
                left = tap == 0 ? v : left, right = tap == 1 ? v : right;
            }
            store(target, interleave(left, right, 0));
            if (across > L) store(target + L, interleave(left, right, 1));
        }
        return true;
    }

    static INLINE Lanes widen(Codes narrow) {
        Lanes wide;  // lane by lane, which GCC turns into one instruction and its conversion not
        UNROLL for (int i = 0; i < L; i++) wide[i] = narrow[i];
        return wide;
    }

    void run(const Band& b) {
        const auto common = [&](auto shape) {
            return this->template common_window<decltype(shape)::KW, decltype(shape)::SX>(b);
        };
        if (!(squares ? square_windows(b) : with_shape(k, common))) any_window(b);
        epilogue.put(b.n, b.c, b.top, 0, b.bottom - b.top, epilogue.out.W, sums + lead, pitch);
    }
};

template <class Code> void input_grad(Map dy, const Code* codes, Window k, Epilogue epilogue) {
    #pragma omp parallel
    {
        const AtWork at_work;
        const I rows = band_rows(epilogue.out, 2 * ((k.kh - 1) * k.dy + 1));
        Unpooler<Code> unpooler(dy, codes, k, epilogue, rows);
        each_band(epilogue.out, rows, unpooler);
    }
}
"""

FORWARD = _SHAPES + _FORWARD
INPUT_GRAD = _SHAPES + _INPUT_GRAD
