/* BERT and its relatives, which normalise after each addition. XLM-RoBERTa counts positions from
 * past its padding id. MPNet does too, and biases scores by distance. nomic-bert has rotary
 * positions, a gated feed-forward and no biases in its matrices. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "models/encoders/encoder.h"
#include "models/recipe.h"

/* Hugging Face's names. The first models saved a norm's gains and biases as gamma and beta. */
static const tensor_alias aliases[] = {
    {"LayerNorm.weight", "LayerNorm.gamma"}, {"LayerNorm.bias", "LayerNorm.beta"}, {NULL, NULL}};

#define DEFAULTS "'layer_norm_eps': 1e-12, 'type_vocab_size': 2"
#define FUSED_NAMES ((names){"attn.Wqkv", "attn_qkv"})

/* ---- Positions and types ---- */

static void read_types(decoder *d, positions_op *tables) {
    names part = {"embeddings.token_type_embeddings", "token_types"};
    tensor_name name = decoder_name(d, part, ".weight");
    const tensor *t = loader_find(d->loader, name.text);
    if (!t && d->loader->is_gguf) return;
    tables->type_count = t ? (int32_t)min64(max64(tensor_row_count(t), 1), MAX_CONTEXT) : 1;
    tables->types = loader_floats(d->loader, name.text,
                                  (tensor_shape){2, {tables->type_count, d->traits->width}});
}

/* GGUF lacks the `unused` rows at the table's start. */
static void read_positions(decoder *d, int32_t unused, positions_op *tables) {
    loader *l = d->loader;
    int64_t width = d->traits->width, rows = d->traits->context;
    if (unused >= rows)
        loader_reject(l, loader_setting(l, (names){"pad_token_id", NULL}), "a position");
    tensor_name name =
        decoder_name(d, (names){"embeddings.position_embeddings", "position_embd"}, ".weight");
    const float *all = loader_floats(l, name.text, (tensor_shape){2, {rows, width}});
    if (!all) return;
    tables->positions = all + unused * width;
    tables->position_count = d->traits->context = (int32_t)(rows - unused);
    notes_count(l, (names){NULL, "context_length"}, tables->position_count);
    noted_tensor *noted = notes_last_tensor(l);
    if (!noted) return;
    noted->stored = weight_pick_rows(noted->stored, unused, tables->position_count, 1);
    noted->shape.sizes[0] = tables->position_count;
}

static int32_t rows_before_positions(decoder *d) {
    setting pad = loader_setting(d->loader, (names){"pad_token_id", NULL});
    return (int32_t)min64(loader_count_or_zero(d->loader, pad), MAX_CONTEXT) + 1;
}

/* As in T5: half of the buckets are for later keys, and half of each half for the nearest. */
static int32_t distance_bucket(int32_t offset) {
    enum { HALF = 16, EXACT = 8 };
    int32_t distance = abs(offset), bucket = distance;
    if (distance >= EXACT) /* buckets widen up to a distance of 128 */
        bucket = (int32_t)min64(EXACT + (int32_t)(2 * log2((double)distance / EXACT)), HALF - 1);
    return bucket + (offset > 0 ? HALF : 0);
}

static void read_distance_biases(decoder *d) {
    loader *l = d->loader;
    int64_t heads = d->attention.heads, longest = d->traits->context, count = 2 * longest - 1;
    tensor_name name =
        decoder_name(d, (names){"encoder.relative_attention_bias", "attn_rel_b"}, ".weight");
    const float *table = loader_floats(l, name.text, (tensor_shape){2, {32, heads}});
    if (heads * count > INT32_MAX) loader_fail(l, LATHE_ERROR_FORMAT, "it has too many positions");
    float *biases =
        l->status == LATHE_OK && table ? plan_new_floats(&l->builder, heads * count) : NULL;
    for (int64_t i = 0; biases && i < heads * count; i++)
        biases[i] = table[distance_bucket((int32_t)(i % count - longest + 1)) * heads + i / count];
    d->distance_biases = biases;
}

/* ---- Layers ---- */

typedef struct bert_names {
    const char *query, *key, *value, *output, *attention_norm;
} bert_names;

static const bert_names BERT = {"attention.self.query", "attention.self.key",
                                "attention.self.value", "attention.output.dense",
                                "attention.output.LayerNorm"};
