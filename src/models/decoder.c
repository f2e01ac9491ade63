#include "models/decoder.h"

#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "models/recipe.h"

/* ---- Tensors ---- */

static tensor_name spell(const char *prefix, const char *layers, int32_t layer, const char *part,
                         const char *ending) {
    tensor_name name;
    if (layer < 0)
        snprintf(name.text, sizeof name.text, "%s%s%s", prefix, part, ending);
    else
        snprintf(name.text, sizeof name.text, "%s%s.%d.%s%s", prefix, layers, layer, part, ending);
    return name;
}

tensor_name decoder_name(const decoder *d, names part, const char *ending) {
    loader *l = d->loader;
    int32_t layer = l->builder.layer;
    tensor_name name =
        spell(d->prefix, l->is_gguf ? "blk" : d->layers_name, layer, loader_name(l, part), ending);
    if (l->notes && part.hugging_face && part.gguf)
        notes_spelling(l, name.text,
                       (names){spell("model.", "layers", layer, part.hugging_face, ending).text,
                               spell("", "blk", layer, part.gguf, ending).text});
    return name;
}

bool decoder_has(const decoder *d, names part, const char *ending) {
    return loader_name(d->loader, part) &&
           loader_has(d->loader, decoder_name(d, part, ending).text);
}

weight decoder_matrix(decoder *d, names part, int64_t rows, int64_t columns) {
    return loader_matrix(d->loader, decoder_name(d, part, ".weight").text, rows, columns);
}

float *decoder_vector(decoder *d, names part, const char *ending, int64_t length) {
    return loader_vector(d->loader, decoder_name(d, part, ending).text, length);
}

void decoder_imply_vector(decoder *d, const char *gguf, const float *values, int64_t length) {
    notes_implied_vector(d->loader,
                         spell("", "blk", d->loader->builder.layer, gguf, ".weight").text, values,
                         length);
}

/* Conversion sees the piece that was just cut from a fused tensor as a tensor of its own. */
static void note_piece(decoder *d, names part, const char *ending, tensor_shape shape,
                       weight piece) {
    int32_t layer = d->loader->builder.layer;
    notes_piece(d->loader,
                (names){spell("model.", "layers", layer, part.hugging_face, ending).text,
                        spell("", "blk", layer, part.gguf, ending).text},
                shape, piece);
}

weight decoder_matrix_within(decoder *d, fused_place place, names part, int64_t rows,
                             int64_t columns) {
    if (!decoder_has(d, place.tensor, ".weight")) return decoder_matrix(d, part, rows, columns);
    weight all = decoder_matrix(d, place.tensor, place.rows, columns);
    weight piece = weight_pick_rows(all, place.first, rows, 1);
    note_piece(d, part, ".weight", (tensor_shape){2, {rows, columns}}, piece);
    return piece;
}

static const float *bias_within(decoder *d, fused_place place, names part, int64_t length) {
    if (!decoder_has(d, place.tensor, ".bias")) return decoder_vector(d, part, ".bias", length);
    const float *all = decoder_vector(d, place.tensor, ".bias", place.rows);
    if (!all) return NULL;
    weight piece = {.type = TYPE_F32, .rows = 1, .columns = length};
    piece.data = (const uint8_t *)(all + place.first);
    note_piece(d, part, ".bias", (tensor_shape){1, {length}}, piece);
    return all + place.first;
}

static value_id linear_within(decoder *d, value_id x, fused_place place, names part, int64_t rows,
                              int64_t columns, bias_rule bias) {
    loader *l = d->loader;
    linear_op linear = {.matrix = decoder_matrix_within(d, place, part, rows, columns)};
    bool stated = l->is_gguf
                      ? decoder_has(d, part, ".bias") || decoder_has(d, place.tensor, ".bias")
                      : loader_flag(l, loader_setting(l, (names){"attention_bias", NULL}), false);
    if (bias == BIAS_OPTIONAL) notes_flag(l, (names){"attention_bias", NULL}, stated);
    if (bias == BIAS_REQUIRED || (bias == BIAS_OPTIONAL && stated))
        linear.bias = bias_within(d, place, part, rows);
    return plan_linear(&l->builder, x, linear);
}

value_id decoder_linear(decoder *d, value_id x, names part, int64_t rows, int64_t columns,
                        bias_rule bias) {
    return linear_within(d, x, (fused_place){0}, part, rows, columns, bias);
}

const float *decoder_gains(decoder *d, names part, int32_t count) {
    float *gains = decoder_vector(d, part, ".weight", count);
    float offset = d->loader->is_gguf || d->gains_have_offset ? 0 : d->gain_offset;
    for (int32_t i = 0; gains && i < count; i++) gains[i] += offset;
    noted_tensor *noted = notes_last_tensor(d->loader);
    if (noted) {
        noted->is_gain = true;
        noted->added = offset;
    }
    return gains;
}

