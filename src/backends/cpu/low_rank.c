#include "backends/cpu/low_rank.h"

enum {
    LONGEST_RUN = 24,
    TILES_AHEAD = 2,
    TASKS_TO_FILL_A_THREAD = 2,
};

int adapted_runs_add(adapted_run *runs, int count, int32_t row, const adapter *a) {
    if (!a) return count;
    adapted_run *last = &runs[count ? count - 1 : 0];
    if (count && last->adapter == a && last->first + last->count == row &&
        last->count < LONGEST_RUN)
        last->count++;
    else
        runs[count++] = (adapted_run){a, row, 1};
    return count;
}

static const low_rank *pair_of(const low_rank_term *term, const adapted_run *run) {
    return adapter_pair(run->adapter, term->value, term->matrix);
}

bool low_rank_applies(const low_rank_term *term) {
    for (int i = 0; i < term->run_count; i++)
        if (pair_of(term, &term->runs[i])) return true;
    return false;
}

typedef struct shrink_job {
    const cpu_kernels *kernels;
    const float *x;
    const low_rank_term *terms;
    int tokens, count;
    int pieces; /* of each rank, so that a single token keeps the threads busy */
} shrink_job;

/* The tasks are [run][term][piece]. */
static void shrink_piece(void *context, int64_t task, int thread) {
    (void)thread;
    const shrink_job *job = context;
    const low_rank_term *term = &job->terms[task / job->pieces % job->count];
    const adapted_run *run = &term->runs[task / job->pieces / job->count];
    const low_rank *l = pair_of(term, run);
    if (!l) return;
    int32_t each = (int32_t)round_up(divide_up(l->rank, job->pieces), LOW_RANK_STEP);
    int32_t first = (int32_t)(task % job->pieces) * each;
    for (int32_t k = first; k < min64(first + each, l->rank); k += LOW_RANK_STEP)
        job->kernels->shrink(&(shrinking){
            .a = run->adapter->halves + low_rank_a_at(l, k, 0),
            .a_stride = round_up(l->columns, LOW_RANK_COLUMNS),
            .x = job->x + (int64_t)run->first * l->columns,
            .columns = l->columns,
            .tokens = run->count,
            .scale = l->scale,
            .out = term->shrunk + (int64_t)(k / STRIP_COLUMNS) * job->tokens + run->first,
            .first_out = k % STRIP_COLUMNS});
}

void low_rank_shrink(const workspace *w, const float *x, int tokens, const low_rank_term *terms,
                     int count) {
    if (count == 0) return;
    int64_t pairs = (int64_t)terms->run_count * count;
    int pieces = (int)divide_up((int64_t)TASKS_TO_FILL_A_THREAD * w->threads, pairs);
    shrink_job job = {w->kernels, x, terms, tokens, count, pieces};
    thread_pool_run(w->pool, pairs * pieces, shrink_piece, &job);
}

static void expand_run(const low_rank_term *term, const adapted_run *run,
                       const cpu_kernels *kernels, int64_t row, int tokens, float *sums) {
    const low_rank *l = pair_of(term, run);
    for (int32_t k = 0; l && k < l->rank; k += STRIP_COLUMNS) {
        const uint16_t *halves = run->adapter->halves;
        /* Panels that share a tile each ask for their share of a later one. */
        int64_t ahead = l->b + (row + (int64_t)TILES_AHEAD * LOW_RANK_TILE) * l->rank;
        kernels->multiply_floats[ELEMENT_F16](&(float_product){
            .weights = (const uint8_t *)(halves + low_rank_b_at(l, row, k)),
            .column_stride = LOW_RANK_TILE * sizeof *halves,
            .columns = (int)min64(STRIP_COLUMNS, l->rank - k),
            .ahead.from = address_ahead(halves, ahead * sizeof *halves),
            .x = term->shrunk[(int64_t)(k / STRIP_COLUMNS) * tokens + run->first].values,
            .tokens = run->count,
            .sums = sums + (int64_t)run->first * kernels->panel_rows,
            .sums_stride = (size_t)kernels->panel_rows});
    }
}

void low_rank_expand(const low_rank_term *term, const cpu_kernels *kernels, panel_run panels,
                     int tokens, float *sums) {
    int64_t rows = kernels->panel_rows;
    for (int64_t panel = 0; panel < panels.count; panel++)
        for (int i = 0; i < term->run_count; i++)
            expand_run(term, &term->runs[i], kernels, (panels.first + panel) * rows, tokens,
                       sums + panel * tokens * rows);
}
