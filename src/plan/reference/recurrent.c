/* The ops that carry a state from token to token. */
#include <math.h>
#include <string.h>

#include "plan/reference/runner.h"

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }
static float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

/* history[convolution_history][width], oldest first */
static void convolve_row(const runner *r, const op *o, int64_t row, float *history, float *out) {
    int64_t width = o->width, kept = op_state_floats(o);
    const float *x = rows_of(r, o->inputs[0]) + row * width, *filters = o->convolution.filters;
    for (int64_t column = 0; column < width; column++) {
        float sum = o->convolution.bias ? o->convolution.bias[column] : 0;
        int64_t last = o->convolution.taps - 1, stride = (o->convolution.gap + 1) * width;
        for (int64_t tap = 0; tap < last; tap++)
            sum += filters[tap * width + column] * history[tap * stride + column];
        sum += filters[last * width + column] * x[column];
        out[column] = o->convolution.is_linear ? sum : sum * sigmoid(sum);
    }
    memmove(history, history + width, (size_t)(kept - width) * sizeof *history);
    memcpy(history + kept - width, x, (size_t)width * sizeof *history);
}

static float inverse_length(const float *x, int32_t size) {
    return 1 / sqrtf(reference_dot(x, x, size) + 1e-6F);
}

/* state[value_heads][value_size][key_size]: each column of S lies in one piece. */
static void delta_rule_row(const runner *r, const op *o, int64_t row, float *state, float *out) {
    const delta_rule_op *rule = &o->delta_rule;
    int32_t size = rule->key_size, key_width = rule->key_heads * size;
    const float *qkv = rows_of(r, o->inputs[0]) + row * (2 * key_width + o->width);
    const float *v = qkv + 2 * key_width;
    const float *a = rows_of(r, o->inputs[1]) + row * rule->value_heads;
    const float *b = rows_of(r, o->inputs[2]) + row * rule->value_heads;
    for (int32_t head = 0; head < rule->value_heads; head++) {
        int32_t key_head = rule->tiled_heads ? head % rule->key_heads
                                             : head / (rule->value_heads / rule->key_heads);
        const float *q = qkv + key_head * size, *k = q + key_width;
        float q_scale = inverse_length(q, size) / sqrtf((float)size);
        float k_scale = inverse_length(k, size);
        float decay = expf(rule->decay_rates[head] * softplus(a[head] + rule->step_biases[head]));
        float strength = sigmoid(b[head]);
        for (int32_t column = 0; column < rule->value_size; column++, state += size) {
            float recalled = reference_dot(k, state, size) * k_scale * decay;
            float change = strength * (*v++ - recalled) * k_scale;
            for (int32_t i = 0; i < size; i++) state[i] = state[i] * decay + k[i] * change;
            *out++ = reference_dot(q, state, size) * q_scale;
        }
    }
}

/* state[heads][head_size][state_size] */
static void scan_row(const runner *r, const op *o, int64_t row, float *state, float *out) {
    const scan_op *scan = &o->scan;
    int32_t size = scan->state_size;
    const float *x = rows_of(r, o->inputs[0]) + row * scan_input_width(scan);
    const float *dt = rows_of(r, o->inputs[1]) + row * scan->heads;
    const float *z = rows_of(r, o->inputs[2]) + row * o->width;
    for (int32_t column = 0; column < o->width; column++, state += size) {
        int32_t head = column / scan->head_size, group = head / (scan->heads / scan->groups);
        const float *b = x + o->width + group * size, *c = b + scan->groups * size;
        float interval = softplus(dt[head] + scan->step_biases[head]);
        float decay = expf(scan->decay_rates[head] * interval);
        for (int32_t i = 0; i < size; i++)
            state[i] = state[i] * decay + b[i] * interval * x[column];
        float y = reference_dot(c, state, size) + scan->skips[head] * x[column];
        out[column] = y * z[column] * sigmoid(z[column]);
    }
    for (int32_t at = 0; at < o->width; at += scan->norm_group) {
        float squares = reference_dot(out + at, out + at, scan->norm_group);
        float scale = 1 / sqrtf(squares / (float)scan->norm_group + scan->epsilon);
        for (int32_t i = at; i < at + scan->norm_group; i++) out[i] *= scale * scan->gains[i];
    }
}

/* Returns the row after its last. */
static int64_t run_piece(const runner *r, const step *s, value_id value,
                         const step_sequence *sequence, int64_t row) {
    const op *o = &r->plan->ops[value];
    size_t bytes = (size_t)op_state_floats(o) * sizeof(float);
    int64_t offset = r->state_offsets[value];
    float *state = block_at(r, CACHE_STATE, sequence->state_to) + offset;
    if (sequence->position == 0)
        memset(state, 0, bytes);
    else
        memmove(state, block_at(r, CACHE_STATE, sequence->state_from) + offset, bytes);
    for (int32_t i = 0; i < sequence->token_count; i++, row++) {
        float *out = rows_of(r, value) + row * o->width;
        if (o->kind == OP_NGRAMS)
            reference_embed_ngrams(r, s, o, row, state, sequence->position + i == 0, out);
        else
            (o->kind == OP_CONVOLUTION ? convolve_row
             : o->kind == OP_SCAN      ? scan_row
                                       : delta_rule_row)(r, o, row, state, out);
    }
    return row;
}

void reference_recur(const runner *r, const step *s, value_id value) {
    int64_t row = 0;
    for (int32_t n = 0; n < s->sequence_count; n++)
        for (int32_t i = 0; i <= s->sequences[n].kept_count; i++) {
            step_sequence piece = step_sequence_piece(&s->sequences[n], i);
            row = run_piece(r, s, value, &piece, row);
        }
}
