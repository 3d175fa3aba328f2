"""The C++ behind `device/cuda_runtime.py`: the CUDA runtime's calls for moving data."""

ADDRESS = "void address(void* var, I found, float*) { *(void**)found = var; }"

SERVE = r"""
enum Job { STREAM, EVENT, PIN, TAKE, FREE, COPY, CLEAR, RECORD, HOLD, WAIT, FREE_BYTES };

cudaError_t attempt(I job, const I* given, void* result) {
    void *const a = (void*)given[0], *const b = (void*)given[1];
    size_t total;
    switch (job) {
        case STREAM:
            return cudaStreamCreateWithFlags((cudaStream_t*)result,
                                             a ? cudaStreamNonBlocking : cudaStreamDefault);
        case EVENT:
            return cudaEventCreateWithFlags((cudaEvent_t*)result,
                                            cudaEventDisableTiming | cudaEventBlockingSync);
        case PIN: return cudaMallocHost((void**)result, given[0]);
        case TAKE:  // gives null if there is no room, and leaves no error behind
            return cudaMalloc((void**)result, given[0]), cudaGetLastError(), cudaSuccess;
        case FREE: return cudaFree(a);
        case COPY:
            return cudaMemcpyAsync(a, b, given[2], cudaMemcpyKind(given[3]),
                                   (cudaStream_t)given[4]);
        case CLEAR: return cudaMemsetAsync(a, 0, given[1], nullptr);
        case RECORD: return cudaEventRecord((cudaEvent_t)a, (cudaStream_t)b);
        case HOLD: return cudaStreamWaitEvent((cudaStream_t)a, (cudaEvent_t)b, 0);
        case WAIT: return cudaEventSynchronize((cudaEvent_t)a);
        default: return cudaMemGetInfo((size_t*)result, &total);
    }
}

// Returns what went wrong, or null.
const char* serve(I job, const I* given, void* result) {
    const cudaError_t error = attempt(job, given, result);
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
"""
