/* The short convolution, the gated delta rule and the scan. A state is an array that never changes,
 * so keeping or sharing one copies nothing. */
#include <math.h>

#include "backends/mlx/runner.h"

/* Every sequence's old state is taken before any new one is stored, as they may share one. */
static mx_array *old_state(const runner *r, value_id value, const step_sequence *s) {
    return s->position ? r->ops[value].states[s->state_from] : NULL;
}

static void store_state(const runner *r, value_id value, const step_sequence *s,
                        const mx_array *state) {
    mx_hold(&r->ops[value].states[s->state_to], state);
    mx_want(state);
}

/* ---- Convolution ---- */

void convolution_prepare(runner *r, value_id value) {
    const op *o = &r->plan->ops[value];
    mx_array *by_tap =
        mx_copy_of(MX_F32, SHAPE(o->convolution.taps, o->width, 1), o->convolution.filters);
    mx_hold(&r->ops[value].constants[0], mx_contiguous(mx_swap_axes(by_tap, 0, 1)));
    mx_hold(&r->ops[value].constants[1],
            mx_full(MX_F32, SHAPE(o->convolution.taps - 1, o->width), 0));
    if (o->convolution.bias)
        mx_hold(&r->ops[value].constants[2],
                mx_copy_of(MX_F32, SHAPE(o->width), o->convolution.bias));
}

static mx_array *silu(mx_array *const *in) {
    return mx_binary(MX_MULTIPLY, in[0], mx_unary(MX_SIGMOID, in[0]));
}

/* The sequences lie end to end, each after its history, and one convolution runs over them all. */
mx_array *convolution_run(runner *r, value_id value) {
    const op *o = &r->plan->ops[value];
    const step *s = r->step;
    mx_array *const *constants = r->ops[value].constants;
    int32_t history = o->convolution.taps - 1;
    mx_array *x = mx_cast(input_of(r, value, 0), MX_F32);
    for (int32_t i = 0, row = 0; i < s->sequence_count; row += s->sequences[i++].token_count) {
        mx_array *state = old_state(r, value, &s->sequences[i]);
        r->pieces[2 * i] = state ? state : constants[1];
        r->pieces[2 * i + 1] = mx_slice(x, 0, row, s->sequences[i].token_count);
    }
    mx_array *joined = mx_join(r->pieces, 2 * s->sequence_count, 0);
    mx_array *y = mx_convolve_columns(mx_reshape(joined, SHAPE(1, -1, o->width)), constants[0]);
    for (int32_t i = 0, row = 0; i < s->sequence_count; i++) {
        int32_t count = s->sequences[i].token_count;
        r->pieces[i] = mx_slice(y, 1, row, count);
        store_state(r, value, &s->sequences[i],
                    mx_contiguous(mx_slice(joined, 0, row + count, history)));
        row += history + count;
    }
    y = mx_reshape(mx_join(r->pieces, s->sequence_count, 1), SHAPE(-1, o->width));
    if (o->convolution.bias) y = mx_binary(MX_ADD, y, constants[2]);
    return o->convolution.is_linear ? y : FUSED(silu, y);
}

/* ---- The delta rule ---- */

enum { DECAY_RATES, STEP_BIASES, QUERY_GAINS, KEY_GAINS };

/* A root mean square is a length over sqrt(key_size), which the gains put right. */
void delta_rule_prepare(runner *r, value_id value) {
    const delta_rule_op *rule = &r->plan->ops[value].delta_rule;
    mx_array **constants = r->ops[value].constants;
    mx_shape heads = SHAPE(rule->value_heads), key = SHAPE(rule->key_size);
    mx_hold(&constants[DECAY_RATES], mx_copy_of(MX_F32, heads, rule->decay_rates));
    mx_hold(&constants[STEP_BIASES], mx_copy_of(MX_F32, heads, rule->step_biases));
    mx_hold(&constants[QUERY_GAINS], mx_full(MX_F32, key, 1 / (float)rule->key_size));
    mx_hold(&constants[KEY_GAINS], mx_full(MX_F32, key, 1 / sqrtf((float)rule->key_size)));
}

