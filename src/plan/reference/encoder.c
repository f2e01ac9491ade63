/* The ops of encoders. */
#include <math.h>
#include <string.h>

#include "plan/encoder_ops.h"
#include "plan/reference/runner.h"

static void normalise(const op *o, const float *x, float *out) {
    const layer_norm_op *norm = &o->layer_norm;
    double mean = 0, variance = 0;
    for (int32_t i = 0; i < o->width; i++) mean += (double)x[i] / o->width;
    for (int32_t i = 0; i < o->width; i++) variance += (x[i] - mean) * (x[i] - mean) / o->width;
    for (int32_t i = 0; i < o->width; i++)
        out[i] = (float)((x[i] - mean) / sqrt(variance + norm->epsilon)) * norm->gains[i] +
                 (norm->biases ? norm->biases[i] : 0);
}

/* `first_row` is that of the sequence, which has `length` of them. */
static void attend(const runner *r, const op *o, int64_t first_row, int32_t length,
                   int32_t position, int32_t head, float *out) {
    const span_attention_op *a = &o->span_attention;
    int64_t size = a->head_size, kv_columns = a->kv_heads * size;
    int64_t kv_start = first_row * kv_columns + head / (a->heads / a->kv_heads) * size;
    const float *query = rows_of(r, o->inputs[0]) + (first_row + position) * o->width + head * size;
    const float *keys = rows_of(r, o->inputs[1]) + kv_start;
    const float *values = rows_of(r, o->inputs[2]) + kv_start;
    int32_t first = span_first_seen(a, position), end = span_end_seen(a, position, length);
    float *scores = r->scratch, largest = -INFINITY;
    for (int32_t p = first; p < end; p++) {
        scores[p] = reference_dot(query, keys + p * kv_columns, size) * a->scale;
        if (a->biases) scores[p] += span_biases(a, head, position)[p];
        if (scores[p] > largest) largest = scores[p];
    }
    double total = 0;
    memset(out, 0, (size_t)size * sizeof *out);
    for (int32_t p = first; p < end; p++) {
        float share = expf(scores[p] - largest);
        total += share;
        for (int64_t i = 0; i < size; i++) out[i] += share * values[p * kv_columns + i];
    }
    for (int64_t i = 0; i < size; i++) out[i] /= (float)total;
}

void reference_attend_spans(const runner *r, const step *s, value_id value) {
    const op *o = &r->plan->ops[value];
    float *out = rows_of(r, value);
    for (int32_t n = 0, row = 0; n < s->sequence_count; row += s->sequences[n++].token_count)
        for (int32_t position = 0; position < s->sequences[n].token_count; position++)
            for (int32_t head = 0; head < o->span_attention.heads; head++) {
                attend(r, o, row, s->sequences[n].token_count, position, head, out);
                out += o->span_attention.head_size;
            }
}

void reference_normalise_layer(const runner *r, value_id value, int64_t count) {
    const op *o = &r->plan->ops[value];
    for (int64_t at = 0; at < count * o->width; at += o->width)
        normalise(o, rows_of(r, o->inputs[0]) + at, rows_of(r, value) + at);
}

void reference_work_on_texts(const runner *r, const step *s, value_id value) {
    const op *o = &r->plan->ops[value];
    for (int64_t n = 0, at = 0; n < s->sequence_count;
         at += s->sequences[n++].token_count * o->width)
        encoder_work_on_text(o, &s->sequences[n], rows_of(r, o->inputs[0]) + at,
                             rows_of(r, value) + at);
}