value_id decoder_norm(decoder *d, value_id x, names part, int32_t group) {
    const float *gains = decoder_gains(d, part, group);
    return plan_norm(&d->loader->builder, x, (norm_op){gains, group, d->epsilon});
}

/* ---- Attention ---- */

static fused_place place_in_qkv(const decoder *d, names part) {
    const attention_op *a = &d->attention;
    int64_t q_rows = (int64_t)a->heads * a->head_size * (d->has_query_gates ? 2 : 1);
    int64_t kv_rows = (int64_t)a->kv_heads * a->head_size;
    fused_place place = {{NULL, "attn_qkv"}, 0, q_rows + 2 * kv_rows};
    if (strcmp(part.gguf, KEY_NAMES.gguf) == 0) place.first = q_rows;
    if (strcmp(part.gguf, VALUE_NAMES.gguf) == 0) place.first = q_rows + kv_rows;
    return place;
}

value_id decoder_to_heads(decoder *d, value_id x, names part, int32_t heads, bias_rule bias) {
    return linear_within(d, x, place_in_qkv(d, part), part, (int64_t)heads * d->attention.head_size,
                         d->traits->width, bias);
}

projections decoder_project(decoder *d, value_id x, bias_rule bias) {
    projections p;
    p.q = decoder_to_heads(d, x, QUERY_NAMES, d->attention.heads, bias);
    p.k = decoder_to_heads(d, x, KEY_NAMES, d->attention.kv_heads, bias);
    p.v = decoder_to_heads(d, x, VALUE_NAMES, d->attention.kv_heads, bias);
    return p;
}

projections decoder_norm_heads(decoder *d, projections p) {
    p.q = decoder_norm(d, p.q, QUERY_NORM_NAMES, d->attention.head_size);
    p.k = decoder_norm(d, p.k, KEY_NORM_NAMES, d->attention.head_size);
    return p;
}

value_id decoder_rotate(decoder *d, value_id x) {
    bool is_sliding = d->rotary_defaults.differs_by_layer && !d->is_full_layer;
    rotary_op *rotary = &d->rotaries[is_sliding];
    if (rotary->head_size != d->attention.head_size)
        *rotary = rotary_read(d->loader, d->rotary_defaults, is_sliding, d->attention.head_size,
                              &d->traits->context);
    rotary->shift = d->rotary_shift;
    return plan_rotary(&d->loader->builder, x, *rotary);
}

value_id decoder_attend_both_ways(decoder *d, projections p) {
    const attention_op *a = &d->attention;
    if (a->window == 1)
        loader_fail(d->loader, LATHE_ERROR_FORMAT, "its window of one token is too narrow");
    span_attention_op both = {a->heads,
                              a->kv_heads,
                              a->head_size,
                              a->scale,
                              .reach = a->window / 2,
                              .biases = d->distance_biases,
                              .longest = d->traits->context};
    return plan_span_attention(&d->loader->builder, p.q, p.k, p.v, both);
}

value_id decoder_attend(decoder *d, projections p) {
    p.q = decoder_rotate(d, p.q);
    p.k = decoder_rotate(d, p.k);
    if (d->traits->is_encoder) return decoder_attend_both_ways(d, p);
    return plan_attention(&d->loader->builder, p.q, p.k, p.v, d->attention);
}

value_id decoder_from_heads(decoder *d, value_id x, bias_rule bias) {
    return decoder_linear(d, x, (names){"self_attn.o_proj", "attn_output"}, d->traits->width,
                          (int64_t)d->attention.heads * d->attention.head_size, bias);
}

/* ---- Feed-forward ---- */

static weight ffn_matrix(decoder *d, names module, const char *role, int64_t rows,
                         int64_t columns) {
    char hugging_face[48], gguf[48];
    snprintf(hugging_face, sizeof hugging_face, "%s.%s_proj", module.hugging_face, role);
    snprintf(gguf, sizeof gguf, "ffn_%s%s", role, module.gguf);
    return decoder_matrix(d, (names){hugging_face, gguf}, rows, columns);
}

value_id decoder_gated_ffn(decoder *d, value_id x, names module, int64_t ffn_width) {
    int32_t width = d->traits->width;
    gated_ffn_op ffn = {.activation = d->activation};
    ffn.gate = ffn_matrix(d, module, "gate", ffn_width, width);
    ffn.up = ffn_matrix(d, module, "up", ffn_width, width);
    ffn.down = ffn_matrix(d, module, "down", width, ffn_width);
    return plan_gated_ffn(&d->loader->builder, x, ffn);
}

