/* Attention both ways within each sequence of a step, with no cache. */
#pragma once

#include "backends/cpu/cache.h"
#include "backends/cpu/workspace.h"

typedef struct span_attention_call {
    const span_attention_op *shape;
    const step *step;
    const float *q;     /* [tokens][heads][head_size] */
    const float *k, *v; /* [tokens][kv_heads][head_size] */
    float *out;         /* like q */
} span_attention_call;

size_t span_attention_scratch_bytes(const span_attention_op *shape, const cpu_kernels *kernels,
                                    int max_tokens);
void span_attention_run(const workspace *w, const span_attention_call *call);