static mx_array *decay_of(mx_array *const *in) {
    mx_array *biased = mx_binary(MX_ADD, in[0], in[1]);
    mx_array *softplus = mx_binary(MX_LOG_ADD_EXP, biased, mx_scalar(MX_F32, 0));
    return mx_unary(MX_EXP, mx_binary(MX_MULTIPLY, in[2], softplus));
}

static mx_array *strength_of(mx_array *const *in) {
    return mx_unary(MX_SIGMOID, mx_cast(in[0], MX_F32));
}

/* MLX wants the value heads of one key head side by side. `outer` is the count of runs that x has
 * them in, if they are tiled. */
static mx_array *regroup(const delta_rule_op *rule, mx_array *x, int32_t rows, int32_t outer) {
    if (!rule->tiled_heads) return x;
    return mx_swap_axes(mx_reshape(x, SHAPE(rows, outer, rule->value_heads / outer, -1)), 1, 2);
}

static void form_inputs(const runner *r, value_id value, mx_array *in[MX_DELTA_INPUTS]) {
    const delta_rule_op *rule = &r->plan->ops[value].delta_rule;
    mx_array *const *constants = r->ops[value].constants;
    int32_t rows = r->row_count, heads = rule->value_heads;
    int32_t key_width = rule->key_heads * rule->key_size;
    mx_array *qkv = mx_cast(input_of(r, value, 0), MX_F32);
    for (int i = MX_DELTA_Q; i <= MX_DELTA_K; i++) {
        mx_array *x = mx_reshape(mx_slice(qkv, -1, i * key_width, key_width),
                                 SHAPE(1, rows, rule->key_heads, -1));
        in[i] = mx_rms_norm(x, constants[QUERY_GAINS + i], 1e-6F / (float)rule->key_size);
    }
    in[MX_DELTA_V] = mx_slice(qkv, -1, 2 * key_width, heads * rule->value_size);
    in[MX_DELTA_DECAY] =
        FUSED(decay_of, input_of(r, value, 1), constants[STEP_BIASES], constants[DECAY_RATES]);
    in[MX_DELTA_STRENGTH] = FUSED(strength_of, input_of(r, value, 2));
    for (int i = MX_DELTA_V; i < MX_DELTA_INPUTS; i++)
        in[i] = mx_reshape(regroup(rule, in[i], rows, heads / rule->key_heads),
                           i == MX_DELTA_V ? SHAPE(1, rows, heads, -1) : SHAPE(1, rows, heads));
}

/* `all` has the rows of every sequence. */
static mx_array *apply_delta_rule(runner *r, value_id value, mx_array *const *all) {
    const step *s = r->step;
    mx_array *own[MX_DELTA_INPUTS];
    mx_array **states = r->pieces + s->sequence_count;
    for (int32_t i = 0, row = 0; i < s->sequence_count; row += s->sequences[i++].token_count) {
        for (int input = 0; input < MX_DELTA_INPUTS; input++)
            own[input] = mx_slice(all[input], 1, row, s->sequences[i].token_count);
        states[i] = old_state(r, value, &s->sequences[i]);
        r->pieces[i] = mx_delta_rule(own, &states[i]);
    }
    for (int32_t i = 0; i < s->sequence_count; i++)
        store_state(r, value, &s->sequences[i], states[i]);
    return mx_join(r->pieces, s->sequence_count, 1);
}

mx_array *delta_rule_run(runner *r, value_id value) {
    const delta_rule_op *rule = &r->plan->ops[value].delta_rule;
    mx_array *all[MX_DELTA_INPUTS];
    form_inputs(r, value, all);
    mx_array *y = apply_delta_rule(r, value, all);
    return mx_reshape(regroup(rule, y, r->row_count, rule->key_heads), SHAPE(r->row_count, -1));
}

