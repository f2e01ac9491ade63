/* Qwen4-Exp: the layers of Qwen3.5 with experts, on several residual streams. Each part reads a
 * gated mix of the streams, and adds its result to each in a share of its own. Attention sees the
 * groups of positions that an indexer chooses. Some layers first add an embedding of the last few
 * tokens. */
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "models/ngram_table.h"
#include "models/recurrent.h"
#include "models/text/qwen3_5.h"
#include "plan/ngrams.h"
#include "plan/step.h"

enum { MAX_STREAMS = 64, MAX_STREAMS_WIDTH = 1 << 24, PUBLISHED_GROUP_SIZE = 4 };

static const char defaults[] =
    "{'head_dim': 256, 'partial_rotary_factor': 0.25, 'linear_conv_kernel_dim': 4,"
    " 'num_experts_per_tok': 10, 'mrope_section': [11, 11, 10], 'hc_count': 4, 'hc_lowrank': 320,"
    " 'ngram_size': 3, 'heads_per_ngram': 8, 'ple_conv_kernel_size': 4}";

static const activation sigmoid_gate = {.kind = ACTIVATION_SIGMOID};

/* ---- Streams ---- */

static streams_op streams_of(decoder *d, streams_work work) {
    loader *l = d->loader;
    setting stated = loader_setting(l, (names){"hc_count", "hyper_connection.count"});
    int32_t count = loader_count(l, stated, REQUIRED);
    if (count < 2 || count > MAX_STREAMS || d->traits->width > MAX_STREAMS_WIDTH / count) {
        loader_refuse(l, stated, "fewer than 2 streams, over 64, or over 2^24 columns in all");
        count = 1;
    }
    return (streams_op){work, count, d->traits->width, NULL, 0};
}

static int32_t streams_width(decoder *d) {
    return streams_of(d, STREAMS_NORM).count * d->traits->width;
}

/* Each stream starts as the embedding. */
static value_id start_streams(decoder *d, value_id x) {
    plan_builder *builder = &d->loader->builder;
    int32_t width = streams_width(d);
    int32_t *order = builder->failed ? NULL : (int32_t *)plan_new_floats(builder, width);
    if (!order) return x;
    for (int32_t i = 0; i < width; i++) order[i] = i % d->traits->width;
    return plan_slice(builder, x, (slice_op){0, width, d->traits->width, order});
}

static value_id norm_streams(decoder *d, value_id streams, names part) {
    streams_op norm = streams_of(d, STREAMS_NORM);
    norm.gains = decoder_gains(d, part, streams_width(d));
    norm.epsilon = d->epsilon;
    return plan_streams(&d->loader->builder, norm, (value_id[]){streams});
}

typedef struct part_name {
    char hugging_face[64], gguf[32];
} part_name;

static names part_of(names module, const char *hugging_face, const char *gguf, part_name *room) {
    snprintf(room->hugging_face, sizeof room->hugging_face, "%s.%s", module.hugging_face,
             hugging_face);
    snprintf(room->gguf, sizeof room->gguf, "%s_%s", module.gguf, gguf);
    return (names){room->hugging_face, room->gguf};
}

static value_id project_within(decoder *d, value_id x, fused_place place, names part, int64_t rows,
                               int64_t columns) {
    weight matrix = decoder_matrix_within(d, place, part, rows, columns);
    return plan_linear(&d->loader->builder, x, (linear_op){.matrix = matrix});
}

/* Gives a part's input. If `shares` is not NULL, it gets the logits of the streams' shares in that
 * part's result. */
static value_id mix_streams(decoder *d, value_id streams, names module, value_id *shares) {
    plan_builder *builder = &d->loader->builder;
    streams_op mix = streams_of(d, STREAMS_MIX);
    int64_t width = streams_width(d),
            rank = decoder_count(d, "hc_lowrank", "hyper_connection.low_rank");
    part_name name, both;
    value_id normed = norm_streams(d, streams, part_of(module, "hc_norm", "norm", &name));
    fused_place place = {
        {NULL, part_of(module, "", "down_inject", &both).gguf}, 0, rank + mix.count};
    value_id x = project_within(
        d, normed, place, part_of(module, "input_mix_weight_down", "down", &name), rank, width);
    place.first = rank;
    if (shares)
        *shares = project_within(d, normed, place,
                                 part_of(module, "block_inject_weight", "inject", &name), mix.count,
                                 width);
    x = plan_scale(builder, x, (scale_op){.factor = 1 / (float)mix.count});
    x = plan_gate(builder, x, x, sigmoid_gate); /* which is its SiLU */
    x = decoder_linear(d, x, part_of(module, "input_mix_weight_up", "up", &name), width, rank,
                       BIAS_NONE);
    return plan_streams(builder, mix, (value_id[]){normed, x});
}

