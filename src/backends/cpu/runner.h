/* A plan as the CPU has prepared it. prepare.c builds this; execute.c runs steps on it. */
#pragma once

#include "backends/cpu/attention.h"
#include "backends/cpu/product.h"

typedef struct prepared_op {
    value_id kernel;   /* the first op of the run of ops that is computed together with this one */
    value_id last_use; /* the last op that reads its value */
    size_t offset;     /* of its value, in the runner's `values` */
    bool is_absorbed;  /* its value is never formed: the product adds the residual as it writes */
    packed_matrix matrices[3]; /* a linear op's one, or gate, up and down */
    int matrix_count;
    layer_cache cache;
} prepared_op;

typedef struct region {
    uint8_t *data;
    size_t bytes;
} region;

struct runner {
    const plan *plan;
    prepared_op *ops; /* [op_count] */
    workspace workspace;
    value_id last_attention;
    size_t block_bytes;
    region weights, cache, activations;

    /* These lie in `activations`, as does the workspace's scratch. */
    uint8_t *values;
    float *inner;         /* [rows][the widest feed-forward or value] */
    float *turns;         /* [tokens][cosines, sines][head_size / 2] */
    row_place *places;    /* [tokens] */
    lathe_token *tokens;  /* [tokens] */
    step_result *results; /* [outputs], kept for the next step's tokens */
    int32_t result_count;
    int64_t lookups; /* rows of the embedding table read since its pages were released */
};

lathe_status cpu_submit(runner *r, const step *s, lathe_error *error);
