/* Qwen3-Next, Qwen3.5 and Qwen3.6. Most layers are recurrent (Gated DeltaNet); the others have
 * attention whose output is gated. The feed-forward is dense, or routed experts beside a gated
 * shared one. */
#include "models/text/qwen3_5.h"

#include <math.h>
#include <string.h>

#include "models/delta_rows.h"
#include "models/experts.h"
#include "models/heads/head.h"
#include "models/recurrent.h"

static const activation sigmoid_gate = {.kind = ACTIVATION_SIGMOID};

/* One matrix gives each head's query and, after it, that head's gate. */
value_id qwen3_5_gated_attention(decoder *d, value_id x, qwen3_5_attender *attend) {
    plan_builder *builder = &d->loader->builder;
    int32_t size = d->attention.head_size;
    value_id both = decoder_to_heads(d, x, QUERY_NAMES, 2 * d->attention.heads, BIAS_OPTIONAL);
    projections p;
    p.k = decoder_to_heads(d, x, KEY_NAMES, d->attention.kv_heads, BIAS_OPTIONAL);
    p.v = decoder_to_heads(d, x, VALUE_NAMES, d->attention.kv_heads, BIAS_OPTIONAL);
    p.q = plan_slice(builder, both, (slice_op){0, size, 2 * size, NULL});
    p = decoder_norm_heads(d, p);
    x = attend ? attend(d, x, p) : decoder_attend(d, p);
    value_id gate = plan_slice(builder, both, (slice_op){size, size, 2 * size, NULL});
    return decoder_from_heads(d, plan_gate(builder, gate, x, sigmoid_gate), BIAS_OPTIONAL);
}

/* ---- Gated DeltaNet ---- */

static bool is_next(const decoder *d) { return strcmp(d->traits->family, "qwen3_next") == 0; }

static delta_rule_op read_delta_rule(decoder *d) {
    loader *l = d->loader;
    /* GGUF stores -exp(A_log), and reorders Qwen3.5's value heads in every tensor. */
    setting reordered = loader_setting(l, (names){NULL, "ssm.v_head_reordered"});
    delta_rule_op rule = {.tiled_heads = loader_flag(l, reordered, l->is_gguf && !is_next(d))};
    rule.key_heads = decoder_count(d, "linear_num_key_heads", "ssm.group_count");
    rule.value_heads = decoder_count(d, "linear_num_value_heads", "ssm.time_step_rank");
    rule.key_size = decoder_count(d, "linear_key_head_dim", "ssm.state_size");
    rule.value_size = decoder_count(d, "linear_value_head_dim", "ssm.inner_size");
    if (l->is_gguf) rule.value_size /= rule.value_heads;
    if (rule.value_heads > MAX_HEADS || rule.value_heads % rule.key_heads != 0 ||
        rule.key_size > MAX_HEAD_SIZE || rule.value_size < 1 || rule.value_size > MAX_HEAD_SIZE)
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "%s, with %d key heads of size %d and %d value heads of size %d, do not form a "
                    "valid recurrent layer; correct them, or download the model again",
                    l->is_gguf ? "the ssm settings" : "the linear_ settings", rule.key_heads,
                    rule.key_size, rule.value_heads, rule.value_size);
    notes_count(l, (names){"linear_value_head_dim", NULL}, rule.value_size);
    notes_count(l, (names){NULL, "ssm.inner_size"}, (int64_t)rule.value_size * rule.value_heads);
    float *rates = decoder_vector(d, (names){"linear_attn.A_log", "ssm_a"}, "", rule.value_heads);
    for (int32_t h = 0; rates && !l->is_gguf && h < rule.value_heads; h++)
        rates[h] = -expf(rates[h]);
    rule.decay_rates = rates;
    rule.step_biases =
        decoder_vector(d, (names){"linear_attn.dt_bias", "ssm_dt.bias"}, "", rule.value_heads);
    return rule;
}

