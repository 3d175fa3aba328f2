// The part of cuBLAS that we call, as plain loops that follow its documentation.
#pragma once
#include "elements.h"

enum cublasStatus_t {
    CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE = 7, CUBLAS_STATUS_ARCH_MISMATCH,
    CUBLAS_STATUS_NOT_SUPPORTED = 15
};
enum cudaDataType { CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum cublasComputeType_t { CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32 };
enum cublasMath_t { CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16 };
enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT = -1 };
typedef struct Blas { void* workspace; }* cublasHandle_t;

#define CUBLAS_CALL inline cublasStatus_t
CUBLAS_CALL cublasCreate(Blas** made) { return *made = new Blas{}, CUBLAS_STATUS_SUCCESS; }
CUBLAS_CALL cublasSetMathMode(Blas*, cublasMath_t) { return CUBLAS_STATUS_SUCCESS; }
CUBLAS_CALL cublasSetStream(Blas* own, cudaStream_t) {
    return own->workspace = nullptr, CUBLAS_STATUS_SUCCESS;
}
CUBLAS_CALL cublasSetWorkspace(Blas* own, void* workspace, size_t) {
    own->workspace = workspace;
    return uintptr_t(workspace) % 256 ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_SUCCESS;
}

CUBLAS_CALL cublasGemmEx(Blas* own, cublasOperation_t turn_a, cublasOperation_t turn_b, int m, int n,
                         int k, const void* alpha, const void* a, cudaDataType type_a, int lda,
                         const void* b, cudaDataType type_b, int ldb, const void* beta, void* c,
                         cudaDataType type_c, int ldc, cublasComputeType_t sums, cublasGemmAlgo_t) {
    if (lda < (turn_a ? k : m) || ldb < (turn_b ? n : k) || ldc < m || *(float*)beta != 0 ||
        !own->workspace)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (type_a != type_b || (type_c != type_a && type_c != CUDA_R_32F) || (sums && type_a))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    for (long j = 0; j < n; j++) for (long i = 0; i < m; i++) {
        double sum = 0;
        for (long p = 0; p < k; p++)
            sum += double(rig::read(a, turn_a ? p + i * lda : i + p * lda, type_a, sums)) *
                   rig::read(b, turn_b ? j + p * ldb : p + j * ldb, type_b, sums);
        rig::write(c, i + j * ldc, type_c, sum * *(float*)alpha);
    }
    return CUBLAS_STATUS_SUCCESS;
}
