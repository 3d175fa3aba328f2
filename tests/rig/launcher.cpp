// Is linked with a kernel's translation unit, and runs it on buffers that arrive on standard input.
// Every buffer is a block of its own that ends where the data ends. Operands name them by number.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <vector>

void rig_run(void* const* reads, void* const* writes, const double* numbers);

__attribute__((weak)) int rig_backwards;  // threads.cpp has the one that counts

#ifdef RIG_CUDA
#include <cuda_runtime.h>

static void check(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}
static char* take(size_t bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return (char*)memory;
}
static void drop(void* memory) { check(cudaFree(memory)); }
static void move(void* to, const void* from, size_t bytes) {
    check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

// A request's scratch is made in its first run, so that timed repeats do not allocate.
static std::vector<char*> scratch;
static size_t borrowed;
void* rig_borrow(size_t bytes) {
    if (borrowed == scratch.size()) {
        scratch.push_back(take(bytes));
        check(cudaMemset(scratch.back(), 0xff, bytes));
    }
    return scratch[borrowed++];
}
#else
static char* take(size_t bytes) { return (char*)malloc(bytes); }
static void drop(void* memory) { free(memory); }
static void move(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
#endif

static size_t number() {
    size_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
    return value;
}
static std::vector<char> bytes() {
    std::vector<char> data(number());
    if (data.size() && fread(data.data(), data.size(), 1, stdin) != 1) exit(1);
    return data;
}

struct Buffers {
    std::vector<void*> blocks, starts;
    std::vector<size_t> sizes;
    Buffers() {
        for (size_t count = number(); count--;) {
            const size_t skew = number();
            const std::vector<char> data = bytes();
            char* block = take(skew + data.size());
            if (data.size()) move(block + skew, data.data(), data.size());
            blocks.push_back(block), starts.push_back(block + skew), sizes.push_back(data.size());
        }
    }
    std::vector<void*> named() const {
        std::vector<void*> found(number());
        for (void*& start : found) start = starts[number()];
        return found;
    }
    ~Buffers() {
        for (void* block : blocks) drop(block);
    }
};

int main() try {
    for (;;) {
        rig_backwards = number();
        const size_t repeats = number();
        const std::vector<char> numbers = bytes();
        const Buffers buffers;
        const std::vector<void*> reads = buffers.named(), writes = buffers.named();
        const auto run = [&] {
#ifdef RIG_CUDA
            borrowed = 0;
#endif
            rig_run(reads.data(), writes.data(), (const double*)numbers.data());
        };
        run();
        for (size_t count = number(); count--;) {
            const size_t i = number();
            std::vector<char> result(buffers.sizes[i]);
            move(result.data(), buffers.starts[i], result.size());
            fwrite(result.data(), 1, result.size(), stdout);
        }
        float milliseconds = 0;  // of the repeats together; only a GPU gives a time
#ifdef __CUDACC__
        cudaEvent_t start, stop;
        check(cudaEventCreate(&start)), check(cudaEventCreate(&stop));
        check(cudaEventRecord(start));
        for (size_t i = 0; i < repeats; i++) run();
        check(cudaEventRecord(stop)), check(cudaEventSynchronize(stop));
        check(cudaEventElapsedTime(&milliseconds, start, stop));
        check(cudaEventDestroy(start)), check(cudaEventDestroy(stop));
#endif
#ifdef RIG_CUDA
        for (char* block : scratch) drop(block);
        scratch.clear();
#endif
        fwrite(&milliseconds, sizeof milliseconds, 1, stdout);
        fflush(stdout);
    }
} catch (const std::exception& error) {  // Jittor ends a process whose child dies of a signal
    fprintf(stderr, "%s\n", error.what());
    return 1;
}
