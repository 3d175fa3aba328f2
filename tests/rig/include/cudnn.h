// The part of cuDNN that we call, as plain loops that follow its documentation.
//
// It is stricter than the library: outputs must not be read, the workspace is overwritten, and
// whatever would keep a call off the tensor cores is an error. TF32 is used wherever it is allowed.
#pragma once
#include <vector>

#include "elements.h"

enum cudnnStatus_t {
    CUDNN_STATUS_SUCCESS, CUDNN_STATUS_BAD_PARAM = 2000, CUDNN_STATUS_NOT_SUPPORTED = 3000
};
enum cudnnTensorFormat_t { CUDNN_TENSOR_NCHW, CUDNN_TENSOR_NHWC };
enum cudnnDataType_t { CUDNN_DATA_FLOAT, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16 };
enum cudnnMathType_t { CUDNN_DEFAULT_MATH, CUDNN_TENSOR_OP_MATH, CUDNN_FMA_MATH };
enum cudnnConvolutionMode_t { CUDNN_CROSS_CORRELATION = 1 };
enum cudnnConvolutionFwdAlgo_t {
    CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM
};
enum cudnnConvolutionBwdDataAlgo_t { CUDNN_CONVOLUTION_BWD_DATA_ALGO_1 = 1 };
enum cudnnConvolutionBwdFilterAlgo_t { CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1 = 1 };

struct Tensor {
    int layout, type, n, c, h, w;
    long count() const { return long(n) * c * h * w; }
    long at(long i, long k, long y, long x) const {
        return layout ? ((i * h + y) * w + x) * c + k : ((i * c + k) * h + y) * w + x;
    }
};
struct Filter : Tensor {};
struct Sliding { int py, px, sy, sx, dy, dx, groups, math; };
typedef struct Handle* cudnnHandle_t;
typedef Tensor* cudnnTensorDescriptor_t;
typedef Filter* cudnnFilterDescriptor_t;
typedef Sliding* cudnnConvolutionDescriptor_t;

#define CUDNN_CALL inline cudnnStatus_t
constexpr cudnnStatus_t FINE = CUDNN_STATUS_SUCCESS;

inline const char* cudnnGetErrorString(cudnnStatus_t) { return "CUDNN_STATUS_BAD_PARAM"; }
CUDNN_CALL cudnnCreate(cudnnHandle_t*) { return FINE; }
CUDNN_CALL cudnnSetStream(cudnnHandle_t, cudaStream_t) { return FINE; }
CUDNN_CALL cudnnCreateTensorDescriptor(Tensor** made) { return *made = new Tensor{}, FINE; }
CUDNN_CALL cudnnCreateFilterDescriptor(Filter** made) { return *made = new Filter{}, FINE; }
CUDNN_CALL cudnnCreateConvolutionDescriptor(Sliding** made) { return *made = new Sliding{}, FINE; }
CUDNN_CALL cudnnSetConvolutionGroupCount(Sliding* k, int count) { return k->groups = count, FINE; }
CUDNN_CALL cudnnSetConvolutionMathType(Sliding* k, cudnnMathType_t m) { return k->math = m, FINE; }
CUDNN_CALL cudnnSetTensor4dDescriptor(Tensor* t, cudnnTensorFormat_t layout, cudnnDataType_t type,
                                      int n, int c, int h, int w) {
    *t = {layout, type, n, c, h, w};
    return n > 0 && c > 0 && h > 0 && w > 0 ? FINE : CUDNN_STATUS_BAD_PARAM;
}
CUDNN_CALL cudnnSetFilter4dDescriptor(Filter* f, cudnnDataType_t type, cudnnTensorFormat_t layout,
                                      int k, int c, int h, int w) {
    return cudnnSetTensor4dDescriptor(f, layout, type, k, c, h, w);
}
CUDNN_CALL cudnnSetConvolution2dDescriptor(Sliding* k, int py, int px, int sy, int sx, int dy,
                                           int dx, cudnnConvolutionMode_t, cudnnDataType_t sums) {
    *k = {py, px, sy, sx, dy, dx, 1, CUDNN_DEFAULT_MATH};
    const bool fine = py >= 0 && px >= 0 && sy > 0 && sx > 0 && dy > 0 && dx > 0;
    return fine && sums == CUDNN_DATA_FLOAT ? FINE : CUDNN_STATUS_BAD_PARAM;
}

