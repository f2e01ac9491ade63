/* Uploading repacked weights to one region. */
#pragma once

#include "backends/cuda/conveyor.h"
#include "base/thread_pool.h"
#include "plan/plan.h"

/* A stored matrix with its biases, and no `out` yet. */
typedef struct stored_part {
    cuda_part part;
    cuda_reach reach[2]; /* of each side */
} stored_part;

typedef struct resident_matrix {
    const weight *first; /* of those that it was made from */
    bool keeps_remainders;
    stored_part stored;
} resident_matrix;

enum { MATRICES_IN_AN_OP = 3 }; /* at most */

/* Weights are placed twice: first with only `device` set, which counts their bytes, then for real
 * between weight_store_open and weight_store_close. */
typedef struct weight_store {
    cuda_device *device;
    uint8_t *region; /* on the device; the caller releases it */
    uint64_t used;
    resident_matrix *residents; /* those placed so far; or NULL */
    int32_t resident_count;
    conveyor *conveyor; /* if set, takes each matrix that is not yet resident */
    uint8_t *staging;   /* pinned */
    size_t staging_bytes;
    uint8_t *gathered; /* [threads][gathered_bytes], for weight_rows */
    size_t gathered_bytes;
    float (*longest)[2]; /* [threads][side] */
    int thread_count;
    thread_pool *threads;
} weight_store;

/* Allocates the bytes counted so far. */
lathe_status weight_store_open(weight_store *store, int threads, lathe_error *error);
/* Frees what only uploading needs. */
void weight_store_close(weight_store *store);

stored_part weight_store_matrix(weight_store *store, const weight *matrix, const float *bias);
typedef enum ffn_role { FFN_GATE, FFN_UP, FFN_DOWN } ffn_role;
/* Those matrices of each feed-forward, stacked. Two roles make a gated matrix. */
stored_part weight_store_ffns(weight_store *store, const gated_ffn_op *ffns, int32_t count,
                              ffn_role side_0, ffn_role side_1);
/* For cuda_head_linear. */
const uint16_t *weight_store_heads(weight_store *store, const head_linear_op *linear);
/* For cuda_embedding. */
const uint8_t *weight_store_remainders(weight_store *store, const weight *table);
/* 1 for NULL. */
float largest_magnitude(const float *values, int64_t length);
/* NULL for NULL. */
const float *weight_store_vector(weight_store *store, const float *values, int64_t length);
