/* Causal attention over the paged cache. */
#pragma once

#include "backends/cpu/cache.h"
#include "backends/cpu/workspace.h"

/* Where one row of a step lies in its sequence. */
typedef struct row_place {
    const int32_t *blocks;
    int32_t position;
} row_place;

typedef struct attention_call {
    const attention_op *shape;
    const layer_cache *cache;
    const step *step;
    const row_place *places; /* [tokens] */
    const float *q;          /* [tokens][heads][head_size] */
    const float *k, *v;      /* [tokens][kv_heads][head_size] */
    float *out;              /* like q */
} attention_call;

size_t attention_scratch_bytes(void);
size_t attention_shared_bytes(const attention_op *shape, int threads,
                              const runner_options *options);

/* Caches k and v, then attends. */
void attention_run(const workspace *w, const attention_call *call);
