// The part of cuDNN's graph interface that we call, as plain loops. That the real library plans the
// same calls is tested apart, in tests/cuda/test_full_size.py.
//
// It has three engines: one that does not repeat its bits and here gives NaN, one that rounds
// float32 to TF32, and an exact one. Tensors must be dense and aligned. In a kernel for float64,
// "float" means that type, so that tests can hold frames and windows to the last digits.
#pragma once
#include <algorithm>
#include <map>
#include <vector>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_runtime.h"

#ifndef CUDNN_MAJOR
#define CUDNN_MAJOR 9
#endif
#define CUDNN_MINOR 1
#define CUDNN_VERSION (CUDNN_MAJOR * 1000 + 100)
#define OF_PASS(P, a, b, c)                                                                \
    CUDNN_ATTR_OPERATION_CONVOLUTION_##P##_##a = RIG_X, CUDNN_ATTR_OPERATION_CONVOLUTION_##P##_##b, \
    CUDNN_ATTR_OPERATION_CONVOLUTION_##P##_##c, CUDNN_ATTR_OPERATION_CONVOLUTION_##P##_CONV_DESC,   \
    CUDNN_ATTR_OPERATION_CONVOLUTION_##P##_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_##P##_BETA
enum {
    CUDNN_STATUS_SUCCESS, CUDNN_STATUS_BAD_PARAM,
    CUDNN_DATA_FLOAT, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16, CUDNN_CROSS_CORRELATION, CUDNN_HEUR_MODE_A,
    CUDNN_HEUR_MODE_FALLBACK, CUDNN_PROPAGATE_NAN, CUDNN_POINTWISE_ADD, CUDNN_POINTWISE_RELU_FWD, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION,
    CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, CUDNN_NUMERICAL_NOTE_TENSOR_CORE, RIG_EXACT,
    CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    CUDNN_NUMERICAL_NOTE_WINOGRAD, CUDNN_NUMERICAL_NOTE_FFT,
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,  // in the order of what they write
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
    CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, CUDNN_BACKEND_TENSOR_DESCRIPTOR,
    CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
    CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
    CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, CUDNN_BACKEND_ENGINE_DESCRIPTOR,
    CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
    CUDNN_TYPE_BOOLEAN, CUDNN_TYPE_FLOAT, CUDNN_TYPE_DATA_TYPE, CUDNN_TYPE_HEUR_MODE,  // by their size
    CUDNN_TYPE_NAN_PROPOGATION,
    CUDNN_TYPE_POINTWISE_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_TYPE_NUMERICAL_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
    CUDNN_TYPE_INT64, CUDNN_TYPE_HANDLE, CUDNN_TYPE_VOID_PTR, CUDNN_TYPE_BACKEND_DESCRIPTOR,
    CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_ATTR_TENSOR_STRIDES,
    CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_ATTR_TENSOR_IS_VIRTUAL,
    CUDNN_ATTR_POINTWISE_NAN_PROPAGATION,
    CUDNN_ATTR_POINTWISE_MODE, CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
    CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
    CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS,
    CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_ATTR_CONVOLUTION_DILATIONS,
    CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_ATTR_OPERATIONGRAPH_OPS,
    CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_ATTR_ENGINEHEUR_RESULTS,
    CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
    CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
    CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
    RIG_X, RIG_W, RIG_Y, RIG_WINDOW, RIG_ALPHA, RIG_BETA,
    OF_PASS(FORWARD, X, W, Y), OF_PASS(BWD_DATA, DX, W, DY), OF_PASS(BWD_FILTER, X, DW, DY),
};
typedef int cudnnStatus_t, cudnnDataType_t, cudnnPointwiseMode_t, cudnnBackendDescriptorType_t,
    cudnnBackendAttributeName_t, cudnnBackendAttributeType_t;
typedef void *cudnnHandle_t, *cudnnBackendDescriptor_t;

