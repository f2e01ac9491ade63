/* Granite 3 and 4: Llama's layers, with a multiplier on the embeddings, the attention scores, each
 * branch and the logits. The feed-forward is dense, routed experts, or the sum of both. Granite
 * 4 H has Mamba-2 in place of most layers' attention. */
#include <string.h>

#include "models/experts.h"
#include "models/recurrent.h"

static value_id multiply(decoder *d, value_id x, double factor) {
    if (factor == 1) return x;
    return plan_scale(&d->loader->builder, x, (scale_op){.factor = (float)factor});
}

static double read_multiplier(loader *l, const char *hugging_face, const char *gguf) {
    return loader_positive(l, loader_setting(l, (names){hugging_face, gguf}), 1);
}

static void read_attention_scale(decoder *d) {
    loader *l = d->loader;
    setting scale = loader_setting(l, (names){"attention_multiplier", "attention.scale"});
    if (l->is_gguf && json_object_get_double(scale.value) == 0) scale.value = NULL;
    d->attention.scale = (float)loader_positive(l, scale, l->is_gguf ? d->attention.scale : 1);
}

/* ---- Feed-forward ---- */

/* Hugging Face's input_linear holds the gate's rows, then the up rows. */
static value_id shared_ffn(decoder *d, value_id x, int64_t ffn_width, bool has_experts) {
    static const char both[] = "shared_mlp.input_linear";
    int64_t width = d->traits->width;
    names gate = {both, has_experts ? "ffn_gate_shexp" : "ffn_gate"};
    names up = {both, has_experts ? "ffn_up_shexp" : "ffn_up"};
    names down = {"shared_mlp.output_linear", has_experts ? "ffn_down_shexp" : "ffn_down"};
    fused_place place = {{both, NULL}, 0, 2 * ffn_width};
    gated_ffn_op ffn = {.activation = d->activation};
    ffn.gate = decoder_matrix_within(d, place, gate, ffn_width, width);
    place.first = ffn_width;
    ffn.up = decoder_matrix_within(d, place, up, ffn_width, width);
    ffn.down = decoder_matrix(d, down, width, ffn_width);
    return plan_gated_ffn(&d->loader->builder, x, ffn);
}

static value_id dense_shared_ffn(decoder *d, value_id x) {
    int32_t ffn_width = decoder_count(d, "shared_intermediate_size", "feed_forward_length");
    notes_count(d->loader, (names){"intermediate_size", NULL}, ffn_width);
    return shared_ffn(d, x, ffn_width, false);
}

static setting shared_width_setting(const loader *l) {
    return loader_setting(l,
                          (names){"shared_intermediate_size", "expert_shared_feed_forward_length"});
}

static value_id mixture(decoder *d, value_id x) {
    loader *l = d->loader;
    expert_set set = experts_new(d, "num_experts_per_tok", decoder_ffn_width(d));
    experts_read(d, &set, "block_sparse_moe.experts");
    notes_experts(l, EXPERTS_AS_LINEARS);
    value_id logits = experts_route(d, x, &set, "block_sparse_moe.router.layer", BIAS_NONE);
    value_id routed = plan_experts(&l->builder, x, logits, experts_op_of(&set));
    if (!json_object_get_boolean(shared_width_setting(l).value)) return routed;
    int32_t shared_width = loader_count(l, shared_width_setting(l), REQUIRED);
    return plan_add(&l->builder, routed, shared_ffn(d, x, shared_width, true));
}

/* ---- Mixing tokens ---- */

static value_id attention(decoder *d, value_id x, bool rotates) {
    projections p = decoder_project(d, x, BIAS_OPTIONAL);
    x = rotates ? decoder_attend(d, p)
                : plan_attention(&d->loader->builder, p.q, p.k, p.v, d->attention);
    return decoder_from_heads(d, x, BIAS_OPTIONAL);
}

static value_id mamba(decoder *d, value_id x) {
    static const mamba_names keys = {"mamba",          "mamba_n_heads", "mamba_n_groups",
                                     "mamba_d_state",  "mamba_d_conv",  "mamba_conv_bias",
                                     "mamba_proj_bias"};
    loader *l = d->loader;
    int64_t inner = l->is_gguf ? decoder_count(d, NULL, "ssm.inner_size")
                               : (int64_t)d->traits->width * decoder_count(d, "mamba_expand", NULL);
    notes_count(l, (names){"mamba_expand", NULL}, inner / d->traits->width);
    notes_count(l, (names){"mamba_d_head", NULL},
                inner / decoder_count(d, keys.heads, "ssm.time_step_rank"));
    if (l->notes) l->notes->architecture.gguf = "granitehybrid";
    return recurrent_mamba(d, x, &keys, inner);
}

