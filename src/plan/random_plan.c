#include "plan/random_plan.h"

#include <math.h>

#include "plan/random_weights.h"

/* What the layers share. Even layers use the first of each pair, and odd ones the second. */
typedef struct layer_parts {
    rotary_op rotary[2];
    value_id lenders[2];
    value_id per_layer_inputs;
} layer_parts;

/* ---- Ops ---- */

static int32_t width_of(const random_maker *m, value_id x) {
    return m->builder.failed ? BLOCK_MAX_VALUES : ((const op *)m->builder.ops.data)[x].width;
}

static block_type next_type(random_maker *m) {
    return m->shape->types[m->matrices++ % m->shape->type_count];
}

/* Its outputs are about as large as its inputs. */
static weight matrix(random_maker *m, block_type type, int64_t rows, int64_t columns) {
    return random_matrix(m, type, rows, columns, 1 / sqrtf((float)columns));
}

static const float *bias(random_maker *m, int64_t length) {
    return random_vector(m, length, -0.5F, 0.5F);
}

static value_id typed_linear(random_maker *m, value_id x, int32_t rows, block_type type) {
    linear_op settings = {.matrix = random_laid_out(m, matrix(m, type, rows, width_of(m, x)))};
    if (m->shape->biases) settings.bias = bias(m, rows);
    return plan_linear(&m->builder, x, settings);
}

static value_id linear(random_maker *m, value_id x, int32_t rows) {
    return typed_linear(m, x, rows, next_type(m));
}

static value_id group_norm(random_maker *m, value_id x, int32_t group) {
    return plan_norm(&m->builder, x, (norm_op){random_vector(m, group, 0.5F, 1.5F), group, 1e-2F});
}

static value_id norm(random_maker *m, value_id x) { return group_norm(m, x, width_of(m, x)); }

static value_id add(random_maker *m, value_id a, value_id b) { return plan_add(&m->builder, a, b); }

static value_id scale(random_maker *m, value_id x, float factor) {
    return plan_scale(&m->builder, x, (scale_op){.factor = factor});
}

static value_id gate(random_maker *m, value_id gates, value_id x, activation_kind kind) {
    return plan_gate(&m->builder, gates, x, (activation){.kind = kind});
}

/* ---- Feed-forwards ---- */

static activation activation_of(random_design design) {
    /* The limit is low enough to be met often. */
    if (design == DESIGN_CLAMPED) return (activation){ACTIVATION_CLAMPED, 1.25F, 1.702F};
    return (activation){.kind = design == DESIGN_BESIDE ? ACTIVATION_GELU : ACTIVATION_SILU};
}

static weight part_of_stack(random_maker *m, weight stack, int32_t index, int32_t count) {
    stack.rows /= count;
    stack.data += index * weight_bytes(&stack);
    return random_laid_out(m, stack);
}

/* Their matrices are stacked, as files hold them. */
static const gated_ffn_op *ffns(random_maker *m, int32_t count, int32_t inner) {
    int32_t width = m->shape->width;
    weight gates = matrix(m, next_type(m), (int64_t)count * inner, width);
    weight ups = matrix(m, next_type(m), (int64_t)count * inner, width);
    weight downs = matrix(m, next_type(m), (int64_t)count * width, inner);
    gated_ffn_op *all = plan_new_experts(&m->builder, count);
    for (int32_t i = 0; i < count && !m->builder.failed; i++) {
        all[i].gate = part_of_stack(m, gates, i, count);
        all[i].up = part_of_stack(m, ups, i, count);
        all[i].down = part_of_stack(m, downs, i, count);
        all[i].activation = activation_of(m->shape->design);
        if (m->shape->design == DESIGN_SCAN) {
            all[i].gate = (weight){0};
            all[i].activation.kind = count > 1 ? ACTIVATION_RELU_SQUARED : ACTIVATION_GELU;
            if (!m->shape->biases) continue;
        } else if (m->shape->design == DESIGN_CLAMPED) {
            all[i].gate_bias = bias(m, inner);
        } else {
            continue;
        }
        all[i].up_bias = bias(m, inner);
        all[i].down_bias = bias(m, width);
    }
    return all;
}

static value_id dense(random_maker *m, value_id x) {
    const gated_ffn_op *ffn = ffns(m, 1, m->shape->ffn_width);
    return m->builder.failed ? x : plan_gated_ffn(&m->builder, x, *ffn);
}

static value_id router(random_maker *m, value_id x) {
    return typed_linear(m, x, m->shape->experts, m->shape->rearranged ? TYPE_BF16 : TYPE_F32);
}