namespace rig {
constexpr long WORKSPACE = 1000;

struct Described {
    int kind;
    std::map<int, std::vector<long> > values;
    long one(int name) const { return values.at(name)[0]; }
    const Described& link(int name) const { return *(Described*)one(name); }
    float real(int name) const { float v; return memcpy(&v, &values.at(name)[0], 4), v; }
    // As depth, rows and columns.
    std::vector<long> three(int name, long missing, int skipped = 0) const {
        std::vector<long> own(values.at(name).begin() + skipped, values.at(name).end());
        return own.insert(own.begin(), 3 - own.size(), missing), own;
    }
};

// A tensor's values, with the channels last.
struct Tensor {
    long N, C, type;
    std::vector<long> size, places;
    std::vector<double> values;
    char* data = nullptr;
    Tensor(const Described& t, const Described& pack) {
        const auto &dims = t.values.at(CUDNN_ATTR_TENSOR_DIMENSIONS), &steps = t.values.at(CUDNN_ATTR_TENSOR_STRIDES);
        const auto& ids = pack.values.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
        const size_t k = std::find(ids.begin(), ids.end(), t.one(CUDNN_ATTR_TENSOR_UNIQUE_ID)) - ids.begin();
        if ((k == ids.size()) != t.one(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) fail("a tensor's pointer is amiss");
        if (k < ids.size()) data = (char*)pack.values.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)[k];
        N = dims[0], C = dims[1], type = t.one(CUDNN_ATTR_TENSOR_DATA_TYPE);
        size = t.three(CUDNN_ATTR_TENSOR_DIMENSIONS, 1, 2), values.resize(N * C * size[0] * size[1] * size[2]);
        const auto s = t.three(CUDNN_ATTR_TENSOR_STRIDES, 0, 2);
        for (long n = 0; n < N; n++) for (long z = 0; z < size[0]; z++) for (long y = 0; y < size[1]; y++)
            for (long x = 0; x < size[2]; x++) for (long c = 0; c < C; c++)
                places.push_back(n * steps[0] + c * steps[1] + z * s[0] + y * s[1] + x * s[2]);
        if (uintptr_t(data) % 16 || places.back() + 1 != long(places.size())) fail("cuDNN would copy a tensor");
    }
    double* at(long n, long z, long y, long x) { return &values[(((n * size[0] + z) * size[1] + y) * size[2] + x) * C]; }
    Tensor& read(bool tf32 = false) {
        for (size_t i = 0; i < places.size(); i++) {
            if (type == CUDNN_DATA_HALF) values[i] = ((__half*)data)[places[i]];
            if (type == CUDNN_DATA_BFLOAT16) values[i] = ((__nv_bfloat16*)data)[places[i]];
            if (type == CUDNN_DATA_FLOAT) values[i] = ((JTS_COMPUTED*)data)[places[i]];
            if (type != CUDNN_DATA_FLOAT || !tf32 || !std::isfinite(values[i])) continue;
            const uint32_t word = (((uint32_t*)data)[places[i]] + 0x1000) & ~0x1fffu;
            float value;
            memcpy(&value, &word, 4), values[i] = value;
        }
        return *this;
    }
    void write(const std::vector<double>& results) const {
        for (size_t i = 0; i < places.size(); i++) {
            if (type == CUDNN_DATA_FLOAT) ((JTS_COMPUTED*)data)[places[i]] = results[i];
            if (type == CUDNN_DATA_HALF) ((__half*)data)[places[i]] = results[i];
            if (type == CUDNN_DATA_BFLOAT16) ((__nv_bfloat16*)data)[places[i]] = results[i];
        }
    }
};

// Each of x, w and y is the sum of the other two's products. Number `made` is added to.
inline void contract(int made, Tensor& x, Tensor& w, Tensor& y, const Described& window) {
    const auto before = window.three(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 0), after = window.three(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, 0);
    const auto stride = window.three(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 1), gap = window.three(CUDNN_ATTR_CONVOLUTION_DILATIONS, 1);
    for (int a = 0; a < 3; a++)
        if (y.size[a] != (x.size[a] + before[a] + after[a] - (w.size[a] - 1) * gap[a] - 1) / stride[a] + 1)
            fail("the sizes of a convolution do not agree");
    const long C = w.C, each = y.C / (x.C / C), area = y.size[1] * y.size[2], taps = w.size[0] * w.size[1] * w.size[2];
    for (long i = 0; i < long(y.values.size()) / y.C; i++) for (long tap = 0; tap < taps; tap++) {
        const long z = i / area % y.size[0] * stride[0] - before[0] + tap / w.size[2] / w.size[1] * gap[0];
        const long row = i % area / y.size[2] * stride[1] - before[1] + tap / w.size[2] % w.size[1] * gap[1];
        const long column = i % y.size[2] * stride[2] - before[2] + tap % w.size[2] * gap[2];
        if (std::min({z, row, column}) < 0 || z >= x.size[0] || row >= x.size[1] || column >= x.size[2]) continue;
        double *const pixel = x.at(i / area / y.size[0], z, row, column), *const filters = w.values.data();
        for (long o = 0; o < y.C; o++) {
            double *a = pixel + o / each * C, *b = filters + (o * taps + tap) * C, sum = 0;
            const double own = y.values[i * y.C + o];
            if (made == 1) std::swap(a, b);
            if (made < 2) for (long c = 0; c < C; c++) a[c] += own * b[c];
            else {
                #pragma omp simd reduction(+ : sum)
                for (long c = 0; c < C; c++) sum += a[c] * b[c];
                y.values[i * y.C + o] += sum;
            }
        }
    }
}
}  // namespace rig

