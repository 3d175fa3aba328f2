"""Kernels that reduce one tile's part of a map into *bins*, and pass the bins' gradients back.

The part is called a *cell*. Its result is merged into a running statistic of shape (N, C * bins,
3): see `running_statistics.py`. A mask has one uint8 per position, and 0 leaves the position out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jittor as jt

from ..calls.launch import Written, absent, all_packed, launch_anywhere
from ..calls.operands import Epilogue, View, three
from .running_statistics import JOINED


class Bins(NamedTuple):
    """Pooling windows over a whole map of `size`, and the `corner` of the current cell in that map.

    Along an axis whose kernel is 0 or missing, one bin covers the whole map.
    """

    size: Sequence[Any]
    corner: Sequence[Any]
    kernel: Sequence[int] = ()
    stride: Sequence[int] = ()

    def arguments(self) -> list[Any]:
        parts = map(three, self, (1, 0, 0, 0))
        return [list(axis) for axis in zip(*parts, strict=True)]


_BINS = r"""
struct Along { I size, corner, kernel, stride; };

// Along one axis, every `apart`-th of the bins that meet a cell of this length.
struct BinAxis : Along {
    I length, total, first, count, apart = 1;
    BinAxis(Along along, I length) : Along(along), length(length) {
        if (!kernel) kernel = stride = size;
        total = (size - kernel) / stride + 1;
        first = most(floor_div(corner - kernel, stride) + 1, 0);
        count = most(least((corner + length - 1) / stride + 1, total) - first, 0);
    }
    // Bins that are this many apart do not overlap.
    I overlap() const { return least(ceil_div(kernel, stride), count); }
    BinAxis every(I step, I skipped) const {
        BinAxis own = *this;
        own.first += skipped, own.count = ceil_div(count - skipped, step), own.apart = step;
        return own;
    }
    INLINE I take(I& box) const {
        if (count == 1) return first;
        const I own = box % count;
        return box /= count, first + own * apart;
    }
    INLINE I start(I bin) const { return most(bin * stride - corner, 0); }
    INLINE I part(I bin) const {
        return least(bin * stride + kernel - corner, length) - start(bin);
    }
};

struct BinBoxes {
    BinAxis deep, down, across;
    I count() const { return deep.count * down.count * across.count; }
    I area() const {
        return least(deep.kernel, deep.length) * least(down.kernel, down.length) *
               least(across.kernel, across.length);
    }
    DEVICE Box operator()(I box) const {
        const I x = across.take(box), y = down.take(box), z = deep.take(box);
        return {deep.start(z), down.start(y), across.start(x),
                deep.part(z),  down.part(y),  across.part(x)};
    }
    // The number of a plane's bin, and that of a position in the raster order of the whole map.
    DEVICE I number(I plane, I box) const {
        const I x = across.take(box), y = down.take(box), z = deep.take(box);
        return ((plane * deep.total + z) * down.total + y) * across.total + x;
    }
    DEVICE I place(At p) const {
        return ((deep.corner + p.z) * down.size + down.corner + p.y) * across.size +
               across.corner + p.x;
    }
};

struct Cell {
    Map x;
    View<uint8_t> mask;
    BinBoxes bins;
    Cell(Map x, View<uint8_t> mask, Along deep, Along down, Along across)
        : x(x), mask(mask), bins{{deep, x.D}, {down, x.H}, {across, x.W}} {}
    // 1 at the positions that count. A mask that is absent has no samples.
    DEVICE Vec kept(At p) const {
        const At own = {0, 0, p.z, p.y, p.x, p.count};
        return in_plane(p, mask.N ? grab_one(mask, own) : splat(1), splat(0));
    }
};
"""

_MEASURE = r"""
template <int KIND> struct Measure {
    Cell cell;
    Map scores;
    T sign;
    Running* running;

    typedef Running Total;
    static DEVICE Total nothing() { return {}; }
    static DEVICE Total join(Total a, Total b) { return joined(KIND, a, b); }
    DEVICE void finish(I n, I c, I box, Total total) const {
        Running& own = running[cell.bins.number(n * cell.x.C + c, box)];
        own = join(own, total);
    }
};

