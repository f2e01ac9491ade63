/* Qwen3 and Qwen3-Embedding: each head's query and key is normalised before it is rotated.
 * Qwen3-MoE has routed experts for its feed-forward. */
#include "base/json.h"
#include "base/json_edit.h"
#include "models/experts.h"

static value_id attention(decoder *d, value_id x) {
    x = decoder_attend(d, decoder_norm_heads(d, decoder_project(d, x, BIAS_OPTIONAL)));
    return decoder_from_heads(d, x, BIAS_OPTIONAL);
}

void qwen3_build(decoder *d) {
    decoder_read_settings(d, "{'head_dim': 128, 'sliding_window': 4096, 'max_window_layers': 28}");
    decoder_read_qwen_windows(d);
    decoder_build(d, attention, decoder_feed_forward);
}

static bool is_dense_layer(loader *l) {
    const json_object *listed = loader_setting(l, (names){"mlp_only_layers", NULL}).value;
    for (size_t i = 0; i < json_length(listed); i++)
        if (json_object_get_int(json_object_array_get_idx(listed, i)) == l->builder.layer)
            return true;
    int32_t step = loader_count(l, loader_setting(l, (names){"decoder_sparse_step", NULL}), 1);
    return (l->builder.layer + 1) % step != 0;
}

static value_id mixture(decoder *d, value_id x) {
    loader *l = d->loader;
    if (is_dense_layer(l)) return decoder_feed_forward(d, x);
    int32_t ffn_width = decoder_count(d, "moe_intermediate_size", "expert_feed_forward_length");
    expert_set set = experts_new(d, "num_experts_per_tok", ffn_width);
    experts_read(d, &set, "mlp.experts");
    experts_op experts = experts_op_of(&set);
    setting renormalise = loader_setting(l, (names){"norm_topk_prob", "expert_weights_norm"});
    experts.renormalise = loader_flag(l, renormalise, l->is_gguf);
    return plan_experts(&l->builder, x, experts_route(d, x, &set, "mlp.gate", BIAS_NONE), experts);
}

void qwen3_moe_build(decoder *d) {
    decoder_read_settings(d, "{'sliding_window': 4096, 'num_experts_per_tok': 8}");
    decoder_read_qwen_windows(d);
    d->pattern.leading = 0; /* its files state max_window_layers, and its code ignores it */
    decoder_build(d, attention, mixture);
}

/* ---- The text part of Qwen3-VL, whose three rotary axes act as one in text ---- */

#define VL_DEFAULTS "'rope_theta': 5e5, 'mrope_section': [24, 20, 20]"

void qwen3_vl_build(decoder *d) {
    d->traits->family = "qwen3"; /* transformers has no class for the text part alone */
    decoder_read_settings(d, "{'head_dim': 128, " VL_DEFAULTS "}");
    decoder_build(d, attention, decoder_feed_forward);
}

void qwen3_vl_moe_build(decoder *d) {
    loader *l = d->loader;
    d->traits->family = "qwen3_moe";
    /* It renormalises whatever the settings say. */
    if (!l->is_gguf &&
        json_edit_set(l->settings, "norm_topk_prob", json_object_new_boolean(true), NULL))
        loader_fail(l, LATHE_ERROR_MEMORY, "out of memory");
    decoder_read_settings(d, "{'num_experts_per_tok': 4, " VL_DEFAULTS "}");
    decoder_build(d, attention, mixture);
}
