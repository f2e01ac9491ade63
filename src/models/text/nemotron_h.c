/* Nemotron-H, Nemotron Nano 2 and Nemotron 3. Each layer is one mixer behind one norm: Mamba-2,
 * attention without rotation, a feed-forward or experts. No feed-forward has a gate. */
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "models/experts.h"
#include "models/recurrent.h"

static value_id mamba(decoder *d, value_id x) {
    static const mamba_names keys = {"mixer",       "mamba_num_heads", "n_groups", "ssm_state_size",
                                     "conv_kernel", "use_conv_bias",   "use_bias"};
    int64_t heads = decoder_count(d, keys.heads, "ssm.time_step_rank");
    int64_t inner = d->loader->is_gguf ? decoder_count(d, NULL, "ssm.inner_size")
                                       : heads * decoder_count(d, "mamba_head_dim", NULL);
    notes_count(d->loader, (names){"mamba_head_dim", NULL}, inner / heads);
    return recurrent_mamba(d, x, &keys, inner);
}

static value_id attention(decoder *d, value_id x) {
    attention_op shape = d->attention;
    value_id q = decoder_to_heads(d, x, (names){"mixer.q_proj", "attn_q"}, shape.heads, BIAS_NONE);
    value_id k =
        decoder_to_heads(d, x, (names){"mixer.k_proj", "attn_k"}, shape.kv_heads, BIAS_NONE);
    value_id v =
        decoder_to_heads(d, x, (names){"mixer.v_proj", "attn_v"}, shape.kv_heads, BIAS_NONE);
    x = plan_attention(&d->loader->builder, q, k, v, shape);
    return decoder_linear(d, x, (names){"mixer.o_proj", "attn_output"}, d->traits->width,
                          (int64_t)shape.heads * shape.head_size, BIAS_NONE);
}

/* GGUF lists a width for each layer, which is 0 unless that is a feed-forward or experts. */
static const names FFN_WIDTHS = {NULL, "feed_forward_length"};

static int32_t gguf_ffn_width(loader *l) {
    setting widths = loader_setting(l, FFN_WIDTHS);
    return loader_count_or_zero(l, loader_for_layer(l, widths, l->builder.layer));
}

static int32_t dense_width(decoder *d) {
    loader *l = d->loader;
    setting stated = loader_setting(l, (names){"intermediate_size", NULL});
    return l->is_gguf ? gguf_ffn_width(l) : loader_count(l, stated, REQUIRED);
}

static int32_t expert_width(decoder *d) {
    return decoder_count(d, "moe_intermediate_size", "expert_feed_forward_length");
}

static value_id dense(decoder *d, value_id x) {
    notes_count(d->loader, (names){"intermediate_size", NULL}, dense_width(d));
    return decoder_ungated_ffn(d, x, (names){"mixer", ""}, dense_width(d));
}

/* The routed experts may work in fewer columns than the model has. */
static value_id mixture(decoder *d, value_id x) {
    loader *l = d->loader;
    int32_t width = d->traits->width;
    setting narrowed = loader_setting(l, (names){"moe_latent_size", "moe_latent_size"});
    int32_t latent = json_object_get_boolean(narrowed.value) ? loader_count(l, narrowed, 0) : 0;
    expert_set set = experts_new(d, "num_experts_per_tok", expert_width(d));
    set.is_ungated = true;
    if (latent) set.width = latent;
    experts_read(d, &set, "mixer.experts");
    value_id logits = experts_route(d, x, &set, "mixer.gate", BIAS_NONE);
    router_rules rules = {.sigmoid_scores = true,
                          .renormalises = !l->is_gguf,
                          .has_groups = true,
                          .choice_biases = "mixer.gate.e_score_correction_bias"};
    value_id routed = x;
    if (latent)
        routed = decoder_linear(d, x, (names){"mixer.fc1_latent_proj", "ffn_latent_down"}, latent,
                                width, BIAS_NONE);
    routed = plan_experts(&l->builder, routed, logits, experts_read_router(d, &set, rules));
    if (latent)
        routed = decoder_linear(d, routed, (names){"mixer.fc2_latent_proj", "ffn_latent_up"}, width,
                                latent, BIAS_NONE);
    int32_t shared_width = decoder_count(d, "moe_shared_expert_intermediate_size",
                                         "expert_shared_feed_forward_length");
    notes_count(l, (names){"n_shared_experts", "expert_shared_count"}, 1);
    if (l->notes) l->notes->architecture.gguf = "nemotron_h_moe";
    return plan_add(
        &l->builder, routed,
        decoder_ungated_ffn(d, x, (names){"mixer.shared_experts", "_shexp"}, shared_width));
}

/* ---- Kinds of layer ---- */

typedef enum mixer_kind { MAMBA, ATTENTION, DENSE, MIXTURE, MIXER_KINDS } mixer_kind;

static const struct {
    char letter; /* in hybrid_override_pattern */
    const char *name, *older_name;
    layer_part *build;
} MIXERS[MIXER_KINDS] = {{'M', "linear_attention", "mamba", mamba},
                         {'*', "full_attention", "attention", attention},
                         {'-', "mlp", "mlp", dense},
                         {'E', "moe", "moe", mixture}};

