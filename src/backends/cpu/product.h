/* Matrix products: activations are prepared once, then the threads share out the panels. */
#pragma once

#include "backends/cpu/low_rank.h"

enum { MAX_JOINED_PRODUCTS = 4 };

typedef struct product {
    const packed_matrix *matrix;
    const float *bias; /* [rows], or NULL */
    /* If set, the result is activation(matrix * x + bias, up * x + up_bias). */
    const packed_matrix *up;
    const float *up_bias;
    bool is_activated; /* without `up`: the result is activation(matrix * x + bias, 1) */
    activation activation;
    const float *residual;               /* [tokens][rows] to add, or NULL */
    float *out;                          /* [tokens][rows] */
    const uint8_t *after_up;             /* as a panel_run's `next` */
    const low_rank_term *term, *up_term; /* what adapters add to each matrix; or NULL */
} product;

/* The first half of a feed-forward, whose matrices are in the order of op_weights. */
product product_of_gate(const gated_ffn_op *ffn, const packed_matrix *matrices, float *out);

size_t product_scratch_bytes(int tokens);

/* Some panels of one product, on this thread. `scratch` has room for product_scratch_bytes and then
 * matrix_scratch_bytes. */
void product_run_panels(const product *p, const input_strips *x, panel_run run, uint8_t *scratch);

/* Prepares x[tokens][columns] at the start of the workspace's shared memory. */
input_strips product_prepare(const workspace *w, const float *x, int tokens, int64_t columns,
                             form_set forms);

/* Runs `count` products of the same x[tokens][columns] as one job. */
void product_run(const workspace *w, const float *x, int tokens, const product *products,
                 int count);
