/* Adapters' products. A x is a job of its own, before the matrix's; B times that is added to each
 * panel's sums, before any activation. */
#pragma once

#include "backends/cpu/strips.h"

/* Neighbouring rows of a step that have one adapter. */
typedef struct adapted_run {
    const adapter *adapter;
    int32_t first, count;
} adapted_run;

/* Adds the next row, which may have no adapter, to `count` runs. Returns how many there are now. */
int adapted_runs_add(adapted_run *runs, int count, int32_t row, const adapter *a);

/* What the step's adapters add to one matrix of an op. */
typedef struct low_rank_term {
    const adapted_run *runs;
    int run_count;
    value_id value;
    int32_t matrix;      /* in the order of op_weights */
    float_strip *shrunk; /* [strip of the rank][token]: scale * A x */
} low_rank_term;

static inline size_t low_rank_strips(int tokens) {
    return (size_t)tokens * (MAX_ADAPTER_RANK / STRIP_COLUMNS);
}

/* Whether any of the adapters has a pair for the matrix. */
bool low_rank_applies(const low_rank_term *term);
/* Fills in `shrunk`, for terms that have the same runs and the same x[tokens][columns]. */
void low_rank_shrink(const workspace *w, const float *x, int tokens, const low_rank_term *terms,
                     int count);
/* Adds to sums[panel][token][row]. */
void low_rank_expand(const low_rank_term *term, const cpu_kernels *kernels, panel_run panels,
                     int tokens, float *sums);