static value_id convolve(decoder *d, value_id x, int64_t width) {
    setting taps = loader_setting(d->loader, (names){"linear_conv_kernel_dim", "ssm.conv_kernel"});
    return recurrent_convolve(d, x, width, (names){"linear_attn.conv1d", "ssm_conv1d"}, taps, false,
                              (convolution_op){0});
}

static value_id project(decoder *d, value_id x, const char *hugging_face, const char *gguf,
                        int64_t rows) {
    return decoder_linear(d, x, (names){hugging_face, gguf}, rows, d->traits->width, BIAS_NONE);
}

static value_id project_within(decoder *d, value_id x, fused_place place, names part,
                               int64_t rows) {
    weight matrix = decoder_matrix_within(d, place, part, rows, d->traits->width);
    return plan_linear(&d->loader->builder, x, (linear_op){.matrix = matrix});
}

typedef struct delta_inputs {
    int32_t qkv_width, value_width;
    value_id qkv, gate, a, b;
} delta_inputs;

/* Qwen3-Next's one matrix has the query, key, values and gates of each key head in turn. */
static void project_by_key_head(decoder *d, value_id x, const delta_rule_op *rule,
                                delta_inputs *in) {
    plan_builder *builder = &d->loader->builder;
    int32_t width = in->qkv_width + in->value_width;
    x = project(d, x, "linear_attn.in_proj_qkvz", "ssm_in", width);
    int32_t *order = builder->failed ? NULL : (int32_t *)plan_new_floats(builder, width);
    if (!order) return;
    for (int32_t row = 0; row < width; row++) order[row] = delta_rule_row_by_key_head(rule, row);
    x = plan_slice(builder, x, (slice_op){0, width, width, order});
    in->qkv = plan_slice(builder, x, (slice_op){0, in->qkv_width, width, NULL});
    in->gate = plan_slice(builder, x, (slice_op){in->qkv_width, in->value_width, width, NULL});
}

static void project_qkv_and_gate(decoder *d, value_id x, delta_inputs *in) {
    names qkv = {"linear_attn.in_proj_qkv", "attn_qkv"};
    names gate = {"linear_attn.in_proj_z", "attn_gate"};
    if (is_next(d)) qkv.hugging_face = gate.hugging_face = "linear_attn.in_proj_qkvz";
    fused_place place = {{NULL, "attn_qkv_gate"}, 0, in->qkv_width + in->value_width};
    in->qkv = project_within(d, x, place, qkv, in->qkv_width);
    place.first = in->qkv_width;
    in->gate = project_within(d, x, place, gate, in->value_width);
}

static void project_a_and_b(decoder *d, value_id x, const delta_rule_op *rule, delta_inputs *in) {
    plan_builder *builder = &d->loader->builder;
    int32_t heads = rule->value_heads, sharers = heads / rule->key_heads;
    if (is_next(d)) { /* for each key head in turn, in either format */
        x = project(d, x, "linear_attn.in_proj_ba", "ssm_ba", 2 * (int64_t)heads);
        in->a = plan_slice(builder, x, (slice_op){sharers, sharers, 2 * sharers, NULL});
        in->b = plan_slice(builder, x, (slice_op){0, sharers, 2 * sharers, NULL});
        return;
    }
    fused_place place = {{NULL, "ssm_beta_alpha"}, heads, 2 * (int64_t)heads};
    in->a = project_within(d, x, place, (names){"linear_attn.in_proj_a", "ssm_alpha"}, heads);
    place.first = 0;
    in->b = project_within(d, x, place, (names){"linear_attn.in_proj_b", "ssm_beta"}, heads);
}

