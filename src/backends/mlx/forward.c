/* A step's forward pass, as a graph that the device starts on while the rest is being built. */
#include "backends/mlx/runner.h"
#include "base/common.h"
#include "base/error.h"

/* The first layer starts alone, as the device may be idle until then. */
enum { LAYERS_AT_ONCE = 4 };

/* [count], for the caller to fill; or NULL. */
static int32_t *new_indexes(mx_array **out, int32_t count) {
    *out = mx_empty(MX_I32, SHAPE(count));
    return mx_data(*out);
}

static mx_array *positions_of(const step *s) {
    mx_array *array = NULL;
    int32_t *positions = new_indexes(&array, s->token_count);
    for (int32_t i = 0; positions && i < s->sequence_count; i++)
        for (int32_t t = 0; t < s->sequences[i].token_count; t++)
            *positions++ = s->sequences[i].position + t;
    return array;
}

static mx_array *tokens_of(const runner *r, const step *s) {
    mx_array *array = NULL;
    int32_t *tokens = new_indexes(&array, s->token_count);
    for (int32_t i = 0; tokens && i < s->token_count; i++) tokens[i] = known_token(r, s->tokens[i]);
    return array;
}

static const matrix *matrix_of(const prepared_op *prepared) {
    return prepared->tied ? prepared->tied : &prepared->in;
}

static mx_array *select_rows(runner *r, value_id value) {
    mx_array *array = NULL;
    int32_t *rows = new_indexes(&array, r->step->output_count);
    bool keeps_all = r->step->output_count == r->row_count;
    for (int32_t i = 0; rows && i < r->step->output_count; i++) {
        rows[i] = r->step->outputs[i].row;
        keeps_all &= rows[i] == i;
    }
    r->row_count = r->step->output_count;
    return keeps_all ? input_of(r, value, 0) : mx_take_rows(input_of(r, value, 0), array);
}

static mx_array *norm(const runner *r, value_id value) {
    const norm_op *settings = &r->plan->ops[value].norm;
    mx_array *x = mx_reshape(input_of(r, value, 0), SHAPE(r->row_count, -1, settings->group));
    x = mx_rms_norm(x, r->ops[value].constants[0], settings->epsilon);
    return mx_reshape(x, SHAPE(r->row_count, -1));
}

/* The first op of a kernel gives the others their values too. */
static mx_array *linear(const runner *r, value_id value) {
    if (r->ops[value].kernel != value) return r->values[value];
    const op *ops = r->plan->ops;
    value_id x = ops[value].inputs[0];
    product p = {.x = r->values[x], .is_modest = r->ops[x].is_modest};
    mx_array *y = matrix_multiply(matrix_of(&r->ops[value]), p);
    for (value_id other = value + 1; other <= last_reader(r, x); other++)
        if (r->ops[other].kernel == value)
            mx_hold(&r->values[other], mx_slice(y, -1, r->ops[other].first_row, ops[other].width));
    return mx_slice(y, -1, 0, ops[value].width);
}

/* x is [rows, heads, 1, size]. Neighbouring sequences with the same frequencies turn together. */
static mx_array *turn(const runner *r, value_id value, mx_array *x) {
    const rotary_op *settings = &r->plan->ops[value].rotary;
    mx_array *const *constants = r->ops[value].constants;
    const step_sequence *next = r->step->sequences, *end = next + r->step->sequence_count;
    int32_t piece_count = 0;
    for (int32_t first = 0, rows = 0; next < end; first += rows) {
        bool is_long = next->is_long;
        for (rows = 0; next < end && next->is_long == is_long; next++) rows += next->token_count;
        bool is_all = rows == r->row_count;
        r->pieces[piece_count++] =
            mx_rotary(is_all ? x : mx_slice(x, 0, first, rows),
                      settings->head_size - settings->kept_columns, settings->adjacent_pairs,
                      is_all ? r->positions : mx_slice(r->positions, 0, first, rows),
                      constants[is_long && constants[2] ? 2 : 0]);
    }
    return piece_count == 1 ? r->pieces[0] : mx_join(r->pieces, piece_count, 0);
}

/* Each row is a batch of its own, so that one kernel serves sequences at any positions. */
static mx_array *rotary(const runner *r, value_id value) {
    const rotary_op *settings = &r->plan->ops[value].rotary;
    mx_array *const *constants = r->ops[value].constants;
    mx_array *x = input_of(r, value, 0);
    if (mx_type_of(x) == MX_BF16) x = mx_cast(x, MX_F16); /* as attention will */
    x = turn(r, value, mx_reshape(x, SHAPE(r->row_count, -1, 1, settings->head_size)));
    if (constants[1]) x = mx_binary(MX_MULTIPLY, x, constants[1]);
    return mx_reshape(x, SHAPE(r->row_count, -1));
}

static mx_array *scaled(mx_array *const *in) { return mx_binary(MX_MULTIPLY, in[0], in[1]); }