namespace rig {

// One algorithm takes no dilation here, so that the way round it is in use.
CUDNN_CALL workspace_for(const Tensor* x, const Filter* w, const Sliding* k, const Tensor* y,
                         bool dilates, size_t* bytes) {
    const bool agree =
        x->n == y->n && x->c == w->c * k->groups && y->c == w->n && y->c % k->groups == 0 &&
        y->h == (x->h + 2 * k->py - (w->h - 1) * k->dy - 1) / k->sy + 1 &&
        y->w == (x->w + 2 * k->px - (w->w - 1) * k->dx - 1) / k->sx + 1 &&
        x->type == y->type && x->type == w->type && x->layout == y->layout && x->layout == w->layout;
    const bool on_cores = x->layout && x->c % 8 == 0 && y->c % 8 == 0;
    if (!agree || (k->math != CUDNN_FMA_MATH && !on_cores)) return CUDNN_STATUS_BAD_PARAM;
    if (x->type != CUDNN_DATA_FLOAT && k->math != CUDNN_TENSOR_OP_MATH) return CUDNN_STATUS_BAD_PARAM;
    *bytes = 4 * y->count() + 1;
    return dilates || k->dy * k->dx == 1 ? FINE : cudnnStatus_t(CUDNN_STATUS_NOT_SUPPORTED + 7);
}

// Each of the three tensors is the sum of the other two's products. Number `made` is written.
CUDNN_CALL contract(int made, const Tensor* x, const Filter* w, const Sliding* k, const Tensor* y,
                    std::vector<const void*> data, bool dilates, const void* alpha, const void* beta,
                    void* workspace, size_t given) {
    size_t bytes;
    if (const cudnnStatus_t status = workspace_for(x, w, k, y, dilates, &bytes)) return status;
    if (given < bytes || *(float*)beta != 0) return CUDNN_STATUS_BAD_PARAM;
    memset(workspace, 0xff, given);
    const Tensor* forms[] = {x, w, y};
    std::vector<double> values[3];
    for (int t = 0; t < 3; t++) {
        if (uintptr_t(data[t]) % 16) return CUDNN_STATUS_BAD_PARAM;
        values[t].resize(forms[t]->count());
        for (long i = 0; t != made && i < forms[t]->count(); i++)
            values[t][i] = read(data[t], i, x->type, k->math != CUDNN_FMA_MATH);
    }
    double *sums = values[made].data(), *a = values[(made + 1) % 3].data();
    double* b = values[(made + 2) % 3].data();
    for (long n = 0; n < y->n; n++) for (long o = 0; o < y->c; o++)
    for (long c = 0; c < w->c; c++) for (long r = 0; r < w->h; r++) for (long s = 0; s < w->w; s++)
    for (long i = 0; i < y->h; i++) for (long j = 0; j < y->w; j++) {
        const long row = i * k->sy - k->py + r * k->dy, column = j * k->sx - k->px + s * k->dx;
        if (row < 0 || row >= x->h || column < 0 || column >= x->w) continue;
        const long at[] = {x->at(n, o / (y->c / k->groups) * w->c + c, row, column),
                           w->at(o, c, r, s), y->at(n, o, i, j)};
        sums[at[made]] += a[at[(made + 1) % 3]] * b[at[(made + 2) % 3]];
    }
    for (long i = 0; i < forms[made]->count(); i++)
        write((void*)data[made], i, x->type, sums[i] * *(float*)alpha);
    return FINE;
}

}  // namespace rig

CUDNN_CALL cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, Tensor* x, Filter* w, Sliding* k,
                                                   Tensor* y, cudnnConvolutionFwdAlgo_t algorithm,
                                                   size_t* bytes) {
    return rig::workspace_for(x, w, k, y, !algorithm, bytes);
}
CUDNN_CALL cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t, Filter* w, Tensor* dy, Sliding* k, Tensor* dx, cudnnConvolutionBwdDataAlgo_t,
    size_t* bytes) {
    return rig::workspace_for(dx, w, k, dy, true, bytes);
}
CUDNN_CALL cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t, Tensor* x, Tensor* dy, Sliding* k, Filter* dw, cudnnConvolutionBwdFilterAlgo_t,
    size_t* bytes) {
    return rig::workspace_for(x, dw, k, dy, true, bytes);
}
CUDNN_CALL cudnnConvolutionForward(cudnnHandle_t, const void* alpha, Tensor* x, const void* in,
                                   Filter* w, const void* filters, Sliding* k,
                                   cudnnConvolutionFwdAlgo_t algorithm, void* workspace,
                                   size_t bytes, const void* beta, Tensor* y, void* out) {
    return rig::contract(2, x, w, k, y, {in, filters, out}, !algorithm, alpha, beta, workspace, bytes);
}
CUDNN_CALL cudnnConvolutionBackwardData(cudnnHandle_t, const void* alpha, Filter* w,
                                        const void* filters, Tensor* dy, const void* out, Sliding* k,
                                        cudnnConvolutionBwdDataAlgo_t, void* workspace, size_t bytes,
                                        const void* beta, Tensor* dx, void* in) {
    return rig::contract(0, dx, w, k, dy, {in, filters, out}, true, alpha, beta, workspace, bytes);
}
CUDNN_CALL cudnnConvolutionBackwardFilter(cudnnHandle_t, const void* alpha, Tensor* x,
                                          const void* in, Tensor* dy, const void* out, Sliding* k,
                                          cudnnConvolutionBwdFilterAlgo_t, void* workspace,
                                          size_t bytes, const void* beta, Filter* dw, void* filters) {
    return rig::contract(1, x, dw, k, dy, {in, filters, out}, true, alpha, beta, workspace, bytes);
}
