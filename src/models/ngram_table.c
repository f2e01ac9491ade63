#include "models/ngram_table.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "plan/ngrams.h"

enum { MAX_SHARDS = 1 << 16 };

static tensor_name name_in_module(const decoder *d, const char *part) {
    return decoder_name(d, (names){NGRAM_MODULE ".", NULL}, part);
}

/* ---- The hash ---- */

static void read_listed(loader *l, names name, int32_t count, int64_t *out) {
    setting list = loader_setting(l, (names){NULL, name.gguf});
    bool is_whole = json_length(list.value) == (size_t)count;
    for (int32_t i = 0; is_whole && i < count; i++) {
        json_object *item = json_object_array_get_idx(list.value, (size_t)i);
        is_whole = json_object_is_type(item, json_type_int);
        out[i] = json_object_get_int64(item);
    }
    if (!is_whole) loader_reject(l, list, "as many integers as the n-grams' other settings imply");
}

static void read_stored(decoder *d, names name, int32_t count, int64_t *out) {
    loader *l = d->loader;
    tensor_name full = name_in_module(d, name.hugging_face);
    const tensor *t = loader_find(l, full.text);
    if (t && t->unsupported_type && strcmp(t->unsupported_type, "I64") == 0 &&
        t->bytes == count * sizeof *out)
        memcpy(out, t->data, t->bytes);
    else
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "tensor %s is missing, or is not %d integers of 64 bits; download the model "
                    "again",
                    full.text, count);
    loader_skip(l, full.text);
}

/* GGUF has them among its settings, since floats would round them. */
static const int64_t *read_integers(decoder *d, names name, int32_t count) {
    loader *l = d->loader;
    int64_t *values = (int64_t *)plan_new_floats(&l->builder, 2 * (int64_t)count);
    if (!values) return NULL;
    if (l->is_gguf)
        read_listed(l, name, count, values);
    else
        read_stored(d, name, count, values);
    for (int32_t i = 0; l->notes && i < count; i++)
        notes_item(l, (names){NULL, name.gguf}, json_object_new_int64(values[i]));
    return values;
}

/* Of several ids, transformers takes the first. */
static lathe_token read_separator(decoder *d) {
    loader *l = d->loader;
    setting id = loader_setting(l, (names){"eos_token_id", "ple.eos_token_id"});
    id = loader_for_layer(l, id, 0);
    id.name.hugging_face = NULL;
    if (!id.value) loader_reject(l, id, "a token");
    lathe_token token = loader_count_or_zero(l, id);
    notes_count(l, id.name, token);
    return token;
}

/* ---- The table ---- */

static tensor_name shard_name(const decoder *d, int32_t index) {
    char part[48];
    snprintf(part, sizeof part, "ngram_embedding.shard_%d.weight", index);
    return name_in_module(d, part);
}

static weight read_shard(loader *l, const char *name, int64_t columns) {
    const tensor *t = loader_find(l, name);
    weight shard = loader_matrix(l, name, t && t->rank == 2 ? t->shape[0] : 1, columns);
    loader_refuse_column_order(l, &shard, "embeddings");
    return shard;
}

/* Returns the number of rows. */
static int64_t read_shards(decoder *d, ngram_op *ngrams, int64_t columns) {
    loader *l = d->loader;
    int32_t count = 0;
    while (!l->is_gguf && count < MAX_SHARDS && loader_has(l, shard_name(d, count).text)) count++;
    ngrams->shard_count = count ? count : 1;
    weight *shards = (weight *)plan_new_floats(
        &l->builder, ngrams->shard_count * (int64_t)(sizeof *shards / sizeof(float)));
    ngrams->shards = shards;
    if (!shards) return 0;
    if (count == 0) {
        *shards = read_shard(
            l, l->is_gguf ? NGRAM_GGUF_TABLE : name_in_module(d, "ngram_embedding.weight").text,
            columns);
        return shards->rows;
    }
    int64_t rows = 0;
    for (int32_t i = 0; i < count; rows += shards[i++].rows) {
        shards[i] = read_shard(l, shard_name(d, i).text, columns);
        if (shards[i].type != shards->type || shards[i].rows > shards->rows ||
            (i + 1 < count && shards[i].rows != shards->rows))
            loader_fail(l, LATHE_ERROR_FORMAT,
                        "tensor %s is unlike the table's other shards; download the model again",
                        shard_name(d, i).text);
    }
    return rows;
}

static void check_heads(loader *l, const ngram_op *ngrams, int64_t rows) {
    for (int32_t head = 0; head < ngram_heads(ngrams) && !l->builder.failed; head++) {
        int64_t offset = ngrams->offsets[head], size = ngrams->sizes[head];
        if (offset >= 0 && size >= 1 && size <= rows - offset) continue;
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "n-gram head %d claims %" PRId64 " rows from row %" PRId64
                    ", and the table has %" PRId64 "; download the model again",
                    head, size, offset, rows);
    }
}

/* config.json states the width of all heads together, and GGUF that of one. */
static int32_t read_row_width(decoder *d, int32_t heads) {
    loader *l = d->loader;
    names all = {"ple_embed_dim", NULL}, one = {NULL, "embedding_length_per_layer_input"};
    setting stated = loader_setting(l, l->is_gguf ? one : all);
    int32_t width = loader_count(l, stated, l->is_gguf ? REQUIRED : d->traits->width);
    if (!l->is_gguf && width % heads != 0) loader_reject(l, stated, "a multiple of the heads");
    if (!l->is_gguf) width /= heads;
    if (width > MAX_HEAD_SIZE) loader_refuse(l, stated, "n-gram heads of over 4096 columns");
    notes_count(l, all, (int64_t)width * heads);
    notes_count(l, one, width);
    return width;
}

ngram_op ngram_table_read(decoder *d) {
    loader *l = d->loader;
    setting order = loader_setting(l, (names){"ngram_size", "ple.ngram_size"});
    setting each = loader_setting(l, (names){"heads_per_ngram", "ple.heads_per_ngram"});
    ngram_op ngrams = {.order = loader_count(l, order, REQUIRED)};
    ngrams.heads_per_order = loader_count(l, each, REQUIRED);
    if (ngrams.order < 2 || ngrams.order > MAX_NGRAM_ORDER)
        loader_refuse(l, order, "n-grams of fewer than 2 or more than 8 tokens");
    else if (ngrams.heads_per_order > MAX_NGRAM_HEADS / (ngrams.order - 1))
        loader_refuse(l, each, "more than 256 n-gram heads in all");
    if (l->builder.failed) return ngrams;
    int32_t heads = ngram_heads(&ngrams);
    ngrams.separator = read_separator(d);
    ngrams.multipliers = read_integers(d, NGRAM_MULTIPLIER_NAMES, ngrams.order);
    ngrams.offsets = read_integers(d, NGRAM_OFFSET_NAMES, heads);
    ngrams.sizes = read_integers(d, NGRAM_SIZE_NAMES, heads);
    int64_t rows = read_shards(d, &ngrams, read_row_width(d, heads));
    if (!l->builder.failed) check_heads(l, &ngrams, rows);
    return ngrams;
}
