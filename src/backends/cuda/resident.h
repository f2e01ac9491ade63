/* A plan as it lives on the GPU: weights, working memory, cache, and every kernel's arguments but
 * those that a step decides. */
#pragma once

#include "backends/cuda/fusion.h"
#include "backends/cuda/packet.h"
#include "backends/cuda/weights.h"

typedef struct resident_layer {
    cuda_product project; /* norm, then queries, keys and values */
    cuda_attention attention;
    cuda_product output; /* onto the residual stream */
    cuda_product widen;  /* norm, then gate and up */
    cuda_product narrow; /* gating, then down onto the residual stream */
} resident_layer;

/* Every layer uses the same. */
typedef struct working_memory {
    float *residual;               /* [max_tokens][width] */
    float *projected[PROJECTIONS]; /* [max_tokens][each one's width] */
    uint16_t *query_lines;
    float *attended;      /* [max_tokens][heads * head_size] */
    float *gates, *ups;   /* [max_tokens][ffn width] */
    float *hidden;        /* [max_outputs][width in whole chunks] */
    float *logits;        /* [max_outputs][vocabulary] */
    cuda_result *results; /* [max_outputs] */
    cuda_staged staged;
    cuda_split_space split;
} working_memory;

enum { MAX_WORKING_BUFFERS = 24 };

typedef struct resident_plan {
    cuda_device device;
    fused_plan fused;
    weight_store weights;
    working_memory work;
    step_packet packet;
    uint8_t *cache; /* the layers' caches, one after another */
    cuda_embedding embedding;
    resident_layer *layers;             /* [fused.layer_count] */
    cuda_product head;                  /* select, norm, logits */
    void *buffers[MAX_WORKING_BUFFERS]; /* that `work` and `packet` point into */
    int32_t buffer_count;
    uint64_t working_bytes;
} resident_plan;

/* `r` starts zeroed, stays where it is, and is freed even after a failure. */
lathe_status resident_load(resident_plan *r, const plan *p, const runner_options *options,
                           runner_info *info, lathe_error *error);
void resident_free(resident_plan *r);

/* Of one block of this layer's cache. */
static inline size_t resident_block_bytes(const resident_layer *layer) {
    return (size_t)layer->attention.kv_heads * layer->attention.cache.slab_bytes;
}
