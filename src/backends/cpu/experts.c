/* A token's results are added in the order of its experts' indexes, by the one thread that owns
 * those columns of the output. So the sum does not depend on the batch or on the threads. */
#include "backends/cpu/experts.h"

#include <math.h>
#include <string.h>

#include "base/common.h"
#include "plan/routing.h"

enum {
    /* A busier expert is cut into several bundles, whose inputs stay in the second-level cache. */
    BUNDLE_TOKENS = 96,
    TASKS_TO_FILL_A_THREAD = 8,
};

/* One token's use of one expert. */
typedef struct visit {
    int32_t row, expert;
    float share;
} visit;

/* Consecutive visits to one expert. */
typedef struct bundle {
    int32_t first, count;
} bundle;

typedef struct experts_job {
    const workspace *workspace;
    experts_call call;
    input_strips x;
    int64_t inner_width;
    uint8_t *inner_strips; /* each bundle's, one after another */
    visit *choices;        /* [tokens][chosen] */
    visit *visits;         /* the same, by expert and then by row */
    int32_t *bundle_of;    /* [visit] */
    int32_t *cursors;      /* [experts + 1] */
    bundle *bundles;
    int bundle_count;
    int64_t runs; /* of panels, that a matrix is cut into */
} experts_job;

/* The place of `down` among an expert's matrices. It is the last, and `up` is before it. */
static int down_place(const experts_call *call) { return ffn_has_gate(call->op->experts) ? 2 : 1; }

static const packed_matrix *matrices_of(const experts_call *call, int32_t expert) {
    return &call->matrices[(size_t)expert * (down_place(call) + 1)];
}

static const packed_matrix *down_of(const experts_call *call, int32_t expert) {
    return matrices_of(call, expert) + down_place(call);
}

static form_set input_forms(const experts_call *call) {
    return form_of(call->matrices) | form_of(down_of(call, 0) - 1);
}

static size_t input_bytes(const experts_call *call, int tokens) {
    return strips_bytes(tokens, call->op->experts->up.columns, input_forms(call));
}

static size_t inner_bytes(const experts_call *call, int64_t visits) {
    return strips_bytes(visits, call->op->experts->down.columns, form_of(down_of(call, 0)));
}

size_t experts_scratch_bytes(const experts_call *call) {
    return input_bytes(call, BUNDLE_TOKENS) + product_scratch_bytes(BUNDLE_TOKENS);
}

size_t experts_shared_bytes(const experts_call *call) {
    int64_t visits = (int64_t)call->tokens * call->op->chosen;
    return input_bytes(call, call->tokens) + inner_bytes(call, visits) +
           visits * (2 * sizeof(visit) + sizeof(int32_t) + sizeof(bundle)) +
           (call->op->count + 1) * sizeof(int32_t);
}

static void lay_out_lists(experts_job *job) {
    int64_t visits = (int64_t)job->call.tokens * job->call.op->chosen;
    job->inner_strips = job->workspace->shared + input_bytes(&job->call, job->call.tokens);
    job->choices = (visit *)(job->inner_strips + inner_bytes(&job->call, visits));
    job->visits = job->choices + visits;
    job->bundles = (bundle *)(job->visits + visits);
    job->bundle_of = (int32_t *)(job->bundles + visits);
    job->cursors = job->bundle_of + visits;
}

/* NaN among the logits still gives distinct experts, and spoils the shares. */
static void route_row(void *context, int64_t row, int thread) {
    (void)thread;
    const experts_job *job = context;
    const experts_op *routing = job->call.op;
    const float *logits = job->call.logits + row * routing->count;
    float room[MAX_EXPERTS];
    const float *merits = route_merits(routing, logits, room);
    route chosen = {.count = routing->chosen};
    int32_t *best = chosen.experts;
    for (int32_t expert = 0; expert < routing->count; expert++) {
        int at = (int)min64(expert, routing->chosen);
        for (; at > 0 && (merits[expert] > merits[best[at - 1]] || isnan(merits[expert])); at--)
            if (at < routing->chosen) best[at] = best[at - 1];
        if (at < routing->chosen) best[at] = expert;
    }
    route_share(routing, logits, &chosen);
    for (int i = 0; i < routing->chosen; i++)
        job->choices[row * routing->chosen + i] = (visit){(int32_t)row, best[i], chosen.shares[i]};
}

static void group_by_expert(experts_job *job) {
    int visits = job->call.tokens * job->call.op->chosen, experts = job->call.op->count;
    int32_t *cursors = job->cursors;
    memset(cursors, 0, (experts + 1) * sizeof *cursors);
    for (int i = 0; i < visits; i++) cursors[job->choices[i].expert + 1]++;
    for (int expert = 1; expert < experts; expert++) cursors[expert] += cursors[expert - 1];
    for (int i = 0; i < visits; i++)
        job->visits[cursors[job->choices[i].expert]++] = job->choices[i];
    for (int i = 0; i < visits; i++) {
        if (i == 0 || job->visits[i].expert != job->visits[i - 1].expert ||
            job->bundles[job->bundle_count - 1].count == BUNDLE_TOKENS)
            job->bundles[job->bundle_count++] = (bundle){i, 0};
        job->bundles[job->bundle_count - 1].count++;
        job->bundle_of[i] = job->bundle_count - 1;
    }
}

