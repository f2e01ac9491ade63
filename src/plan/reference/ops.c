/* The ops that remember nothing from one step to the next. */
#include <math.h>
#include <string.h>

#include "base/half.h"
#include "plan/reference/runner.h"

/* Separate sums, so that the loop vectorises without reordering any of them. */
float reference_dot(const float *a, const float *b, int64_t length) {
    enum { LANES = 16 };
    float sums[LANES] = {0};
    int64_t at = 0;
    for (; at + LANES <= length; at += LANES) {
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) sums[i] += a[at + i] * b[at + i];
    }
    float total = 0;
    for (int i = 0; i < LANES; i++) total += sums[i];
    for (; at < length; at++) total += a[at] * b[at];
    return total;
}

static void decode_row(const runner *r, const weight *matrix, int64_t row, float *out) {
    block_decode(matrix->type, weight_row(matrix, row, r->gathered), out, matrix->columns);
}

static void embed(const runner *r, const weight *table, const step *s, float *out) {
    for (int64_t i = 0; i < s->token_count; i++) {
        lathe_token token = s->tokens[i];
        if (token < 0) token = r->results[-1 - token].token;
        decode_row(r, table, token, out + i * table->columns);
    }
}

static void normalise(const norm_op *norm, const float *x, int64_t values, float *out) {
    for (int64_t at = 0; at < values; at += norm->group) {
        float mean_square = reference_dot(x + at, x + at, norm->group) / (float)norm->group;
        float scale = 1 / sqrtf(mean_square + norm->epsilon);
        for (int32_t i = 0; i < norm->group; i++) out[at + i] = x[at + i] * scale * norm->gains[i];
    }
}

/* x[count][columns] to out[count][rows] */
static void multiply(const runner *r, const weight *matrix, const float *bias, const float *x,
                     int64_t count, float *out) {
    for (int64_t row = 0; row < matrix->rows; row++) {
        decode_row(r, matrix, row, r->scratch);
        for (int64_t i = 0; i < count; i++)
            out[i * matrix->rows + row] =
                reference_dot(r->scratch, x + i * matrix->columns, matrix->columns) +
                (bias ? bias[row] : 0);
    }
}

/* An op in a step, whose sequences may have adapters for it. */
typedef struct adapted_op {
    const step *step;
    value_id value;
} adapted_op;

static void add_low_rank(const low_rank *l, const uint16_t *halves, const float *x, float *out) {
    for (int32_t k = 0; k < l->rank; k++) {
        float sum = 0;
        for (int32_t column = 0; column < l->columns; column++)
            sum += float_from_f16(halves[low_rank_a_at(l, k, column)]) * x[column];
        for (int32_t row = 0; row < l->rows; row++)
            out[row] += float_from_f16(halves[low_rank_b_at(l, row, k)]) * (sum * l->scale);
    }
}

/* Adds each row's adapter to its product by that matrix of the op. `o` is NULL for an expert. */
static void adapt(const runner *r, const adapted_op *o, int32_t matrix, const float *x,
                  int64_t count, float *out) {
    for (int64_t i = 0; o && i < count; i++) {
        const adapter *a =
            step_adapter_at(o->step, plan_is_selected(r->plan, o->value), (int32_t)i);
        const low_rank *l = adapter_pair(a, o->value, matrix);
        if (l) add_low_rank(l, a->halves, x + i * l->columns, out + i * l->rows);
    }
}

static void multiply_heads(const runner *r, const head_linear_op *linear, const float *x,
                           int64_t count, float *out) {
    int64_t rows = linear->matrices->rows, columns = linear->matrices->columns;
    for (int64_t row = 0; row < linear->heads * rows; row++) {
        decode_row(r, &linear->matrices[row / rows], row % rows, r->scratch);
        for (int64_t i = 0; i < count; i++)
            out[i * linear->heads * rows + row] =
                reference_dot(r->scratch, x + (i * linear->heads + row / rows) * columns, columns);
    }
}

