/* The GPU's working memory: buffers that values take turns in, and scratch for every task. Like the
 * weights, it is counted first and allocated later; until then its pointers are NULL. */
#pragma once

#include "backends/cuda/kernels.h"
#include "backends/cuda/load/fusion.h"
#include "plan/backend.h"

typedef enum scratch_kind {
    SCRATCH_GATES,     /* that could not share a matrix with their ups; or an indexer's work */
    SCRATCH_ACTIVATED, /* the operand inside a feed-forward */
    /* Query lines or partial attention; the experts' inputs, and then their outputs; or the delta
     * rule's summaries. */
    SCRATCH_INNER,
    /* Those above are done with before the output head runs, so they lie end to end in this one. */
    SCRATCH_LOGITS,
    SCRATCH_CHOICES,
    SCRATCH_SHARES,
    SCRATCH_EXPERTS,
    SCRATCH_SLOT_VISITS,
    SCRATCH_TILE_EXPERTS,
    SCRATCH_TILE_COUNT,
    SCRATCH_PARTIALS,
    SCRATCH_ARRIVALS,
    SCRATCH_PACKET,
    SCRATCH_SAMPLES,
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
    int32_t max_tokens, max_outputs, multiprocessors;
} working_memory;

/* `work` is freed even after a failure. */
lathe_status working_open(working_memory *work, const plan *p, const runner_options *options,
                          const cuda_device *device, lathe_error *error);
void working_free(working_memory *work);

/* Starts the count afresh. */
void working_forget(working_memory *work);
/* Gives each value a buffer, in which its operands follow it. Cuts share the buffers. */
void working_place_values(working_memory *work, fused_plan *fused);
/* Counts that some task needs `count` items there. */
void *working_scratch(working_memory *work, scratch_kind kind, int64_t count, size_t size);
/* The same for an operand, of which it sets the memory and the width. */
cuda_operand working_scratch_operand(working_memory *work, scratch_kind kind, int64_t rows,
                                     int32_t width);
/* Likewise, for a formed value's operand that has this place in its list. */
cuda_operand working_operand(const working_memory *work, const fused_plan *fused, value_id value,
                             int32_t place);
uint64_t working_bytes(const working_memory *work);
void working_allocate(working_memory *work, cuda_device *device);

static inline int32_t working_rows(const working_memory *work, const task *t) {
    return t->is_selected ? work->max_outputs : work->max_tokens;
}

static inline float *working_value(const working_memory *work, const fused_plan *fused,
                                   value_id value) {
    return work->buffers[fused->values[value].buffer].memory;
}
