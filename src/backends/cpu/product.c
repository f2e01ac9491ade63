#include "backends/cpu/product.h"

#include <string.h>

#include "base/common.h"

enum { WRITE_AHEAD_TOKENS = 12 };

product product_of_gate(const gated_ffn_op *ffn, const packed_matrix *matrices, float *out) {
    return (product){.matrix = &matrices[0],
                     .bias = ffn->gate_bias,
                     .up = &matrices[1],
                     .up_bias = ffn->up_bias,
                     .activation = ffn->activation,
                     .out = out};
}

size_t product_scratch_bytes(int tokens) { return 2 * sizeof(float) * MAX_PANEL_ROWS * tokens; }

static void write_panel(const product *p, int tokens, int64_t panel, float *sums) {
    const cpu_kernels *kernels = p->matrix->kernels;
    int64_t width = p->matrix->source->rows;
    int rows = matrix_rows_in_panel(p->matrix, panel);
    for (int64_t t = 0, at = panel * kernels->panel_rows; t < tokens; t++, at += width) {
        /* Tokens lie too far apart for the hardware to see the pattern. */
        for (int row = 0; t + WRITE_AHEAD_TOKENS < tokens && row < rows; row += 16) {
            int64_t ahead = at + WRITE_AHEAD_TOKENS * width + row;
            __builtin_prefetch(p->out + ahead, 1);
            if (p->residual) __builtin_prefetch(p->residual + ahead);
        }
        if (p->residual) kernels->blend(sums, 1, p->residual + at, 1, rows);
        memcpy(p->out + at, sums, rows * sizeof *sums);
        sums += kernels->panel_rows;
    }
}

void product_run_panel(const product *p, const input_strips *x, int64_t panel, uint8_t *scratch) {
    const cpu_kernels *kernels = p->matrix->kernels;
    int64_t count = (int64_t)x->tokens * kernels->panel_rows;
    float *sums = (float *)scratch;
    scratch += product_scratch_bytes(x->tokens);
    strips_multiply(x, p->matrix, panel, p->bias, scratch, sums);
    if (p->up) {
        strips_multiply(x, p->up, panel, p->up_bias, scratch, sums + count);
        kernels->gate(p->activation, sums, sums + count, count, sums);
    }
    write_panel(p, x->tokens, panel, sums);
}

typedef struct product_job {
    const workspace *workspace;
    const float *x; /* [tokens][columns] */
    input_strips strips;
    const product *products;
} product_job;

static void prepare_token(void *context, int64_t token, int thread) {
    (void)thread;
    const product_job *job = context;
    strips_write(&job->strips, (int)token, job->x + token * job->strips.columns,
                 job->workspace->kernels);
}

input_strips product_prepare(const workspace *w, const float *x, int tokens, int64_t columns,
                             form_set forms) {
    product_job job = {w, x, strips_lay_out(w->shared, tokens, columns, forms), NULL};
    workspace_for_rows(w, tokens, columns, prepare_token, &job);
    return job.strips;
}

static void run_panel(void *context, int64_t panel, int thread) {
    const product_job *job = context;
    const product *p = job->products;
    for (; panel >= p->matrix->panels; p++) panel -= p->matrix->panels;
    product_run_panel(p, &job->strips, panel, workspace_scratch(job->workspace, thread));
}

void product_run(const workspace *w, const float *x, int tokens, const product *products,
                 int count) {
    int64_t columns = products->matrix->source->columns, panels = 0;
    form_set forms = 0;
    for (int i = 0; i < count; i++) {
        forms |= form_of(products[i].matrix) | form_of(products[i].up);
        panels += products[i].matrix->panels;
    }
    product_job job = {w, x, product_prepare(w, x, tokens, columns, forms), products};
    thread_pool_run(w->pool, panels, run_panel, &job);
}
