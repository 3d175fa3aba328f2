// Takes the place of the CUDA runtime, cuDNN and cuBLAS, so that Jittor's GPU mode runs on a machine
// with no GPU. Kernels are counted and do nothing. Device memory cannot be touched: the host
// crashes if it tries.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

enum { TO_DEVICE = 1, TO_HOST = 2 };

static std::map<void*, size_t> blocks;
static long taken;

extern "C" {

int devices;  // none while Jittor starts, or it would ask its other libraries for handles
long card_bytes = 16l << 30;
long launches, bytes_to_device, bytes_to_host, device_bytes, library_calls, own_launches;
// Waits for all that was launched, after which the GPU would stand idle.
long synchronisations;
// Calls by which Jittor's own ops would convolve, or multiply float64 as float32.
long inexact_calls;

int cudaGetDeviceCount(int* count) { return *count = devices, 0; }
int cudaMemGetInfo(size_t* free, size_t* total) {
    return *free = card_bytes - taken, *total = card_bytes, 0;
}
int cudaDeviceSynchronize() { return synchronisations++, 0; }
int cudaStreamSynchronize() { return synchronisations++, 0; }
int cudaGetLastError() { return 0; }

int cudaMalloc(void** memory, size_t bytes) {
    *memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    taken += blocks[*memory] = bytes;
    if (taken > device_bytes) device_bytes = taken;
    return 0;
}
int cudaFree(void* memory) { return synchronisations++, taken -= blocks[memory], 0; }
int cudaMallocHost(void** memory, size_t bytes) { return posix_memalign(memory, 4096, bytes); }
int cudaFreeHost(void* memory) { return free(memory), 0; }

int cudaStreamCreateWithFlags(void** stream) { return *stream = new char, 0; }
int cudaStreamWaitEvent() { return 0; }
int cudaEventCreateWithFlags(long** event) { return *event = new long, 0; }
int cudaEventRecord(long* event) { return *event = launches, 0; }
int cudaEventSynchronize(long* event) {
    static long last = -1;  // several events may end one wait
    if (*event == launches && last != launches) synchronisations++, last = launches;
    return 0;
}

int cudaMemcpyAsync(void* to, const void*, size_t bytes, int kind) {
    if (kind == TO_DEVICE) bytes_to_device += bytes;
    // Not zeros, or every gradient would pass for none and be skipped.
    if (kind == TO_HOST) bytes_to_host += bytes, memset(to, 1, bytes);
    return 0;
}
int cudaMemcpy(void* to, const void* from, size_t bytes, int kind) {
    return synchronisations++, cudaMemcpyAsync(to, from, bytes, kind);
}
int cudaMemsetAsync() { return 0; }

struct Dimensions { unsigned x, y, z; };
int cudaLaunchKernel(void*, Dimensions, Dimensions, void**, size_t, void* stream) {
    return launches++, own_launches += stream != nullptr, 0;
}
int __cudaPushCallConfiguration() { return 1; }  // Jittor's own launches are then skipped

#define NOTHING(name) int name() { return 0; }
NOTHING(cudnnCreate) NOTHING(cudnnSetStream) NOTHING(cudnnBackendCreateDescriptor)
NOTHING(cudnnBackendDestroyDescriptor) NOTHING(cudnnBackendSetAttribute) NOTHING(cudnnBackendFinalize)
// The heuristic has one engine. Its lists of notes, the only long ones asked for, are empty.
int cudnnBackendGetAttribute(void*, int, int, long most, long* count) { return *count = most < 2, 0; }
int cudnnBackendExecute() { return library_calls++, 0; }
int cudnnSetTensorNdDescriptor() { return inexact_calls++, 0; }
int cublasGemmEx(void*, int, int, int, int, int, void*, void*, int type) {
    return inexact_calls += type == 1, 0;
}
}
