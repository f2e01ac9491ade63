/* Latent attention over the paged cache.
 *
 * A layer's part of a block has the latent's columns and then the rotary key's.
 * It is laid out as cache.h's keys, and one of integers ends with a float scale for each latent,
 * and then one for each rotary key. */
#pragma once

#include "backends/cpu/cache.h"
#include "backends/cpu/workspace.h"

enum { MAX_LATENT_SIZE = 2 * STRIP_COLUMNS, MAX_ROTARY_SIZE = STRIP_COLUMNS };

typedef struct latent_call {
    const latent_op *shape;
    const layer_cache *cache;
    const step *step;
    const row_place *places;   /* [tokens] */
    const float *q, *rotary_q; /* [tokens][heads][latent_size], and [rotary_size] */
    const float *latents;      /* [tokens][latent_size] */
    const float *rotary_keys;  /* [tokens][rotary_size] */
    float *out;                /* like q */
} latent_call;

/* As cache_describe, for one head that has no values. */
layer_cache latent_describe_cache(const latent_op *shape, kv_type type, const cpu_kernels *kernels);
size_t latent_scratch_bytes(void);
size_t latent_shared_bytes(const latent_op *shape, int threads, const runner_options *options);

/* Caches the latents and rotary keys, then attends. */
void latent_run(const workspace *w, const latent_call *call);