value_id decoder_ungated_ffn(decoder *d, value_id x, names module, int64_t ffn_width) {
    gated_ffn_op ffn = {.activation = d->activation};
    ffn.up = ffn_matrix(d, module, "up", ffn_width, d->traits->width);
    ffn.down = ffn_matrix(d, module, "down", d->traits->width, ffn_width);
    loader_refuse_column_order(d->loader, &ffn.down, "feed-forwards without a gate");
    return plan_gated_ffn(&d->loader->builder, x, ffn);
}

value_id decoder_feed_forward(decoder *d, value_id x) {
    return decoder_gated_ffn(d, x, (names){"mlp", ""}, decoder_ffn_width(d));
}

/* ---- The whole model ---- */

/* Whether one matrix may serve as table and head. GGUF ties them by leaving the head out. */
static bool has_tied_head(loader *l) {
    static const char key[] = "tie_word_embeddings";
    setting outer = loader_member(model_file_config(l->source), key);
    return loader_flag(l, outer.value ? outer : loader_setting(l, (names){key, NULL}), l->is_gguf);
}

static const char *head_name(const decoder *d) {
    if (strcmp(d->prefix, "language_model.model.") == 0) return "language_model.lm_head.weight";
    return loader_name(d->loader, (names){"lm_head.weight", "output.weight"});
}

/* A model saved without its head, as embedding models are, has no "model." in its names. */
static const char *find_prefix(const loader *l, const char *table_name) {
    static const char *const prefixes[] = {"model.",          "model.language_model.",
                                           "backbone.",       "language_model.model.",
                                           "language_model.", ""};
    if (l->is_gguf) return "";
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        tensor_name name;
        snprintf(name.text, sizeof name.text, "%snorm.weight", prefixes[i]);
        if (loader_has(l, name.text)) return prefixes[i];
        snprintf(name.text, sizeof name.text, "%s%s.weight", prefixes[i], table_name);
        if (loader_has(l, name.text)) return prefixes[i];
    }
    return prefixes[0];
}

value_id decoder_embed(decoder *d) {
    loader *l = d->loader;
    d->prefix = find_prefix(l, d->table_name);
    if (l->notes) l->notes->table_name = d->table_name;
    tensor_name name = decoder_name(d, (names){d->table_name, "token_embd"}, ".weight");
    /* safetensors stores tied tensors once, and its own save_model keeps the head's name. */
    bool is_under_head =
        !l->is_gguf && !loader_has(l, name.text) && loader_has(l, head_name(d)) && has_tied_head(l);
    d->table = loader_matrix(l, is_under_head ? head_name(d) : name.text, d->traits->vocabulary,
                             d->traits->width);
    loader_refuse_column_order(l, &d->table, "embeddings");
    return plan_embed(&l->builder, d->table);
}

weight decoder_output_head(decoder *d) {
    loader *l = d->loader;
    if (!loader_has(l, head_name(d))) {
        if (has_tied_head(l)) return d->table;
        d->traits->lacks_head = !*d->prefix || strcmp(d->prefix, "language_model.") == 0;
        if (d->traits->lacks_head) return d->table;
    }
    return loader_matrix(l, head_name(d), d->table.rows, d->table.columns);
}

value_id decoder_finish_with(decoder *d, value_id residual, layer_part *final_norm) {
    plan_builder *builder = &d->loader->builder;
    d->traits->context = (int32_t)min64(d->traits->context, d->context_limit);
    builder->layer = -1;
    if (d->traits->is_encoder) {
        recipe_finish_embedding(d, final_norm(d, residual));
        return d->hidden;
    }
    d->hidden = final_norm(d, plan_select(builder, residual));
    if (recipe_finish_causal_score(d)) return d->hidden;
    return plan_linear(builder, d->hidden, (linear_op){.matrix = decoder_output_head(d)});
}

static value_id usual_final_norm(decoder *d, value_id x) {
    return decoder_norm(d, x, (names){"norm", "output_norm"}, d->traits->width);
}

value_id decoder_finish(decoder *d, value_id residual) {
    return decoder_finish_with(d, residual, usual_final_norm);
}

value_id decoder_layer(decoder *d, value_id residual, layer_part *attention,
                       layer_part *feed_forward) {
    plan_builder *builder = &d->loader->builder;
    int32_t width = d->traits->width;
    value_id x = decoder_norm(d, residual, (names){"input_layernorm", "attn_norm"}, width);
    residual = plan_add(builder, residual, attention(d, x));
    x = decoder_norm(d, residual, d->ffn_norm, width);
    return plan_add(builder, residual, feed_forward(d, x));
}

void decoder_build(decoder *d, layer_part *attention, layer_part *feed_forward) {
    value_id residual = decoder_embed(d);
    while (decoder_next_layer(d)) residual = decoder_layer(d, residual, attention, feed_forward);
    decoder_finish(d, residual);
}
