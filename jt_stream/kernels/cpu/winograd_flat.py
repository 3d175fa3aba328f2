"""C++ that computes the outputs of flat windows directly, in place of Winograd's algorithm.

That algorithm rounds an output by the rest of its block. Near the edge of a flat region it would
break ties, and turn exact zeros into noise that a ReLU lets a gradient through. A window is *flat*
if, in every channel, it does not change along its rows, or along its columns. Flat neighbours are
equal, so a region of any size costs few sums.
"""

FLAT = r"""
struct FlatWindows {
    static constexpr I REMEMBERED = 16;
    const Map& x;
    const Tiling& tiling;
    const T* filters;
    I taps, front, groups, pitch, size;
    // For four rows, `pitch` apart, of each slice of a piece: the number of a result, or -1.
    std::vector<int> numbers;
    // The latest windows, as [tap along the depth][tap][channel], and all outputs of each result.
    std::vector<T> windows, results;
    I count = 0;
    bool found = false;

    FlatWindows(const Map& x, const Tiling& tiling, const T* filters, const Window& k, I groups,
                I pitch)
        : x(x), tiling(tiling), filters(filters), taps(k.kd), front(k.front), groups(groups),
          pitch(pitch), size(9 * taps * x.C) {}

    // Which of a vector's windows are flat across and down, in each row of a run.
    INLINE void test(Lanes* across, Lanes* down, I z, const Segment& run, I vector) const {
        const I width = least(4 * run.count, tiling.W - 4 * run.x) - vector * L;
        UNROLL for (int r = 0; r < 4; r++)
            across[r] = down[r] = lanes_between(0, 4 * run.y + r < tiling.H ? least(width, L) : 0);
        for (I slice = most(z - front, 0); slice < least(z - front + taps, x.D); slice++) {
            const Map image = x.at_depth(slice);
            const auto shifted = [&](I by) {
                Reader<6> reader(image, run.n, 4 * run.y - tiling.top, 4 * run.x - tiling.left + by,
                                 image.H, image.W, false);
                return reader.seek(vector, 0, x.C - 1), reader;
            };
            const Reader<6> left = shifted(0), middle = shifted(1), right = shifted(2);
            for (I c = 0; c < x.C; c++) {
                Lanes level[6], repeated[6], alive = {};
                Vec a = {}, b = {}, d = {};
                UNROLL for (int r = 0; r < 6; r++) {
                    const Vec e = left.get(c, r), f = middle.get(c, r), g = right.get(c, r);
                    level[r] = (e == f) & (f == g), repeated[r] = (a == e) & (b == f) & (d == g);
                    a = e, b = f, d = g;
                }
                UNROLL for (int r = 0; r < 4; r++) {
                    across[r] &= level[r] & level[r + 1] & level[r + 2];
                    down[r] &= repeated[r + 1] & repeated[r + 2];
                    alive |= across[r] | down[r];
                }
                if (!any(alive)) return;
            }
        }
    }

    // The number of the result for the window of one output. Its sums have one order everywhere.
    NOINLINE int result_for(I n, I z, I y, I column) {
        windows.resize((REMEMBERED + 1) * size + L);
        T* const window = &windows[REMEMBERED * size];
        for (I tap = 0; tap < 9 * taps; tap++) {
            const I slice = z - front + tap / 9, row = y - tiling.top + tap % 9 / 3;
            const I place = column - tiling.left + tap % 3;
            const bool inside = within(slice, x.D) && within(row, x.H) && within(place, x.W);
            const Map image = x.at_depth(inside ? slice : 0);
            for (I c = 0; c < x.C; c += L) {
                const I at = image.at(n, c, row, place), lanes = inside ? least(L, x.C - c) : 0;
                store(window + tap * x.C + c, gather(image.data, at, image.plane, 0, lanes));
            }
        }
        for (I earlier = count - 1; earlier >= most(count - REMEMBERED, 0); earlier--)
            if (std::equal(window, window + size, &windows[earlier % REMEMBERED * size]))
                return earlier;
        std::copy(window, window + size, &windows[count % REMEMBERED * size]);
        results.resize((count + 1) * groups * WIDE);
        for (I group = 0; group < groups; group++) UNROLL for (int v = 0; v < 2; v++) {
            Vec sums[9] = {};
            for (I tap = 0; tap < taps; tap++) for (I c = 0; c < x.C; c++) {
                const T* w = filters + ((tap * groups + group) * x.C + c) * 9 * WIDE + v * L;
                UNROLL for (int t = 0; t < 9; t++)
                    sums[t] += splat(window[(9 * tap + t) * x.C + c]) * load(w + t * WIDE);
            }
            UNROLL for (int t = 1; t < 9; t++) sums[0] += sums[t];
            store(&results[(count * groups + group) * WIDE + v * L], sums[0]);
        }
        return count++;
    }

    NOINLINE void find(const Piece& piece) {
        found = false, count = count > 8 * REMEMBERED ? 0 : count;
        for (I s = 0; s < piece.slices; s++) for (const Segment& run : piece.runs) {
            bool was_across[4] = {};
            for (I vector = 0; vector * L < 4 * run.count; vector++) {
                Lanes across[4], down[4];
                test(across, down, piece.z + s, run, vector);
                for (I r = 0; r < 4; r++) {
                    if (!any(across[r] | down[r])) { was_across[r] = false; continue; }
                    if (!found) numbers.assign(piece.slices * 4 * pitch, -1), found = true;
                    int* const row = &numbers[(4 * s + r) * pitch + 4 * run.at + vector * L];
                    for (I i = 0; i < L; was_across[r] = across[r][i++]) {
                        if (across[r][i] && was_across[r]) row[i] = row[i - 1];
                        else if (r && down[r][i] && down[r - 1][i]) row[i] = row[i - pitch];
                        else if (across[r][i] || down[r][i])
                            row[i] = result_for(run.n, piece.z + s, 4 * run.y + r,
                                                4 * run.x + vector * L + i);
                    }
                }
            }
        }
    }

    // Puts their results among L channels, from `first`, of a run: [channel][4 rows][pitch].
    NOINLINE void replace(T* pixels, I slice, const Segment& run, I first) const {
        for (I r = 0; r < 4; r++) {
            const int* const row = &numbers[(4 * slice + r) * pitch + 4 * run.at];
            for (I start = 0, stop; start < 4 * run.count; start = stop) {
                for (stop = start + 1; stop < 4 * run.count && row[stop] == row[start];) stop++;
                for (I i = 0; i < L && row[start] >= 0; i++)
                    std::fill_n(pixels + (4 * i + r) * pitch + start, stop - start,
                                results[row[start] * groups * WIDE + first + i]);
            }
        }
    }
};
"""
