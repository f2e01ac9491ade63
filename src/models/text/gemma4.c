/* Gemma 4: Gemma 3's layout, with heads of their own shape in the full layers. One size has routed
 * experts beside each feed-forward. The small sizes give each layer an embedding of its own, and
 * their last layers read the keys and values of earlier ones. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "models/experts.h"
#include "models/heads/head.h"
#include "models/leftovers.h"
#include "models/text/gemma.h"

#define SHARED_DEFAULTS                                                                \
    "'head_dim': 256, 'global_head_dim': 512, 'tie_word_embeddings': true,"            \
    " 'per_layer_keys': {'head_dim': true, 'num_key_value_heads': true},"              \
    " 'rope_parameters': {'sliding_attention': {'rope_theta': 1e4}, 'full_attention':" \
    " {'rope_type': 'proportional', 'partial_rotary_factor': 0.25, 'rope_theta': 1e6}}"

typedef struct gemma4 {
    decoder *d;
    bool is_assistant;
    int32_t first_borrower; /* the first layer without keys and values of its own */
    /* The last attention that has them, by whether it is full; -1 before the first. */
    value_id lenders[2];
    attention_op lender_shapes[2];
    int64_t first_ffn_width;
    int32_t input_width;   /* of a layer's own embedding; 0 if there are none */
    value_id layer_inputs; /* all of those, side by side */
} gemma4;

static bool is_on(loader *l, const char *key) {
    return loader_flag(l, loader_setting(l, (names){key, NULL}), false);
}

/* ---- Attention ---- */

/* What transformers 5 writes for the current layer under per_layer_config, or else `usual`. */
static setting changed_for_layer(const loader *l, json_object *layers, setting usual) {
    json_object_iter layer;
    json_object_object_foreachC(layers, layer) {
        if (strtol(layer.key, NULL, 10) == l->builder.layer && json_get(layer.val, usual.key))
            return loader_member(layer.val, usual.key);
    }
    return usual;
}

static void read_heads(decoder *d) {
    loader *l = d->loader;
    setting kv_heads = loader_setting(l, (names){"num_key_value_heads", "attention.head_count_kv"});
    setting size = loader_setting(l, (names){"head_dim", "attention.key_length_swa"});
    json_object *layers = json_get_object(l->settings, "per_layer_config");
    if (layers) {
        kv_heads = changed_for_layer(l, layers, kv_heads);
        size = changed_for_layer(l, layers, size);
    } else if (d->is_full_layer) {
        setting fewer = loader_setting(l, (names){"num_global_key_value_heads", NULL});
        if (fewer.value && is_on(l, "attention_k_eq_v")) kv_heads = fewer;
        size = loader_setting(l, (names){"global_head_dim", "attention.key_length"});
    }
    decoder_read_heads(d, kv_heads, size);
    d->attention.scale = 1;
}

static value_id norm_without_gains(decoder *d, value_id x, int32_t group) {
    float *ones = plan_new_floats(&d->loader->builder, group);
    for (int32_t i = 0; ones && i < group; i++) ones[i] = 1;
    return plan_norm(&d->loader->builder, x, (norm_op){ones, group, d->epsilon});
}

static value_id own_attention(gemma4 *g, value_id x) {
    decoder *d = g->d;
    loader *l = d->loader;
    bool has_values = decoder_has(d, VALUE_NAMES, ".weight") ||
                      decoder_has(d, (names){NULL, "attn_qkv"}, ".weight");
    bool keys_are_values =
        d->is_full_layer && (l->is_gguf ? !has_values : is_on(l, "attention_k_eq_v"));
    if (keys_are_values) {
        notes_flag(l, (names){"attention_k_eq_v", NULL}, true);
        notes_count(l, (names){"num_global_key_value_heads", NULL}, d->attention.kv_heads);
    }
    projections p;
    p.q = decoder_to_heads(d, x, QUERY_NAMES, d->attention.heads, BIAS_OPTIONAL);
    p.v = p.k = decoder_to_heads(d, x, KEY_NAMES, d->attention.kv_heads, BIAS_OPTIONAL);
    if (!keys_are_values)
        p.v = decoder_to_heads(d, x, VALUE_NAMES, d->attention.kv_heads, BIAS_OPTIONAL);
    p.v = norm_without_gains(d, p.v, d->attention.head_size);
    g->lender_shapes[d->is_full_layer] = d->attention;
    return g->lenders[d->is_full_layer] = decoder_attend(d, decoder_norm_heads(d, p));
}

