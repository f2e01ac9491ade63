/* Routed experts: each token's choice, then every chosen expert once over all its tokens. */
#pragma once

#include "backends/cpu/product.h"

typedef struct experts_call {
    const experts_op *op;
    const packed_matrix *matrices; /* [expert][gate if it has one, up, down] */
    int tokens;
    const float *x;      /* [tokens][width] */
    const float *logits; /* [tokens][experts] */
    float *inner;        /* room for [tokens][chosen][an expert's inner width] */
    float *out;          /* like x */
} experts_call;

/* Both read only `op`, `matrices` and `tokens`. The first leaves out matrix_scratch_bytes. */
size_t experts_scratch_bytes(const experts_call *call);
size_t experts_shared_bytes(const experts_call *call);

void experts_run(const workspace *w, const experts_call *call);