/* A list of names, or a string of letters. */
static setting layer_kinds(const loader *l) {
    setting kinds = loader_setting(l, (names){"layers_block_type", NULL});
    if (!kinds.value) kinds = loader_setting(l, (names){"layer_types", NULL});
    return kinds.value ? kinds : loader_setting(l, (names){"hybrid_override_pattern", NULL});
}

static mixer_kind kind_of_layer(decoder *d) {
    loader *l = d->loader;
    if (l->is_gguf && gguf_ffn_width(l))
        return decoder_has(d, (names){NULL, "ffn_gate_inp"}, ".weight") ? MIXTURE : DENSE;
    if (l->is_gguf) return recurrent_gguf_layer_attends(d) ? ATTENTION : MAMBA;
    bool is_list = json_object_is_type(layer_kinds(l).value, json_type_array);
    setting stated = loader_for_layer(l, layer_kinds(l), l->builder.layer);
    const char *text = loader_text(l, stated, "");
    for (mixer_kind kind = 0; kind < MIXER_KINDS; kind++)
        if (is_list
                ? strcmp(text, MIXERS[kind].name) == 0 || strcmp(text, MIXERS[kind].older_name) == 0
                : text[l->builder.layer] == MIXERS[kind].letter)
            return kind;
    loader_refuse(l, stated, "that kind of layer");
    return DENSE;
}

static void note_layer(decoder *d, mixer_kind kind) {
    loader *l = d->loader;
    recurrent_note_layer(d, kind == ATTENTION);
    int32_t width = kind == DENSE ? dense_width(d) : kind == MIXTURE ? expert_width(d) : 0;
    notes_item(l, FFN_WIDTHS, json_object_new_int(width));
    notes_item(l, (names){"layers_block_type", NULL}, json_object_new_string(MIXERS[kind].name));
}

/* ---- Settings ---- */

static void state_as(loader *l, const char *key, json_object *value) {
    if (json_edit_set(l->settings, key, value, NULL) != LATHE_OK)
        loader_fail(l, LATHE_ERROR_MEMORY, "out of memory");
}

/* As transformers reads it: the kinds of layer give their count, and older keys prevail. */
static void update_config(loader *l) {
    static const char *const renamed[][2] = {{"mamba_n_groups", "n_groups"},
                                             {"mamba_d_conv", "conv_kernel"},
                                             {"mamba_conv_bias", "use_conv_bias"}};
    for (size_t i = 0; i < COUNT_OF(renamed); i++) {
        json_object *older = json_get(l->settings, renamed[i][0]);
        if (older) state_as(l, renamed[i][1], json_object_get(older));
    }
    json_object *head_size = json_get(l->settings, "attention_head_dim");
    if (head_size && !json_get(l->settings, "head_dim"))
        state_as(l, "head_dim", json_object_get(head_size));
    setting kinds = layer_kinds(l);
    size_t count = json_object_is_type(kinds.value, json_type_array)
                       ? json_length(kinds.value)
                       : strlen(loader_text(l, kinds, ""));
    if (count == 0) loader_reject(l, kinds, "the kind of each layer");
    state_as(l, "num_hidden_layers", json_object_new_int64((int64_t)count));
}

static void require_activation(loader *l, const char *key, const char *usual) {
    setting named = loader_setting(l, (names){key, NULL});
    if (strcmp(loader_text(l, named, usual), usual) != 0)
        loader_refuse(l, named, "that activation in this family");
}

static void read_settings(decoder *d) {
    loader *l = d->loader;
    if (!l->is_gguf) update_config(l);
    names other_epsilon = {NULL, "attention.layer_norm_epsilon"}; /* llama.cpp now needs this one */
    d->epsilon_name.hugging_face = "layer_norm_epsilon";
    if (l->is_gguf && !loader_setting(l, d->epsilon_name).value)
        d->epsilon_name.gguf = other_epsilon.gguf;
    d->activation.kind = ACTIVATION_RELU_SQUARED;
    d->table_name = "embeddings";
    d->rotary_defaults.adjacent_pairs = true; /* the converter reorders rows that never turn */
    decoder_read_settings(d, "{'layer_norm_epsilon': 1e-5, 'head_dim': 128, 'conv_kernel': 4, "
                             "'n_groups': 8, 'ssm_state_size': 128, 'n_routed_experts': 8, "
                             "'num_experts_per_tok': 2}");
    notes_json(l, other_epsilon, json_object_new_double(d->epsilon));
    notes_flag(l, (names){NULL, "rope.scaling.finetuned"}, false);
    require_activation(l, "mlp_hidden_act", "relu2");
    require_activation(l, "mamba_hidden_act", "silu");
    decoder_skip_prediction_layers(d);
}

static value_id final_norm(decoder *d, value_id x) {
    return decoder_norm(d, x, (names){"norm_f", "output_norm"}, d->traits->width);
}

void nemotron_h_build(decoder *d) {
    read_settings(d);
    value_id residual = decoder_embed(d);
    while (decoder_next_layer(d)) {
        mixer_kind kind = kind_of_layer(d);
        note_layer(d, kind);
        value_id x = decoder_norm(d, residual, (names){"norm", "attn_norm"}, d->traits->width);
        residual = plan_add(&d->loader->builder, residual, MIXERS[kind].build(d, x));
    }
    decoder_finish_with(d, residual, final_norm);
}
