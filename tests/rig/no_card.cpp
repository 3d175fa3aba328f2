// Takes the place of the CUDA runtime, so that Jittor's GPU mode runs on a machine with no card.
// Kernels are counted and do nothing. Device memory cannot be touched: the host crashes if it tries.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

enum { TO_DEVICE = 1, TO_HOST = 2 };

extern "C" {

int devices;  // none while Jittor starts, or it would ask cuBLAS and cuDNN for handles
long launches, bytes_to_device, bytes_to_host, device_bytes;

int cudaGetDeviceCount(int* count) { return *count = devices, 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 1ul << 30, 0; }
int cudaDeviceSynchronize() { return 0; }
int cudaGetLastError() { return 0; }

int cudaMalloc(void** memory, size_t bytes) {
    device_bytes += bytes;
    *memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return 0;
}
int cudaFree(void*) { return 0; }
int cudaMallocHost(void** memory, size_t bytes) { return posix_memalign(memory, 4096, bytes); }
int cudaFreeHost(void* memory) { return free(memory), 0; }

int cudaMemcpy(void* to, const void*, size_t bytes, int kind) {
    if (kind == TO_DEVICE) bytes_to_device += bytes;
    // Not zeros, or every gradient would pass for none and be skipped.
    if (kind == TO_HOST) bytes_to_host += bytes, memset(to, 1, bytes);
    return 0;
}
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind) {
    return cudaMemcpy(to, from, bytes, kind);
}
int cudaMemsetAsync() { return 0; }

int cudaLaunchKernel() { return launches++, 0; }
int __cudaPushCallConfiguration() { return 1; }  // Jittor's own launches are then skipped
}
