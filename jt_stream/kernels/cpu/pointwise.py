"""1 x 1 convolution of small whole planes in C++, a part of `dense.py`'s source.

A vector never spans two samples, so it is read and written with no plan. That leaves lanes idle at
the end of each plane, but a plane of a few vectors costs more to plan than to compute.
"""

POINTWISE = r"""
inline bool suits_pointwise(const Map& x, I groups, const Window& k, const Epilogue& epilogue) {
    const Map& out = epilogue.out;
    const I area = out.H * out.W;
    const bool flat = x.H == out.H && x.W == out.W && x.row == x.W && epilogue.flat(x.W);
    return flat && groups * k.kh * k.kw * k.sy * k.sx == 1 && !k.top && !k.left && area <= 1024 &&
           4 * area >= 3 * round_up(area, L) && x.N * area >= 4 * PANEL * omp_get_max_threads();
}

// A thread owns NV vectors of all channels at a time. It sums in the order of `run_product`.
template <int WORK>
void run_pointwise(const Map& source, const T* filters, const Epilogue& target) {
    const I area = source.H * source.W, each = ceil_div(area, L), vectors = source.N * each;
    const I M = target.out.C, depth = source.C, blocks = ceil_div(M, MR);
    const I chunk = ceil_div(depth, ceil_div(depth, DEPTH)), panels = ceil_div(vectors, NV);
    #pragma omp parallel
    {
        const AtWork at_work;
        const Map x = source;
        const Epilogue epilogue = target;
        Scratch<T> packed(depth * PANEL), sums(MR * PANEL);
        #pragma omp for schedule(dynamic, batch_of(panels))
        for (I panel = 0; panel < panels; panel++) {
            const I real = least(NV, vectors - panel * NV);
            I n[NV], pixel[NV], count[NV];
            for (I v = 0; v < NV; v++) {
                const I index = panel * NV + least(v, real - 1);
                n[v] = index / each, pixel[v] = index % each * L;
                count[v] = least(L, area - pixel[v]);
                I at = x.at(n[v], 0, 0, pixel[v]);
                T* to = packed + v * L;
                if (at + (depth - 1) * x.plane + L <= x.size)
                    UNROLL_4 for (I c = 0; c < depth; c++, at += x.plane, to += PANEL)
                        store(to, load(x.data + at));
                else
                    for (I c = 0; c < depth; c++, at += x.plane, to += PANEL)
                        store(to, fetch(x, at, 1, 0, count[v]));
            }
            // Each panel asks for its share of a later sample, in the order of memory.
            Ahead ahead;
            const auto look = [&](const Map& map) {
                const I later = panel * NV + most(each, 2 * NV), size = map.C * map.plane;
                ahead.add(map, map.at(later / each, 0, 0, later % each * size / each), 1,
                          NV * size / each);
            };
            look(x), epilogue.each_map(look), ahead.spread_over(blocks);
            for (I block = 0; block < blocks; block++) {
                ahead.step(1);
                for (I first = 0; first < depth; first += chunk)
                    multiply(sums, PANEL, first > 0, filters + (block * depth + first) * MR,
                             packed + first * PANEL, least(chunk, depth - first));
                for (I v = 0; v < real; v++) {
                    const T* sum = sums + v * L;
                    S* out = epilogue.out.data + epilogue.out.at(n[v], block * MR, 0, pixel[v]);
                    for (I m = block * MR; m < least(M, (block + 1) * MR); m++) {
                        const auto beside = [&](const Map& map) {
                            return fetch(map, map.at(n[v], m, 0, pixel[v]), 1, 0, count[v]);
                        };
                        const Vec value = Epilogue::Finish<WORK>(epilogue, m)(
                            load(sum), [&] { return beside(epilogue.add); },
                            [&] { return beside(epilogue.gate); });
                        if (count[v] == L) store(out, value);
                        else store_some(out, value, count[v]);
                        sum += PANEL, out += epilogue.out.plane;
                    }
                }
            }
        }
    }
}
"""
