/* Uploading repacked weights to one region. */
#pragma once

#include "backends/cuda/kernels.h"
#include "base/thread_pool.h"
#include "plan/plan.h"

/* Weights are placed twice: first with only `device` set, which counts their bytes, then for real
 * between weight_store_open and weight_store_close. */
typedef struct weight_store {
    cuda_device *device;
    uint8_t *region; /* on the device; the caller releases it */
    uint64_t used;
    uint8_t *staging; /* pinned */
    size_t staging_bytes;
    uint8_t *gathered; /* [threads][gathered_bytes], for weight_rows */
    size_t gathered_bytes;
    thread_pool *threads;
} weight_store;

/* Allocates the bytes counted so far. */
lathe_status weight_store_open(weight_store *store, int threads, lathe_error *error);
/* Frees what only uploading needs. */
void weight_store_close(weight_store *store);

cuda_matrix weight_store_matrix(weight_store *store, const weight *matrix);
typedef enum ffn_role { FFN_GATE, FFN_UP, FFN_DOWN } ffn_role;
/* That matrix and bias of each feed-forward, stacked. The part has no `out` yet. */
cuda_part weight_store_ffns(weight_store *store, const gated_ffn_op *ffns, int32_t count,
                            ffn_role role);
/* NULL for NULL. */
const float *weight_store_vector(weight_store *store, const float *values, int64_t length);
