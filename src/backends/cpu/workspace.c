#include "backends/cpu/workspace.h"

#include "base/common.h"

enum { FLOATS_IN_A_TASK = 8192 };

typedef struct row_job {
    int64_t rows, rows_in_task;
    thread_task *task;
    void *context;
} row_job;

static void run_rows(void *context, int64_t task, int thread) {
    const row_job *job = context;
    int64_t end = min64(job->rows, (task + 1) * job->rows_in_task);
    for (int64_t row = task * job->rows_in_task; row < end; row++)
        job->task(job->context, row, thread);
}

void workspace_for_rows(const workspace *w, int rows, int64_t width, thread_task *task,
                        void *context) {
    row_job job = {rows, divide_up(FLOATS_IN_A_TASK, width), task, context};
    thread_pool_run(w->pool, divide_up(rows, job.rows_in_task), run_rows, &job);
}