static void rotate_row(const rotary_op *rotary, int32_t position, bool is_long, const float *x,
                       int32_t width, float *out) {
    int32_t pairs = (rotary->head_size - rotary->kept_columns) / 2;
    memcpy(out, x, (size_t)width * sizeof *out);
    for (int32_t pair = 0; pair < pairs; pair++) {
        float angle = (float)position * rotary_frequencies(rotary, is_long)[pair];
        float cosine = cosf(angle) * rotary->magnitude;
        float sine = sinf(angle) * rotary->magnitude;
        for (int32_t head = 0; head < width; head += rotary->head_size) {
            int32_t first = head + (rotary->adjacent_pairs ? 2 * pair : pair);
            int32_t second = first + (rotary->adjacent_pairs ? 1 : pairs);
            out[first] = x[first] * cosine - x[second] * sine;
            out[second] = x[second] * cosine + x[first] * sine;
        }
    }
}

static void rotate(const op *o, const step *s, const float *x, float *out) {
    for (int32_t n = 0; n < s->sequence_count; n++)
        for (int32_t i = 0; i < s->sequences[n].token_count; i++, x += o->width, out += o->width)
            rotate_row(&o->rotary, s->sequences[n].position + i + o->rotary.shift,
                       s->sequences[n].is_long, x, o->width, out);
}

static void scale(const scale_op *settings, const float *x, int64_t values, float *out) {
    for (int64_t i = 0; i < values; i++) {
        out[i] = x[i] * settings->factor;
        if (settings->cap != 0) out[i] = settings->cap * tanhf(out[i] / settings->cap);
    }
}

static void slice(const slice_op *settings, const float *x, int64_t values, float *out) {
    for (int64_t at = 0; at < values; at += settings->count, x += settings->period)
        for (int32_t i = 0; i < settings->count; i++)
            out[at + i] = x[settings->order ? settings->order[i] : settings->first + i];
}

static void concatenate(const runner *r, const op *o, int64_t count, float *out) {
    for (int64_t row = 0; row < count; row++)
        for (int32_t i = 0; i < o->input_count; i++) {
            int32_t width = r->plan->ops[o->inputs[i]].width;
            memcpy(out, rows_of(r, o->inputs[i]) + row * width, (size_t)width * sizeof *out);
            out += width;
        }
}

/* Unlike fminf and fmaxf, it keeps NaN. */
static float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

static float activate(const activation *a, float g, float x) {
    switch (a->kind) {
    case ACTIVATION_SILU: return g / (1 + expf(-g)) * x;
    case ACTIVATION_GELU:
        return g * (1 + tanhf(sqrtf(2 / (float)M_PI) * (g + 0.044715F * g * g * g))) / 2 * x;
    case ACTIVATION_GELU_ERF: return g * erfcf(-g * (float)M_SQRT1_2) / 2 * x;
    case ACTIVATION_SIGMOID: return x / (1 + expf(-g));
    case ACTIVATION_CLAMPED:
        g = clamp(g, -INFINITY, a->limit);
        return g / (1 + expf(-a->slope * g)) * (clamp(x, -a->limit, a->limit) + 1);
    case ACTIVATION_IDENTITY: return g * x;
    case ACTIVATION_RELU_SQUARED: return clamp(g, 0, INFINITY) * clamp(g, 0, INFINITY) * x;
    }
    return NAN;
}

static void gate(const runner *r, const op *o, int64_t count, float *out) {
    const float *gates = rows_of(r, o->inputs[0]), *x = rows_of(r, o->inputs[1]);
    int32_t columns_per_gate = o->width / r->plan->ops[o->inputs[0]].width;
    for (int64_t i = 0; i < count * o->width; i++)
        out[i] = activate(&o->gate.activation, gates[i / columns_per_gate], x[i]);
}

static void feed_forward(const runner *r, const gated_ffn_op *ffn, const adapted_op *o,
                         const float *x, int64_t count, float *out) {
    bool is_gated = ffn_has_gate(ffn);
    if (is_gated) multiply(r, &ffn->gate, ffn->gate_bias, x, count, r->gates);
    multiply(r, &ffn->up, ffn->up_bias, x, count, r->ups);
    if (is_gated) adapt(r, o, 0, x, count, r->gates);
    adapt(r, o, is_gated, x, count, r->ups);
    for (int64_t i = 0; i < count * ffn->up.rows; i++)
        r->ups[i] = is_gated ? activate(&ffn->activation, r->gates[i], r->ups[i])
                             : activate(&ffn->activation, r->ups[i], 1);
    multiply(r, &ffn->down, ffn->down_bias, r->ups, count, out);
    adapt(r, o, is_gated + 1, r->ups, count, out);
}

