// The part of CUDA that our kernels use, on the host. The threads are run by ../threads.cpp.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads, resident)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
    unsigned x;
    dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, blockDim;

namespace rig {
[[noreturn]] void fail(const char* why);
void run_grid(void (*thread)(void*), void* context, unsigned blocks, unsigned threads, size_t shared);
void wait_for_block(int line);
// Every lane of the warp gives a value, and gets that of the lane it names.
uint64_t exchange(uint64_t value, int lane);
}

#define __syncthreads() rig::wait_for_block(__LINE__)

template <class E> E __shfl_xor_sync(unsigned mask, E value, int bits) {
    if (mask != ~0u) rig::fail("only whole warps can shuffle here");
    uint64_t word = 0;
    memcpy(&word, &value, sizeof value);
    word = rig::exchange(word, (threadIdx.x ^ bits) % 32);
    memcpy(&value, &word, sizeof value);
    return value;
}

extern "C" inline float __nv_expf(float value) { return std::exp(value); }
extern "C" inline float __nv_logf(float value) { return std::log(value); }
extern "C" inline float __nv_powf(float base, float power) { return std::pow(base, power); }

typedef struct Stream* cudaStream_t;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorMemoryAllocation };
enum { cudaMemcpyDefault };
inline const char* cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}

template <class Kernel>
cudaError_t cudaLaunchKernel(void (*kernel)(Kernel, int64_t), dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t) {
    static_assert(sizeof(Kernel) + sizeof(int64_t) <= 4096, "too many bytes of arguments");
    const bool block_fits = block.x >= 1 && block.x <= 1024 && block.x <= Kernel::THREADS;
    if (!block_fits || grid.x < 1 || grid.x > JTS_LARGEST_GRID || shared > 48 << 10)
        return cudaErrorInvalidConfiguration;
    auto call = [&] { kernel(*(Kernel*)arguments[0], *(int64_t*)arguments[1]); };
    rig::run_grid([](void* f) { (*(decltype(call)*)f)(); }, &call, grid.x, block.x, shared);
    return cudaSuccess;
}

inline cudaError_t cudaMalloc(void** memory, size_t bytes) {
    return posix_memalign(memory, 256, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}
inline cudaError_t cudaFree(void* memory) { return free(memory), cudaSuccess; }
inline cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t) {
    return cudaMalloc(memory, bytes);
}
inline cudaError_t cudaFreeAsync(void* memory, cudaStream_t) { return cudaFree(memory); }
inline cudaError_t cudaMemset(void* to, int byte, size_t bytes) {
    return memset(to, byte, bytes), cudaSuccess;
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int) {
    return memcpy(to, from, bytes), cudaSuccess;
}
