"""CUDA that every GPU kernel starts with: launching, tiling threads, and the epilogue.

A kernel is a struct of its arguments with a `run(block)` method. The text is C++14, for CUDA 11.2.
"""

from ..calls.operands import OPERANDS

_TYPES = r"""
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <type_traits>
#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#define INLINE __host__ __device__ __forceinline__
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define JTS_ONLY_PLANAR false
#ifndef JTS_LARGEST_GRID
#define JTS_LARGEST_GRID 2147483647
#endif

// Of libdevice, as --use_fast_math makes `expf` and its like rough.
extern "C" __device__ float __nv_expf(float);
extern "C" __device__ float __nv_logf(float);
extern "C" __device__ float __nv_powf(float, float);
extern __shared__ __align__(128) unsigned char jts_shared[];

namespace jts { namespace {

typedef __half Half;
typedef __nv_bfloat16 Brain;
"""

_COMMON = r"""
constexpr T INF = __builtin_huge_val();
constexpr int WARP = 32;
constexpr I SHARED_BYTES = 48 << 10;  // what every GPU gives a block without being asked
// Reductions are cut into about this many blocks: 8 for each of an H100's multiprocessors. The
// number is the same on every GPU, so that the sums are too.
constexpr I BLOCKS_WANTED = 1056;

template <class E> DEVICE E* shared() { return (E*)jts_shared; }

// N neighbouring elements that move in one instruction.
template <class E, int N> struct alignas(N * sizeof(E)) Pack { E at[N]; };

// Every lane gets the sum over its group of WIDTH lanes. The whole warp must call it.
template <int WIDTH = WARP> DEVICE T warp_sum(T value) {
    UNROLL for (int bit = WIDTH / 2; bit; bit /= 2) value += __shfl_xor_sync(~0u, value, bit);
    return value;
}

// Division by a number that the host knows, as a multiplication. Exact below 2^31.
struct Divider {
    I by;
    uint32_t factor = 0;
    int shift = 31;
    Divider(I divisor) : by(most(divisor, 1)) {
        if (by >> 31) return;
        while ((I(1) << (shift - 31)) < by) shift++;
        factor = ((uint64_t(1) << shift) + by - 1) / by;
    }
    DEVICE int quotient(int n) const { return uint64_t(uint32_t(n)) * factor >> shift; }
    // Leaves the quotient in n, which may be any size, and returns the remainder.
    DEVICE I take(I& n) const {
        const I whole = n >> 31 ? n / by : quotient(n), rest = n - whole * by;
        n = whole;
        return rest;
    }
};

// RESIDENT blocks of THREADS threads are to fit on a multiprocessor, which limits their registers.
template <class Kernel> __global__ void __launch_bounds__(Kernel::THREADS, Kernel::RESIDENT)
run_blocks(const Kernel kernel, I first) { kernel.run(first + blockIdx.x); }

// Where the call at hand launches, and what is free of the workspace in its program's arena. A
// Jittor op has neither, and uses the default stream.
struct Queue { cudaStream_t stream; char* workspace; size_t bytes; };
thread_local Queue queue;

inline void require(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class Kernel>
void launch(Kernel kernel, I blocks, I shared_bytes = 0, int threads = Kernel::THREADS) {
    for (I first = 0; first < blocks; first += JTS_LARGEST_GRID) {
        void* arguments[] = {&kernel, &first};
        const dim3 grid(least(blocks - first, JTS_LARGEST_GRID));
        require(cudaLaunchKernel(run_blocks<Kernel>, grid, dim3(threads), arguments, shared_bytes,
                                 queue.stream));
    }
}

// Whoever embeds this source supplies device memory, which is reused in the order of the stream.
void* borrow(size_t bytes, size_t& ticket);
void give_back(void* memory, size_t bytes, size_t ticket);

// Memory for the length of a scope, on a multiple of 256 bytes.
template <class E> struct Scratch {
    const size_t bytes;
    const bool fits;
    size_t ticket = 0;
    E* data;
    explicit Scratch(I count)
        : bytes(round_up(most(count, 1) * sizeof(E), 256)), fits(bytes <= queue.bytes) {
        if (fits) data = (E*)queue.workspace, queue.workspace += bytes, queue.bytes -= bytes;
        else if (queue.workspace) require(cudaMallocAsync((void**)&data, bytes, queue.stream));
        else data = (E*)borrow(bytes, ticket);
    }
    Scratch(const Scratch&) = delete;
    operator E*() const { return data; }
    ~Scratch() {
        if (fits) queue.workspace -= bytes, queue.bytes += bytes;
        else if (queue.workspace) cudaFreeAsync(data, queue.stream);
        else give_back(data, bytes, ticket);
    }
};

// The threads of a block: `across` x `down` on each of `planes` planes, all powers of two.
struct Shape {
    int across, down, planes;
    INLINE int group() const { return across * down; }
    INLINE int threads() const { return group() * planes; }
};

// Planes of H x W, cut into tiles of which each thread owns RY x RX elements.
template <int RY, int RX> struct Tiling {
    Shape shape;
    Divider across, group, strips, bands;
    I planes, count;
    Tiling(Shape s, I planes, I H, I W)
        : shape(s), across(s.across), group(s.group()), strips(ceil_div(W, s.across * RX)),
          bands(ceil_div(H, s.down * RY)), planes(planes),
          count(H && W ? strips.by * bands.by * ceil_div(planes, s.planes) : 0) {}

    // The calling thread's place in its block: its group, its number there, and that as (ty, tx).
    struct Thread { int slot, rank, ty, tx; };
    DEVICE Thread thread() const {
        const int slot = group.quotient(threadIdx.x), rank = threadIdx.x - slot * shape.group();
        const int ty = across.quotient(rank);
        return {slot, rank, ty, rank - ty * shape.across};
    }
    // The corner of a group's tile. Its plane may lie past the last.
    struct Corner { I plane, y, x; };
    DEVICE Corner corner(I tile, int slot) const {
        const I x = strips.take(tile) * (shape.across * RX);
        const I y = bands.take(tile) * (shape.down * RY);
        return {tile * shape.planes + slot, y, x};
    }
};

// The tiling of at most 256 threads that handles the fewest elements, overhang included.
// `work(shape)` is what one group handles, and `bytes(shape)` the shared memory that it takes.
template <int RY, int RX, class Work, class Bytes>
Tiling<RY, RX> best_tiling(I planes, I H, I W, Work work, Bytes bytes) {
    Shape best = {};
    double lowest = INF;
    for (int across = 256; across; across /= 2)
        for (int down = 256 / across; down; down /= 2)
            for (int threads = 256; threads >= most(WARP, across * down); threads /= 2) {
                const Shape s = {across, down, threads / (across * down)};
                if (bytes(s) * s.planes > SHARED_BYTES) continue;
                const double tiles = double(ceil_div(H, down * RY)) * ceil_div(W, across * RX);
                // Blocks of one or two warps cannot fill a multiprocessor.
                const double cost =
                    tiles * round_up(planes, s.planes) * work(s) * (1 + 16. / threads);
                if (cost < lowest) best = s, lowest = cost;
            }
    if (!best.across) throw std::runtime_error("no tile fits in shared memory");
    return {best, planes, H, W};
}

// Clamps a value, or with a gate, applies a clamp's gradient. NaN passes a clamp.
template <class E> DEVICE T finished(const Destination<E>& to, T v, T gating) {
    if (to.has_gate) return gating <= to.low || gating >= to.high ? 0 : v;
    v = to.low > v ? to.low : v;
    return to.high < v ? to.high : v;
}

// `last` is the place of a pixel's last channel.
template <class E> DEVICE void zero_padding(const View<E>& map, I last) {
    ROLLED for (int i = 1; i <= map.padding; i++) map.data[last + i] = E();
}

struct Epilogue : Destination<S> {
    Epilogue(const Destination<S>& fields) : Destination<S>(fields) {}

    DEVICE T bias_of(I c) const { return has_bias ? bias[c] : 0; }
    // For a value that has its bias.
    DEVICE void put_at(I at, I add_at, I gate_at, T v) const {
        const T addend = has_add ? T(add.data[add_at]) : 0;
        out.data[at] = S(finished(*this, v + addend, has_gate ? T(gate.data[gate_at]) : 0));
    }
    DEVICE void put(I n, I c, I z, I y, I x, T v) const {
        const I at = out.at(n, c, z, y, x);
        put_at(at, add.at(n, c, z, y, x), gate.at(n, c, z, y, x), v + bias_of(c));
        if (c == out.C - 1) zero_padding(out, at);
    }
};

template <class Visit> struct EachIndex {
    static constexpr int THREADS = 256, RESIDENT = 4;
    I count;
    Visit visit;
    DEVICE void run(I block) const {
        const I i = block * THREADS + threadIdx.x;
        if (i < count) visit(i);
    }
};
template <class Visit> void each_index(I count, Visit visit) {
    launch(EachIndex<Visit>{count, visit}, ceil_div(count, EachIndex<Visit>::THREADS));
}

} }
"""

COMMON = _TYPES + OPERANDS + _COMMON

JITTOR_MEMORY = r"""
#include "executor.h"
namespace jts { namespace {
void* borrow(size_t bytes, size_t& ticket) {
    return jittor::exe.allocator->alloc(bytes, ticket);
}
void give_back(void* memory, size_t bytes, size_t ticket) {
    jittor::exe.allocator->free(memory, bytes, ticket);
}
} }
"""
