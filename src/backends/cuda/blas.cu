#include "backends/cuda/blas.h"

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

/* A toolkit may be installed without it. */
#if __has_include(<cublasLt.h>)
#include <cublasLt.h>

/* The descriptors live on the stack, through the calls behind the header's cublasLt...Init. */
#define EACH_FUNCTION(DO)                     \
    DO(cublasLtCreate)                        \
    DO(cublasLtMatrixLayoutInit_internal)     \
    DO(cublasLtMatmulDescInit_internal)       \
    DO(cublasLtMatmulDescSetAttribute)        \
    DO(cublasLtMatmulPreferenceInit_internal) \
    DO(cublasLtMatmulPreferenceSetAttribute)  \
    DO(cublasLtMatmulAlgoGetHeuristic)        \
    DO(cublasLtMatmul)

struct cuda_blas {
    cublasLtHandle_t handle;
#define DECLARE(name) decltype(&::name) name;
    EACH_FUNCTION(DECLARE)
};

static cuda_blas loaded;
static bool has_started;

static void start_library(void) {
    char file[32];
    snprintf(file, sizeof file, "libcublasLt.so.%d", CUBLAS_VER_MAJOR);
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    bool whole = library;
#define FIND(name) \
    whole = whole && (loaded.name = reinterpret_cast<decltype(&name)>(dlsym(library, #name)));
    EACH_FUNCTION(FIND)
    has_started = whole && loaded.cublasLtCreate(&loaded.handle) == CUBLAS_STATUS_SUCCESS;
}

cuda_blas *cuda_blas_get(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
    return has_started ? &loaded : NULL;
}

/* cuBLAS keeps matrices by columns. So to it, this is out = transpose(weights) * inputs. */
static cublasStatus_t multiply(const cuda_blas &b, const cuda_blas_product &p,
                               cudaStream_t stream) {
    cublasLtMatrixLayoutOpaque_t weights, inputs, out;
    cublasLtMatmulDescOpaque_t how;
    cublasLtMatmulPreferenceOpaque_t limits;
    cublasLtMatmulHeuristicResult_t best;
    const int32_t transposed = CUBLAS_OP_T;
    const float one = 1.0F, zero = 0.0F;
    int found = 0;
#define CALL(name, ...) \
    if (cublasStatus_t status = b.name(__VA_ARGS__)) return status
    CALL(cublasLtMatrixLayoutInit_internal, &weights, sizeof weights, CUDA_R_16F, p.columns, p.rows,
         p.columns);
    CALL(cublasLtMatrixLayoutInit_internal, &inputs, sizeof inputs, CUDA_R_16F, p.columns, p.tokens,
         p.columns);
    CALL(cublasLtMatrixLayoutInit_internal, &out, sizeof out, CUDA_R_32F, p.rows, p.tokens,
         p.out_stride);
    CALL(cublasLtMatmulDescInit_internal, &how, sizeof how, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    CALL(cublasLtMatmulDescSetAttribute, &how, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
         sizeof transposed);
    CALL(cublasLtMatmulPreferenceInit_internal, &limits, sizeof limits);
    CALL(cublasLtMatmulPreferenceSetAttribute, &limits, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
         &p.workspace_bytes, sizeof p.workspace_bytes);
    /* The library remembers its answers. */
    CALL(cublasLtMatmulAlgoGetHeuristic, b.handle, &how, &weights, &inputs, &out, &out, &limits, 1,
         &best, &found);
    if (found == 0) return CUBLAS_STATUS_NOT_SUPPORTED;
    return b.cublasLtMatmul(b.handle, &how, &one, p.weights, &weights, p.inputs, &inputs, &zero,
                            p.out, &out, p.out, &out, &best.algo, p.workspace, p.workspace_bytes,
                            stream);
}

bool cuda_blas_multiply(cuda_device *device, cuda_blas *blas, const cuda_blas_product *product) {
    if (device->failure) return true;
    cublasStatus_t status = multiply(*blas, *product, device->stream);
    device->follows_kernel = false; /* none of ours, which are known to be safe to overlap */
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    device->failed_task = "multiplying with cuBLASLt (LATHE_CUDA_TUNE=blas_tokens=0 does without)";
    if (status != CUBLAS_STATUS_SUCCESS)
        device->failure =
            status == CUBLAS_STATUS_ALLOC_FAILED ? cudaErrorMemoryAllocation : cudaErrorUnknown;
    return true;
}

#else

cuda_blas *cuda_blas_get(void) { return NULL; }
bool cuda_blas_multiply(cuda_device *, cuda_blas *, const cuda_blas_product *) { return false; }

#endif
