"""CUDA index arithmetic for one filter axis: which tap links which input to which output."""

AXIS = r"""
// One axis of a filter of K taps at a stride of 1 or 2, for a thread that owns OUTS results.
// Going BACK, results are positions of the input gradient, and patches start on the stride's grid.
template <int K, int STRIDE, int OUTS, bool BACK> struct Axis {
    static constexpr int HALO = BACK ? (K - 1) / STRIDE : 0;
    // How far apart neighbouring threads read, and how much each reads.
    static constexpr int STEP = BACK ? OUTS / STRIDE : OUTS * STRIDE;
    static constexpr int SPAN = BACK ? HALO + STEP : (OUTS - 1) * STRIDE + K;
    static int staged(int threads) { return (threads - 1) * STEP + SPAN; }
    // The tap that joins a thread's result to a value that it reads, if it is in [0, K).
    static INLINE int tap(int result, int value) {
        return BACK ? result - (value - HALO) * STRIDE : value - result * STRIDE;
    }
    // How far before the map the first patch starts, and where a patch's source does.
    static INLINE I overhang(I pad) { return BACK ? pad & (STRIDE - 1) : 0; }
    static INLINE I source(I start, I pad) {
        return BACK ? floor_div(start + pad, STRIDE) - HALO : start * STRIDE - pad;
    }
};
"""
