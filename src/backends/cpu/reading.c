#include "backends/cpu/reading.h"

#include <stdlib.h>
#include <string.h>

#include "backends/cpu/product.h"

enum {
    PIECE_BYTES = 768 << 10, /* for each thread, in a timing */
    ROUNDS = 5,
    FEW_TOKENS = 4,
    /* Fewer weights than this lie in a cache, where every way is as good. */
    LEAST_BYTES = 64 << 20,
};

/* Processors differ by a third: Zen 4 likes the shortest, Zen 5 a long one, and Intel's streams. */
static const int32_t CANDIDATES[] = {USUAL_DISTANCE, 1024, 4096, 16384, IN_STREAMS};

/* A timing is noisy, so another way must beat the usual one by this much. */
static const double MARGIN = 1.03;

typedef struct piece {
    const packed_matrix *matrix;
    int64_t first, count; /* of its panels */
} piece;

/* Goes round the matrices of one type, so that no timing finds its weights in a cache. */
typedef struct trial {
    const runner *runner;
    const packed_matrix *like;
    value_id op;
    int matrix;
    int64_t panel;
    piece *pieces; /* [threads] */
    input_strips x;
    int32_t distance;
} trial;

static bool is_alike(const packed_matrix *a, const packed_matrix *b) {
    return a->data && a->type == b->type && a->form == b->form &&
           a->source->columns == b->source->columns;
}

static size_t bytes_like(const runner *r, const packed_matrix *like) {
    size_t bytes = 0;
    for (const prepared_op *o = r->ops; o < r->ops + r->plan->op_count; o++)
        for (const packed_matrix *m = o->matrices; m && m < o->matrices + o->matrix_count; m++)
            if (is_alike(m, like)) bytes += m->panels * m->panel_bytes;
    return bytes;
}

/* The first matrix of the op that has most weights, apart from the output's, which is one of a
 * kind. NULL if too few are like it. */
static const packed_matrix *typical_matrix(const runner *r) {
    const packed_matrix *typical = NULL;
    size_t most = 0;
    for (const prepared_op *o = r->ops; o < r->ops + r->plan->logits; o++) {
        if (!o->matrix_count || !o->matrices->data) continue;
        size_t bytes = o->matrix_count * o->matrices->panels * o->matrices->panel_bytes;
        if (bytes > most) typical = o->matrices, most = bytes;
    }
    return typical && bytes_like(r, typical) >= LEAST_BYTES ? typical : NULL;
}

static piece next_piece(trial *t) {
    for (;; t->matrix++, t->panel = 0) {
        while (t->matrix >= t->runner->ops[t->op].matrix_count)
            t->op = (t->op + 1) % t->runner->plan->op_count, t->matrix = 0;
        const packed_matrix *m = &t->runner->ops[t->op].matrices[t->matrix];
        if (!is_alike(m, t->like) || t->panel == m->panels) continue;
        int64_t count =
            min64(divide_up(PIECE_BYTES, (int64_t)m->panel_bytes), m->panels - t->panel);
        t->panel += count;
        return (piece){m, t->panel - count, count};
    }
}

static void multiply_piece(void *context, int64_t task, int thread) {
    const trial *t = context;
    piece p = t->pieces[task];
    packed_matrix m = *p.matrix;
    m.reading = (reading){t->distance, t->distance};
    float sums[FEW_TOKENS * MAX_PANEL_ROWS];
    for (int64_t panel = p.first; panel < p.first + p.count; panel++)
        strips_multiply(&t->x, &m, (panel_run){panel, .count = 1}, NULL,
                        workspace_scratch(&t->runner->workspace, thread), sums);
}

static double bytes_per_second(trial *t, int32_t distance) {
    const workspace *w = &t->runner->workspace;
    double bytes = 0;
    for (int i = 0; i < w->threads; i++) {
        t->pieces[i] = next_piece(t);
        bytes += (double)(t->pieces[i].count * t->pieces[i].matrix->panel_bytes);
    }
    t->distance = distance;
    double start = seconds_now();
    thread_pool_run(w->pool, w->threads, multiply_piece, t);
    return bytes / (seconds_now() - start);
}

static int compare_rates(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static int32_t fastest_distance(trial *t, int tokens) {
    int64_t columns = t->like->source->columns;
    uint8_t *zeros = t->runner->workspace.shared;
    memset(zeros, 0, strips_bytes(tokens, columns, form_of(t->like)));
    t->x = strips_lay_out(zeros, tokens, columns, form_of(t->like));
    double rates[COUNT_OF(CANDIDATES)][ROUNDS], best_rate = 0;
    for (int round = 0; round < ROUNDS; round++)
        for (size_t i = 0; i < COUNT_OF(CANDIDATES); i++)
            rates[i][round] = bytes_per_second(t, CANDIDATES[i]);
    int32_t best = USUAL_DISTANCE;
    for (size_t i = 0; i < COUNT_OF(CANDIDATES); i++) {
        qsort(rates[i], ROUNDS, sizeof(double), compare_rates);
        double rate = rates[i][ROUNDS / 2] * (i ? 1 : MARGIN);
        if (rate > best_rate) best = CANDIDATES[i], best_rate = rate;
    }
    return best;
}

void reading_choose(runner *r) {
    trial t = {.runner = r, .like = typical_matrix(r)};
    if (!t.like) return;
    const workspace *w = &r->workspace;
    if (w->shared_bytes < strips_bytes(FEW_TOKENS, t.like->source->columns, form_of(t.like)) ||
        !(t.pieces = malloc(w->threads * sizeof *t.pieces)))
        return;
    reading chosen = {fastest_distance(&t, 1), 0};
    chosen.few_tokens = fastest_distance(&t, FEW_TOKENS);
    free(t.pieces);
    for (prepared_op *o = r->ops; o < r->ops + r->plan->op_count; o++)
        for (int i = 0; i < o->matrix_count; i++) o->matrices[i].reading = chosen;
}
