/* Writing APR, version 2. Tensors keep GGUF's names and order of rows, which the format's other
 * readers take as they are. */
#include "convert/apr_target.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "formats/apr/apr.h"
#include "formats/gguf/gguf_types.h"
#include "text/utf8.h"

/* ---- Types ---- */

/* Both of the format's own readers take floats, Q6_K, and Q4_K in rows of any width. */
static block_type portable_type(block_type wanted, int64_t columns) {
    int bits = block_info_of(wanted)->code_bits;
    if (bits == 0 || wanted == TYPE_Q4_K) return wanted;
    return bits <= 6 && columns % block_info_of(TYPE_Q6_K)->block_values == 0 ? TYPE_Q6_K
                                                                              : TYPE_F16;
}

static block_type stored_type(block_type wanted, int64_t columns, bool is_portable) {
    return is_portable ? portable_type(wanted, columns)
                       : gguf_target.stored_type(wanted, columns, false);
}

/* ---- The container ---- */

static void put_integer(buffer *index, uint64_t value, size_t bytes) {
    buffer_append(index, &value, bytes);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const apr_entry *)a)->name, ((const apr_entry *)b)->name);
}

static void put_index(buffer *index, const apr_entry *entries, size_t count) {
    for (const apr_entry *entry = entries; entry < entries + count; entry++) {
        const output_tensor *t = entry->tensor;
        put_integer(index, strlen(entry->name), 2);
        buffer_append_string(index, entry->name);
        put_integer(index, (uint64_t)gguf_number_of_type(t->type), 1);
        put_integer(index, (uint64_t)t->rank, 1);
        for (int axis = 0; axis < t->rank; axis++) put_integer(index, (uint64_t)t->shape[axis], 8);
        put_integer(index, entry->offset, 8);
        put_integer(index, output_tensor_bytes(t), 8);
    }
}

/* The index is in order of name, while the tensors stay in the order of their use. */
static void make_index(buffer *index, apr_entry *entries, size_t count) {
    uint64_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        entries[i].offset = offset;
        offset +=
            (uint64_t)round_up((int64_t)output_tensor_bytes(entries[i].tensor), APR_ALIGNMENT);
    }
    buffer sorted = {0};
    buffer_append(&sorted, entries, count * sizeof *entries);
    index->failed = sorted.failed;
    if (!sorted.failed) {
        qsort(sorted.data, count, sizeof *entries, compare_names);
        put_index(index, (const apr_entry *)sorted.data, count);
    }
    buffer_free(&sorted);
}

static lathe_status write_aligned(output *out, const void *bytes, size_t length,
                                  lathe_error *error) {
    TRY(output_write(out, bytes, length, error));
    return output_align(out, APR_ALIGNMENT, error);
}

static lathe_status write_parts(const char *metadata, const buffer *index, const apr_entry *entries,
                                size_t count, output *out, lathe_error *error) {
    apr_header header = {.magic = APR_MAGIC,
                         .major_version = APR_VERSION,
                         .flags = APR_FLAG_ROW_MAJOR,
                         .tensor_count = (uint32_t)count,
                         .metadata_offset = sizeof header,
                         .metadata_bytes = (uint32_t)strlen(metadata)};
    header.index_offset = sizeof header + (uint64_t)round_up(header.metadata_bytes, APR_ALIGNMENT);
    header.data_offset =
        header.index_offset + (uint64_t)round_up((int64_t)index->length, APR_ALIGNMENT);
    header.checksum = apr_header_checksum(&header);
    TRY(output_write(out, &header, sizeof header, error));
    TRY(write_aligned(out, metadata, header.metadata_bytes, error));
    TRY(write_aligned(out, index->data, index->length, error));
    for (size_t i = 0; i < count; i++) {
        TRY(output_write_tensor(out, entries[i].tensor, error));
        TRY(output_align(out, APR_ALIGNMENT, error));
    }
    return LATHE_OK;
}

static void add_to_checksum(void *context, const void *bytes, size_t length) {
    uint32_t *sum = context;
    if (length) *sum = (uint32_t)crc32_z(*sum, bytes, length);
}

lathe_status apr_write_container(const char *metadata, apr_entry *entries, size_t count,
                                 output *out, lathe_error *error) {
    buffer index = {0};
    make_index(&index, entries, count);
    uint32_t checksum = 0;
    output_watch(out, add_to_checksum, &checksum);
    lathe_status status = index.failed ? FAIL_MEMORY(error)
                                       : write_parts(metadata, &index, entries, count, out, error);
    output_watch(out, NULL, NULL);
    buffer_free(&index);
    TRY(status);
    return output_write(out, &checksum, sizeof checksum, error);
}

/* ---- Metadata ---- */

static lathe_status share(json_object *to, const char *key, json_object *value,
                          lathe_error *error) {
    return value ? json_edit_set(to, key, json_object_get(value), error) : LATHE_OK;
}

static bool is_utf8(const char *text, size_t length) {
    return utf8_valid_length(text, length) == length;
}

static bool fits_json(json_object *value) {
    for (size_t i = 0; i < json_length(value); i++)
        if (!fits_json(json_object_array_get_idx(value, i))) return false;
    if (json_object_is_type(value, json_type_string))
        return is_utf8(json_object_get_string(value), (size_t)json_object_get_string_len(value));
    return !json_object_is_type(value, json_type_double) || isfinite(json_object_get_double(value));
}