static mx_array *capped(mx_array *const *in) {
    mx_array *share = mx_unary(MX_TANH, mx_binary(MX_DIVIDE, scaled(in), in[2]));
    return mx_binary(MX_MULTIPLY, share, in[2]);
}

static mx_array *scale(const scale_op *settings, mx_array *x) {
    mx_array *factor = mx_scalar(MX_F32, settings->factor);
    if (settings->cap == 0) return FUSED(scaled, x, factor);
    return FUSED(capped, x, factor, mx_scalar(MX_F32, settings->cap));
}

static mx_array *slice(const runner *r, value_id value) {
    const slice_op *settings = &r->plan->ops[value].slice;
    mx_array *x = input_of(r, value, 0);
    int32_t rows = r->row_count;
    if (settings->order) return mx_take_columns(x, r->ops[value].constants[0]);
    if (settings->period) x = mx_reshape(x, SHAPE(rows, -1, settings->period));
    return mx_reshape(mx_slice(x, -1, settings->first, settings->count), SHAPE(rows, -1));
}

static mx_array *run_op(runner *r, value_id value) {
    const op *o = &r->plan->ops[value];
    switch (o->kind) {
    case OP_EMBED: return matrix_look_up(matrix_of(&r->ops[value]), r->tokens);
    case OP_NORM: return norm(r, value);
    case OP_LINEAR: return linear(r, value);
    case OP_ROTARY: return rotary(r, value);
    case OP_ATTENTION: return attention_run(r, value);
    case OP_GATED_FFN: return gated_ffn_run(r, value);
    case OP_ADD: return matrix_add(input_of(r, value, 0), input_of(r, value, 1));
    case OP_SELECT: return select_rows(r, value);
    case OP_SCALE: return scale(&o->scale, input_of(r, value, 0));
    case OP_GATE:
        return gate_run(o->gate.activation, input_of(r, value, 0), input_of(r, value, 1), MX_F32);
    case OP_SLICE: return slice(r, value);
    case OP_EXPERTS: return experts_run(r, value);
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_STREAMS:
    case OP_NGRAMS: break;
    case OP_CONVOLUTION: return convolution_run(r, value);
    case OP_DELTA_RULE: return delta_rule_run(r, value);
    case OP_SCAN: return scan_run(r, value);
    case OP_HEAD_LINEAR:
    case OP_LATENT_ATTENTION:
    case OP_ROWS:
    case OP_CONCAT: break;
    }
    return NULL;
}

static void trace(const runner *r, value_id value) {
    mx_start(); /* so that caches are still written in place */
    const float *rows = mx_data(mx_contiguous(mx_cast(r->values[value], MX_F32)));
    if (rows) r->step->trace(r->step->trace_context, value, rows, r->row_count);
}

static bool ends_a_batch_of_layers(const op *o) {
    return o->layer >= 0 && o[1].layer > o->layer && o->layer % LAYERS_AT_ONCE == 0;
}

static void start_ops(runner *r, value_id first, value_id end) {
    const plan *p = r->plan;
    for (value_id value = first; value < end; value++) {
        const op *o = &p->ops[value];
        if (o->kind == OP_SELECT && r->step->output_count == 0) break;
        mx_hold(&r->values[value], run_op(r, value));
        /* MLX reuses a value's memory only once nothing holds it. */
        for (int32_t i = 0; i < o->input_count; i++)
            if (p->last_reads[o->inputs[i]] == value) mx_hold(&r->values[o->inputs[i]], NULL);
        if (r->step->trace) trace(r, value);
        if (value == p->logits || value == end - 1 || ends_a_batch_of_layers(o)) {
            mx_want(r->values[value]);
            mx_start();
        }
    }
    mx_start();
}

/* They end before OP_SELECT, so they are the same whatever outputs a step asks for. */
value_id forward_count_opening_ops(const plan *p) {
    value_id count = 0;
    while (p->ops[count].kind != OP_SELECT && p->ops[count].layer <= LAYERS_AT_ONCE) count++;
    return count;
}

lathe_status forward_open(runner *r, const step *s, const mx_array *tokens, lathe_error *error) {
    for (size_t i = 0; i < COUNT_OF(r->caches); i++) TRY(lanes_place(&r->caches[i], s, error));
    for (size_t i = 0; i < COUNT_OF(r->caches); i++) lanes_commit(&r->caches[i], s);
    mx_hold(&r->tokens, tokens ? tokens : tokens_of(r, s));
    mx_hold(&r->positions, positions_of(s));
    mx_sweep();
    r->step = s;
    r->row_count = s->token_count;
    start_ops(r, 0, r->opening_ops);
    mx_hold(&r->opening_end, r->values[r->opening_ops - 1]);
    return LATHE_OK;
}

void forward_complete(runner *r, const step *s) {
    r->step = s;
    start_ops(r, r->opening_ops, r->plan->op_count);
}

void forward_release(runner *r) {
    for (value_id value = 0; value < r->plan->op_count; value++) mx_hold(&r->values[value], NULL);
    mx_hold(&r->tokens, NULL);
    mx_hold(&r->positions, NULL);
    mx_hold(&r->opening_end, NULL);
}