static value_id experts(random_maker *m, value_id x, value_id logits) {
    const random_shape *s = m->shape;
    experts_op settings = {.experts = ffns(m, s->experts, s->expert_width),
                           .count = s->experts,
                           .chosen = s->chosen,
                           .renormalise = !s->shares_over_all,
                           .sigmoid_scores = s->sigmoid_scores,
                           .groups = s->groups,
                           .groups_chosen = s->groups_chosen};
    if (s->design == DESIGN_BESIDE || s->sigmoid_scores)
        settings.factors = random_vector(m, s->experts, 0.5F, 2);
    if (s->sigmoid_scores) settings.choice_biases = bias(m, s->experts);
    return plan_experts(&m->builder, x, logits, settings);
}

static value_id feed_forward(random_maker *m, value_id x) {
    if (!m->shape->experts) return dense(m, x);
    value_id routed = experts(m, x, router(m, x));
    if (m->shape->design == DESIGN_SCAN) return add(m, routed, dense(m, x));
    if (m->shape->design == DESIGN_LATENT) return add(m, routed, dense(m, x));
    if (m->shape->design != DESIGN_HYBRID) return routed;
    value_id shared = dense(m, x);
    return add(m, routed, gate(m, typed_linear(m, x, 1, TYPE_F32), shared, ACTIVATION_SIGMOID));
}

/* ---- Mixing tokens ---- */

static rotary_op rotation(random_maker *m, int32_t head_size) {
    int32_t turned = head_size - m->shape->kept_columns;
    float *frequencies = plan_new_floats(&m->builder, turned / 2);
    float *slower = m->shape->original_context ? plan_new_floats(&m->builder, turned / 2) : NULL;
    for (int32_t i = 0; frequencies && i < turned / 2; i++) {
        frequencies[i] = powf(1e4F, -2 * (float)i / (float)turned);
        if (slower) slower[i] = frequencies[i] / (float)(2 + i);
    }
    return (rotary_op){.frequencies = frequencies,
                       .long_frequencies = slower,
                       .original_context = m->shape->original_context,
                       .head_size = head_size,
                       .kept_columns = m->shape->kept_columns,
                       .adjacent_pairs = m->shape->adjacent_pairs,
                       .magnitude = 1.1F};
}

static attention_op attention_settings(random_maker *m, int32_t kv_heads, int32_t head_size) {
    const random_shape *s = m->shape;
    return (attention_op){.heads = s->heads,
                          .kv_heads = kv_heads,
                          .head_size = head_size,
                          .scale = 1 / sqrtf((float)head_size),
                          .window = m->builder.layer % 2 ? 0 : s->window,
                          .sinks = s->design == DESIGN_CLAMPED ? random_vector(m, s->heads, -1, 4)
                                                               : NULL};
}

static value_id attention(random_maker *m, value_id x, rotary_op rotary) {
    const random_shape *s = m->shape;
    int32_t size = s->head_size;
    bool is_gated = s->design == DESIGN_HYBRID;
    value_id q = linear(m, x, (is_gated ? 2 : 1) * s->heads * size), gates = 0;
    value_id k = linear(m, x, s->kv_heads * size);
    value_id v = linear(m, x, s->kv_heads * size);
    if (is_gated) {
        gates = plan_slice(&m->builder, q, (slice_op){size, size, 2 * size, NULL});
        q = plan_slice(&m->builder, q, (slice_op){0, size, 2 * size, NULL});
    }
    if (s->head_norms) {
        q = group_norm(m, q, size);
        k = group_norm(m, k, size);
    }
    q = plan_rotary(&m->builder, q, rotary);
    k = plan_rotary(&m->builder, k, rotary);
    x = plan_attention(&m->builder, q, k, v, attention_settings(m, s->kv_heads, size));
    return linear(m, is_gated ? gate(m, gates, x, ACTIVATION_SIGMOID) : x, s->width);
}

/* With `is_transposed`, they are stored as safetensors has the keys' matrices. */
static value_id head_linear(random_maker *m, value_id x, int32_t rows, bool is_transposed) {
    int32_t heads = m->shape->heads, columns = width_of(m, x) / heads;
    int64_t stored_rows = is_transposed ? columns : rows;
    weight stack = random_matrix(m, next_type(m), heads * stored_rows,
                                 is_transposed ? rows : columns, 1 / sqrtf((float)columns));
    weight *all = plan_new_weights(&m->builder, 2 * heads);
    for (int32_t head = 0; head < heads && !m->builder.failed; head++) {
        all[head] = all[heads + head] = weight_pick_rows(stack, head * stored_rows, stored_rows, 1);
        if (is_transposed) all[head] = weight_transpose(&all[heads + head]);
    }
    return plan_head_linear(&m->builder, x, (head_linear_op){all, heads});
}