value_id qwen3_5_delta_net(decoder *d, value_id x, activation output_gate) {
    plan_builder *builder = &d->loader->builder;
    delta_rule_op rule = read_delta_rule(d);
    if (builder->failed) return x;
    delta_inputs in = {.value_width = rule.value_heads * rule.value_size};
    in.qkv_width = 2 * rule.key_heads * rule.key_size + in.value_width;
    if (is_next(d) && (!d->loader->is_gguf || decoder_has(d, (names){NULL, "ssm_in"}, ".weight")))
        project_by_key_head(d, x, &rule, &in);
    else
        project_qkv_and_gate(d, x, &in);
    project_a_and_b(d, x, &rule, &in);
    x = plan_delta_rule(builder, convolve(d, in.qkv, in.qkv_width), in.a, in.b, rule);
    /* Unlike the other norms' gains, these are stored as they are used. */
    const float *gains =
        decoder_vector(d, (names){"linear_attn.norm", "ssm_norm"}, ".weight", rule.value_size);
    x = plan_norm(builder, x, (norm_op){gains, rule.value_size, d->epsilon});
    x = plan_gate(builder, in.gate, x, output_gate);
    return decoder_linear(d, x, (names){"linear_attn.out_proj", "ssm_out"}, d->traits->width,
                          in.value_width, BIAS_NONE);
}

static value_id mix_tokens(decoder *d, value_id x) {
    return d->is_full_layer ? qwen3_5_gated_attention(d, x, NULL)
                            : qwen3_5_delta_net(d, x, d->activation);
}

/* ---- Experts ---- */

