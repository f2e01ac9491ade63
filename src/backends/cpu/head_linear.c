/* A head's input is short, so each task prepares its own, and the threads meet only once. */
#include "backends/cpu/head_linear.h"

#include <string.h>

enum { TASK_TOKENS = 96, TASKS_TO_FILL_A_THREAD = 4 };

/* Its tasks are [head][bundle of tokens][run of panels]. */
typedef struct head_job {
    const workspace *workspace;
    head_linear_call call;
    int64_t bundles, runs;
} head_job;

static size_t sums_bytes(const packed_matrix *m) {
    return sizeof(float) * TASK_TOKENS * m->kernels->panel_rows;
}

size_t head_linear_scratch_bytes(const packed_matrix *matrix) {
    return sums_bytes(matrix) + strips_bytes(TASK_TOKENS, matrix->source->columns, form_of(matrix));
}

static void run_task(void *context, int64_t task, int thread) {
    const head_job *job = context;
    const head_linear_call *call = &job->call;
    int64_t run = task % job->runs, head = task / job->runs / job->bundles;
    int64_t first = task / job->runs % job->bundles * TASK_TOKENS;
    const packed_matrix *m = &call->matrices[head];
    int64_t rows = m->source->rows, columns = m->source->columns;
    int64_t panel_rows = m->kernels->panel_rows;

    float *sums = workspace_scratch(job->workspace, thread);
    int tokens = (int)min64(TASK_TOKENS, call->tokens - first);
    input_strips x = strips_lay_out((uint8_t *)sums + sums_bytes(m), tokens, columns, form_of(m));
    for (int t = 0; t < tokens; t++)
        strips_write(&x, t, call->x + ((first + t) * call->heads + head) * columns, m->kernels);

    float *out = call->out + (first * call->heads + head) * rows;
    int64_t end = m->panels * (run + 1) / job->runs;
    for (int64_t panel = m->panels * run / job->runs; panel < end; panel++) {
        strips_multiply(&x, m, (panel_run){panel, .count = 1}, NULL, NULL, sums);
        for (int64_t t = 0; t < tokens; t++)
            memcpy(out + t * call->heads * rows + panel * panel_rows, sums + t * panel_rows,
                   sizeof *sums * matrix_rows_in_panel(m, panel));
    }
}

void head_linear_run(const workspace *w, const head_linear_call *call) {
    head_job job = {w, *call, .bundles = divide_up(call->tokens, TASK_TOKENS)};
    int64_t whole = call->heads * job.bundles,
            wanted = (int64_t)TASKS_TO_FILL_A_THREAD * w->threads;
    job.runs = min64(call->matrices->panels, divide_up(wanted, whole));
    thread_pool_run(w->pool, whole * job.runs, run_task, &job);
}
