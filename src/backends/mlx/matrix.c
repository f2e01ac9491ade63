#include "backends/mlx/matrix.h"

#include <stdlib.h>
#include <string.h>

#include "backends/mlx/repack.h"
#include "base/common.h"
#include "base/error.h"

/* ---- Loading ---- */

enum { TASK_ROWS = 32 };

typedef struct loading {
    row_format format;
    int64_t columns;
    repacked_row start; /* of the matrix */
    size_t row_bytes[MX_PARTS];
    const weight *source;
    int64_t source_row;     /* where in the matrix the source begins */
    uint8_t *scratch;       /* [threads][TASK_ROWS][weight_row_bytes] */
    row_findings *findings; /* [threads] */
} loading;

bool matrix_can_join(const weight *a, const weight *b) {
    return a->type == b->type && a->columns == b->columns;
}

static void repack_task(void *context, int64_t task, int thread) {
    const loading *l = context;
    const weight *w = l->source;
    int64_t first = task * TASK_ROWS, count = min64(TASK_ROWS, w->rows - first);
    row_run run =
        weight_rows(w, first, count, l->scratch + thread * (TASK_ROWS * weight_row_bytes(w)));
    row_findings found = l->findings[thread];
    for (int64_t row = first; row < first + count; row++, run.data += run.stride) {
        repacked_row out = l->start;
        for (int part = 0; part < MX_PARTS && out.parts[part]; part++)
            out.parts[part] += (l->source_row + row) * l->row_bytes[part];
        if (out.factor) out.factor += l->source_row + row;
        repack_row(w->type, run.data, w->columns, l->format, out, &found);
    }
    l->findings[thread] = found;
}

/* Has a float for each row, and broadcasts against a product. */
static float *new_row_vector(mx_array **slot, int32_t stack, int32_t rows) {
    mx_hold(slot, mx_empty(MX_F32, stack ? SHAPE(stack, 1, rows) : SHAPE(rows)));
    return mx_data(*slot);
}

static lathe_status allocate(matrix *m, loading *l, int32_t stack, lathe_error *error) {
    mx_enter();
    matrix_free(m);
    *m = (matrix){.stored.layout = l->format.layout, .type = l->format.type, .rows = m->rows};
    l->start = (repacked_row){0};
    for (int part = 0; part < MX_PARTS; part++) {
        int32_t columns = (int32_t)repack_part_columns(l->format, part, l->columns);
        if (columns == 0) break;
        mx_type type = repack_part_type(l->format, part);
        mx_shape shape = stack ? SHAPE(stack, m->rows, columns) : SHAPE(m->rows, columns);
        mx_hold(&m->stored.parts[part], mx_empty(type, shape));
        l->start.parts[part] = mx_data(m->stored.parts[part]);
        l->row_bytes[part] = columns * mx_type_bytes(type);
        m->bytes += max64(stack, 1) * m->rows * l->row_bytes[part];
    }
    if (l->format.has_factors) l->start.factor = new_row_vector(&m->row_factors, stack, m->rows);
    bool is_full = mx_spare_bytes() == 0;
    TRY(mx_leave(error));
    if (!is_full) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_MEMORY,
                "the weights exceed the memory that MLX may use: choose a smaller model");
}

/* False if one of them has changed the format, so that all must be done again. */
static bool repack_sources(loading *l, const matrix_source *sources, int32_t count,
                           thread_pool *threads, int thread_count) {
    l->source_row = 0;
    for (int32_t i = 0; i < count; i++) {
        memset(l->findings, 0, thread_count * sizeof *l->findings);
        l->source = sources[i].weight;
        thread_pool_run(threads, divide_up(l->source->rows, TASK_ROWS), repack_task, l);
        row_findings all = {0};
        for (const row_findings *found = l->findings; found < l->findings + thread_count; found++) {
            if (found->largest > all.largest) all.largest = found->largest;
            all.has_mixed_scale |= found->has_mixed_scale;
        }
        if (repack_reconsider(&l->format, l->source->type, l->columns, all)) return false;
        l->source_row += l->source->rows;
    }
    return true;
}

