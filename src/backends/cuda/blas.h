/* cuBLASLt, which is loaded at run time if the machine has it. */
#pragma once

#include "backends/cuda/device.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct cuda_blas cuda_blas;

/* NULL, which is no failure, if the library is missing or does not start. All models share it, and
 * it is never closed: that waits for the whole GPU, which is forbidden while any graph is recorded.
 */
cuda_blas *cuda_blas_get(void);

/* out[token][row] = the sum over columns of inputs[token][column] * weights[row][column]. Every
 * pointer is aligned to 256 bytes. */
typedef struct cuda_blas_product {
    const uint16_t *weights, *inputs; /* f16 */
    float *out;
    int32_t rows, columns, tokens, out_stride;
    void *workspace;
    uint64_t workspace_bytes;
} cuda_blas_product;

/* False if the library has no kernel for this shape. */
bool cuda_blas_multiply(cuda_device *device, cuda_blas *blas, const cuda_blas_product *product);

#ifdef __cplusplus
}
#endif