/* ---- Mamba-2's scan ----
 *
 * MLX has a kernel only for the delta rule, which adds k (v - k S) where the scan adds B x. With k
 * = B / 2^24 and v = x 2^24 the two are the same, as k S is then lost in the rounding of v. */

#define KEY_SHRINKAGE 0x1p24F

enum { SKIPS = STEP_BIASES + 1, SCAN_GAINS };

void scan_prepare(runner *r, value_id value) {
    const op *o = &r->plan->ops[value];
    mx_array **constants = r->ops[value].constants;
    mx_shape heads = SHAPE(o->scan.heads);
    mx_hold(&constants[DECAY_RATES], mx_copy_of(MX_F32, heads, o->scan.decay_rates));
    mx_hold(&constants[STEP_BIASES], mx_copy_of(MX_F32, heads, o->scan.step_biases));
    mx_hold(&constants[SKIPS], mx_copy_of(MX_F32, SHAPE(o->scan.heads, 1), o->scan.skips));
    mx_hold(&constants[SCAN_GAINS], mx_copy_of(MX_F32, SHAPE(o->width), o->scan.gains));
}

/* Of x, dt and the step's bias. */
static mx_array *scan_value_of(mx_array *const *in) {
    mx_array *steps =
        mx_binary(MX_LOG_ADD_EXP, mx_binary(MX_ADD, in[1], in[2]), mx_scalar(MX_F32, 0));
    return mx_binary(MX_MULTIPLY, mx_binary(MX_MULTIPLY, in[0], steps),
                     mx_scalar(MX_F32, KEY_SHRINKAGE));
}

/* Of C S, x, the skips and z. */
static mx_array *skipped_and_gated(mx_array *const *in) {
    mx_array *y = mx_binary(MX_ADD, in[0], mx_binary(MX_MULTIPLY, in[1], in[2]));
    return mx_binary(MX_MULTIPLY, y, silu(in + 3));
}

mx_array *scan_run(runner *r, value_id value) {
    const op *o = &r->plan->ops[value];
    const scan_op *scan = &o->scan;
    mx_array *const *constants = r->ops[value].constants;
    int32_t rows = r->row_count, key_width = scan->groups * scan->state_size;
    mx_shape by_head = SHAPE(1, rows, scan->heads, -1), by_group = SHAPE(1, rows, scan->groups, -1);
    mx_array *xbc = mx_cast(input_of(r, value, 0), MX_F32);
    mx_array *dt = mx_reshape(input_of(r, value, 1), SHAPE(1, rows, -1));
    mx_array *z = mx_reshape(mx_cast(input_of(r, value, 2), MX_F32), by_head);
    mx_array *x = mx_reshape(mx_slice(xbc, -1, 0, o->width), by_head);
    mx_array *b = mx_reshape(mx_slice(xbc, -1, o->width, key_width), by_group);
    mx_array *all[MX_DELTA_INPUTS];
    all[MX_DELTA_Q] = mx_reshape(mx_slice(xbc, -1, o->width + key_width, key_width), by_group);
    all[MX_DELTA_K] = mx_binary(MX_MULTIPLY, b, mx_scalar(MX_F32, 1 / KEY_SHRINKAGE));
    all[MX_DELTA_V] = FUSED(scan_value_of, x, mx_reshape(dt, by_head),
                            mx_reshape(constants[STEP_BIASES], SHAPE(-1, 1)));
    all[MX_DELTA_DECAY] = FUSED(decay_of, dt, constants[STEP_BIASES], constants[DECAY_RATES]);
    all[MX_DELTA_STRENGTH] = mx_full(MX_F32, SHAPE(1, rows, scan->heads), 1);
    mx_array *y = FUSED(skipped_and_gated, apply_delta_rule(r, value, all), x, constants[SKIPS], z);
    y = mx_rms_norm(mx_reshape(y, SHAPE(-1, scan->norm_group)),
                    mx_full(MX_F32, SHAPE(scan->norm_group), 1), scan->epsilon);
    return mx_binary(MX_MULTIPLY, mx_reshape(y, SHAPE(rows, -1)), constants[SCAN_GAINS]);
}
