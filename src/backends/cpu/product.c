#include "backends/cpu/product.h"

#include <string.h>

#include "base/common.h"

enum {
    WRITE_AHEAD_TOKENS = 6,
    /* With this many tokens, activations may outgrow the second-level cache, so panels go in runs.
     */
    RUN_TOKENS = 48,
    MAX_RUN_ROWS = 128,
    RUNS_TO_FILL_A_THREAD = 6,
};

product product_of_gate(const gated_ffn_op *ffn, const packed_matrix *matrices, float *out) {
    if (!ffn_has_gate(ffn))
        return (product){.matrix = matrices,
                         .bias = ffn->up_bias,
                         .is_activated = true,
                         .activation = ffn->activation,
                         .out = out};
    return (product){.matrix = &matrices[0],
                     .bias = ffn->gate_bias,
                     .up = &matrices[1],
                     .up_bias = ffn->up_bias,
                     .activation = ffn->activation,
                     .out = out};
}

size_t product_scratch_bytes(int tokens) { return 2 * sizeof(float) * MAX_RUN_ROWS * tokens; }

static void write_panels(const product *p, int tokens, panel_run run, float *sums) {
    const cpu_kernels *kernels = p->matrix->kernels;
    int64_t width = p->matrix->source->rows, panel_rows = kernels->panel_rows;
    for (int64_t t = 0; t < tokens; t++)
        for (int64_t i = 0; i < run.count; i++) {
            int rows = matrix_rows_in_panel(p->matrix, run.first + i);
            int64_t at = t * width + (run.first + i) * panel_rows;
            /* Tokens lie too far apart for the hardware to see the pattern. */
            for (int row = 0; t + WRITE_AHEAD_TOKENS < tokens && row < rows; row += 16) {
                int64_t ahead = at + WRITE_AHEAD_TOKENS * width + row;
                __builtin_prefetch(p->out + ahead, 1);
                if (p->residual) __builtin_prefetch(p->residual + ahead);
            }
            float *row_sums = sums + (i * tokens + t) * panel_rows;
            if (p->residual) kernels->blend(row_sums, 1, p->residual + at, 1, rows);
            memcpy(p->out + at, row_sums, rows * sizeof *sums);
        }
}

void product_run_panels(const product *p, const input_strips *x, panel_run run, uint8_t *scratch) {
    const cpu_kernels *kernels = p->matrix->kernels;
    int64_t count = (int64_t)run.count * x->tokens * kernels->panel_rows;
    float *sums = (float *)scratch;
    scratch += product_scratch_bytes(x->tokens);
    strips_multiply(x, p->matrix, run, p->bias, scratch, sums);
    if (p->term) low_rank_expand(p->term, kernels, run, x->tokens, sums);
    if (p->up) {
        run.next = p->after_up;
        strips_multiply(x, p->up, run, p->up_bias, scratch, sums + count);
        if (p->up_term) low_rank_expand(p->up_term, kernels, run, x->tokens, sums + count);
        kernels->gate(p->activation, sums, sums + count, count, sums);
    } else if (p->is_activated) {
        kernels->gate(p->activation, sums, NULL, count, sums);
    }
    write_panels(p, x->tokens, run, sums);
}

typedef struct product_job {
    const workspace *workspace;
    const float *x; /* [tokens][columns] */
    input_strips strips;
    const product *products;
    int64_t run_panels;
} product_job;

static void prepare_token(void *context, int64_t token, int thread) {
    (void)thread;
    const product_job *job = context;
    strips_write(&job->strips, (int)token, job->x + token * job->strips.columns,
                 job->workspace->kernels);
}

input_strips product_prepare(const workspace *w, const float *x, int tokens, int64_t columns,
                             form_set forms) {
    product_job job = {w, x, strips_lay_out(w->shared, tokens, columns, forms), NULL, 0};
    workspace_for_rows(w, tokens, columns, prepare_token, &job);
    return job.strips;
}

static int64_t run_count(const product_job *job, const product *p) {
    return divide_up(p->matrix->panels, job->run_panels);
}

static void run_task(void *context, int64_t task, int thread) {
    const product_job *job = context;
    const product *p = job->products;
    for (; task >= run_count(job, p); p++) task -= run_count(job, p);
    int64_t first = task * job->run_panels;
    panel_run run = {first, .count = (int)min64(job->run_panels, p->matrix->panels - first)};
    product_run_panels(p, &job->strips, run, workspace_scratch(job->workspace, thread));
}

void product_run(const workspace *w, const float *x, int tokens, const product *products,
                 int count) {
    int64_t columns = products->matrix->source->columns, panels = 0;
    form_set forms = 0;
    for (int i = 0; i < count; i++) {
        forms |= form_of(products[i].matrix) | form_of(products[i].up);
        panels += products[i].matrix->panels;
    }
    int64_t longest = tokens < RUN_TOKENS ? 1 : MAX_RUN_ROWS / w->kernels->panel_rows;
    int64_t run_panels = min64(longest, divide_up(panels, RUNS_TO_FILL_A_THREAD * w->threads));
    product_job job = {w, x, product_prepare(w, x, tokens, columns, forms), products, run_panels};
    int64_t runs = 0;
    for (int i = 0; i < count; i++) runs += run_count(&job, &products[i]);
    thread_pool_run(w->pool, runs, run_task, &job);
}
