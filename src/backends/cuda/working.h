/* The GPU's working memory: buffers that values take turns in, and scratch for every task. Like the
 * weights, it is counted first and allocated later; until then its pointers are NULL. */
#pragma once

#include "backends/cuda/fusion.h"
#include "backends/cuda/kernels.h"
#include "plan/backend.h"

typedef enum scratch_kind {
    SCRATCH_GATES,
    SCRATCH_UPS,
    SCRATCH_INNER, /* query lines, the experts' outputs, or the delta rule's summaries */
    SCRATCH_PANEL,
    /* Those above are done with before the output head runs, so they lie end to end in this one. */
    SCRATCH_LOGITS,
    SCRATCH_SHARES,
    SCRATCH_EXPERTS,
    SCRATCH_ORDER,
    SCRATCH_EXPERT_TILES,
    SCRATCH_CODES,
    SCRATCH_CODE_SCALES,
    SCRATCH_FLOATS,
    SCRATCH_HALVES,
    SCRATCH_FACTORS,
    SCRATCH_PARTIALS,
    SCRATCH_ARRIVALS,
    SCRATCH_PACKET,
    SCRATCH_RESULTS,
    SCRATCH_STRETCHES,
    SCRATCH_KINDS,
} scratch_kind;

typedef struct working_buffer {
    void *memory;
    size_t bytes;
    int32_t busy_until; /* a task */
} working_buffer;

typedef struct working_memory {
    working_buffer *buffers; /* [buffer_count]: one for each scratch_kind, then those of values */
    int32_t buffer_count;
    int32_t *buffer_of; /* [op_count], for values that the GPU holds */
    int32_t max_tokens, max_outputs;
} working_memory;

/* `work` is freed even after a failure. */
lathe_status working_open(working_memory *work, const plan *p, const runner_options *options,
                          lathe_error *error);
void working_free(working_memory *work);

/* Starts the count afresh, and gives each value a buffer. */
void working_place_values(working_memory *work, const fused_plan *fused);
/* Counts that some task needs `count` items there. */
void *working_scratch(working_memory *work, scratch_kind kind, int64_t count, size_t size);
uint64_t working_bytes(const working_memory *work);
void working_allocate(working_memory *work, cuda_device *device);

static inline int32_t working_rows(const working_memory *work, const task *t) {
    return t->is_selected ? work->max_outputs : work->max_tokens;
}

static inline float *working_value(const working_memory *work, value_id value) {
    return work->buffers[work->buffer_of[value]].memory;
}