struct Summed : Measure<SUM> {
    Summed(Measure<SUM> given) : Measure<SUM>(given) {}
    struct State { Run sum; Vec count; };
    DEVICE State start(At, I) const { return {Run{}, splat(0)}; }
    DEVICE void visit(State& s, At p) const {
        const Vec kept = cell.kept(p);
        const Run v = grab(cell.x, p);
        EACH(i) s.sum[i] += kept != 0 ? v[i] : splat(0);
        s.count += kept;
    }
    DEVICE Total total(const State& s, int i, int j) const {
        return {lane(s.count, j), lane(s.sum[i], j), 0};
    }
};

// Differences from a lane's first value keep a small spread around a large mean accurate.
struct Moments : Measure<MOMENTS> {
    Moments(Measure<MOMENTS> given) : Measure<MOMENTS>(given) {}
    struct State { Run first, sum, squares; Vec count; };
    DEVICE State start(At, I) const { return {Run{}, Run{}, Run{}, splat(0)}; }
    DEVICE void visit(State& s, At p) const {
        const Vec kept = cell.kept(p);
        const Run v = grab(cell.x, p);
        EACH(i) {
            s.first[i] = s.count == 0 ? v[i] : s.first[i];
            const Vec gap = kept != 0 ? v[i] - s.first[i] : splat(0);
            s.sum[i] += gap, s.squares[i] += gap * gap;
        }
        s.count += kept;
    }
    DEVICE Total total(const State& s, int i, int j) const {
        const double count = lane(s.count, j), sum = lane(s.sum[i], j), mean = sum / count;
        return {count, lane(s.first[i], j) + mean, lane(s.squares[i], j) - sum * mean};
    }
};

// Weights are counted from the largest score so far.
struct Softmax : Measure<SOFTMAX> {
    Softmax(Measure<SOFTMAX> given) : Measure<SOFTMAX>(given) {}
    struct State { Vec top, weight; Run sum; };
    DEVICE State start(At, I) const { return {splat(-INF), splat(0), Run{}}; }
    DEVICE void visit(State& s, At p) const {
        const Vec own = grab_one(scores, At{p.n, 0, p.z, p.y, p.x, p.count});
        const Vec kept = cell.kept(p), score = kept != 0 ? own : splat(-INF);
        const Vec small = exponential(score > s.top ? s.top - score : score - s.top);
        const Vec older = score > s.top ? small : splat(1);
        const Vec newer = score > s.top ? splat(1) : score == -INF ? splat(0) : small;
        const Run v = grab(cell.x, p);
        EACH(i) s.sum[i] = s.sum[i] * older + (kept != 0 ? v[i] * newer : splat(0));
        s.weight = s.weight * older + newer, s.top = score > s.top ? score : s.top;
    }
    DEVICE Total total(const State& s, int i, int j) const {
        return {lane(s.weight, j), lane(s.sum[i], j), lane(s.top, j)};
    }
};

// Of the values times the sign, or with the sign 0, of their magnitudes.
struct Peaks : Measure<PEAK> {
    Peaks(Measure<PEAK> given) : Measure<PEAK>(given) {}
    struct State { Run best, ties; I places[V][L]; };
    DEVICE State start(At, I) const { return {}; }
    DEVICE void visit(State& s, At p) const {
        const Vec kept = cell.kept(p);
        const Run values = grab(cell.x, p);
        EACH(i) {
            const Vec given = values[i], best = s.best[i];
            const Vec v = sign != 0 ? given * sign : given < 0 ? -given : given;
            const auto beats = (s.ties[i] == 0) | (v > best) | ((v != v) & (best == best));
            const Vec wins = beats ? kept : splat(0);
            s.ties[i] = wins != 0 ? wins : s.ties[i] + (v == best ? kept : splat(0));
            s.best[i] = wins != 0 ? v : best;
            if (any_lane(wins != 0))
                UNROLL for (int j = 0; j < L; j++)
                    if (lane(wins, j)) s.places[i][j] = cell.bins.place(p) + j;
        }
    }
    DEVICE Total total(const State& s, int i, int j) const {
        return {lane(s.ties[i], j), lane(s.best[i], j), double(s.places[i][j])};
    }
};

