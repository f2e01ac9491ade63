/* ModernBERT: norms before each part, rotary positions and a gated feed-forward. The first of every
 * three layers sees the whole text, and the others a window on both sides. */
#include <string.h>

#include "base/json.h"
#include "models/encoders/encoder.h"
#include "models/recipe.h"

static const char defaults[] = "{'layer_norm_eps': 1e-5, 'local_attention': 128, 'rope_theta': "
                               "160000, 'rope.freq_base': 160000}";

static bool has_bias(decoder *d, names part) { return decoder_has(d, part, ".bias"); }

static value_id norm(decoder *d, value_id x, const char *hugging_face, const char *gguf) {
    names part = {hugging_face, gguf};
    return encoder_norm(d, x, part, has_bias(d, part));
}

static value_id linear(decoder *d, value_id x, names part, int64_t columns) {
    return decoder_linear(d, x, part, d->traits->width, columns,
                          has_bias(d, part) ? BIAS_REQUIRED : BIAS_NONE);
}

static value_id attention(decoder *d, value_id x) {
    names fused = {"attn.Wqkv", "attn_qkv"};
    x = decoder_attend(d, encoder_project_fused(d, x, fused, has_bias(d, fused)));
    return linear(d, x, (names){"attn.Wo", "attn_output"},
                  (int64_t)d->attention.heads * d->attention.head_size);
}

/* One tensor holds the gate, and then the other matrix. */
static value_id feed_forward(decoder *d, value_id x) {
    int64_t inner = decoder_ffn_width(d), width = d->traits->width;
    weight both = decoder_matrix(d, (names){"mlp.Wi", "ffn_up"}, 2 * inner, width);
    gated_ffn_op ffn = {.gate = weight_pick_rows(both, 0, inner, 1),
                        .up = weight_pick_rows(both, inner, inner, 1),
                        .down = decoder_matrix(d, (names){"mlp.Wo", "ffn_down"}, width, inner),
                        .activation = d->activation};
    return plan_gated_ffn(&d->loader->builder, x, ffn);
}

static void read_windows(decoder *d) {
    loader *l = d->loader;
    d->window = loader_count_or_zero(
        l, loader_setting(l, (names){"local_attention", "attention.sliding_window"}));
    setting rule = loader_setting(
        l, (names){"global_attn_every_n_layers", "attention.sliding_window_pattern"});
    bool is_list = json_object_is_type(rule.value, json_type_array);
    d->pattern =
        (layer_pattern){.list = is_list ? rule : loader_setting(l, (names){"layer_types", NULL}),
                        .period = is_list ? 1 : loader_count(l, rule, 3),
                        .starts_full = true,
                        .other_type = "sliding_attention"};
}

/* A gate multiplies by something, so here by a norm that gives only ones. */
static value_id activate(decoder *d, value_id x) {
    plan_builder *builder = &d->loader->builder;
    int32_t width = d->traits->width;
    float *values = builder->failed ? NULL : plan_new_floats(builder, 2 * (int64_t)width);
    for (int32_t i = 0; values && i < width; i++) values[i] = 1;
    value_id ones =
        plan_layer_norm(builder, x, (layer_norm_op){values ? values + width : NULL, values, 1});
    return plan_gate(builder, x, ones, (activation){.kind = ACTIVATION_GELU_ERF});
}

static void finish_reranker(decoder *d, value_id x) {
    loader *l = d->loader;
    setting function = loader_setting(l, (names){"classifier_activation", NULL});
    if (strcmp(loader_text(l, function, "gelu"), "gelu") != 0)
        loader_refuse(l, function, "that activation in this family");
    /* llama.cpp's files do not say, and it takes the mean. */
    setting how = loader_setting(l, (names){"classifier_pooling", "classifier.pooling"});
    const char *mode = loader_text(l, how, l->is_gguf ? "mean" : "cls");
    if (strcmp(mode, "cls") != 0 && strcmp(mode, "mean") != 0)
        loader_refuse(l, how, "that pooling");
    notes_text(l, how.name, mode);
    d->traits->pooling = strcmp(mode, "cls") == 0 ? POOL_FIRST : POOL_MEAN;
    d->prefix = "";
    x = linear(d, recipe_pool(d, x), (names){"head.dense", "cls"}, d->traits->width);
    x = norm(d, activate(d, x), "head.norm", "cls.norm");
    encoder_finish_score(d, x, (names){"classifier", "cls.output"}, PAIR_ONE_SEPARATOR);
}

void modernbert_build(decoder *d) {
    plan_builder *builder = &d->loader->builder;
    d->table_name = "embeddings.tok_embeddings";
    d->rotary_defaults.differs_by_layer = true;
    json_object_object_del(d->loader->settings, "layer_norm_eps"); /* stated, but not used */
    encoder_alias_setting(d, "layer_norm_eps", "norm_eps");
    encoder_alias_setting(d, "rope_theta", "global_rope_theta");
    encoder_alias_setting(d, "rope_local_base_freq", "local_rope_theta");
    encoder_read_settings(d, "hidden_activation", defaults);
    read_windows(d);
    value_id x = norm(d, encoder_embed(d, "model."), "embeddings.norm", "token_embd_norm");
    while (decoder_next_layer(d)) {
        value_id normed = builder->layer ? norm(d, x, "attn_norm", "attn_norm") : x;
        x = plan_add(builder, x, attention(d, normed));
        x = plan_add(builder, x, feed_forward(d, norm(d, x, "mlp_norm", "ffn_norm")));
    }
    builder->layer = -1;
    x = norm(d, x, "final_norm", "output_norm");
    (encoder_is_reranker(d) ? finish_reranker : recipe_finish_embedding)(d, x);
}