/* The matrices of the bundle after this one, or of the first. */
static const packed_matrix *matrices_after(const experts_job *job, int64_t b) {
    int32_t expert = job->visits[job->bundles[(b + 1) % job->bundle_count].first].expert;
    return matrices_of(&job->call, expert);
}

static void run_gates(void *context, int64_t task, int thread) {
    const experts_job *job = context;
    bundle b = job->bundles[task / job->runs];
    const visit *visits = job->visits + b.first;
    uint8_t *scratch = workspace_scratch(job->workspace, thread);
    input_strips x = strips_lay_out(scratch, b.count, job->x.columns, input_forms(&job->call));
    for (int i = 0; i < b.count; i++) strips_copy(&x, i, &job->x, visits[i].row);
    scratch += input_bytes(&job->call, b.count);

    product gated = product_of_gate(&job->call.op->experts[visits->expert],
                                    matrices_of(&job->call, visits->expert),
                                    job->call.inner + b.first * job->inner_width);
    const packed_matrix *following = matrices_after(job, task / job->runs);
    gated.after_up = following[1].data;
    int64_t panels = gated.matrix->panels, run = task % job->runs;
    for (int64_t panel = panels * run / job->runs; panel < panels * (run + 1) / job->runs; panel++)
        product_run_panels(&gated, &x, (panel_run){panel, 1, .next = following[0].data}, scratch);
}

static input_strips inner_of(const experts_job *job, bundle b) {
    return strips_lay_out(job->inner_strips + inner_bytes(&job->call, b.first), b.count,
                          job->inner_width, form_of(down_of(&job->call, 0)));
}

static void prepare_inner(void *context, int64_t index, int thread) {
    (void)thread;
    const experts_job *job = context;
    bundle b = job->bundles[job->bundle_of[index]];
    input_strips inner = inner_of(job, b);
    strips_write(&inner, (int)index - b.first, job->call.inner + index * job->inner_width,
                 job->workspace->kernels);
}

static void run_downs(void *context, int64_t run, int thread) {
    const experts_job *job = context;
    const cpu_kernels *kernels = job->workspace->kernels;
    int64_t width = job->call.op->experts->down.rows, panels = down_of(&job->call, 0)->panels;
    int64_t first = panels * run / job->runs, end = panels * (run + 1) / job->runs;
    int64_t first_row = first * kernels->panel_rows;
    for (int64_t t = 0; t < job->call.tokens; t++)
        memset(job->call.out + t * width + first_row, 0,
               sizeof(float) * (min64(width, end * kernels->panel_rows) - first_row));

    float *sums = workspace_scratch(job->workspace, thread);
    uint8_t *scratch = (uint8_t *)sums + product_scratch_bytes(BUNDLE_TOKENS);
    for (int b = 0; b < job->bundle_count; b++) {
        const visit *visits = job->visits + job->bundles[b].first;
        const packed_matrix *down = down_of(&job->call, visits->expert);
        const float *bias = job->call.op->experts[visits->expert].down_bias;
        input_strips inner = inner_of(job, job->bundles[b]);
        const uint8_t *next =
            address_ahead(matrices_after(job, b)[down_place(&job->call)].data,
                          (b + 1 < job->bundle_count ? first : end) * down->panel_bytes);
        for (int64_t panel = first; panel < end; panel++) {
            strips_multiply(&inner, down, (panel_run){panel, 1, first, end - first, next}, bias,
                            scratch, sums);
            for (int64_t i = 0; i < inner.tokens; i++)
                kernels->blend(job->call.out + visits[i].row * width + panel * kernels->panel_rows,
                               1, sums + i * kernels->panel_rows, visits[i].share,
                               matrix_rows_in_panel(down, panel));
        }
    }
}

void experts_run(const workspace *w, const experts_call *call) {
    const gated_ffn_op *shape = call->op->experts;
    experts_job job = {.workspace = w, .call = *call, .inner_width = shape->down.columns};
    lay_out_lists(&job);
    job.x = product_prepare(w, call->x, call->tokens, shape->up.columns, input_forms(call));
    workspace_for_rows(w, call->tokens, 16 * (int64_t)call->op->count, route_row, &job);
    group_by_expert(&job);

    int64_t tasks = (int64_t)TASKS_TO_FILL_A_THREAD * w->threads;
    job.runs = min64(call->matrices[0].panels, divide_up(2 * tasks, job.bundle_count));
    thread_pool_run(w->pool, job.bundle_count * job.runs, run_gates, &job);
    workspace_for_rows(w, call->tokens * call->op->chosen, job.inner_width, prepare_inner, &job);
    /* Few tokens wait on memory, which is read faster in long stretches. */
    if (call->tokens < EXPAND_TOKENS) tasks = 2 * (int64_t)w->threads;
    job.runs = min64(down_of(call, 0)->panels, tasks);
    thread_pool_run(w->pool, job.runs, run_downs, &job);
}
