/* DeepSeek-V2 and V3, and those that took up their design: Kimi K2, and GLM-4.5 to 4.7. After a few
 * dense layers, routed experts work beside a shared one. All but the larger GLMs have latent
 * attention. */
#include <string.h>

#include "base/json.h"
#include "models/experts.h"
#include "models/latent.h"

#define CHOICE_BIASES "mlp.gate.e_score_correction_bias"
#define LEADING_NAMES ((names){"first_k_dense_replace", "leading_dense_block_count"})
#define GROUP_NAMES ((names){"n_group", "expert_group_count"})

/* ---- Feed-forward ---- */

static bool is_dense_layer(decoder *d) {
    loader *l = d->loader;
    int32_t layer = l->builder.layer;
    setting types = loader_setting(l, (names){"mlp_layer_types", NULL});
    if (!types.value) return layer < loader_count_or_zero(l, loader_setting(l, LEADING_NAMES));
    bool is_dense = strcmp(loader_text(l, loader_for_layer(l, types, layer), ""), "sparse") != 0;
    if (is_dense || layer == 0) notes_count(l, LEADING_NAMES, layer + is_dense);
    return is_dense;
}

static value_id feed_forward(decoder *d, value_id x, router_rules rules) {
    loader *l = d->loader;
    if (is_dense_layer(d)) return decoder_feed_forward(d, x);
    int64_t ffn_width = decoder_count(d, "moe_intermediate_size", "expert_feed_forward_length");
    expert_set set = experts_new(d, "num_experts_per_tok", ffn_width);
    experts_read(d, &set, "mlp.experts");
    value_id logits = experts_route(d, x, &set, "mlp.gate", BIAS_NONE);
    experts_op experts = experts_read_router(d, &set, rules);
    /* transformers would assume groups. */
    notes_count(l, GROUP_NAMES, experts.groups ? experts.groups : 1);
    notes_count(l, (names){"topk_group", "expert_group_used_count"},
                experts.groups ? experts.groups_chosen : 1);
    if (!rules.sigmoid_scores)
        notes_text(l, (names){"topk_method", NULL},
                   experts.groups ? "group_limited_greedy" : "greedy");
    value_id routed = plan_experts(&l->builder, x, logits, experts);

    setting shared = loader_setting(l, (names){"n_shared_experts", "expert_shared_count"});
    ffn_width *= loader_count_or_zero(l, shared);
    notes_count(l, (names){NULL, "expert_shared_feed_forward_length"}, ffn_width);
    if (!ffn_width) return routed;
    return plan_add(&l->builder, routed,
                    decoder_gated_ffn(d, x, (names){"mlp.shared_experts", "_shexp"}, ffn_width));
}

static value_id sigmoid_mixture(decoder *d, value_id x) {
    router_rules rules = {.sigmoid_scores = true,
                          .renormalises = !d->loader->is_gguf,
                          .has_groups = true,
                          .choice_biases = CHOICE_BIASES};
    return feed_forward(d, x, rules);
}

static value_id softmax_mixture(decoder *d, value_id x) {
    loader *l = d->loader;
    setting method = loader_setting(l, (names){"topk_method", NULL});
    const char *name = loader_text(l, method, "greedy");
    bool has_groups = strcmp(name, "group_limited_greedy") == 0;
    if (!has_groups && strcmp(name, "greedy") != 0) loader_refuse(l, method, "that way to route");
    /* DeepSeek's own code and transformers disagree on what it would mean. */
    setting renormalise = loader_setting(l, (names){"norm_topk_prob", NULL});
    if (loader_flag(l, renormalise, false)) loader_refuse(l, renormalise, "it in this family");
    return feed_forward(d, x, (router_rules){.has_groups = has_groups || l->is_gguf});
}

/* ---- The whole model ---- */

static void build(decoder *d, layer_part *attention, bool has_sigmoid_scores) {
    loader *l = d->loader;
    const char *function = has_sigmoid_scores ? "sigmoid" : "softmax";
    setting stated = loader_setting(l, (names){"scoring_func", NULL});
    if (strcmp(loader_text(l, stated, function), function) != 0)
        loader_refuse(l, stated, "those scores in this family");
    notes_text(l, stated.name, function);
    setting period = loader_setting(l, (names){"moe_layer_freq", NULL});
    if (loader_count(l, period, 1) != 1) loader_refuse(l, period, "dense layers between experts");
    setting growth = loader_setting(l, (names){NULL, "attention.temperature_scale"});
    if (json_object_get_double(growth.value) != 0)
        loader_refuse(l, growth, "scores that grow with position in this family");
    decoder_ffn_width(d); /* llama.cpp wants it even where no layer is dense */
    decoder_skip_prediction_layers(d);
    decoder_build(d, attention, has_sigmoid_scores ? sigmoid_mixture : softmax_mixture);
}