value_id qwen3_5_mixture(decoder *d, value_id x) {
    plan_builder *builder = &d->loader->builder;
    int32_t ffn_width = decoder_count(d, "moe_intermediate_size", "expert_feed_forward_length");
    int32_t shared_width =
        decoder_count(d, "shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    expert_set set = experts_new(d, "num_experts_per_tok", ffn_width);
    experts_read(d, &set, "mlp.experts");
    value_id logits = experts_route(d, x, &set, "mlp.gate", BIAS_NONE);
    value_id gate = project(d, x, "mlp.shared_expert_gate", "ffn_gate_inp_shexp", 1);
    value_id shared = decoder_gated_ffn(d, x, (names){"mlp.shared_expert", "_shexp"}, shared_width);
    shared = plan_gate(builder, gate, shared, sigmoid_gate);
    experts_op experts = experts_op_of(&set);
    if (strcmp(d->traits->family, "qwen3_5_moe") != 0) { /* which always does */
        names renormalise = {"norm_topk_prob", "expert_weights_norm"};
        experts.renormalise = loader_flag(d->loader, loader_setting(d->loader, renormalise), true);
    }
    return plan_add(builder, shared, plan_experts(builder, x, logits, experts));
}

/* ---- Settings ---- */

/* mlx-lm adds the offset to the gains when it turns the filters, and knows its own files by them.
 */
static bool has_turned_filters(const model_file *source) {
    for (size_t i = 0; i < model_file_tensor_count(source); i++) {
        const tensor *t = model_file_tensor_at(source, i);
        if (strstr(t->name, ".linear_attn.conv1d.weight")) return t->rank == 3 && t->shape[2] == 1;
    }
    return false;
}

#define DEFAULTS "'head_dim': 256, 'partial_rotary_factor': 0.25, 'linear_conv_kernel_dim': 4"
static const char next_defaults[] = "{" DEFAULTS ", 'num_experts_per_tok': 10}";
static const char usual_defaults[] =
    "{" DEFAULTS ", 'num_experts_per_tok': 8, 'mrope_section': [11, 11, 10]}";

void qwen3_5_read_settings(decoder *d, const char *model_type, const char *defaults) {
    loader *l = d->loader;
    d->gain_offset = 1;
    d->gains_have_offset = has_turned_filters(l->source);
    notes_text(l, (names){"model_type", NULL}, model_type);
    d->ffn_norm.gguf = "post_attention_norm";
    /* Its three rotary axes are for images. In text they have one position, and act as one. */
    d->rotary_defaults.may_be_partial = true;
    d->has_query_gates = true;
    decoder_read_settings(d, defaults);
    decoder_skip_prediction_layers(d);
    names interval = {"full_attention_interval", "full_attention_interval"};
    d->pattern = (layer_pattern){
        .list = loader_setting(l, (names){"layer_types", "attention.recurrent_layers"}),
        .period = loader_count(l, loader_setting(l, interval), 4),
        .other_type = "linear_attention"};

    setting is_gated = loader_setting(l, (names){"attn_output_gate", NULL});
    if (!loader_flag(l, is_gated, true)) loader_refuse(l, is_gated, "this family without its gate");
}

static void read_settings(decoder *d, const char *model_type) {
    loader *l = d->loader;
    qwen3_5_read_settings(d, model_type, is_next(d) ? next_defaults : usual_defaults);
    setting gate = loader_setting(l, (names){"output_gate_type", NULL});
    const char *function = loader_text(l, gate, "silu");
    if (strcmp(function, "silu") != 0 && strcmp(function, "swish") != 0)
        loader_refuse(l, gate, "that gate");
}

void qwen3_next_build(decoder *d) {
    read_settings(d, "qwen3_next");
    if (d->loader->notes) d->loader->notes->groups_value_heads = true;
    decoder_build(d, mix_tokens, qwen3_5_mixture);
}

void qwen3_5_build(decoder *d) {
    read_settings(d, "qwen3_5_text");
    decoder_build(d, mix_tokens, decoder_feed_forward);
}

void qwen3_5_moe_build(decoder *d) {
    read_settings(d, "qwen3_5_moe_text");
    notes_experts(d->loader, EXPERTS_FUSED);
    decoder_build(d, mix_tokens, qwen3_5_mixture);
}

/* ---- Multi-token prediction: one more layer of attention, between the model's own two ends ----
 */

static value_id join_token_and_state(decoder *d, const head_base *base, value_id state) {
    plan_builder *builder = &d->loader->builder;
    int32_t width = d->traits->width;
    value_id parts[2];
    parts[0] = decoder_norm(d, plan_embed(builder, base->table),
                            (names){"pre_fc_norm_embedding", "nextn.enorm"}, width);
    parts[1] = decoder_norm(d, state, (names){"pre_fc_norm_hidden", "nextn.hnorm"}, width);
    return decoder_linear(d, plan_concat(builder, parts, 2), (names){"fc", "nextn.eh_proj"}, width,
                          2 * (int64_t)width, BIAS_NONE);
}

void qwen3_5_head_build(decoder *d, const head_base *base) {
    loader *l = d->loader;
    plan_builder *builder = &l->builder;
    const plan *model = base->plan;
    if (strncmp(d->traits->family, "qwen3_5", strlen("qwen3_5")) != 0 && !is_next(d))
        loader_fail(l, LATHE_ERROR_ARGUMENT,
                    "it needs a Qwen3.5 or Qwen3-Next model, and this is %s", d->traits->family);
    read_settings(d, "");
    int32_t width = d->traits->width;
    head_check_size(d, "width", width, base->traits->width);
    head_check_size(d, "number of layers", d->traits->layers, base->traits->layers);
    if (builder->failed) return;
    /* The model's last norm, but of every row. */
    builder->layer = d->traits->layers - 1;
    value_id features =
        plan_norm(builder, model->ops[model->select].inputs[0], model->ops[model->hidden].norm);
    value_id state = head_begin(d, base, features, width);

    /* GGUF has all the head's tensors in the layer after the model's last. */
    int32_t outside = l->is_gguf ? d->traits->layers : -1;
    d->prefix = l->is_gguf ? "" : loader_has(l, "mtp.fc.weight") ? "mtp." : "model.mtp.";
    builder->layer = outside;
    value_id x = join_token_and_state(d, base, state);
    builder->layer = l->is_gguf ? outside : 0;
    bool is_dense = decoder_has(d, (names){"mlp.down_proj", "ffn_down"}, ".weight");
    d->is_full_layer = true;
    x = decoder_layer(d, x, mix_tokens, is_dense ? decoder_feed_forward : qwen3_5_mixture);
    builder->layer = outside;
    d->hidden =
        decoder_norm(d, plan_select(builder, x), (names){"norm", "nextn.shared_head_norm"}, width);
    plan_linear(builder, d->hidden, (linear_op){.matrix = base->output});
}
