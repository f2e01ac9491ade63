#include "backends/cpu/product.h"

#include <string.h>

#include "base/common.h"

enum { WRITE_AHEAD_TOKENS = 12 };

typedef struct product_job {
    const workspace *workspace;
    const float *x; /* [tokens][columns] */
    int tokens;
    int64_t columns;
    /* x in each form that some matrix takes, else NULL. They are [strip][token], so that a strip of
     * weights stays in the first-level cache while every token streams past it. */
    float_strip *floats;
    quantised_strip *by_chunk, *by_strip;
    const product *products;
} product_job;

size_t product_scratch_bytes(int tokens) { return 2 * sizeof(float) * MAX_PANEL_ROWS * tokens; }

size_t product_shared_bytes(int tokens, int64_t columns) {
    return (sizeof(float_strip) + 2 * sizeof(quantised_strip)) * tokens *
           divide_up(columns, STRIP_COLUMNS);
}

static void prepare_token(void *context, int64_t token, int thread) {
    (void)thread;
    const product_job *job = context;
    const cpu_kernels *kernels = job->workspace->kernels;
    for (int64_t first = 0, at = token; first < job->columns; first += STRIP_COLUMNS) {
        const float *x = job->x + token * job->columns + first;
        int columns = (int)min64(STRIP_COLUMNS, job->columns - first);
        if (job->floats) memcpy(job->floats[at].values, x, columns * sizeof *x);
        if (job->by_chunk) kernels->quantise_chunks(x, columns / CHUNK_COLUMNS, &job->by_chunk[at]);
        if (job->by_strip) kernels->quantise_strip(x, &job->by_strip[at]);
        at += job->tokens;
    }
}

static void multiply_panel(const product_job *job, const packed_matrix *m, int64_t panel,
                           float *sums /* [tokens][panel_rows] */) {
    const cpu_kernels *kernels = job->workspace->kernels;
    const uint8_t *strip = m->data + panel * m->panel_bytes;
    memset(sums, 0, sizeof *sums * job->tokens * m->panel_rows);
    for (int64_t first = 0, at = 0; first < job->columns; first += STRIP_COLUMNS) {
        int columns = (int)min64(STRIP_COLUMNS, job->columns - first);
        if (m->form == INPUT_FLOATS) {
            kernels->multiply_floats[m->element](&(float_product){
                .weights = strip,
                .column_stride = m->panel_rows * element_bytes(m->element),
                .columns = columns,
                .upcoming = strip + prefetch_distance(job->tokens),
                .x = job->floats[at].values,
                .tokens = job->tokens,
                .sums = sums,
                .sums_stride = (size_t)m->panel_rows,
            });
        } else {
            const quantised_strip *x = m->form == INPUT_CHUNKS ? job->by_chunk : job->by_strip;
            kernels->multiply_quantised[m->scaling][m->code_bits](strip, columns / CHUNK_COLUMNS,
                                                                  x + at, job->tokens, sums);
        }
        strip += m->strip_bytes;
        at += job->tokens;
    }
}

static void write_panel(const product_job *job, const product *p, int64_t first_row, float *sums) {
    const cpu_kernels *kernels = job->workspace->kernels;
    int64_t width = p->matrix->source->rows;
    int rows = (int)min64(kernels->panel_rows, width - first_row);
    for (int64_t t = 0, at = first_row; t < job->tokens; t++, at += width) {
        /* Tokens lie too far apart for the hardware to see the pattern. */
        for (int row = 0; t + WRITE_AHEAD_TOKENS < job->tokens && row < rows; row += 16) {
            int64_t ahead = at + WRITE_AHEAD_TOKENS * width + row;
            __builtin_prefetch(p->out + ahead, 1);
            if (p->residual) __builtin_prefetch(p->residual + ahead);
        }
        if (p->bias) kernels->blend(sums, 1, p->bias + first_row, 1, rows);
        if (p->residual) kernels->blend(sums, 1, p->residual + at, 1, rows);
        memcpy(p->out + at, sums, rows * sizeof *sums);
        sums += kernels->panel_rows;
    }
}

static void run_panel(void *context, int64_t panel, int thread) {
    const product_job *job = context;
    const cpu_kernels *kernels = job->workspace->kernels;
    const product *p = job->products;
    for (; panel >= p->matrix->panels; p++) panel -= p->matrix->panels;

    int64_t panel_rows = kernels->panel_rows, count = job->tokens * panel_rows;
    float *sums = workspace_scratch(job->workspace, thread);
    multiply_panel(job, p->matrix, panel, sums);
    if (p->up) {
        multiply_panel(job, p->up, panel, sums + count);
        kernels->gate(sums, sums + count, count, sums);
    }
    write_panel(job, p, panel * panel_rows, sums);
}

void product_run(const workspace *w, const float *x, int tokens, const product *products,
                 int count) {
    product_job job = {.workspace = w, .x = x, .tokens = tokens, .products = products};
    job.columns = products->matrix->source->columns;
    bool needed[INPUT_FORM_COUNT] = {false};
    int64_t panels = 0;
    for (int i = 0; i < count; i++) {
        needed[products[i].matrix->form] = true;
        if (products[i].up) needed[products[i].up->form] = true;
        panels += products[i].matrix->panels;
    }
    int64_t strips = tokens * divide_up(job.columns, STRIP_COLUMNS);
    quantised_strip *next = (quantised_strip *)w->shared;
    if (needed[INPUT_CHUNKS]) job.by_chunk = next, next += strips;
    if (needed[INPUT_STRIPS]) job.by_strip = next, next += strips;
    if (needed[INPUT_FLOATS]) job.floats = (float_strip *)next;
    workspace_for_rows(w, tokens, job.columns, prepare_token, &job);
    thread_pool_run(w->pool, panels, run_panel, &job);
}