static void read_latent_settings(decoder *d, const char *defaults) {
    d->rotary_defaults.yarn_sharpens_scores = true;
    decoder_read_settings(d, defaults);
}

/* GLM-4.7-Flash's first files do not say, but only sigmoid scores come with biases. */
static bool gguf_has_sigmoid_scores(loader *l) {
    setting function = loader_setting(l, (names){NULL, "expert_gating_func"});
    int32_t stated = loader_count_or_zero(l, function);
    if (stated > GATING_SIGMOID) loader_refuse(l, function, "those scores for experts");
    for (size_t i = 0; !stated && i < model_file_tensor_count(l->source); i++)
        if (strstr(model_file_tensor_at(l->source, i)->name, ".exp_probs_b.")) return true;
    return stated == GATING_SIGMOID;
}

/* Files from before GGUF had keys for groups are known by DeepSeek-V3's vocabulary and experts. */
static void restore_groups(decoder *d) {
    loader *l = d->loader;
    setting experts = loader_setting(l, (names){NULL, "expert_count"});
    if (d->traits->vocabulary == 129280 && json_object_get_int(experts.value) == 256)
        loader_set_defaults(l, "{'n_routed_experts': 256, 'expert_group_count': 8,"
                               " 'expert_group_used_count': 4}");
}

#define LATENT_DEFAULTS "'kv_lora_rank': 512, 'qk_rope_head_dim': 64, "
#define DEEPSEEK_DEFAULTS \
    LATENT_DEFAULTS "'q_lora_rank': 1536, 'qk_nope_head_dim': 128, 'v_head_dim': 128, "

void deepseek_v3_build(decoder *d) {
    loader *l = d->loader;
    read_latent_settings(d, "{" DEEPSEEK_DEFAULTS "'n_routed_experts': 256, 'n_shared_experts': 1,"
                            " 'num_experts_per_tok': 8, 'n_group': 8, 'topk_group': 4,"
                            " 'routed_scaling_factor': 2.5, 'first_k_dense_replace': 3}");
    if (l->is_gguf) restore_groups(d);
    bool has_sigmoid_scores = !l->is_gguf || gguf_has_sigmoid_scores(l);
    d->traits->family = has_sigmoid_scores ? "deepseek_v3" : "deepseek_v2";
    build(d, latent_attention, has_sigmoid_scores);
}

void deepseek_v2_build(decoder *d) {
    read_latent_settings(d, "{" DEEPSEEK_DEFAULTS "'n_routed_experts': 64, 'n_shared_experts': 2}");
    build(d, latent_attention, false);
}

void glm4_moe_lite_build(decoder *d) {
    read_latent_settings(d, "{" LATENT_DEFAULTS "'q_lora_rank': 768, 'qk_nope_head_dim': 192,"
                            " 'v_head_dim': 256, 'n_routed_experts': 64, 'n_shared_experts': 1,"
                            " 'num_experts_per_tok': 4, 'routed_scaling_factor': 1.8,"
                            " 'first_k_dense_replace': 1, 'rms_norm_eps': 1e-5}");
    build(d, latent_attention, true);
}

/* ---- GLM-4.5 to 4.7, but for Flash ---- */

static value_id glm_attention(decoder *d, value_id x) {
    loader *l = d->loader;
    projections p = decoder_project(d, x, BIAS_OPTIONAL);
    setting switched = loader_setting(l, (names){"use_qk_norm", NULL});
    bool has_norms =
        loader_flag(l, switched, l->is_gguf && decoder_has(d, QUERY_NORM_NAMES, ".weight"));
    notes_flag(l, switched.name, has_norms);
    x = decoder_attend(d, has_norms ? decoder_norm_heads(d, p) : p);
    return decoder_from_heads(d, x, BIAS_NONE);
}

void glm4_moe_build(decoder *d) {
    d->rotary_defaults.may_be_partial = true;
    d->ffn_norm.gguf = "post_attention_norm";
    decoder_read_settings(d, "{'partial_rotary_factor': 0.5, 'n_routed_experts': 128,"
                             " 'n_shared_experts': 1, 'num_experts_per_tok': 8,"
                             " 'first_k_dense_replace': 1, 'rms_norm_eps': 1e-5}");
    build(d, glm_attention, true);
}