static value_id latent_attention(random_maker *m, value_id x, rotary_op rotary) {
    const random_shape *s = m->shape;
    plan_builder *builder = &m->builder;
    int32_t size = s->rotary_size, head = s->head_size + size, row = s->latent_size + size;
    value_id kv = linear(m, x, row), q = linear(m, x, s->heads * head);
    latent_inputs inputs;
    x = plan_slice(builder, q, (slice_op){0, s->head_size, head, NULL});
    inputs.q = head_linear(m, x, s->latent_size, builder->layer % 2);
    x = plan_slice(builder, q, (slice_op){s->head_size, size, head, NULL});
    inputs.rotary_q = plan_rotary(builder, x, rotary);
    inputs.latent = norm(m, plan_slice(builder, kv, (slice_op){0, s->latent_size, row, NULL}));
    x = plan_slice(builder, kv, (slice_op){s->latent_size, size, row, NULL});
    inputs.rotary_key = plan_rotary(builder, x, rotary);
    latent_op settings = {s->heads, s->latent_size, size, 1 / sqrtf((float)row)};
    x = plan_latent_attention(builder, inputs, settings);
    return linear(m, head_linear(m, x, s->head_size, false), s->width);
}

static delta_rule_op delta_rule_settings(random_maker *m) {
    const random_shape *s = m->shape;
    /* From a head that remembers hundreds of tokens to one whose decay underflows in a few. */
    float *rates = plan_new_floats(&m->builder, s->value_heads);
    for (int32_t i = 0; rates && i < s->value_heads; i++)
        rates[i] = -0.005F * powf(4000, (float)i / fmaxf(1, (float)s->value_heads - 1));
    return (delta_rule_op){.key_heads = s->key_heads,
                           .value_heads = s->value_heads,
                           .key_size = s->key_size,
                           .value_size = s->value_size,
                           .tiled_heads = s->tiled_heads,
                           .decay_rates = rates,
                           .step_biases = random_vector(m, s->value_heads, -1, 1)};
}

static value_id recurrence(random_maker *m, value_id x) {
    const random_shape *s = m->shape;
    int32_t value_width = s->value_heads * s->value_size;
    int32_t width = 2 * s->key_heads * s->key_size + value_width;
    value_id qkv = linear(m, x, width);
    value_id gates = linear(m, x, value_width);
    value_id a = linear(m, x, s->value_heads);
    value_id b = linear(m, x, s->value_heads);
    const float *filters = random_vector(m, (int64_t)s->taps * width, -1, 1);
    qkv = plan_convolution(&m->builder, qkv, (convolution_op){.filters = filters, .taps = s->taps});
    x = plan_delta_rule(&m->builder, qkv, a, b, delta_rule_settings(m));
    return linear(m, gate(m, gates, group_norm(m, x, s->value_size), ACTIVATION_SILU), s->width);
}

static value_id biased_convolution(random_maker *m, value_id x, bool is_linear) {
    int32_t width = width_of(m, x);
    convolution_op settings = {.taps = m->shape->taps, .is_linear = is_linear};
    settings.filters = random_vector(m, (int64_t)settings.taps * width, -1, 1);
    if (!is_linear || m->shape->biases) settings.bias = bias(m, width);
    return plan_convolution(&m->builder, x, settings);
}

static value_id mamba(random_maker *m, value_id x) {
    const random_shape *s = m->shape;
    int32_t width = s->value_heads * s->value_size;
    delta_rule_op decays = delta_rule_settings(m);
    scan_op scan = {s->value_heads,
                    s->value_size,
                    s->key_heads,
                    s->key_size,
                    decays.decay_rates,
                    decays.step_biases,
                    .norm_group = width / s->key_heads,
                    .epsilon = 1e-2F};
    scan.skips = random_vector(m, scan.heads, -1, 1);
    scan.gains = random_vector(m, width, 0.5F, 1.5F);
    value_id z = linear(m, x, width);
    value_id xbc = linear(m, x, scan_input_width(&scan));
    value_id dt = linear(m, x, scan.heads);
    xbc = biased_convolution(m, xbc, false);
    return linear(m, plan_scan(&m->builder, xbc, dt, z, scan), s->width);
}

static value_id short_convolution(random_maker *m, value_id x) {
    int32_t width = m->shape->width;
    value_id b = linear(m, x, width);
    value_id c = linear(m, x, width);
    x = gate(m, b, linear(m, x, width), ACTIVATION_IDENTITY);
    return linear(m, gate(m, c, biased_convolution(m, x, true), ACTIVATION_IDENTITY), width);
}