static value_id turned_queries(decoder *d, value_id x) {
    value_id q = decoder_to_heads(d, x, QUERY_NAMES, d->attention.heads, BIAS_OPTIONAL);
    return decoder_rotate(d, decoder_norm(d, q, QUERY_NORM_NAMES, d->attention.head_size));
}

/* Its token is the one after the last in the model's cache, and so takes one place of a window. */
static value_id assistant_attention(gemma4 *g, value_id x) {
    decoder *d = g->d;
    attention_op own = d->attention, lent = g->lender_shapes[d->is_full_layer];
    head_check_size(d, "head size", own.head_size, lent.head_size);
    head_check_size(d, "number of KV heads", own.kv_heads, lent.kv_heads);
    head_check_size(d, "sliding window", own.window, lent.window);
    if (own.window == 1) loader_fail(d->loader, LATHE_ERROR_FORMAT, "its sliding window is empty");
    if (own.window) own.window--;
    return plan_attention_to(&d->loader->builder, turned_queries(d, x),
                             g->lenders[d->is_full_layer], own);
}

static value_id borrowed_attention(gemma4 *g, value_id x) {
    if (g->is_assistant) return assistant_attention(g, x);
    decoder *d = g->d;
    loader *l = d->loader;
    value_id lender = g->lenders[d->is_full_layer];
    if (lender < 0 || g->lender_shapes[d->is_full_layer].head_size != d->attention.head_size)
        loader_reject(
            l, loader_setting(l, (names){"num_kv_shared_layers", "attention.shared_kv_layers"}),
            "few enough to leave an earlier layer of each kind");
    /* The published files keep these, although nothing reads them. */
    names unread[] = {KEY_NAMES, VALUE_NAMES, KEY_NORM_NAMES};
    for (size_t i = 0; i < COUNT_OF(unread); i++)
        loader_skip(l, decoder_name(d, unread[i], ".").text);
    return plan_borrowed_attention(&l->builder, turned_queries(d, x), lender);
}

/* ---- Feed-forward ---- */

static value_id routed_experts(decoder *d, value_id residual) {
    plan_builder *builder = &d->loader->builder;
    int32_t width = d->traits->width;
    int32_t ffn_width = decoder_count(d, "moe_intermediate_size", "expert_feed_forward_length");
    expert_set set = experts_new(d, "top_k_experts", ffn_width);
    notes_flag(d->loader, (names){"enable_moe_block", NULL}, true);
    notes_experts(d->loader, EXPERTS_FUSED);
    experts_read(d, &set, "experts");
    experts_op experts = experts_op_of(&set);
    experts.factors =
        decoder_vector(d, (names){"router.per_expert_scale", "ffn_down_exps.scale"}, "", set.count);

    float *gains = decoder_vector(d, (names){"router", "ffn_gate_inp"}, ".scale", width);
    for (int32_t i = 0; gains && i < width; i++) gains[i] /= sqrtf((float)width);
    value_id x = plan_norm(builder, residual, (norm_op){gains, width, d->epsilon});
    value_id logits = experts_route(d, x, &set, "router.proj", BIAS_NONE);
    x = gemma_norm(d, residual, "pre_feedforward_layernorm_2", "pre_ffw_norm_2");
    x = plan_experts(builder, x, logits, experts);
    return gemma_norm(d, x, "post_feedforward_layernorm_2", "post_ffw_norm_2");
}

static value_id feed_forward(gemma4 *g, value_id residual, bool is_borrower) {
    decoder *d = g->d;
    loader *l = d->loader;
    int64_t ffn_width = decoder_ffn_width(d); /* GGUF lists the doubled widths */
    if (is_borrower && is_on(l, "use_double_wide_mlp")) ffn_width *= 2;
    if (l->builder.layer == 0) g->first_ffn_width = ffn_width;
    notes_flag(l, (names){"use_double_wide_mlp", NULL}, ffn_width > g->first_ffn_width);
    value_id x = gemma_norm(d, residual, "pre_feedforward_layernorm", "ffn_norm");
    x = decoder_gated_ffn(d, x, (names){"mlp", ""}, ffn_width);
    if (is_on(l, "enable_moe_block") || decoder_has(d, (names){NULL, "ffn_gate_inp"}, ".weight")) {
        x = gemma_norm(d, x, "post_feedforward_layernorm_1", "post_ffw_norm_1");
        x = plan_add(&l->builder, x, routed_experts(d, residual));
    }
    return gemma_norm(d, x, "post_feedforward_layernorm", "post_ffw_norm");
}

