/* Llama 1 to 3, and the models that share its layers: SmolLM2, Mistral and many more. Mixtral has
 * routed experts for its feed-forward. */
#include "models/experts.h"

static value_id attention(decoder *d, value_id x) {
    x = decoder_attend(d, decoder_project(d, x, BIAS_OPTIONAL));
    return decoder_from_heads(d, x, BIAS_OPTIONAL);
}

static value_id mixture(decoder *d, value_id x) {
    /* transformers 5 renamed the module, and can save it under either name. */
    bool is_renamed = decoder_has(d, (names){"mlp.gate", NULL}, ".weight");
    expert_set set = experts_new(d, "num_experts_per_tok", decoder_ffn_width(d));
    notes_experts(d->loader, EXPERTS_NUMBERED);
    experts_read(d, &set, is_renamed ? "mlp.experts" : "block_sparse_moe.experts");
    value_id logits =
        experts_route(d, x, &set, is_renamed ? "mlp.gate" : "block_sparse_moe.gate", BIAS_NONE);
    return plan_experts(&d->loader->builder, x, logits, experts_op_of(&set));
}

static void read_settings(decoder *d, const char *defaults) {
    /* GGUF keeps the query and key rows in Meta's order, which transformers rearranged. */
    d->rotary_defaults.adjacent_pairs = true;
    decoder_read_settings(d, defaults);
}

void llama_build(decoder *d) {
    loader *l = d->loader;
    read_settings(d, "{}");
    /* GGUF also calls Mistral and Mixtral "llama". */
    if (l->is_gguf) decoder_read_window(d);
    bool is_mixtral = loader_count_or_zero(l, loader_setting(l, (names){NULL, "expert_count"}));
    if (d->window) d->traits->family = "mistral";
    if (is_mixtral) d->traits->family = "mixtral";
    decoder_build(d, attention, is_mixtral ? mixture : decoder_feed_forward);
}

void mistral_build(decoder *d) {
    read_settings(d, "{'sliding_window': 4096}");
    decoder_read_window(d);
    decoder_build(d, attention, decoder_feed_forward);
}

void mixtral_build(decoder *d) {
    read_settings(d, "{'rope_theta': 1e6, 'rms_norm_eps': 1e-5, 'num_experts': 8,"
                     " 'num_experts_per_tok': 2}");
    decoder_read_window(d);
    decoder_build(d, attention, mixture);
}
