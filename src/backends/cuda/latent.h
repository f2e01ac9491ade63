/* The kernels of latent attention, on the terms of kernels.h. */
#pragma once

#include "backends/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    CUDA_MAX_LATENT_SIZE = 512,
    CUDA_MAX_ROTARY_SIZE = 128, /* which still fits the shared memory of every GPU */
    CUDA_LATENT_TILE_ROWS = 4,  /* so that any multiple of 4 heads fills its fragments */
    CUDA_HEAD_STEP = 32,        /* columns of a head's matrix that a warp takes at a time */
};

typedef struct cuda_head_linear {
    /* f16 [heads][rows][columns rounded up to CUDA_HEAD_STEP] */
    const uint16_t *matrices;
    const float *x; /* [count][heads][columns] */
    float *out;     /* [count][heads][rows] */
    int32_t heads, rows, columns, count;
} cuda_head_linear;

void cuda_multiply_heads(cuda_device *device, const cuda_head_linear *linear);

/* A slab of its cache is [CUDA_BLOCK_TOKENS][latent_size + rotary_size], as f16; or as int8,
 * followed by the float scales of each position's latent and rotary key. */
typedef struct cuda_latent {
    const float *q, *rotary_q, *latents, *rotary_keys; /* as in latent_op */
    cuda_cache cache;
    int32_t heads, latent_size, rotary_size;
    float scale;
    const cuda_row *rows;
    const cuda_tile *tiles;
    const int32_t *lists;
    int32_t row_count, tile_count;
    float *partials; /* [cuda_latent_partial_floats] */
    float *out;      /* like q */
} cuda_latent;

int64_t cuda_latent_partial_floats(const cuda_device *device, int32_t heads, int32_t latent_size);
void cuda_attend_latents(cuda_device *device, const cuda_latent *latent);

#ifdef __cplusplus
}
#endif