/* ---- Each layer's own embedding ---- */

/* A second table's row, blended with a projection of the first's. */
static value_id embed_for_layers(const gemma4 *g, value_id embedded) {
    decoder *d = g->d;
    loader *l = d->loader;
    plan_builder *builder = &l->builder;
    const model_traits *t = d->traits;
    int64_t total = (int64_t)t->layers * g->input_width;
    setting rows = loader_setting(l, (names){"vocab_size_per_layer_input", NULL});
    if (loader_count(l, rows, t->vocabulary) != t->vocabulary)
        loader_refuse(l, rows, "a second table for another vocabulary");
    notes_count(l, rows.name, t->vocabulary);
    weight table = decoder_matrix(d, (names){"embed_tokens_per_layer", "per_layer_token_embd"},
                                  t->vocabulary, total);
    loader_refuse_column_order(l, &table, "embeddings");
    if (builder->failed) return embedded;

    value_id x =
        decoder_linear(d, embedded, (names){"per_layer_model_projection", "per_layer_model_proj"},
                       total, t->width, BIAS_NONE);
    x = plan_scale(builder, x, (scale_op){.factor = 1 / sqrtf((float)t->width)});
    x = decoder_norm(d, x, (names){"per_layer_projection_norm", "per_layer_proj_norm"},
                     g->input_width);
    value_id row = gemma_scale_embeddings(d, plan_embed(builder, table), &table, g->input_width);
    return plan_scale(builder, plan_add(builder, x, row), (scale_op){.factor = (float)M_SQRT1_2});
}

static value_id layer_input(const gemma4 *g, value_id residual) {
    decoder *d = g->d;
    plan_builder *builder = &d->loader->builder;
    int32_t width = d->traits->width, size = g->input_width;
    slice_op own = {builder->layer * size, size, d->traits->layers * size, NULL};
    value_id gate = decoder_linear(d, residual, (names){"per_layer_input_gate", "inp_gate"}, size,
                                   width, BIAS_NONE);
    value_id x = plan_gate(builder, gate, plan_slice(builder, g->layer_inputs, own), d->activation);
    x = decoder_linear(d, x, (names){"per_layer_projection", "proj"}, width, size, BIAS_NONE);
    return gemma_norm(d, x, "post_per_layer_input_norm", "post_norm");
}

/* ---- The model ---- */

static value_id layer(gemma4 *g, value_id residual) {
    decoder *d = g->d;
    plan_builder *builder = &d->loader->builder;
    bool is_borrower = builder->layer >= g->first_borrower;
    /* transformers makes the last layer full, whatever the list says. */
    if (builder->layer == d->traits->layers - 1) {
        d->is_full_layer = true;
        d->attention.window = 0;
    }
    read_heads(d);
    value_id x = gemma_norm(d, residual, "input_layernorm", "attn_norm");
    x = is_borrower ? borrowed_attention(g, x) : own_attention(g, x);
    x = decoder_from_heads(d, x, BIAS_OPTIONAL);
    x = gemma_norm(d, x, "post_attention_layernorm", "post_attention_norm");
    residual = plan_add(builder, residual, x);
    residual = plan_add(builder, residual, feed_forward(g, residual, is_borrower));
    if (g->input_width) residual = plan_add(builder, residual, layer_input(g, residual));

    names scalar = {"layer_scalar", "layer_output_scale.weight"};
    const float *factor = decoder_has(d, scalar, "") ? decoder_vector(d, scalar, "", 1) : NULL;
    return factor ? plan_scale(builder, residual, (scale_op){.factor = *factor}) : residual;
}