inline const char* cudnnGetErrorString(int) { return "CUDNN_STATUS_BAD_PARAM"; }
inline int cudnnCreate(void** handle) { return *handle = nullptr, 0; }
inline int cudnnSetStream(void*, cudaStream_t) { return 0; }
inline int cudnnBackendCreateDescriptor(int kind, void** made) { return *made = new rig::Described{kind}, 0; }
inline int cudnnBackendDestroyDescriptor(void* own) { return delete (rig::Described*)own, 0; }
inline int cudnnBackendFinalize(void*) { return 0; }

inline int cudnnBackendSetAttribute(void* own, int name, int type, long count, const void* given) {
    const int size = type == CUDNN_TYPE_BOOLEAN ? 1 : type < CUDNN_TYPE_INT64 ? 4 : 8;
    auto& values = ((rig::Described*)own)->values[name] = std::vector<long>(count);
    for (long i = 0; i < count; i++) memcpy(&values[i], (const char*)given + i * size, size);
    return 0;
}

// An engine's configuration, and the engine, are the heuristic's attributes and a note.
inline int cudnnBackendGetAttribute(void* given, int name, int, long most, long* count, void* to) {
    const rig::Described& own = *(rig::Described*)given;
    *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS ? 3 : name != CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE;
    if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) *(long*)to = rig::WORKSPACE;
    if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) *(int*)to = own.one(name);
    if (name == CUDNN_ATTR_ENGINECFG_ENGINE) **(rig::Described**)to = own;
    for (long i = 0; name == CUDNN_ATTR_ENGINEHEUR_RESULTS && i < most; i++) {
        rig::Described& config = *((rig::Described**)to)[i] = own;
        config.values[CUDNN_ATTR_ENGINE_NUMERICAL_NOTE] = {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC + i};
    }
    return 0;
}

inline int cudnnBackendExecute(void*, void* plan, void* given) {
    using namespace rig;
    const Described &pack = *(Described*)given, &config = ((Described*)plan)->link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    const auto& all = config.link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).values.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    const Described& first = *(Described*)all[0];
    const int made = first.kind - CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR;
    const long note = config.one(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE);
    memset((void*)pack.one(CUDNN_ATTR_VARIANT_PACK_WORKSPACE), 0xff, WORKSPACE);
    Tensor parts[] = {{first.link(RIG_X), pack}, {first.link(RIG_W), pack}, {first.link(RIG_Y), pack}};
    for (int k = 0; k < 3; k++) if (k != made) parts[k].read(note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    contract(made, parts[0], parts[1], parts[2], first.link(RIG_WINDOW));
    std::vector<double> results = parts[made].values;
    for (double& own : results) own *= note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ? NAN : first.real(RIG_ALPHA);
    const auto add = [&](const Tensor& other) {
        for (size_t i = 0; i < results.size(); i++) results[i] += other.values[i % other.values.size()];
    };
    if (first.real(RIG_BETA)) add(parts[made].read());
    for (size_t k = 1; k < all.size(); k++) {
        const Described& op = *(Described*)all[k];
        if (op.link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR).one(CUDNN_ATTR_POINTWISE_MODE) == CUDNN_POINTWISE_ADD)
            add(Tensor(op.link(CUDNN_ATTR_OPERATION_POINTWISE_BDESC), pack).read());
        else for (double& own : results) own = own > 0 ? own : 0;  // NaN too, as an engine may
        parts[made] = Tensor(op.link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC), pack);
    }
    return parts[made].write(results), 0;
}
