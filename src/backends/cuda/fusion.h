/* Finding in a plan the runs of ops that the kernels compute together. */
#pragma once

#include "lathe.h"
#include "plan/plan.h"

enum { QUERY, KEY, VALUE, PROJECTIONS };

typedef struct layer_ops {
    const op *norm, *projections[PROJECTIONS];
    const op *head_norms[PROJECTIONS], *rotaries[PROJECTIONS]; /* NULL where there is none */
    const op *attention, *output, *attention_add;
    const op *ffn_norm, *ffn, *ffn_add;
} layer_ops;

typedef struct fused_plan {
    const plan *plan;
    const op *embed, *select, *norm, *head;
    layer_ops *layers; /* [layer_count] */
    int32_t layer_count;
} fused_plan;

/* A plan of any other form fails, naming the op. The caller frees out->layers either way. */
lathe_status fusion_match(const plan *p, fused_plan *out, lathe_error *error);
void fusion_describe(const fused_plan *fused, value_id *kernel_of);
