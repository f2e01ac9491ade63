/* Causal attention over the paged cache. */
#pragma once

#include "backends/cpu/cache.h"
#include "backends/cpu/workspace.h"

typedef struct attention_call {
    const attention_op *shape;
    const layer_cache *cache;
    const step *step;
    const row_place *places; /* [tokens] */
    const float *q;          /* [tokens][heads][head_size] */
    const float *k, *v;      /* [tokens][kv_heads][head_size]; NULL if the cache is borrowed */
    float *out;              /* like q */
} attention_call;

size_t attention_scratch_bytes(void);
size_t attention_shared_bytes(const attention_op *shape, const layer_cache *cache, int threads,
                              const runner_options *options);

/* Caches k and v, then attends. */
void attention_run(const workspace *w, const attention_call *call);
