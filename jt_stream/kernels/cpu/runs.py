"""C++ that cuts a depthwise filter into *runs* of vertically adjacent taps.

A run slides down a column of vectors held in registers, so each vector loaded feeds several
multiply-adds. The same code serves every size, stride and dilation.
"""

from .staging import STAGING, TRANSPOSING

_RUNS = r"""
// Taps tap, tap + tap_step, ... read the staged block at `at`, one row further down each.
struct Run { int32_t at, tap; };
template <int LONGEST> struct Runs {
    std::vector<Run> of_length[LONGEST + 1];
    I tap_step = 0, work = 0;  // multiply-adds per vector
    Runs(const Stencil& stencil, Taps rows, const Taps& columns, I kw) {
        const Residues& down = stencil.down;
        if (!rows.empty() && rows[0].shift > rows.back().shift)
            std::reverse(rows.begin(), rows.end());
        for (I plane = 0; plane < down.planes(); plane++) {
            Taps taps;
            for (const Tap& tap : rows) if (down.plane(tap.shift) == plane) taps.push_back(tap);
            const I count = taps.size();
            const bool adjacent = count > 1 && taps[1].shift - taps[0].shift == down.step;
            const I parts = adjacent ? ceil_div(count, LONGEST) : count;
            if (adjacent) tap_step = (taps[1].index - taps[0].index) * kw;
            for (I part = 0; part < parts; part++) {
                const I first = count * part / parts, length = count * (part + 1) / parts - first;
                for (const Tap& column : columns)
                    of_length[length].push_back(
                        {int32_t(stencil.offset(taps[first].shift, column.shift)),
                         int32_t(taps[first].index * kw + column.index)});
            }
        }
        work = rows.size() * columns.size();
    }
    // Calls `visit` with each length that occurs, as a compile-time constant, longest first.
    template <class Visit> INLINE void each_length(Visit visit) const {
        from_length(std::integral_constant<int, LONGEST>(), visit);
    }
    template <int K, class Visit>
    INLINE void from_length(std::integral_constant<int, K> length, Visit& visit) const {
        if (!of_length[K].empty()) visit(length);
        from_length(std::integral_constant<int, K - 1>(), visit);
    }
    template <class Visit> void from_length(std::integral_constant<int, 0>, Visit&) const {}
};
"""

RUNS = STAGING + TRANSPOSING + _RUNS