static const bert_names MPNET = {"attention.attn.q", "attention.attn.k", "attention.attn.v",
                                 "attention.attn.o", "attention.LayerNorm"};

static value_id add_and_norm(decoder *d, value_id x, value_id added, names norm) {
    return encoder_norm(d, plan_add(&d->loader->builder, x, added), norm, true);
}

static value_id bert_layer(decoder *d, value_id x, const bert_names *n) {
    int32_t width = d->traits->width, heads = d->attention.heads, inner = decoder_ffn_width(d);
    projections p;
    p.q = decoder_to_heads(d, x, (names){n->query, "attn_q"}, heads, BIAS_REQUIRED);
    p.k = decoder_to_heads(d, x, (names){n->key, "attn_k"}, d->attention.kv_heads, BIAS_REQUIRED);
    p.v = decoder_to_heads(d, x, (names){n->value, "attn_v"}, d->attention.kv_heads, BIAS_REQUIRED);
    value_id attended =
        decoder_linear(d, decoder_attend_both_ways(d, p), (names){n->output, "attn_output"}, width,
                       (int64_t)heads * d->attention.head_size, BIAS_REQUIRED);
    x = add_and_norm(d, x, attended, (names){n->attention_norm, "attn_output_norm"});

    names up = {"intermediate.dense", "ffn_up"}, down = {"output.dense", "ffn_down"};
    gated_ffn_op ffn = {.activation = d->activation};
    ffn.up = decoder_matrix(d, up, inner, width);
    ffn.up_bias = decoder_vector(d, up, ".bias", inner);
    ffn.down = decoder_matrix(d, down, width, inner);
    ffn.down_bias = decoder_vector(d, down, ".bias", width);
    loader_refuse_column_order(d->loader, &ffn.down, "feed-forwards without a gate");
    return add_and_norm(d, x, plan_gated_ffn(&d->loader->builder, x, ffn),
                        (names){"output.LayerNorm", "layer_output_norm"});
}

static value_id nomic_layer(decoder *d, value_id x) {
    int32_t width = d->traits->width, inner = decoder_ffn_width(d);
    projections p = decoder_has(d, QUERY_NAMES, ".weight")
                        ? decoder_project(d, x, BIAS_NONE)
                        : encoder_project_fused(d, x, FUSED_NAMES, false);
    value_id attended =
        decoder_linear(d, decoder_attend(d, p), (names){"attn.out_proj", "attn_output"}, width,
                       (int64_t)d->attention.heads * d->attention.head_size, BIAS_NONE);
    x = add_and_norm(d, x, attended, (names){"norm1", "attn_output_norm"});
    gated_ffn_op ffn = {.activation = d->activation};
    ffn.gate = decoder_matrix(d, (names){"mlp.fc12", "ffn_gate"}, inner, width);
    ffn.up = decoder_matrix(d, (names){"mlp.fc11", "ffn_up"}, inner, width);
    ffn.down = decoder_matrix(d, (names){"mlp.fc2", "ffn_down"}, width, inner);
    return add_and_norm(d, x, plan_gated_ffn(&d->loader->builder, x, ffn),
                        (names){"norm2", "layer_output_norm"});
}

/* ---- The whole model ---- */

/* A reranker scores the first row, after one more layer with tanh. */
static void finish(decoder *d, value_id x, pair_form form) {
    loader *l = d->loader;
    l->builder.layer = -1;
    if (!encoder_is_reranker(d)) {
        recipe_finish_embedding(d, x);
        return;
    }
    if (l->is_gguf && !loader_has(l, "cls.weight"))
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "this reranker's converter left its pooler out, so its scores would be wrong; "
                    "use the safetensors, or make the GGUF file with lathe convert");
    d->traits->pooling = POOL_FIRST;
    x = recipe_pool(d, x);
    bool has_pooler = form == PAIR_ONE_SEPARATOR;
    if (!has_pooler) d->prefix = "";
    x = decoder_linear(d, x, (names){has_pooler ? "pooler.dense" : "classifier.dense", "cls"},
                       d->traits->width, d->traits->width, BIAS_REQUIRED);
    x = plan_scale(&l->builder, x, (scale_op){1, 1});
    d->prefix = "";
    encoder_finish_score(
        d, x, (names){has_pooler ? "classifier" : "classifier.out_proj", "cls.output"}, form);
}