/* The tokenizer's arrays go under APR's keys alone, since they are most of the text. */
static lathe_status add_gguf_settings(json_object *metadata, const json_object *settings,
                                      lathe_error *error) {
    json_object *kept = json_object_new_object();
    TRY(json_edit_set(metadata, APR_GGUF_SETTINGS, kept, error));
    json_object_iter member;
    json_object_object_foreachC(settings, member) {
        if (!fits_json(member.val))
            return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                        "APR cannot hold the model's %.80s, which has text that is not UTF-8 or a "
                        "number that is not finite; convert to GGUF instead",
                        member.key);
        const apr_key *array = NULL;
        for (int i = 0; i < APR_ARRAY_COUNT; i++)
            if (strcmp(member.key, APR_ARRAYS[i].gguf) == 0) array = &APR_ARRAYS[i];
        TRY(share(array ? metadata : kept, array ? array->apr : member.key, member.val, error));
    }
    return LATHE_OK;
}

/* One spelling of each, and only as a number: anything else makes realizar drop them all. */
static lathe_status add_shapes(json_object *metadata, const output_model *model,
                               const char *architecture, lathe_error *error) {
    for (const apr_setting *setting = APR_SETTINGS; setting->gguf; setting++) {
        char key[128];
        snprintf(key, sizeof key, "%s.%s", architecture, setting->gguf);
        json_object *value = json_get(model->settings, key);
        if (json_is_number(value)) TRY(share(metadata, setting->apr[0], value, error));
    }
    const output_tensor *table = output_model_find_tensor(model, "token_embd.weight");
    if (table)
        TRY(json_edit_set(metadata, "vocab_size", json_object_new_int64(table->shape[0]), error));
    int pairing = strcmp(architecture, "llama") == 0 ? 0 : 2; /* neighbours, or halves */
    return json_edit_set(metadata, "rope_type", json_object_new_int(pairing), error);
}

static lathe_status add_totals(json_object *metadata, const output_model *model,
                               lathe_error *error) {
    int64_t parameters = 0, bytes = 0;
    for (size_t i = 0; i < output_tensor_count(model); i++) {
        const output_tensor *t = output_tensor_at(model, i);
        int64_t values = 1;
        for (int axis = 0; axis < t->rank; axis++) values *= t->shape[axis];
        parameters += values;
        bytes += (int64_t)output_tensor_bytes(t);
    }
    TRY(json_edit_set(metadata, "param_count", json_object_new_int64(parameters), error));
    return json_edit_set(metadata, "total_size", json_object_new_int64(bytes), error);
}

static lathe_status describe(json_object *metadata, const output_model *model, bool is_tied,
                             lathe_error *error) {
    const char *architecture = json_get_string(model->settings, "general.architecture", "");
    TRY(json_edit_set(metadata, "model_type", json_object_new_string(architecture), error));
    TRY(json_edit_set(metadata, "architecture", json_object_new_string(architecture), error));
    TRY(json_edit_set(metadata, "original_format", json_object_new_string("gguf"), error));
    TRY(json_edit_set(metadata, "tied_embeddings", json_object_new_boolean(is_tied), error));
    TRY(add_shapes(metadata, model, architecture, error));
    TRY(add_totals(metadata, model, error));
    for (const apr_key *key = APR_PLAIN_KEYS; key->apr; key++)
        TRY(share(metadata, key->apr, json_get(model->settings, key->gguf), error));
    size_t tokens = json_length(json_get(model->settings, APR_ARRAYS[APR_VOCABULARY].gguf));
    TRY(json_edit_set(metadata, "tokenizer.vocab_size", json_object_new_uint64(tokens), error));
    return add_gguf_settings(metadata, model->settings, error);
}

/* ---- The model ---- */

static lathe_status write_model(const output_model *model, json_object *metadata,
                                apr_entry *entries, output *out, lathe_error *error) {
    size_t count = output_tensor_count(model);
    for (size_t i = 0; i < count; i++)
        entries[i] = (apr_entry){output_tensor_at(model, i)->name, output_tensor_at(model, i), 0};
    /* The format's other readers cannot tie the head to the table. */
    const output_tensor *tied = output_model_tied_table(model);
    if (tied) entries[count++] = (apr_entry){"output.weight", tied, 0};
    TRY(describe(metadata, model, tied != NULL, error));
    const char *text = json_object_to_json_string_ext(metadata, JSON_C_TO_STRING_NOSLASHESCAPE);
    return text ? apr_write_container(text, entries, count, out, error) : FAIL_MEMORY(error);
}

static lathe_status write_apr(const output_model *model, output *out, lathe_error *error) {
    json_object *metadata = json_object_new_object();
    apr_entry *entries = calloc(output_tensor_count(model) + 1, sizeof *entries);
    lathe_status status = metadata && entries ? write_model(model, metadata, entries, out, error)
                                              : FAIL_MEMORY(error);
    json_object_put(metadata);
    free(entries);
    return status;
}

const target apr_target = {.name = "APR",
                           .extension = ".apr",
                           .has_gguf_names = true,
                           .copies_tied_head = true,
                           .stored_type = stored_type,
                           .write = write_apr};
