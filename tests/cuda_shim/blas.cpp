/* A plain cuBLASLt, for f16 operands and 32-bit results, which holds its caller to the manual. */
#include <cublasLt.h>

#include <map>
#include <string>
#include <vector>

#include "base/half.h"
#include "shim.h"

struct cublasLtContext {};

namespace {

/* What LATHE_SHIM_BLAS makes of the library. */
enum condition { MISSING, SOUND, WITHOUT_KERNELS, FAILING, WRONG };
bool library_is(condition c) { return shim_setting("LATHE_SHIM_BLAS", SOUND) == c; }

void require(bool holds, const char *rule) {
    if (!holds) shim_fault("cuBLASLt needs %s", rule);
}

void check_shapes(cublasLtMatmulDesc_t how, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                  cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
    bool transposed = how->first_operation == CUBLAS_OP_T;
    require((transposed ? a->columns : a->rows) == d->rows && b->columns == d->columns &&
                (transposed ? a->rows : a->columns) == b->rows,
            "shapes that can be multiplied");
    require(a->type == CUDA_R_16F && b->type == CUDA_R_16F && d->type == CUDA_R_32F,
            "a supported set of types");
    require(c == d, "one layout for C and D when it works in place");
}

void check_memory(const void *start, size_t bytes) {
    require((uintptr_t)start % 256 == 0, "the alignment that the search assumed");
    require(shim_is_device(start, bytes), "matrices and a workspace inside device memory");
}

void check_matrix(const void *start, cublasLtMatrixLayout_t layout) {
    size_t size = layout->type == CUDA_R_16F ? 2 : 4;
    require(layout->stride * size % 16 == 0, "aligned columns for its tensor-core kernels");
    check_memory(start, ((layout->columns - 1) * layout->stride + layout->rows) * size);
}

/* [columns][rows], of the matrix or of its transpose. */
std::vector<float> floats_of(const void *halves, cublasLtMatrixLayoutOpaque_t m, bool transposed) {
    std::vector<float> floats(m.rows * m.columns);
    for (size_t column = 0; column < m.columns; column++)
        for (size_t row = 0; row < m.rows; row++)
            floats[transposed ? row * m.columns + column : column * m.rows + row] =
                float_from_f16(static_cast<const uint16_t *>(halves)[column * m.stride + row]);
    return floats;
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    static cublasLtContext context;
    *handle = &context;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t size,
                                                 cudaDataType type, uint64_t rows, uint64_t columns,
                                                 int64_t stride) {
    require(size == sizeof *layout && rows && columns && stride >= (int64_t)rows,
            "columns that do not overlap");
    *layout = {type, rows, columns, (uint64_t)stride};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t how, size_t size,
                                               cublasComputeType_t, cudaDataType scales) {
    require(size == sizeof *how && scales == CUDA_R_32F, "32-bit scales for 32-bit sums");
    *how = {CUBLAS_OP_N};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t how,
                                              cublasLtMatmulDescAttributes_t, const void *value,
                                              size_t size) {
    require(size == sizeof how->first_operation, "an int32_t for TRANSA");
    memcpy(&how->first_operation, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t limits,
                                                     size_t size) {
    require(size == sizeof *limits, "the size of a preference");
    *limits = {0};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t limits,
                                                    cublasLtMatmulPreferenceAttributes_t,
                                                    const void *value, size_t size) {
    require(size == sizeof limits->workspace_bytes, "a uint64_t for MAX_WORKSPACE_BYTES");
    memcpy(&limits->workspace_bytes, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t how,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t limits, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results,
                                              int *found) {
    require(handle && wanted > 0, "a handle, and room for a result");
    check_shapes(how, a, b, c, d);
    *found = !library_is(WITHOUT_KERNELS);
    if (*found) results[0] = {{limits->workspace_bytes}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t how, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    shim_lock lock;
    require(handle && c == d && workspace_bytes >= algorithm->workspace_bytes,
            "a handle, and the workspace that its algorithm asked for");
    check_shapes(how, a_layout, b_layout, c_layout, d_layout);
    check_matrix(a, a_layout);
    check_matrix(b, b_layout);
    check_matrix(d, d_layout);
    check_memory(workspace, workspace_bytes);
    if (library_is(FAILING)) return CUBLAS_STATUS_EXECUTION_FAILED;
    float factor = *static_cast<const float *>(alpha) * (library_is(WRONG) ? 1.1F : 1.0F);
    float kept = *static_cast<const float *>(beta);
    shim_enqueue(stream, [=, how = *how, first = *a_layout, second = *b_layout, out = *d_layout] {
        memset(workspace, 0xff, workspace_bytes);
        std::vector<float> left = floats_of(a, first, how.first_operation == CUBLAS_OP_T);
        std::vector<float> right = floats_of(b, second, false);
        for (size_t column = 0; column < out.columns; column++) {
            float *sums = static_cast<float *>(d) + column * out.stride;
            for (size_t row = 0; row < out.rows; row++) sums[row] = kept ? kept * sums[row] : 0;
            for (size_t k = 0; k < second.rows; k++)
                for (size_t row = 0; row < out.rows; row++)
                    sums[row] +=
                        factor * right[column * second.rows + k] * left[k * out.rows + row];
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}

#define SYMBOL(name) \
    { #name, reinterpret_cast < void *>(name) }
static std::map<std::string, void *> symbols = {
    SYMBOL(cublasLtCreate),
    SYMBOL(cublasLtMatrixLayoutInit_internal),
    SYMBOL(cublasLtMatmulDescInit_internal),
    SYMBOL(cublasLtMatmulDescSetAttribute),
    SYMBOL(cublasLtMatmulPreferenceInit_internal),
    SYMBOL(cublasLtMatmulPreferenceSetAttribute),
    SYMBOL(cublasLtMatmulAlgoGetHeuristic),
    SYMBOL(cublasLtMatmul),
};

void *shim_open_library(const char *file, int) {
    return strcmp(file, "libcublasLt.so.13") == 0 && !library_is(MISSING) ? &symbols : nullptr;
}

void *shim_find_symbol(void *, const char *name) { return symbols.at(name); }
