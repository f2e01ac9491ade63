#include "models/encoders/encoder.h"

#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "models/recipe.h"

void encoder_alias_setting(decoder *d, const char *key, const char *other) {
    loader *l = d->loader;
    json_object *value = json_get(l->settings, other);
    if (l->is_gguf || !value || json_get(l->settings, key)) return;
    if (json_edit_set(l->settings, key, json_object_get(value), NULL) != LATHE_OK)
        loader_fail(l, LATHE_ERROR_MEMORY, "out of memory");
}

static void read_activation(decoder *d, const char *key) {
    static const struct {
        const char *name;
        activation_kind kind;
    } kinds[] = {
        {"gelu", ACTIVATION_GELU_ERF},
        {"gelu_new", ACTIVATION_GELU},
        {"gelu_pytorch_tanh", ACTIVATION_GELU},
        {"silu", ACTIVATION_SILU},
        {"swish", ACTIVATION_SILU},
        {"swiglu", ACTIVATION_SILU},
    };
    loader *l = d->loader;
    setting named = loader_setting(l, (names){key, "hidden_activation"});
    const char *function = loader_text(l, named, "gelu");
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (strcmp(function, kinds[i].name) != 0) continue;
        d->activation.kind = kinds[i].kind;
        if (i > 0) notes_text(l, (names){NULL, named.name.gguf}, function);
        return;
    }
    loader_refuse(l, named, "that activation in this family");
}

void encoder_read_settings(decoder *d, const char *activation_key, const char *defaults) {
    loader *l = d->loader;
    d->traits->is_encoder = d->reads_own_activation = true;
    d->epsilon_name = (names){"layer_norm_eps", "attention.layer_norm_epsilon"};
    decoder_read_settings(d, defaults);
    read_activation(d, activation_key);
    setting causal = loader_setting(l, (names){"is_decoder", "attention.causal"});
    if (json_object_get_boolean(causal.value))
        loader_refuse(l, causal, "causal attention in this family");
}

value_id encoder_embed(decoder *d, const char *task_prefix) {
    /* Heads for pretraining, and buffers that old versions of transformers saved. */
    static const char *const unused[] = {"cls.predictions.", "cls.seq_relationship.", "lm_head.",
                                         "decoder."};
    static const char *const buffers[] = {"embeddings.position_ids", "embeddings.token_type_ids"};
    loader *l = d->loader;
    names table = {d->table_name, "token_embd"};
    d->prefix = task_prefix;
    if (!decoder_has(d, table, ".weight")) d->prefix = "";
    for (size_t i = 0; i < COUNT_OF(unused); i++) loader_skip(l, unused[i]);
    for (size_t i = 0; !l->is_gguf && i < COUNT_OF(buffers); i++)
        loader_skip(l, decoder_name(d, (names){buffers[i], NULL}, "").text);
    d->table = decoder_matrix(d, table, d->traits->vocabulary, d->traits->width);
    loader_refuse_column_order(l, &d->table, "embeddings");
    l->builder.rounds_matrices = true;
    return plan_embed(&l->builder, d->table);
}

value_id encoder_norm(decoder *d, value_id x, names part, bool has_bias) {
    layer_norm_op norm = {decoder_vector(d, part, ".weight", d->traits->width), NULL, d->epsilon};
    if (has_bias) norm.biases = decoder_vector(d, part, ".bias", d->traits->width);
    return plan_layer_norm(&d->loader->builder, x, norm);
}

projections encoder_project_fused(decoder *d, value_id x, names part, bool has_bias) {
    const attention_op *a = &d->attention;
    int64_t q_rows = (int64_t)a->heads * a->head_size, rows = (int64_t)a->kv_heads * a->head_size;
    weight all = decoder_matrix(d, part, q_rows + 2 * rows, d->traits->width);
    const float *biases = has_bias ? decoder_vector(d, part, ".bias", all.rows) : NULL;
    value_id out[3];
    for (int64_t i = 0, first = 0; i < 3; first += i++ ? rows : q_rows)
        out[i] = plan_linear(&d->loader->builder, x,
                             (linear_op){weight_pick_rows(all, first, i ? rows : q_rows, 1),
                                         biases ? biases + first : NULL});
    return (projections){out[0], out[1], out[2]};
}

bool encoder_is_reranker(decoder *d) {
    loader *l = d->loader;
    if (l->is_gguf) return loader_has(l, "cls.weight") || loader_has(l, "cls.output.weight");
    if (recipe_names_class(l, "SequenceClassification")) return true;
    loader_skip(l, decoder_name(d, (names){"pooler.", NULL}, "").text);
    loader_skip(l, "head.");
    return false;
}

void encoder_finish_score(decoder *d, value_id x, names part, pair_form form) {
    const tensor *t = loader_find(d->loader, decoder_name(d, part, ".weight").text);
    if (t && tensor_row_count(t) != 1)
        loader_fail(d->loader, LATHE_ERROR_UNSUPPORTED,
                    "this is a classifier of %lld labels, and lathe runs only rerankers, which "
                    "have one; choose a reranker or an embedding model",
                    (long long)tensor_row_count(t));
    d->hidden = decoder_linear(d, x, part, 1, d->traits->width, BIAS_REQUIRED);
    recipe_read_scoring(d, form);
}
