/* What every op works with: the kernels, the threads and their scratch memory. */
#pragma once

#include "backends/cpu/kernels.h"
#include "base/thread_pool.h"
#include "plan/step.h"

/* Where one row of a step lies in its sequence. */
typedef struct row_place {
    const step_sequence *sequence;
    int32_t position;
} row_place;

typedef struct workspace {
    const cpu_kernels *kernels;
    thread_pool *pool;
    int threads;
    uint8_t *scratch; /* [threads][scratch_bytes]; holds nothing from one task to the next */
    size_t scratch_bytes;
    uint8_t *shared; /* holds nothing from one op to the next */
    size_t shared_bytes;
} workspace;

static inline void *workspace_scratch(const workspace *w, int thread) {
    return w->scratch + thread * w->scratch_bytes;
}

/* Calls `task` for each row, on other threads too if there are enough floats to repay that. */
void workspace_for_rows(const workspace *w, int rows, int64_t width, thread_task *task,
                        void *context);
