"""Dense and grouped convolution through cuDNN, on contiguous maps, without copies.

A call for which cuDNN has no plan goes to our own kernel.
"""

from .cudnn_plans import LEAST_VERSION, PLANS, PROBLEM
from .dense import CONVOLVE as OWN_CONVOLVE
from .weight_grad import FILTER_GRAD as OWN_FILTER_GRAD

_CALL = (
    PROBLEM
    + f"""
#if CUDNN_VERSION >= {LEAST_VERSION}
{PLANS}
"""
    + r"""
// `operands` has x, the filters, y, the map to add and the bias. Returns whether there was a plan.
bool by_library(const Problem& p, I room, std::array<const void*, 5> operands) {
    for (const void* operand : operands) if (uintptr_t(operand) % 16) return false;
    Cudnn& cudnn = Cudnn::own();
    const Plan& plan = cudnn.plan(p, room);
    if (!plan.chosen) return false;
    const Scratch<char> workspace(plan.workspace);
    require(cudnnSetStream(cudnn.handle.own, queue.stream));
    return plan.run(cudnn.handle.own, operands.data(), workspace.data), true;
}
#else
bool by_library(const Problem&, I, std::array<const void*, 5>) {
    throw std::runtime_error("cuDNN " + std::to_string(CUDNN_MAJOR) + "." +
                             std::to_string(CUDNN_MINOR) +
                             " lacks the graph interface of 8.9 and later");
}
#endif

#include <cstdio>

// A trial must not end in comparing our kernel with itself.
void report(const Problem& p, bool trial) {
    if (trial) throw std::runtime_error("it has no plan for one of the passes");
    static bool reported = false;
    if (reported) return;
    reported = true;
    const char* names[] = {"forward pass", "input gradient", "filter gradient"};
    fprintf(stderr,
            "jt_stream: cuDNN has no plan for the %s of a %ld x %ld convolution from %ld to %ld "
            "channels, so our slower kernel runs it.\n",
            names[p.pass], long(p.kernel[1]), long(p.kernel[2]), long(p.ins), long(p.outs));
}

const void* start_of(const Map& map) { return map.data + map.origin; }
"""
)

_CONVOLVE = r"""
// `filters` and `bias` are as cuDNN reads them, and `w` and the epilogue's bias as our kernel does.
void library_convolve(Problem p, I room, I trial, Map source, const S* filters, const S* bias,
                      const T* w, Window k, Epilogue to) {
    const void *read = start_of(source), *written = start_of(to.out);
    const bool back = p.pass == INPUT_GRAD;
    if (by_library(p, room, {{back ? written : read, filters, back ? read : written,
                              p.add ? start_of(to.add) : nullptr, p.bias ? bias : nullptr}}))
        return;
    report(p, trial), convolve(source, w, p.groups, k, back, to);
}
"""

_FILTER_GRAD = r"""
// A thread owns one weight. The library's sums have the maps' format, padding and dtype.
struct AddFilters {
    const S* sums;
    I channels, taps, padded;
    bool channels_last, add;
    double* dw;
    DEVICE void operator()(I i) const {
        const I tap = i % taps, c = i / taps % channels, o = i / taps / channels;
        dw[i] = (add ? dw[i] : 0) + T(sums[channels_last ? (o * taps + tap) * padded + c : i]);
    }
};

// It gives no gradient for the bias, and `spare` is overwritten.
void library_filter_grad(Problem p, I room, I trial, Map x, Map dy, Window k, I add, double* dw,
                         double* spare) {
    const I taps = k.kd * k.kh * k.kw, channels = x.C / p.groups, padded = p.ins / p.groups;
    const Scratch<S> sums(p.outs * padded * taps);
    if (!by_library(p, room, {{start_of(x), sums.data, start_of(dy), nullptr, nullptr}}))
        return report(p, trial), filter_grad(x, dy, p.groups, k, add, dw, spare);
    each_index(dy.C * channels * taps,
               AddFilters{sums.data, channels, taps, padded, p.channels_last != 0, add != 0, dw});
}
"""

CONVOLVE = OWN_CONVOLVE + _CALL + _CONVOLVE
FILTER_GRAD = OWN_FILTER_GRAD + _CALL + _FILTER_GRAD