/* Adds one expert's part to the rows that chose it. */
static void add_expert(const runner *r, const op *o, int32_t expert, int64_t count, float *out) {
    const gated_ffn_op *ffn = &o->experts.experts[expert];
    const float *x = rows_of(r, o->inputs[0]);
    int64_t columns = ffn->up.columns, taken = 0;
    for (int64_t row = 0; row < count; row++)
        if (route_rank(&r->routes[row], expert) >= 0)
            memcpy(r->expert_inputs + taken++ * columns, x + row * columns,
                   (size_t)columns * sizeof *x);
    if (taken == 0) return;
    feed_forward(r, ffn, NULL, r->expert_inputs, taken, r->expert_outputs);
    const float *part = r->expert_outputs;
    for (int64_t row = 0; row < count; row++, out += o->width) {
        int32_t rank = route_rank(&r->routes[row], expert);
        if (rank < 0) continue;
        for (int32_t i = 0; i < o->width; i++) out[i] += r->routes[row].shares[rank] * *part++;
    }
}

static void mix_experts(const runner *r, const op *o, int64_t count, float *out) {
    const experts_op *experts = &o->experts;
    const float *logits = rows_of(r, o->inputs[1]);
    const float *guide = r->guiding_logits ? r->guiding_logits[o->inputs[1]] : NULL;
    for (int64_t row = 0; row < count; row++) {
        route_choose(experts, (guide ? guide : logits) + row * experts->count, &r->routes[row]);
        route_share(experts, logits + row * experts->count, &r->routes[row]);
    }
    memset(out, 0, (size_t)(count * o->width) * sizeof *out);
    for (int32_t expert = 0; expert < experts->count; expert++)
        add_expert(r, o, expert, count, out);
}

void reference_run_op(const runner *r, const step *s, value_id value, int64_t count) {
    const op *o = &r->plan->ops[value];
    const float *x = rows_of(r, o->inputs[0]);
    float *out = rows_of(r, value);
    switch (o->kind) {
    case OP_EMBED: embed(r, &o->embed.table, s, out); break;
    case OP_ROWS:
        memcpy(out, s->rows ? s->rows : rows_of(r, r->plan->features),
               (size_t)(count * o->width) * sizeof *out);
        break;
    case OP_NORM: normalise(&o->norm, x, count * o->width, out); break;
    case OP_LINEAR:
        multiply(r, &o->linear.matrix, o->linear.bias, x, count, out);
        adapt(r, &(adapted_op){s, value}, 0, x, count, out);
        break;
    case OP_ROTARY: rotate(o, s, x, out); break;
    case OP_ATTENTION: reference_attend(r, s, value); break;
    case OP_HEAD_LINEAR: multiply_heads(r, &o->head_linear, x, count, out); break;
    case OP_LATENT_ATTENTION: reference_attend_latents(r, s, value); break;
    case OP_GATED_FFN:
        feed_forward(r, &o->gated_ffn, &(adapted_op){s, value}, x, count, out);
        break;
    case OP_ADD:
        for (int64_t i = 0; i < count * o->width; i++) out[i] = x[i] + rows_of(r, o->inputs[1])[i];
        break;
    case OP_SELECT:
        for (int64_t i = 0; i < count; i++)
            memcpy(out + i * o->width, x + (int64_t)s->outputs[i].row * o->width,
                   (size_t)o->width * sizeof *out);
        break;
    case OP_SCALE: scale(&o->scale, x, count * o->width, out); break;
    case OP_GATE: gate(r, o, count, out); break;
    case OP_SLICE: slice(&o->slice, x, count * o->width, out); break;
    case OP_CONCAT: concatenate(r, o, count, out); break;
    case OP_EXPERTS: mix_experts(r, o, count, out); break;
    case OP_STREAMS: reference_work_on_streams(r, value, count); break;
    case OP_LAYER_NORM: reference_normalise_layer(r, value, count); break;
    case OP_SPAN_ATTENTION: reference_attend_spans(r, s, value); break;
    case OP_POSITIONS:
    case OP_POOL: reference_work_on_texts(r, s, value); break;
    case OP_NGRAMS:
    case OP_CONVOLUTION:
    case OP_SCAN:
    case OP_DELTA_RULE: reference_recur(r, s, value); break;
    }
}
