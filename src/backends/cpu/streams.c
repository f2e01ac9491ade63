#include "backends/cpu/streams.h"

#include <string.h>

#include "base/common.h"

typedef struct streams_job {
    const cpu_kernels *kernels;
    const streams_op *streams;
    const float *const *inputs;
    float *out;
} streams_job;

static void mix_row(void *context, int64_t row, int thread) {
    (void)thread;
    const streams_job *job = context;
    int64_t count = job->streams->count, size = job->streams->size;
    float gated[STRIP_COLUMNS], *out = job->out + row * size;
    memset(out, 0, size * sizeof *out);
    for (int64_t stream = row * count; stream < (row + 1) * count; stream++)
        for (int64_t first = 0; first < size; first += STRIP_COLUMNS) {
            int64_t at = stream * size + first, columns = min64(STRIP_COLUMNS, size - first);
            job->kernels->gate((activation){.kind = ACTIVATION_SIGMOID}, job->inputs[1] + at,
                               job->inputs[0] + at, columns, gated);
            job->kernels->blend(out + first, 1, gated, 1 / (float)count, (int)columns);
        }
}

/* These three take one stream of one row, counting through all rows. */

static void normalise_stream(void *context, int64_t stream, int thread) {
    (void)thread;
    const streams_job *job = context;
    const streams_op *streams = job->streams;
    int64_t at = stream * streams->size;
    job->kernels->normalise(job->inputs[0] + at,
                            streams->gains + stream % streams->count * streams->size, streams->size,
                            streams->epsilon, job->out + at);
}

static void add_to_stream(void *context, int64_t stream, int thread) {
    (void)thread;
    const streams_job *job = context;
    int size = job->streams->size;
    int64_t at = stream * size, row = stream / job->streams->count;
    memcpy(job->out + at, job->inputs[0] + at, size * sizeof *job->out);
    job->kernels->blend(job->out + at, 1, job->inputs[1] + row * size,
                        streams_added_share(job->streams, job->inputs[2][stream]), size);
}

static void match_stream(void *context, int64_t stream, int thread) {
    (void)thread;
    const streams_job *job = context;
    int size = job->streams->size;
    int64_t at = stream * size, row = stream / job->streams->count;
    float product = job->kernels->dot(job->inputs[0] + at, job->inputs[1] + at, size);
    job->kernels->scale((scale_op){.factor = streams_matched_share(job->streams, product)},
                        job->inputs[2] + row * size, size, job->out + at);
}

void streams_run(const workspace *w, const streams_op *streams, const float *const inputs[3],
                 int rows, float *out) {
    streams_job job = {w->kernels, streams, inputs, out};
    thread_task *task = normalise_stream;
    switch (streams->work) {
    case STREAMS_MIX:
        workspace_for_rows(w, rows, (int64_t)streams->count * streams->size, mix_row, &job);
        return;
    case STREAMS_NORM: break;
    case STREAMS_ADD: task = add_to_stream; break;
    case STREAMS_MATCH: task = match_stream; break;
    }
    workspace_for_rows(w, rows * streams->count, streams->size, task, &job);
}
