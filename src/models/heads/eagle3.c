/* EAGLE-3: one Llama layer over a blend of three of the model's layers. It is trained apart from
 * the model, for any family, and usually knows only the commonest tokens. */
#include <string.h>

#include "base/json.h"
#include "models/heads/head.h"
#include "models/leftovers.h"

enum { TAPS = 3 };
/* Of a token that the head does not know: far below any other, yet a number. */
static const float UNKNOWN_LOGIT = -1e4F;

/* Outside the layer's own settings, which the speculators library nests. */
static setting outer_setting(const loader *l, const char *hugging_face, const char *gguf) {
    return l->is_gguf ? loader_setting(l, (names){NULL, gguf})
                      : loader_member(model_file_config(l->source), hugging_face);
}

static bool is_on(loader *l, const char *key) {
    return loader_flag(l, outer_setting(l, key, key), false);
}

/* The residual as it enters a layer, or leaves the last; -1 if there is no such layer. */
static value_id layer_input(const plan *p, int64_t layer) {
    for (value_id value = p->select - 1; value >= 0; value--) {
        const op *o = &p->ops[value];
        if (layer > 0 && o->layer == layer - 1) return value;
        if (layer == 0 && o->layer == 0 && o[-1].layer < 0) return o->inputs[0];
    }
    return -1;
}

static void find_taps(decoder *d, const head_base *base, value_id taps[TAPS]) {
    loader *l = d->loader;
    static const char key[] = "eagle_aux_hidden_state_layer_ids";
    int32_t layers = base->traits->layers;
    int64_t usual[TAPS] = {2, layers / 2, layers - 3};
    setting stated = outer_setting(l, key, "target_layers");
    /* NVIDIA's heads name the layers whose outputs they take. */
    bool names_outputs = !stated.value;
    if (names_outputs) stated = loader_member(outer_setting(l, "eagle_config", NULL).value, key);
    if (stated.value && json_length(stated.value) != TAPS)
        loader_reject(l, stated, "a list of three layers");
    for (int32_t i = 0; i < TAPS && !l->builder.failed; i++) {
        int64_t layer = usual[i];
        if (stated.value)
            layer =
                (int64_t)loader_count_or_zero(l, loader_for_layer(l, stated, i)) + names_outputs;
        taps[i] = layer_input(base->plan, layer);
        if (taps[i] < 0 || base->plan->ops[taps[i]].width != base->traits->width)
            loader_fail(l, LATHE_ERROR_ARGUMENT,
                        "it reads layer %lld, and the model has %d; use the head that was made for "
                        "this model",
                        (long long)layer, layers);
    }
}

static value_id blend_layers(decoder *d, const head_base *base) {
    loader *l = d->loader;
    int32_t width = base->traits->width;
    setting stated = outer_setting(l, "target_hidden_size", "target_hidden_size");
    head_check_size(d, "width", loader_count(l, stated, d->traits->width), width);
    value_id taps[TAPS] = {0};
    find_taps(d, base, taps);
    if (l->builder.failed) return 0;
    value_id x = plan_concat(&l->builder, taps, TAPS);
    if (is_on(l, "norm_before_fc"))
        x = decoder_norm(d, x, (names){"input_norm", "enc.output_norm"}, TAPS * width);
    return decoder_linear(d, x, (names){"fc", "fc"}, d->traits->width, TAPS * (int64_t)width,
                          BIAS_NONE);
}

/* The head's own matrix if it has one, and otherwise the model's. */
static weight own_or_shared(decoder *d, names part, int64_t rows, weight shared) {
    if (decoder_has(d, part, ".weight")) return decoder_matrix(d, part, rows, d->traits->width);
    head_check_size(d, "width", d->traits->width, shared.columns);
    head_check_size(d, "vocabulary", rows, shared.rows);
    return shared;
}

static void enter_layer(decoder *d) {
    loader *l = d->loader;
    bool is_unnumbered = loader_has(l, "midlayer.hidden_norm.weight");
    l->builder.layer = is_unnumbered ? -1 : 0;
    if (is_unnumbered) d->prefix = "midlayer.";
    if (loader_has(l, "model.layers.0.hidden_norm.weight")) d->prefix = "model.";
}

static value_id to_heads(decoder *d, value_id x, names part, int32_t heads) {
    return decoder_linear(d, x, part, (int64_t)heads * d->attention.head_size,
                          2 * (int64_t)d->traits->width, BIAS_OPTIONAL);
}