static value_id add_part(decoder *d, value_id streams, names module, layer_part *part) {
    value_id shares, x = mix_streams(d, streams, module, &shares);
    x = part(d, x);
    return plan_streams(&d->loader->builder, streams_of(d, STREAMS_ADD),
                        (value_id[]){streams, x, shares});
}

static value_id final_mix(decoder *d, value_id streams) {
    return mix_streams(d, streams, (names){"hyper_connection_mixer", "output_hc"}, NULL);
}

/* ---- Attention ---- */

static void read_groups(decoder *d, indexer *x) {
    loader *l = d->loader;
    names ratio = {"indexer_compress_ratio", "attention.compress_ratios"};
    setting size = loader_for_layer(l, loader_setting(l, ratio), l->builder.layer);
    size.name = (names){0}; /* GGUF's is a list */
    /* llama.cpp's converter writes zeros if transformers has renamed the layers' type. */
    bool is_lost = l->is_gguf && json_is_number(size.value) && !json_object_get_boolean(size.value);
    x->group_size = is_lost ? PUBLISHED_GROUP_SIZE : loader_count(l, size, REQUIRED);
    if (KV_BLOCK_TOKENS % x->group_size != 0)
        loader_refuse(l, size, "groups whose size does not divide 32");
    notes_count(l, (names){ratio.hugging_face, NULL}, x->group_size);
    notes_item(l, (names){NULL, ratio.gguf}, json_object_new_int(x->group_size));
    setting budget = loader_setting(l, (names){"indexer_budget", "attention.indexer.top_k"});
    int32_t tokens = loader_count(l, budget, REQUIRED);
    if (tokens % x->group_size != 0) loader_reject(l, budget, "a whole number of groups");
    x->chosen = tokens / x->group_size;
}

/* Its heads turn as many columns as attention's do. */
static void read_indexer(decoder *d, indexer *x) {
    loader *l = d->loader;
    setting heads = loader_setting(l, (names){"indexer_n_heads", "attention.indexer.head_count"});
    setting size = loader_setting(l, (names){"indexer_head_dim", "attention.indexer.key_length"});
    setting key_heads = loader_setting(l, (names){"indexer_kv_heads", NULL});
    x->heads = loader_count(l, heads, REQUIRED);
    x->head_size = loader_count(l, size, REQUIRED);
    x->rotary = d->rotaries[0];
    x->rotary.kept_columns += x->head_size - x->rotary.head_size;
    x->rotary.head_size = x->head_size;
    if (x->heads > MAX_HEADS) loader_refuse(l, heads, "more than 4096 heads");
    if (x->head_size > MAX_HEAD_SIZE || x->rotary.kept_columns < 0)
        loader_reject(l, size, "from the number of rotary columns to 4096");
    if (loader_count(l, key_heads, 1) != 1) loader_refuse(l, key_heads, "several of those heads");
    notes_count(l, key_heads.name, 1);
    read_groups(d, x);
}

static value_id attend_sparsely(decoder *d, value_id x, projections p) {
    static const char both[] = "self_attn.indexer.index_qk_proj";
    plan_builder *builder = &d->loader->builder;
    p.q = decoder_rotate(d, p.q);
    p.k = decoder_rotate(d, p.k);
    indexer *index = (indexer *)plan_new_floats(builder, sizeof *index / sizeof(float));
    if (index) read_indexer(d, index);
    if (!index || builder->failed) return p.q;
    int32_t size = index->head_size, rows = index->heads * size, width = d->traits->width;
    fused_place place = {{both, NULL}, 0, rows + size};
    value_id queries = project_within(d, x, place, (names){both, "indexer.q_proj"}, rows, width);
    place.first = rows;
    value_id keys = project_within(d, x, place, (names){both, "indexer.k_proj"}, size, width);
    queries =
        decoder_norm(d, queries, (names){"self_attn.indexer.q_layernorm", "indexer.q_norm"}, size);
    queries = plan_rotary(builder, queries, index->rotary);
    names key_norm = {"self_attn.indexer.k_layernorm", "indexer.k_norm"};
    index->norm = (norm_op){decoder_gains(d, key_norm, size), size, d->epsilon};
    value_id attention = plan_attention(builder, p.q, p.k, p.v, d->attention);
    plan_add_indexer(builder, index, queries, keys);
    return attention;
}