template <class Work> void measure(Cell cell, Map scores, T sign, double* running) {
    if (cell.bins.count())
        reduce_planes(cell.x.N, cell.x.C, cell.bins, Work({cell, scores, sign, (Running*)running}));
}
"""

_SPREAD = r"""
// Without a sign, every position of a bin gets its gradient. With one, the recorded winner does,
// whatever the recomputed values say, and so may each position that equals the peak.
struct Spread {
    Cell cell;
    const T* grads;
    const Running* running;
    T sign;
    bool ties;
    Destination<S> to;

    struct State { Run grad, peak; I winners[V]; };
    DEVICE State start(At p, I box) const {
        State s = {};
        EACH(i) {
            if (i >= p.count) continue;
            const I bin = cell.bins.number(p.n * cell.x.C + channel_of(p, i), box);
            s.grad[i] = splat(grads[bin]), s.peak[i] = splat(running[bin].value * sign);
            s.winners[i] = sign != 0 ? I(running[bin].extra) : 0;
        }
        return s;
    }
    DEVICE void visit(const State& s, At p) const {
        const Vec kept = cell.kept(p);
        Run grad = s.grad;
        if (sign != 0) {
            const Run v = grab(cell.x, p);
            const I place = cell.bins.place(p);
            EACH(i) {
                const Vec wins = per_lane([&](int j) { return T(s.winners[i] == place + j); });
                const Vec tied = ties ? v[i] == s.peak[i] ? splat(1) : wins : wins;
                grad[i] = tied != 0 ? grad[i] : splat(0);
            }
        }
        EACH(i) grad[i] = kept != 0 ? grad[i] : splat(0);
        put(to, p, grad);
    }
};

// Bins that overlap are added in turn.
void spread(Cell cell, const T* grads, const double* running, T sign, bool ties,
            Destination<S> to) {
    const BinBoxes all = cell.bins;
    const I slices = all.deep.overlap(), rows = all.down.overlap(), columns = all.across.overlap();
    for (I i = 0; i < slices * rows * columns; i++) {
        cell.bins = {all.deep.every(slices, i / columns / rows),
                     all.down.every(rows, i / columns % rows),
                     all.across.every(columns, i % columns)};
        each_place(cell.x.N, cell.x.C, cell.bins,
                   Spread{cell, grads, (const Running*)running, sign, ties, to});
    }
}
"""

MEASURE, SPREAD = JOINED + _BINS + _MEASURE, JOINED + _BINS + _SPREAD
_WORK = {
    "sum": "Summed",
    "mean": "Summed",
    "moments": "Moments",
    "softmax": "Softmax",
    "peak": "Peaks",
}


def _cell(x: View, mask: View | None, bins: Bins | None) -> list[Any]:
    return [x, mask or absent("uint8"), *(bins or Bins(x.size, ())).arguments()]


def measure(
    kind: str,
    x: View,
    running: jt.Var,
    mask: View | None = None,
    bins: Bins | None = None,
    scores: View | None = None,
    sign: int = 1,
) -> None:
    """Merge `x` into a running statistic. Without `bins`, each plane of `x` is one bin.

    A "softmax" weights `x` by the softmax of `scores`, which has one channel. A "peak" is the
    maximum of `sign * x`, or of `abs(x)` if `sign` is 0.
    """
    if math.prod(x.size):
        arguments = _cell(x, mask, bins), scores or x, float(sign), Written(running)
        function = f"measure<{_WORK[kind]}>"
        launch_anywhere(MEASURE, function, x.dtype, *arguments, channels_last=x.is_packed)


def spread(
    x: View,
    mask: View | None,
    bins: Bins,
    grads: jt.Var,
    running: jt.Var,
    sign: int,
    ties: bool,
    to: Epilogue,
) -> None:
    """Write each bin's gradient to all its positions or, if `sign` is not 0, to its first peak.

    With `ties`, every position that equals the peak gets the gradient. If there are several bins,
    the epilogue must accumulate.
    """
    arguments = _cell(x, mask, bins), grads, running, float(sign), ties, to
    launch_anywhere(SPREAD, "spread", x.dtype, *arguments, channels_last=all_packed(x, to))
