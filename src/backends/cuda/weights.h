/* Repacking weights into the layouts of kernels.h, and uploading them to one region. */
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
    const weight *refused; /* the first that no layout can hold */
    uint8_t *staging;      /* pinned */
    size_t staging_bytes;
    thread_pool *threads;
} weight_store;

/* Allocates the bytes counted so far, and starts again from the region's start. */
lathe_status weight_store_open(weight_store *store, int threads, lathe_error *error);
/* Frees what only uploading needs. */
void weight_store_close(weight_store *store);

cuda_matrix weight_store_matrix(weight_store *store, const weight *matrix);
/* NULL for NULL. */
const float *weight_store_vector(weight_store *store, const float *values, int64_t length);
