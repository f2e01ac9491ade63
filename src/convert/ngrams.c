/* A hashed n-gram embedding. GGUF has its table in one piece and its constants among the settings.
 * A folder has the table in shards, and the constants in tensors. */
#include <stdio.h>

#include "base/json.h"
#include "convert/conversion.h"
#include "models/ngram_table.h"
#include "plan/ngrams.h"

static int64_t table_rows(const ngram_op *ngrams) {
    int32_t last = ngrams->shard_count - 1;
    return last * ngrams->shards->rows + ngrams->shards[last].rows;
}

static tensor_name name_in_folder(const op *o, const char *part) {
    tensor_name name;
    snprintf(name.text, sizeof name.text, "model.layers.%d." NGRAM_MODULE ".%s", o->layer, part);
    return name;
}

static void add_integers(conversion *c, const op *o, names name, const int64_t *values,
                         int64_t count) {
    weight *w = output_model_allocate(&c->model, sizeof *w);
    if (w) *w = (weight){NULL, TYPE_F32, 1, 2 * count, .data = (const uint8_t *)values};
    output_tensor *t = conversion_add_tensor(c, name_in_folder(o, name.hugging_face).text,
                                             (tensor_shape){1, {count}}, w, 1);
    if (t) t->holds_int64 = t->is_vector = true;
}

void conversion_add_ngram_tensors(conversion *c, const op *o) {
    const ngram_op *ngrams = &o->ngrams;
    int64_t columns = ngrams->shards->columns;
    if (c->target->has_gguf_names) {
        conversion_add_tensor(c, NGRAM_GGUF_TABLE, (tensor_shape){2, {table_rows(ngrams), columns}},
                              ngrams->shards, ngrams->shard_count);
        return;
    }
    add_integers(c, o, NGRAM_MULTIPLIER_NAMES, ngrams->multipliers, ngrams->order);
    add_integers(c, o, NGRAM_OFFSET_NAMES, ngrams->offsets, ngram_heads(ngrams));
    add_integers(c, o, NGRAM_SIZE_NAMES, ngrams->sizes, ngram_heads(ngrams));
    for (int32_t i = 0; i < ngrams->shard_count; i++) {
        char part[48];
        snprintf(part, sizeof part, "ngram_embedding.shard_%d.weight", i);
        conversion_add_tensor(c, name_in_folder(o, part).text,
                              (tensor_shape){2, {ngrams->shards[i].rows, columns}},
                              &ngrams->shards[i], 1);
    }
}

/* transformers takes the first of the stop ids for the one that parts n-grams. */
static void put_separator_first(conversion *c, lathe_token separator) {
    json_object *stops = json_object_get(json_get(c->model.settings, "eos_token_id"));
    bool is_list = json_object_is_type(stops, json_type_array);
    json_object *list = conversion_set(c, "eos_token_id", json_object_new_array());
    json_push(&c->failed, list, json_object_new_int(separator));
    for (size_t i = 0; i < (is_list ? json_length(stops) : stops != NULL); i++) {
        json_object *id = is_list ? json_object_array_get_idx(stops, i) : stops;
        if (id && json_object_get_int(id) != separator)
            json_push(&c->failed, list, json_object_get(id));
    }
    json_object_put(stops);
    if (json_length(list) == 1) conversion_set(c, "eos_token_id", json_object_new_int(separator));
}

void conversion_finish_ngram_settings(conversion *c) {
    const op *o = c->plan->ops, *end = o + c->plan->op_count;
    while (o < end && o->kind != OP_NGRAMS) o++;
    if (o == end || c->target->has_gguf_names) return;
    put_separator_first(c, o->ngrams.separator);
    conversion_set(c, "split_ngram_parts", json_object_new_int(o->ngrams.shard_count));
    if (!c->notes.is_gguf) return;
    /* From these transformers works out the table's rows: a prime number for each head, from the
     * base up, and then padding. */
    conversion_set(c, "ngram_vocab_size_base", json_object_new_int64(o->ngrams.sizes[0]));
    conversion_set(c, "make_ngram_vocab_size_divisible_by",
                   json_object_new_int64(table_rows(&o->ngrams)));
}