/* Of Granite 4, whose config.json has two words for each kind of layer. */
static bool attends(decoder *d) {
    loader *l = d->loader;
    if (l->is_gguf) return recurrent_gguf_layer_attends(d);
    setting types = loader_setting(l, (names){"layer_types", NULL});
    setting type = loader_for_layer(l, types, l->builder.layer);
    const char *name = loader_text(l, type, "mamba");
    if (strcmp(name, "attention") == 0 || strcmp(name, "full_attention") == 0) return true;
    if (strcmp(name, "mamba") != 0 && strcmp(name, "linear_attention") != 0)
        loader_refuse(l, type, "that kind of layer");
    return false;
}

static value_id attention_or_mamba(decoder *d, value_id x, bool rotates) {
    bool is_attention = attends(d);
    recurrent_note_layer(d, is_attention);
    notes_item(d->loader, (names){"layer_types", NULL},
               json_object_new_string(is_attention ? "attention" : "mamba"));
    return is_attention ? attention(d, x, rotates) : mamba(d, x);
}

typedef value_id token_mixer(decoder *d, value_id x, bool rotates);

/* ---- The whole model ---- */

static void build(decoder *d, token_mixer *mix_tokens, layer_part *feed_forward, bool rotates) {
    loader *l = d->loader;
    int32_t width = d->traits->width;
    names switch_name = {NULL, "rope.scaling.finetuned"}; /* GGUF borrows this key to say it */
    rotates = loader_flag(l, loader_setting(l, switch_name), rotates);
    notes_flag(l, switch_name, rotates);
    if (mix_tokens == attention_or_mamba)
        notes_text(l, (names){"position_embedding_type", NULL}, rotates ? "rope" : "nope");
    read_attention_scale(d);
    double branch = read_multiplier(l, "residual_multiplier", "residual_scale");

    value_id residual = decoder_embed(d);
    residual = multiply(d, residual, read_multiplier(l, "embedding_multiplier", "embedding_scale"));
    while (decoder_next_layer(d)) {
        value_id x = decoder_norm(d, residual, (names){"input_layernorm", "attn_norm"}, width);
        x = mix_tokens(d, x, rotates);
        residual = plan_add(&l->builder, residual, multiply(d, x, branch));

        x = feed_forward(d, decoder_norm(d, residual, d->ffn_norm, width));
        residual = plan_add(&l->builder, residual, multiply(d, x, branch));
    }
    value_id logits = decoder_finish(d, residual);
    multiply(d, logits, 1 / read_multiplier(l, "logits_scaling", "logit_scale"));
}

static void read_settings(decoder *d) {
    d->rotary_defaults.adjacent_pairs = true;
    decoder_read_settings(
        d, "{'attention.scale': 0, 'num_experts_per_tok': 2, 'mamba_expand': 2, "
           "'mamba_n_heads': 128, 'mamba_n_groups': 1, 'mamba_d_state': 256, 'mamba_d_conv': 4}");
}

void granite_build(decoder *d) {
    read_settings(d);
    build(d, attention, decoder_feed_forward, true);
}

void granite_moe_build(decoder *d) {
    read_settings(d);
    bool has_shared = json_object_get_boolean(shared_width_setting(d->loader).value);
    d->traits->family = has_shared ? "granitemoeshared" : "granitemoe";
    notes_class(d->loader, has_shared ? "GraniteMoeShared" : "GraniteMoe");
    build(d, attention, mixture, true);
}

/* Granite 4 has one model_type, whether or not it has Mamba-2 layers, experts or rotation. GGUF
 * gives those without Mamba-2 the architectures of Granite 3. */
void granite_hybrid_build(decoder *d) {
    loader *l = d->loader;
    read_settings(d);
    setting experts = loader_setting(l, (names){"num_local_experts", "expert_count"});
    bool has_experts = loader_count_or_zero(l, experts);
    if (!has_experts) notes_count(l, (names){"num_experts_per_tok", NULL}, 0);
    setting positions = loader_setting(l, (names){"position_embedding_type", NULL});
    notes_class(l, "GraniteMoeHybrid");
    if (l->notes) l->notes->architecture.gguf = has_experts ? "granitemoe" : "granite";
    layer_part *dense = loader_has(l, "model.layers.0.mlp.up_proj.weight") /* as mlx-lm saves it */
                            ? decoder_feed_forward
                            : dense_shared_ffn;
    bool rotates = l->is_gguf || strcmp(loader_text(l, positions, ""), "rope") == 0;
    build(d, attention_or_mamba, has_experts ? mixture : dense, rotates);
}