static void build(decoder *d, const char *model_type, const char *defaults) {
    loader *l = d->loader;
    notes_text(l, (names){"model_type", NULL}, model_type);
    gemma_read_settings(d, defaults);
    setting shared =
        loader_setting(l, (names){"num_kv_shared_layers", "attention.shared_kv_layers"});
    setting input_width = loader_setting(
        l, (names){"hidden_size_per_layer_input", "embedding_length_per_layer_input"});
    gemma4 g = {.d = d, .lenders = {-1, -1}, .input_width = loader_count_or_zero(l, input_width)};
    g.first_borrower = d->traits->layers - loader_count_or_zero(l, shared);
    if ((int64_t)g.input_width * d->traits->layers > INT32_MAX)
        loader_reject(l, input_width, "far smaller");

    value_id residual = decoder_embed(d);
    residual = gemma_scale_embeddings(d, residual, &d->table, d->traits->width);
    if (g.input_width) g.layer_inputs = embed_for_layers(&g, residual);
    while (decoder_next_layer(d)) residual = layer(&g, residual);
    gemma_finish(d, residual);
}

void gemma4_build(decoder *d) {
    build(d, "gemma4_text",
          "{'sliding_window': 512, 'hidden_size_per_layer_input': 256, " SHARED_DEFAULTS "}");
}

void gemma4_unified_build(decoder *d) {
    build(d, "gemma4_unified_text", "{'sliding_window': 1024, " SHARED_DEFAULTS "}");
}

/* ---- The assistant: a draft head whose layers all read the model's last two caches ---- */

static void find_lenders(gemma4 *g, const plan *model) {
    for (value_id value = 0; value < model->select; value++) {
        const op *o = &model->ops[value];
        if (o->kind != OP_ATTENTION || o->attention.borrows_cache) continue;
        g->lenders[!o->attention.window] = value;
        g->lender_shapes[!o->attention.window] = o->attention;
    }
}

static weight projection(decoder *d, names name, int64_t rows, int64_t columns) {
    return loader_matrix(d->loader, loader_name(d->loader, name), rows, columns);
}

void gemma4_assistant_build(decoder *d, const head_base *base) {
    loader *l = d->loader;
    plan_builder *builder = &l->builder;
    gemma4 g = {.d = d, .is_assistant = true};
    d->prefix = l->is_gguf ? "" : "model.";
    d->rotary_shift = 1;
    gemma_read_settings(d, "{'sliding_window': 512, " SHARED_DEFAULTS "}");
    int32_t outer = base->traits->width, width = d->traits->width;
    setting stated = l->is_gguf
                         ? loader_setting(l, (names){NULL, "embedding_length_out"})
                         : loader_member(model_file_config(l->source), "backbone_hidden_size");
    head_check_size(d, "width", loader_count(l, stated, outer), outer);
    head_check_size(d, "vocabulary", d->traits->vocabulary, base->traits->vocabulary);
    if (strncmp(base->traits->family, "gemma4", strlen("gemma4")) != 0)
        loader_fail(l, LATHE_ERROR_ARGUMENT, "an assistant needs a Gemma 4 model, and this is %s",
                    base->traits->family);
    find_lenders(&g, base->plan);

    value_id parts[2];
    parts[1] = head_begin(d, base, -1, outer);
    parts[0] = gemma_scale_embeddings(d, plan_embed(builder, base->table), &base->table, outer);
    weight inward = projection(d, (names){"pre_projection.weight", "nextn.pre_projection.weight"},
                               width, 2 * (int64_t)outer);
    value_id x =
        plan_linear(builder, plan_concat(builder, parts, 2), (linear_op){.matrix = inward});
    while (decoder_next_layer(d)) x = layer(&g, x);
    builder->layer = -1;
    x = gemma_norm(d, plan_select(builder, x), "norm", "output_norm");
    weight outward = projection(
        d, (names){"post_projection.weight", "nextn.post_projection.weight"}, outer, width);
    d->hidden = plan_linear(builder, x, (linear_op){.matrix = outward});
    names output = {loader_has(l, "lm_head.weight") ? "lm_head.weight"
                                                    : "model.embed_tokens.weight",
                    "token_embd.weight"};
    plan_linear(builder, x,
                (linear_op){.matrix = projection(d, output, base->traits->vocabulary, width)});
    /* The small sizes can shortlist tokens with these. All logits are computed instead. */
    loader_skip(l, "masked_emb");
    if (!builder->failed) leftovers_check(l, d->traits);
}