static value_id layer(decoder *d, value_id embedded, value_id features) {
    plan_builder *builder = &d->loader->builder;
    int32_t width = d->traits->width;
    enter_layer(d);
    value_id parts[2];
    parts[0] = decoder_norm(d, embedded, (names){"input_layernorm", "attn_norm"}, width);
    parts[1] = decoder_norm(d, features, (names){"hidden_norm", "attn_norm_2"}, width);
    value_id residual = is_on(d->loader, "norm_before_residual") ? parts[1] : features;
    value_id x = plan_concat(builder, parts, 2);
    projections p;
    p.q = to_heads(d, x, QUERY_NAMES, d->attention.heads);
    p.k = to_heads(d, x, KEY_NAMES, d->attention.kv_heads);
    p.v = to_heads(d, x, VALUE_NAMES, d->attention.kv_heads);
    x = decoder_from_heads(d, decoder_attend(d, p), BIAS_OPTIONAL);
    residual = plan_add(builder, residual, x);
    x = decoder_feed_forward(d, decoder_norm(d, residual, d->ffn_norm, width));
    residual = plan_add(builder, residual, x);
    builder->layer = -1;
    d->prefix = "";
    return residual;
}

/* For each of the model's tokens, the head's; or `known` if it has none. A folder's d2t holds what
 * to add to each of the head's ids, and GGUF's the sum. */
static const int32_t *read_token_order(loader *l, const tensor *map, int32_t vocabulary) {
    int64_t known = map->rank == 1 ? map->shape[0] : 0;
    bool is_whole = map->unsupported_type && strcmp(map->unsupported_type, "I64") == 0 &&
                    known > 0 && known <= vocabulary && map->bytes == known * sizeof(int64_t);
    int32_t *order = is_whole ? (int32_t *)plan_new_floats(&l->builder, vocabulary) : NULL;
    for (int32_t token = 0; order && token < vocabulary; token++) order[token] = (int32_t)known;
    for (int32_t own = 0; order && is_whole && own < known; own++) {
        uint64_t token;
        memcpy(&token, map->data + own * sizeof token, sizeof token);
        if (!l->is_gguf) token += (uint64_t)own;
        is_whole = token < (uint64_t)vocabulary && order[token] == known;
        if (is_whole) order[token] = own;
    }
    if (!is_whole)
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "tensor d2t should list, in 64-bit integers, different tokens among the "
                    "model's %d; use the head that was made for this model",
                    vocabulary);
    return order;
}

static void add_logits(decoder *d, const head_base *base, value_id x) {
    plan_builder *builder = &d->loader->builder;
    int32_t vocabulary = base->traits->vocabulary;
    const tensor *map = loader_find(d->loader, "d2t");
    const int32_t *order = map ? read_token_order(d->loader, map, vocabulary) : NULL;
    int32_t known = order ? (int32_t)map->shape[0] : vocabulary;
    weight output = own_or_shared(d, (names){"lm_head", "output"}, known, base->output);
    float *unknown = plan_new_floats(builder, 1);
    if (builder->failed) return;
    value_id parts[2] = {plan_linear(builder, x, (linear_op){.matrix = output})};
    if (!order) return;
    /* Any row serves for one more column, whose bias swamps it. */
    *unknown = UNKNOWN_LOGIT;
    parts[1] = plan_linear(builder, x, (linear_op){weight_pick_rows(output, 0, 1, 1), unknown});
    plan_slice(builder, plan_concat(builder, parts, 2),
               (slice_op){0, vocabulary, known + 1, order});
}

void eagle3_build(decoder *d, const head_base *base) {
    loader *l = d->loader;
    d->prefix = "";
    d->rotary_defaults.adjacent_pairs = true;
    decoder_read_settings(d, "{}");
    if (d->traits->layers != 1)
        loader_refuse(l, loader_setting(l, (names){"num_hidden_layers", "block_count"}),
                      "EAGLE-3 with several layers");
    value_id features = head_begin(d, base, blend_layers(d, base), d->traits->width);
    weight table = own_or_shared(d, (names){"embed_tokens", "token_embd"}, base->traits->vocabulary,
                                 base->table);
    loader_refuse_column_order(l, &table, "embeddings");
    value_id residual = layer(d, plan_embed(&l->builder, table), features);
    d->hidden = plan_select(&l->builder, residual);
    add_logits(d, base,
               decoder_norm(d, d->hidden, (names){"norm", "output_norm"}, d->traits->width));
    loader_skip(l, "d2t");
    loader_skip(l, "t2d");
    if (!l->builder.failed) leftovers_check(l, d->traits);
}
