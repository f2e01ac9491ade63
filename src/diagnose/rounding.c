#include "diagnose/rounding.h"

#include <math.h>
#include <stdlib.h>

#include "base/half.h"
#include "plan/random_plan.h"

static bool attends(const op *o) {
    return o->kind == OP_ATTENTION || o->kind == OP_LATENT_ATTENTION;
}

bool rounding_is_int8(const op *o, kv_type cache) {
    op_weights weights = op_weights_of(o, 0);
    for (int32_t i = 0; i < weights.matrix_count; i++)
        if (block_info_of(weights.matrices[i]->type)->code_bits) return true;
    return attends(o) && cache == KV_Q8;
}

int32_t rounding_sources(const plan *p, const op *o, value_id sources[ROUNDING_MAX_SOURCES]) {
    const op *writer = o->kind == OP_ATTENTION ? &p->ops[plan_cache_writer(p, &o->attention)] : o;
    for (int32_t i = 0; i < writer->input_count; i++) sources[i] = (i ? writer : o)->inputs[i];
    return writer->input_count;
}

static void round_head(float *head, int32_t size, kv_type cache) {
    float largest = 0;
    for (int32_t i = 0; i < size; i++) largest = fmaxf(largest, fabsf(head[i]));
    if (largest == 0) return;
    for (int32_t i = 0; i < size; i++)
        head[i] = cache == KV_Q8 ? rintf(head[i] * (127 / largest)) * (largest / 127)
                                 : float_from_f16(f16_from_float(head[i]));
}

void rounding_as_cached(const plan *p, value_id value, kv_type cache, float *row) {
    for (const op *o = p->ops + value; o < p->ops + p->op_count; o++) {
        if (o->kind == OP_LATENT_ATTENTION && (o->inputs[2] == value || o->inputs[3] == value))
            round_head(row, p->ops[value].width, cache);
        if (o->kind != OP_ATTENTION || o->attention.borrows_cache) continue;
        if (o->attention.indexer && o->inputs[4] == value)
            round_head(row, o->attention.indexer->head_size, KV_F16);
        if (o->inputs[1] != value && o->inputs[2] != value) continue;
        for (int32_t head = 0; head < o->attention.kv_heads; head++)
            round_head(row + head * o->attention.head_size, o->attention.head_size, cache);
        return;
    }
}

static double length_of(const float *row, int32_t width) {
    double squares = 0;
    for (int32_t i = 0; i < width; i++) squares += (double)row[i] * row[i];
    return sqrt(squares);
}

void rounding_imitate(const op *o, kv_type cache, float *row, uint64_t *random_state) {
    int32_t matrices = op_weights_of(o, 0).matrix_count;
    if (matrices == 0 && !attends(o)) return;
    double share = (rounding_is_int8(o, cache) ? 0.01 : 0.0005) * (matrices > 1 ? 2 : 1);
    float size = (float)(share * length_of(row, o->width) / sqrt(o->width));
    for (int32_t i = 0; i < o->width; i++)
        row[i] += random_plan_bits(random_state) >> 31 ? size : -size;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double rounding_usual_length(const float *rows, int32_t count, int32_t width, double *scratch) {
    for (int64_t i = 0; i < count; i++) scratch[i] = length_of(rows + i * width, width);
    qsort(scratch, (size_t)count, sizeof *scratch, compare_doubles);
    return scratch[count / 2];
}

double rounding_error(const float *row, const float *truth, int32_t width, double usual_length) {
    double squares = 0;
    for (int32_t i = 0; i < width; i++)
        squares += ((double)row[i] - truth[i]) * ((double)row[i] - truth[i]);
    double error = squares == 0 ? 0 : sqrt(squares) / fmax(length_of(truth, width), usual_length);
    return isnan(error) ? INFINITY : error;
}

void rounding_centre(float *row, int32_t width) {
    double sum = 0;
    for (int32_t i = 0; i < width; i++) sum += row[i];
    for (int32_t i = 0; i < width; i++) row[i] -= (float)(sum / width);
}
