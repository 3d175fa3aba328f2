// Runs the threads of a CUDA grid on the host, as coroutines.
//
// Each thread goes as far as it can before the next starts, and each warp as far as the next
// barrier of its block. That is the most unequal progress that a GPU may show, so a thread that
// reads what another wrote with no barrier between them is wrong forwards, backwards or both.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cmath>
#include <cstdio>

#include "cuda_runtime.h"

#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region

int rig_backwards;  // the order of threads and blocks
dim3 threadIdx, blockIdx, blockDim;
alignas(128) unsigned char jts_shared[1 << 20];  // what a launch did not ask for is poisoned

namespace {

enum State { READY, WAITS_FOR_WARP, WAITS_FOR_BLOCK, DONE };
struct Thread {
    void* place[5];
    bool started;
    State state;
    int line;
    unsigned exchanges;
} threads[1024];
void* scheduler[5];
uint64_t offered[2][32];  // by turns, as a lane may offer again before another has read
void (*body)(void*);
void* argument;

// The compiler's own jumps, because the C library's make a system call or unpoison the stack.
// Callers must not know what these functions do, or they would trust registers across a jump.
__attribute__((noipa)) void jump(void** place) { __builtin_longjmp(place, 1); }
__attribute__((noipa)) void pause_as(State state) {
    threads[threadIdx.x].state = state;
    if (!__builtin_setjmp(threads[threadIdx.x].place)) jump(scheduler);
}
void live() {
    for (;;) body(argument), pause_as(DONE);
}
__attribute__((noipa)) void resume(unsigned index) {
    threadIdx.x = index;
    if (__builtin_setjmp(scheduler)) return;
    if (threads[index].started) jump(threads[index].place);
    threads[index].started = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_size = 1 << 18;
    start.uc_stack.ss_sp =
        mmap(nullptr, 1 << 18, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    makecontext(&start, live, 0);
    setcontext(&start);
}

unsigned in_order(unsigned i, unsigned count) { return rig_backwards ? count - 1 - i : i; }

void run_warp(unsigned first, unsigned lanes) {
    for (;;) {
        unsigned waiting = 0;
        for (unsigned i = 0; i < lanes; i++) {
            const unsigned index = first + in_order(i, lanes);
            resume(index);
            waiting += threads[index].state == WAITS_FOR_WARP;
        }
        if (!waiting) return;
        if (waiting < 32) rig::fail("some lanes miss a call that the whole warp must make");
    }
}

void run_block(unsigned count) {
    for (unsigned i = 0; i < count; i++) threads[i].exchanges = 0;
    const unsigned warps = (count + 31) / 32;
    do {
        for (unsigned i = 0; i < warps; i++) {
            const unsigned first = in_order(i, warps) * 32;
            run_warp(first, count - first < 32 ? count - first : 32);
        }
        for (unsigned i = 1; i < count; i++)
            if (threads[i].state != threads[0].state ||
                (threads[0].state != DONE && threads[i].line != threads[0].line))
                rig::fail("some threads miss a barrier");
    } while (threads[0].state != DONE);
}

}  // namespace

namespace rig {

void fail(const char* why) {
    fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, why);
    _Exit(1);
}

void wait_for_block(int line) {
    threads[threadIdx.x].line = line;
    pause_as(WAITS_FOR_BLOCK);
}

uint64_t exchange(uint64_t value, int lane) {
    uint64_t* values = offered[threads[threadIdx.x].exchanges++ % 2];
    values[threadIdx.x % 32] = value;
    pause_as(WAITS_FOR_WARP);
    return values[lane];
}

void run_grid(void (*thread)(void*), void* context, unsigned blocks, unsigned count, size_t shared) {
    body = thread, argument = context, blockDim = count;
    if (__asan_poison_memory_region) {
        __asan_poison_memory_region(jts_shared, sizeof jts_shared);
        __asan_unpoison_memory_region(jts_shared, shared);
    }
    for (unsigned i = 0; i < blocks; i++) {
        blockIdx = in_order(i, blocks);
        memset(jts_shared, 0xff, shared);  // NaN in every float type
        run_block(count);
    }
}

float from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                      : std::ldexp(float(fraction), -24);
    return bits >> 15 ? -size : size;
}

uint16_t to_half(float value) {
    const int sign = std::signbit(value) << 15;
    const float size = std::fabs(value);
    if (!(size < 65520)) return sign | (size == size ? 0x7c00 : 0x7fff);
    // The count of last places, rounded to even, carries into the exponent by itself.
    const int exponent = size < 1.f / 16384 ? -14 : std::ilogb(size);
    return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

}  // namespace rig
