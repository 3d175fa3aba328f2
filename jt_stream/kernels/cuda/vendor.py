"""The calls of cuDNN and cuBLAS, on packed blocks. cuDNN's are common to versions 8 and 9."""

VENDOR = r"""
#include <array>
#include <cstdio>
#include <map>
#include <string>
#include <cublas_v2.h>
#include <cudnn.h>

enum Pass { FORWARD, INPUT_GRAD, FILTER_GRAD };
constexpr bool BRAIN = std::is_same<S, Brain>::value, HALF = sizeof(S) == 2;
// The most workspace that cuDNN may ask for, and what NVIDIA advises for cuBLAS on an H100.
constexpr I CUDNN_BYTES = 120 << 20, CUBLAS_BYTES = 32 << 20;
// In place of the bytes of workspace, for a call that the library does not offer.
constexpr I NOT_OFFERED = -1;

inline void require(cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS) throw std::runtime_error(cudnnGetErrorString(status));
}
inline void require(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS)
        throw std::runtime_error("cuBLAS failed with status " + std::to_string(int(status)));
}
// cuDNN 9 gives its reasons the numbers that follow.
inline bool is_offered(cudnnStatus_t status) {
    if (status == CUDNN_STATUS_NOT_SUPPORTED || int(status) / 1000 == 3) return false;
    return require(status), true;
}

// A convolution without padding. Every algorithm is a matrix product that cuDNN documents as
// deterministic, and none is chosen by timing, so a shape always gives the same bits.
struct Cudnn {
    cudnnHandle_t handle;
    cudnnTensorDescriptor_t x, y;
    cudnnFilterDescriptor_t w;
    cudnnConvolutionDescriptor_t window;
    struct Choice { cudnnConvolutionFwdAlgo_t forward; I bytes; } choice;
    std::map<std::array<I, 16>, Choice> choices;

    static Cudnn& own() {
        thread_local Cudnn* const made = new Cudnn;  // never destroyed: CUDA may be gone by then
        return *made;
    }
    Cudnn() {
        require(cudnnCreate(&handle));
        require(cudnnCreateTensorDescriptor(&x)), require(cudnnCreateTensorDescriptor(&y));
        require(cudnnCreateFilterDescriptor(&w));
        require(cudnnCreateConvolutionDescriptor(&window));
    }

    // Returns the bytes of workspace that `run` then needs.
    I prepare(Pass pass, const Packed& in, const Packed& out, Window k, I groups, bool tf32) {
        const auto layout = in.last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW;
        const auto type = BRAIN ? CUDNN_DATA_BFLOAT16 : HALF ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT;
        require(cudnnSetStream(handle, queue.stream));
        if (!is_offered(cudnnSetTensor4dDescriptor(x, layout, type, in.N, in.C, in.H, in.W)) ||
            !is_offered(cudnnSetTensor4dDescriptor(y, layout, type, out.N, out.C, out.H, out.W)))
            return NOT_OFFERED;
        require(cudnnSetFilter4dDescriptor(w, type, layout, out.C, in.C / groups, k.kh, k.kw));
        require(cudnnSetConvolution2dDescriptor(window, 0, 0, k.sy, k.sx, k.dy, k.dx,
                                                CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
        require(cudnnSetConvolutionGroupCount(window, groups));
        require(cudnnSetConvolutionMathType(  // the default allows TF32
            window, HALF ? CUDNN_TENSOR_OP_MATH : tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH));
        const std::array<I, 16> key = {{pass, in.N, in.C, in.H, in.W, out.C, k.kh, k.kw, k.sy, k.sx,
                                        k.dy, k.dx, groups, tf32, in.last}};
        if (choices.size() > 10000) choices.clear();
        if (!choices.count(key)) choices.emplace(key, choose(pass));
        return (choice = choices.at(key)).bytes;
    }

    Choice choose(Pass pass) const {
        size_t bytes = 0;
        for (const auto forward : {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
                                   CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM}) {
            const cudnnStatus_t status =
                pass == FORWARD ? cudnnGetConvolutionForwardWorkspaceSize(
                                      handle, x, w, window, y, forward, &bytes)
                : pass == INPUT_GRAD
                    ? cudnnGetConvolutionBackwardDataWorkspaceSize(
                          handle, w, y, window, x, CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, &bytes)
                    : cudnnGetConvolutionBackwardFilterWorkspaceSize(
                          handle, x, y, window, w, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, &bytes);
            if (status == CUDNN_STATUS_SUCCESS) return {forward, I(bytes)};
            if (pass != FORWARD) break;
        }
        return {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, NOT_OFFERED};
    }

    bool run(Pass pass, S* in, void* filters, S* out, void* workspace) const {
        const float one = 1, zero = 0;
        const size_t bytes = choice.bytes;
        if (pass == FORWARD)
            return is_offered(cudnnConvolutionForward(handle, &one, x, in, w, filters, window,
                                                      choice.forward, workspace, bytes, &zero, y,
                                                      out));
        if (pass == INPUT_GRAD)
            return is_offered(cudnnConvolutionBackwardData(
                handle, &one, w, filters, y, out, window, CUDNN_CONVOLUTION_BWD_DATA_ALGO_1,
                workspace, bytes, &zero, x, in));
        return is_offered(cudnnConvolutionBackwardFilter(
            handle, &one, x, in, y, out, window, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, workspace,
            bytes, &zero, w, filters));
    }
};

// A 1 x 1 convolution, channels last. To cuBLAS, which counts down columns, a block is channels x
// pixels, and the filters are ins x outs. Their gradient is float32.
inline bool multiply(Pass pass, const Packed& x, void* w, const Packed& y, bool tf32,
                     void* workspace) {
    thread_local cublasHandle_t handle = nullptr;
    if (!handle) require(cublasCreate(&handle));
    require(cublasSetStream(handle, queue.stream));  // which forgets the workspace
    require(cublasSetWorkspace(handle, workspace, CUBLAS_BYTES));
    require(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    const cudaDataType type = BRAIN ? CUDA_R_16BF : HALF ? CUDA_R_16F : CUDA_R_32F;
    const auto sums = tf32 && !HALF ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    const int ins = x.C, outs = y.C, pixels = y.N * y.H * y.W;
    const float one = 1, zero = 0;
    const cublasStatus_t status =
        pass == FORWARD
            ? cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, outs, pixels, ins, &one, w, type, ins,
                           x.data, type, ins, &zero, y.data, type, outs, sums, CUBLAS_GEMM_DEFAULT)
        : pass == INPUT_GRAD
            ? cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, ins, pixels, outs, &one, w, type, ins,
                           y.data, type, outs, &zero, x.data, type, ins, sums, CUBLAS_GEMM_DEFAULT)
            : cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_T, ins, outs, pixels, &one, x.data, type,
                           ins, y.data, type, outs, &zero, w, CUDA_R_32F, ins, sums,
                           CUBLAS_GEMM_DEFAULT);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH)
        return false;
    return require(status), true;
}
"""
