// Elements of the libraries' arrays, whose type is 0 for float32, 1 for float16, 2 for bfloat16.
#pragma once
#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_runtime.h"

namespace rig {

inline float read(const void* data, long i, int type, bool tf32) {
    if (type == 1) return ((const __half*)data)[i];
    if (type == 2) return ((const __nv_bfloat16*)data)[i];
    uint32_t word = ((const uint32_t*)data)[i];
    if (tf32) word = (word + 0x1000) & ~0x1fffu;
    float value;
    return memcpy(&value, &word, 4), value;
}

inline void write(void* data, long i, int type, float value) {
    if (type == 0) ((float*)data)[i] = value;
    if (type == 1) ((__half*)data)[i] = value;
    if (type == 2) ((__nv_bfloat16*)data)[i] = value;
}

}  // namespace rig
