"""This machine's two ceilings, with all threads: copying and multiply-adds."""

import jittor as jt

from jt_stream.kernels.calls.launch import Written, allocate, launch

SOURCE = r"""
void plain_copy(const T* from, I count, I library, T* to) {
    #pragma omp parallel
    {
        const I share = count / omp_get_num_threads() / L * L, first = share * omp_get_thread_num();
        if (library) memcpy(to + first, from + first, share * sizeof(T));
        else for (I i = first; i < first + share; i += L) store(to + i, pinned(load(from + i)));
    }
}

void multiply_adds(const T* seed, I count, T* to) {
    #pragma omp parallel
    {
        Vec sums[12], a = splat(seed[0]), b = splat(seed[1]);
        UNROLL for (int k = 0; k < 12; k++) sums[k] = splat(seed[k]);
        for (I i = count / omp_get_num_threads() / (12 * L); i; i--)
            UNROLL for (int k = 0; k < 12; k++) sums[k] = sums[k] * a + b;
        UNROLL for (int k = 1; k < 12; k++) sums[0] += sums[k];
        to[omp_get_thread_num()] = sums[0][0];
    }
}
"""


#: Read plus written by one copy, and operations of one run of multiply-adds.
BYTES, OPERATIONS = 2**27, 2**32


def runs():
    """Return the runs to time: two ways to copy, of which the faster counts, and multiply-adds."""
    count = BYTES // 8
    source, target = (jt.random([count]) / 2).sync(), allocate((count,), "float32")

    def run(function, *arguments):
        return lambda: launch(SOURCE, function, "float32", source, *arguments, Written(target))

    return {
        "loop": run("plain_copy", count, False),
        "memcpy": run("plain_copy", count, True),
        "multiply-add": run("multiply_adds", OPERATIONS // 2),
    }
