/* A plan as the CPU has prepared it. prepare.c and storage.c build this; execute.c runs steps on
 * it. */
#pragma once

#include "backends/cpu/attention.h"
#include "backends/cpu/experts.h"
#include "backends/cpu/head_linear.h"
#include "backends/cpu/latent.h"
#include "backends/cpu/low_rank.h"
#include "backends/cpu/recurrent.h"

typedef struct prepared_op {
    value_id kernel;  /* the first op of the run of ops that is computed together with this one */
    size_t offset;    /* of its value, in the runner's `values` */
    bool is_absorbed; /* its value is never formed: the product adds the residual as it writes */
    bool is_sharing;  /* its matrix is an earlier op's */
    bool is_foreign;  /* another runner computes it */
    packed_matrix *matrices; /* a linear op's one; or those of op_weights, for each expert */
    int matrix_count;
    layer_cache cache;
    size_t state_offset;          /* within a state */
    int64_t tokens_since_release; /* of an n-gram table's pages */
} prepared_op;

typedef struct region {
    uint8_t *data;
    size_t bytes;
} region;

struct runner {
    const plan *plan;
    prepared_op *ops; /* [op_count] */
    workspace workspace;
    /* For each pass, the last op that depends on which token a row is, or on other rows. */
    value_id last_placed[2];
    size_t block_bytes[CACHE_KIND_COUNT];
    region weights, caches[CACHE_KIND_COUNT], activations;

    /* These lie in `activations`, as does the workspace's scratch. */
    uint8_t *values;
    float *inner;         /* the inside of a feed-forward, or a value on the move */
    float *turns;         /* [tokens][cosines, sines][turned columns / 2] */
    float_strip *shrunk;  /* [MAX_JOINED_PRODUCTS][low_rank_strips] */
    adapted_run *adapted; /* [tokens] at most */
    row_place *places;    /* [tokens] */
    lathe_token *tokens;  /* [tokens] */
    step_result *results; /* [outputs], kept for the next step's tokens */
    const step *step;     /* between submit and wait */
    int64_t lookups;      /* rows of the embedding table read since its pages were released */
};

/* Reserves all the runner's memory, and fills in its weights. */
lathe_status cpu_build_storage(runner *r, const runner_options *options, runner_info *info,
                               lathe_error *error);

lathe_status cpu_submit(runner *r, const step *s, lathe_error *error);
lathe_status cpu_wait(runner *r, step_result *results, lathe_error *error);
float *cpu_value_rows(runner *r, value_id value);
void cpu_run_ops(runner *r, const step *s, value_id first, value_id end);
