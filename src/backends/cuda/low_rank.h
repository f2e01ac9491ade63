/* The kernels of adapters, and their arguments. As in kernels.h, pointers are to device memory. */
#pragma once

#include "backends/cuda/products.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    CUDA_MAX_RANK = 512,        /* MAX_ADAPTER_RANK */
    CUDA_LOW_RANK_COLUMNS = 16, /* LOW_RANK_COLUMNS */
    CUDA_LOW_RANK_TILE = 32,    /* LOW_RANK_TILE */
    CUDA_MAX_ADAPTED_RUNS = 16, /* in one launch */
};

/* A product's outputs as floats. */
typedef struct cuda_outputs {
    float *values; /* [tokens][stride] */
    int32_t stride, count;
    /* They are one side of a gated matrix that was multiplied as a plain one, so lie in the order
     * of its strips. */
    bool is_by_strip;
    const float *biases; /* [count] that are still to be added; or NULL */
} cuda_outputs;

/* Neighbouring tokens that have one adapter. A and B are as plan/adapter.h lays them out. */
typedef struct cuda_adapted_run {
    const uint16_t *a, *b;
    int32_t first, count, rank;
    float scale;
} cuda_adapted_run;

/* out += scale * B A x, for the tokens of each run. */
typedef struct cuda_low_rank {
    cuda_adapted_run runs[CUDA_MAX_ADAPTED_RUNS];
    int32_t run_count;
    int32_t tokens, most_rank; /* of the runs together */
    const float *x;            /* [tokens of the step][columns] */
    int32_t columns;
    const float *gains; /* if set, x is normalised first */
    float epsilon;
    float *shrunk; /* [tokens][most_rank] */
    cuda_outputs out;
} cuda_low_rank;

void cuda_add_low_rank(cuda_device *device, const cuda_low_rank *job);

/* The inside of a feed-forward, from floats to floats. */
typedef struct cuda_gating {
    cuda_outputs gates, ups; /* without a gate, `ups` has no values and `gates` holds them */
    cuda_activation activation;
    bool is_relu_squared;
    float *out; /* [tokens][gates.count] */
    int32_t tokens;
} cuda_gating;

void cuda_gate(cuda_device *device, const cuda_gating *job);

#ifdef __cplusplus
}
#endif