/* GGUF does not say, and llama.cpp takes the sigmoid that the published models have. */
static activation output_gate(decoder *d) {
    loader *l = d->loader;
    setting gate = loader_setting(l, (names){"output_gate_type", NULL});
    const char *function = loader_text(l, gate, l->is_gguf ? "sigmoid" : "silu");
    notes_text(l, gate.name, function);
    if (strcmp(function, "sigmoid") == 0) return sigmoid_gate;
    if (strcmp(function, "silu") != 0) loader_refuse(l, gate, "that gate");
    return d->activation;
}

static value_id mix_tokens(decoder *d, value_id x) {
    if (d->is_full_layer) return qwen3_5_gated_attention(d, x, attend_sparsely);
    notes_item(d->loader, (names){NULL, "attention.compress_ratios"}, json_object_new_int(0));
    return qwen3_5_delta_net(d, x, output_gate(d));
}

/* ---- N-grams ---- */

/* config.json counts layers from 1. */
static bool has_ngrams(decoder *d) {
    loader *l = d->loader;
    setting list = loader_setting(l, (names){"ple_layer_ids", "ple.layers"});
    if (list.value && !json_object_is_type(list.value, json_type_array))
        loader_reject(l, list, "a list of layers");
    if (l->is_gguf && json_length(list.value) > 1)
        loader_refuse(l, list, "several layers with n-grams in GGUF, which has one table");
    int32_t layer = l->builder.layer;
    for (size_t i = 0; i < json_length(list.value); i++) {
        if (json_object_get_int(json_object_array_get_idx(list.value, i)) != layer + !l->is_gguf)
            continue;
        notes_item(l, (names){list.name.hugging_face, NULL}, json_object_new_int(layer + 1));
        notes_item(l, (names){NULL, list.name.gguf}, json_object_new_int(layer));
        return true;
    }
    return false;
}

/* The embedding gives one value, and a key for each stream that decides its share of that. */
static value_id add_ngrams(decoder *d, value_id streams) {
    plan_builder *builder = &d->loader->builder;
    ngram_op ngrams = ngram_table_read(d);
    if (builder->failed) return streams;
    int64_t width = streams_width(d), columns = ngram_heads(&ngrams) * ngrams.shards->columns;
    value_id x = plan_ngrams(builder, ngrams);
    value_id keys =
        decoder_linear(d, x, (names){"ple.key_proj", "ple_key"}, width, columns, BIAS_NONE);
    value_id value = decoder_linear(d, x, (names){"ple.value_proj", "ple_value"}, d->traits->width,
                                    columns, BIAS_NONE);
    keys = norm_streams(d, keys, (names){"ple.norm_key", "ple_norm_key"});
    value_id queries = norm_streams(d, streams, (names){"ple.norm_query", "ple_norm_query"});
    value_id shared =
        plan_streams(builder, streams_of(d, STREAMS_MATCH), (value_id[]){queries, keys, value});
    x = norm_streams(d, shared, (names){"ple.norm_conv", "ple_norm_conv"});
    setting taps = loader_setting(d->loader, (names){"ple_conv_kernel_size", "ple.conv_kernel"});
    x = recurrent_convolve(d, x, width, (names){"ple.conv1d", "ple_conv1d"}, taps, false,
                           (convolution_op){.gap = ngrams.order - 1});
    return plan_add(builder, streams, plan_add(builder, shared, x));
}

void qwen4_exp_build(decoder *d) {
    qwen3_5_read_settings(d, "qwen4_exp_text", defaults);
    d->pattern.full_type = "indexed_attention";
    notes_experts(d->loader, EXPERTS_FUSED);
    value_id streams = start_streams(d, decoder_embed(d));
    while (decoder_next_layer(d)) {
        if (has_ngrams(d)) streams = add_ngrams(d, streams);
        streams = add_part(d, streams, (names){"attn_hyper_connection", "hc_attn"}, mix_tokens);
        streams = add_part(d, streams, (names){"mlp_hyper_connection", "hc_ffn"}, qwen3_5_mixture);
    }
    decoder_finish_with(d, streams, final_mix);
}