static value_id layer(random_maker *m, value_id x, const layer_parts *parts) {
    if (m->shape->design == DESIGN_SCAN && m->builder.layer % 2 == 0) {
        x = add(m, x, mamba(m, norm(m, x)));
        x = add(m, x, short_convolution(m, norm(m, x)));
        return add(m, x, feed_forward(m, norm(m, x)));
    }
    bool recurs = m->shape->design == DESIGN_HYBRID && m->builder.layer % 2 == 0;
    if (m->shape->design == DESIGN_LATENT)
        x = add(m, x, latent_attention(m, norm(m, x), parts->rotary[0]));
    else
        x = add(m, x,
                recurs ? recurrence(m, norm(m, x)) : attention(m, norm(m, x), parts->rotary[0]));
    return add(m, x, feed_forward(m, norm(m, x)));
}

/* ---- Experts beside a dense feed-forward ---- */

static value_id embed_for_each_layer(random_maker *m, value_id x) {
    const random_shape *s = m->shape;
    int32_t width = s->layers * s->per_layer_width;
    weight table = random_matrix(m, next_type(m), s->vocabulary, width, 1);
    value_id looked_up = scale(m, plan_embed(&m->builder, table), 1.5F);
    value_id projected = group_norm(m, scale(m, linear(m, x, width), 0.5F), s->per_layer_width);
    return scale(m, add(m, projected, looked_up), 0.7F);
}

static value_id attention_or_borrowed(random_maker *m, value_id x, layer_parts *parts) {
    const random_shape *s = m->shape;
    int32_t is_full = m->builder.layer % 2;
    rotary_op rotary = parts->rotary[is_full];
    int32_t size = rotary.head_size, kv_heads = is_full ? 1 : s->kv_heads;
    value_id q = group_norm(m, linear(m, x, s->heads * size), size);
    q = plan_rotary(&m->builder, q, rotary);
    if (m->builder.layer >= 2)
        return plan_borrowed_attention(&m->builder, q, parts->lenders[is_full]);
    /* A full layer makes its keys and its values from one product. */
    value_id k = linear(m, x, kv_heads * size);
    value_id v = is_full ? k : linear(m, x, kv_heads * size);
    k = plan_rotary(&m->builder, group_norm(m, k, size), rotary);
    v = group_norm(m, v, size);
    parts->lenders[is_full] =
        plan_attention(&m->builder, q, k, v, attention_settings(m, kv_heads, size));
    return parts->lenders[is_full];
}

static value_id layer_with_experts_beside(random_maker *m, value_id x, layer_parts *parts) {
    const random_shape *s = m->shape;
    x = add(m, x, norm(m, linear(m, attention_or_borrowed(m, norm(m, x), parts), s->width)));
    value_id change = dense(m, norm(m, x));
    if (s->experts) {
        change = norm(m, change);
        value_id logits = router(m, norm(m, x));
        change = add(m, change, norm(m, experts(m, norm(m, x), logits)));
    }
    x = add(m, x, norm(m, change));
    if (s->per_layer_width) {
        int32_t size = s->per_layer_width;
        value_id own =
            plan_slice(&m->builder, parts->per_layer_inputs,
                       (slice_op){m->builder.layer * size, size, s->layers * size, NULL});
        value_id gated = gate(m, linear(m, x, size), own, ACTIVATION_GELU);
        x = add(m, x, norm(m, linear(m, gated, s->width)));
    }
    return scale(m, x, 0.6F);
}

lathe_status random_plan_build(const random_shape *shape, plan **out, lathe_error *error) {
    random_maker m = {.shape = shape, .builder.layer = -1};
    plan_builder *builder = &m.builder;
    bool is_beside = shape->design == DESIGN_BESIDE;
    layer_parts parts = {
        .rotary[0] = rotation(&m, shape->rotary_size ? shape->rotary_size : shape->head_size)};
    weight table = random_matrix(&m, next_type(&m), shape->vocabulary, shape->width,
                                 shape->residual_size > 0 ? shape->residual_size : 1);
    value_id x = plan_embed(builder, table);
    if (is_beside) {
        parts.rotary[1] = rotation(&m, shape->full_head_size);
        x = scale(&m, x, 1.3F);
        if (shape->per_layer_width) parts.per_layer_inputs = embed_for_each_layer(&m, x);
    }
    for (builder->layer = 0; builder->layer < shape->layers; builder->layer++)
        x = is_beside ? layer_with_experts_beside(&m, x, &parts) : layer(&m, x, &parts);
    value_id hidden = norm(&m, plan_select(builder, x));
    if (!shape->tied) table = matrix(&m, next_type(&m), shape->vocabulary, shape->width);
    value_id logits = plan_linear(builder, hidden, (linear_op){.matrix = table});
    /* Low enough to bend the logits. */
    if (is_beside) plan_scale(builder, logits, (scale_op){1, shape->tied ? 30 : 2});
    return plan_finish(builder, hidden, out, error);
}
