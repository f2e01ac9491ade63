/* Matrix products: activations are prepared once, then the threads share out the panels. */
#pragma once

#include "backends/cpu/matrix.h"
#include "backends/cpu/workspace.h"

enum { MAX_JOINED_PRODUCTS = 3 };

typedef struct product {
    const packed_matrix *matrix;
    const packed_matrix *up; /* if set, the result is silu(matrix * x) * (up * x) */
    const float *bias;       /* [rows], or NULL */
    const float *residual;   /* [tokens][rows] to add, or NULL */
    float *out;              /* [tokens][rows] */
} product;

size_t product_scratch_bytes(int tokens);
size_t product_shared_bytes(int tokens, int64_t columns);

/* Runs `count` products of the same x[tokens][columns] as one job. */
void product_run(const workspace *w, const float *x, int tokens, const product *products,
                 int count);