static void build(decoder *d, const char *task_prefix, const bert_names *n, pair_form form) {
    loader *l = d->loader;
    if (!l->is_gguf) l->aliases = aliases;
    d->table_name = "embeddings.word_embeddings";
    d->layers_name = "encoder.layer";
    encoder_read_settings(d, "hidden_act", "{" DEFAULTS ", 'pad_token_id': 1}");
    setting kind = loader_setting(l, (names){"position_embedding_type", NULL});
    if (strcmp(loader_text(l, kind, "absolute"), "absolute") != 0)
        loader_refuse(l, kind, "positions of that kind");
    value_id x = encoder_embed(d, task_prefix);
    positions_op tables = {0};
    if (n != &MPNET) read_types(d, &tables);
    read_positions(d, form == PAIR_TWO_SEPARATORS && !l->is_gguf ? rows_before_positions(d) : 0,
                   &tables);
    if (n == &MPNET) read_distance_biases(d);
    x = plan_positions(&l->builder, x, tables);
    x = encoder_norm(d, x, (names){"embeddings.LayerNorm", "token_embd_norm"}, true);
    while (decoder_next_layer(d)) x = bert_layer(d, x, n);
    finish(d, x, form);
}

/* GGUF calls RoBERTa "bert" too. It tells a pair's texts apart by separators, and has one type. */
void bert_build(decoder *d) {
    const tensor *types = loader_find(d->loader, "token_types.weight");
    bool is_roberta = types && tensor_row_count(types) == 1;
    build(d, "bert.", &BERT, is_roberta ? PAIR_TWO_SEPARATORS : PAIR_ONE_SEPARATOR);
}

void roberta_build(decoder *d) { build(d, "roberta.", &BERT, PAIR_TWO_SEPARATORS); }
void mpnet_build(decoder *d) { build(d, "mpnet.", &MPNET, PAIR_TWO_SEPARATORS); }

/* Its makers' own code has GPT-2's names for the settings, and switches that they left off. */
static void adapt_nomic_settings(decoder *d) {
    static const char *const spellings[][2] = {
        {"hidden_size", "n_embd"},
        {"num_attention_heads", "n_head"},
        {"num_hidden_layers", "n_layer"},
        {"intermediate_size", "n_inner"},
        {"layer_norm_eps", "layer_norm_epsilon"},
        {"rope_theta", "rotary_emb_base"},
        {"hidden_act", "activation_function"},
        {"max_position_embeddings", "max_trained_positions"},
    };
    static const char *const switches[] = {"prenorm",
                                           "parallel_block",
                                           "use_rms_norm",
                                           "causal",
                                           "rotary_emb_interleaved",
                                           "rotary_emb_scale_base",
                                           "moe_every_n_layers"};
    loader *l = d->loader;
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        encoder_alias_setting(d, spellings[i][0], spellings[i][1]);
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        setting s = loader_setting(l, (names){switches[i], NULL});
        if (json_object_get_boolean(s.value)) loader_refuse(l, s, "that in this family");
    }
    setting share = loader_setting(l, (names){"rotary_emb_fraction", NULL});
    if (share.value && json_object_get_double(share.value) != 1)
        loader_refuse(l, share, "partial rotation in this family");
}

void nomic_bert_build(decoder *d) {
    loader *l = d->loader;
    d->table_name = "embeddings.word_embeddings";
    d->layers_name = "encoder.layers";
    adapt_nomic_settings(d);
    encoder_read_settings(d, "hidden_act",
                          "{" DEFAULTS ", 'hidden_act': 'silu', 'hidden_activation': 'silu',"
                          " 'rope_theta': 1000, 'rope.freq_base': 1000,"
                          " 'max_position_embeddings': 2048}");
    value_id x = encoder_embed(d, loader_has(l, "bert.emb_ln.weight") ? "bert." : "nomic_bert.");
    positions_op tables = {0};
    read_types(d, &tables);
    x = plan_positions(&l->builder, x, tables);
    x = encoder_norm(d, x, (names){"emb_ln", "token_embd_norm"}, true);
    while (decoder_next_layer(d)) x = nomic_layer(d, x);
    finish(d, x, PAIR_ONE_SEPARATOR);
}