static lathe_status load_bias(matrix *m, const matrix_source *sources, int32_t count, int32_t stack,
                              lathe_error *error) {
    bool has_bias = false;
    for (int32_t i = 0; i < count; i++) has_bias |= sources[i].bias != NULL;
    if (!has_bias) return LATHE_OK;
    mx_enter();
    float *bias = new_row_vector(&m->bias, stack, m->rows);
    for (const matrix_source *source = sources; bias && source < sources + count; source++)
        for (int64_t row = 0; row < source->weight->rows; row++)
            *bias++ = source->bias ? source->bias[row] : 0;
    return mx_leave(error);
}

lathe_status matrix_load(matrix *m, const matrix_source *sources, int32_t count, int32_t stack,
                         thread_pool *threads, int thread_count, lathe_error *error) {
    const weight *first = sources[0].weight;
    int64_t rows = 0;
    for (int32_t i = 0; i < count; i++) rows += sources[i].weight->rows;
    *m = (matrix){.rows = (int32_t)(rows / max64(stack, 1))};
    loading l = {.format = repack_format(first->type, first->columns),
                 .columns = first->columns,
                 .scratch = malloc(thread_count * (TASK_ROWS * weight_row_bytes(first))),
                 .findings = malloc(thread_count * sizeof *l.findings)};
    lathe_status status = l.scratch && l.findings ? LATHE_OK : FAIL_MEMORY(error);
    while (status == LATHE_OK && (status = allocate(m, &l, stack, error)) == LATHE_OK)
        if (repack_sources(&l, sources, count, threads, thread_count)) break;
    free(l.scratch);
    free(l.findings);
    return status == LATHE_OK ? load_bias(m, sources, count, stack, error) : status;
}

void matrix_free(matrix *m) {
    for (int part = 0; part < MX_PARTS; part++) mx_hold(&m->stored.parts[part], NULL);
    mx_hold(&m->row_factors, NULL);
    mx_hold(&m->bias, NULL);
}

/* ---- Using ---- */

mx_array *matrix_look_up(const matrix *m, const mx_array *rows) {
    mx_matrix taken = {.layout = m->stored.layout};
    for (int part = 0; part < MX_PARTS && m->stored.parts[part]; part++)
        taken.parts[part] = mx_take_rows(m->stored.parts[part], rows);
    mx_array *values = mx_dequantise(&taken, MX_F32);
    if (!m->row_factors) return values;
    return mx_binary(MX_MULTIPLY, values,
                     mx_reshape(mx_take_rows(m->row_factors, rows), SHAPE(-1, 1)));
}

/* A row's largest value becomes 64. That leaves 2^10 above it for the sum, and 2^20 below it at
 * full precision. */
static mx_array *unit_of(mx_array *largest) {
    mx_array *unit = mx_binary(MX_MULTIPLY, largest, mx_scalar(MX_F32, 1 / 64.0F));
    return mx_binary(MX_MAX, unit, mx_scalar(MX_F32, 1e-30F));
}

static mx_array *scale_down(mx_array *const *in) {
    return mx_cast(mx_binary(MX_DIVIDE, in[0], unit_of(in[1])), MX_F16);
}

static mx_array *scale_back(mx_array *const *in) {
    return mx_binary(MX_MULTIPLY, in[0], unit_of(in[1]));
}

static mx_array *wide_sum(mx_array *const *in) {
    return mx_binary(MX_ADD, mx_cast(in[0], MX_F32), in[1]);
}

static mx_array *wide_product(mx_array *const *in) { return mx_binary(MX_MULTIPLY, in[0], in[1]); }

mx_array *matrix_add(mx_array *a, mx_array *b) { return FUSED(wide_sum, a, b); }

static mx_array *row_vector_for(mx_array *vector, product p) {
    return p.chosen ? mx_take_rows(vector, p.chosen) : vector;
}

mx_array *matrix_multiply(const matrix *m, product p) {
    bool is_scaled = m->type == MX_F16 && !p.is_modest;
    mx_array *largest = is_scaled ? mx_unary(MX_ROW_MAX, mx_unary(MX_ABS, p.x)) : NULL;
    mx_array *x = is_scaled ? FUSED(scale_down, p.x, largest) : mx_cast(p.x, m->type);
    mx_array *y = p.chosen ? mx_gathered_product(x, &m->stored, p.chosen, p.is_sorted)
                           : mx_product(x, &m->stored);
    if (is_scaled) y = FUSED(scale_back, y, largest);
    if (m->row_factors) y = FUSED(wide_product, y, row_vector_for(m->row_factors, p));
    return m->bias ? matrix_add(y, row_vector_for(m->bias, p)) : y;
}
