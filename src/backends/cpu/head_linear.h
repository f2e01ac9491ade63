/* Products in which each head has a matrix of its own. */
#pragma once

#include "backends/cpu/strips.h"

typedef struct head_linear_call {
    const packed_matrix *matrices; /* [heads] */
    int heads, tokens;
    const float *x; /* [tokens][heads][columns] */
    float *out;     /* [tokens][heads][rows] */
} head_linear_call;

size_t head_linear_scratch_bytes(const packed_matrix *matrix);
void head_linear_run(const workspace *w, const head_linear_call *call);
