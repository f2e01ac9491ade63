/* GGUF, versions 2 and 3: a header, typed metadata, a list of tensors, then their aligned bytes. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/half.h"
#include "base/json.h"
#include "formats/gguf/gguf_types.h"
#include "formats/reader.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read in place");

/* For strings and arrays, the least that one can take. */
static const size_t value_bytes[VALUE_TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

/* Far above any real file. They bound the memory that a damaged count can claim. */
enum { MAX_NESTING = 8, MAX_NAME_BYTES = 65535, MAX_SETTING_VALUES = 1 << 16 };

/* Reads one file. After a failure every read gives zeros, so callers check now and then. */
typedef struct cursor {
    model_file *source;
    const char *path;
    const mapped_file *file;
    size_t at;
    size_t setting_values;
    lathe_status status;
    lathe_error *error;
} cursor;

static void corrupt(cursor *c, const char *cause) {
    if (c->status != LATHE_OK) return;
    c->status = FAIL(c->error, LATHE_ERROR_FORMAT, "%s is corrupt near byte %zu: %s" DOWNLOAD_AGAIN,
                     c->path, c->at, cause);
}

static void *check_allocation(cursor *c, void *allocated) {
    if (!allocated && c->status == LATHE_OK) c->status = FAIL_MEMORY(c->error);
    return allocated;
}

static bool has_room(cursor *c, uint64_t count, size_t item_bytes) {
    if (c->status == LATHE_OK && count > (c->file->size - c->at) / item_bytes)
        c->status = FAIL(c->error, LATHE_ERROR_FORMAT,
                         "%s is truncated or corrupt: its header runs past its end" DOWNLOAD_AGAIN,
                         c->path);
    return c->status == LATHE_OK;
}

static uint64_t read_unsigned(cursor *c, size_t bytes) {
    uint64_t value = 0;
    if (!has_room(c, bytes, 1)) return 0;
    memcpy(&value, c->file->data + c->at, bytes);
    c->at += bytes;
    return value;
}

static string_view read_string(cursor *c) {
    uint64_t length = read_unsigned(c, 8);
    if (length >= INT_MAX) corrupt(c, "a string is impossibly long");
    if (!has_room(c, length, 1)) return (string_view){"", 0};
    c->at += length;
    return (string_view){(const char *)c->file->data + c->at - length, length};
}

/* NULL after a failure. */
static const char *read_name(cursor *c) {
    string_view name = read_string(c);
    if (name.length == 0 || name.length > MAX_NAME_BYTES || memchr(name.data, 0, name.length))
        corrupt(c, "a name is malformed");
    if (c->status != LATHE_OK) return NULL;
    return check_allocation(c, reader_copy_string(c->source, name.data, name.length));
}

/* ---- Metadata ---- */

static value_type read_type(cursor *c) {
    uint64_t type = read_unsigned(c, 4);
    if (type < VALUE_TYPE_COUNT) return (value_type)type;
    corrupt(c, "a value has an unknown type");
    return VALUE_U8;
}

static int64_t read_integer(cursor *c, value_type type) {
    uint64_t bits = read_unsigned(c, value_bytes[type]);
    if (type == VALUE_I8) return (int8_t)bits;
    if (type == VALUE_I16) return (int16_t)bits;
    if (type == VALUE_I32) return (int32_t)bits;
    return (int64_t)bits;
}

static double read_float(cursor *c, value_type type) {
    uint64_t bits = read_unsigned(c, value_bytes[type]);
    double wide;
    memcpy(&wide, &bits, sizeof wide);
    return type == VALUE_F32 ? float_from_bits((uint32_t)bits) : wide;
}

/* Each becomes a JSON value, of a hundred times the size that it may have in the file. */
static void count_setting_values(cursor *c, uint64_t count) {
    if (count > MAX_SETTING_VALUES - c->setting_values)
        corrupt(c, "its settings have over 65536 values");
    else
        c->setting_values += count;
}

static json_object *read_value(cursor *c, value_type type, int depth);

static json_object *read_array(cursor *c, int depth) {
    value_type type = read_type(c);
    uint64_t count = read_unsigned(c, 8);
    if (depth == MAX_NESTING) corrupt(c, "arrays are nested too deeply");
    if (has_room(c, count, value_bytes[type])) count_setting_values(c, count);
    json_object *array = check_allocation(c, json_object_new_array());
    for (uint64_t i = 0; i < count && c->status == LATHE_OK; i++) {
        json_object *item = read_value(c, type, depth + 1);
        if (json_object_array_add(array, item) == 0) continue;
        json_object_put(item);
        check_allocation(c, NULL);
    }
    return array;
}

static json_object *read_value(cursor *c, value_type type, int depth) {
    json_object *value;
    switch (type) {
    case VALUE_ARRAY: return read_array(c, depth);
    case VALUE_STRING: {
        string_view text = read_string(c);
        value = json_object_new_string_len(text.data, (int)text.length);
        break;
    }
    case VALUE_BOOL: value = json_object_new_boolean(read_unsigned(c, 1) != 0); break;
    case VALUE_F32:
    case VALUE_F64: value = json_object_new_double(read_float(c, type)); break;
    case VALUE_U64: value = json_object_new_uint64(read_unsigned(c, 8)); break;
    default: value = json_object_new_int64(read_integer(c, type));
    }
    return check_allocation(c, value);
}

/* Strings stay in the file. Numbers are copied, since the file does not align them. */
static void read_tokenizer_array(cursor *c, const char *key) {
    value_type type = read_type(c);
    uint64_t count = read_unsigned(c, 8);
    if (type == VALUE_ARRAY || count > MAX_ARRAY_ITEMS)
        corrupt(c, "a tokenizer array is malformed");
    if (!has_room(c, count, value_bytes[type])) return;
    size_t item_bytes = type == VALUE_STRING ? sizeof(string_view) : sizeof(int32_t);
    void *items = check_allocation(c, reader_allocate(c->source, count * item_bytes));
    if (!items) return;
    named_array added = {key, {.count = count}};
    if (type == VALUE_STRING) {
        for (size_t i = 0; i < count; i++) ((string_view *)items)[i] = read_string(c);
        added.array.strings = items;
    } else if (type == VALUE_F32 || type == VALUE_F64) {
        for (size_t i = 0; i < count; i++) ((float *)items)[i] = (float)read_float(c, type);
        added.array.floats = items;
    } else {
        for (size_t i = 0; i < count; i++) ((int32_t *)items)[i] = (int32_t)read_integer(c, type);
        added.array.integers = items;
    }
    buffer_append(&c->source->arrays, &added, sizeof added);
    if (c->source->arrays.failed) check_allocation(c, NULL);
}

static void read_setting(cursor *c, json_object *settings) {
    static const char tokenizer_prefix[] = "tokenizer.ggml.";
    count_setting_values(c, 1);
    const char *key = read_name(c);
    value_type type = read_type(c);
    if (!key) return;
    if (type == VALUE_ARRAY && strncmp(key, tokenizer_prefix, strlen(tokenizer_prefix)) == 0) {
        read_tokenizer_array(c, key);
        return;
    }
    json_object *value = read_value(c, type, 0);
    if (json_object_object_add(settings, key, value) == 0) return;
    json_object_put(value);
    check_allocation(c, NULL);
}

/* ---- Tensors ---- */

static void set_tensor_type(cursor *c, uint32_t id, tensor *t) {
    /* Ollama's first gpt-oss took a number that GGUF had retired, before MXFP4 was given one. */
    enum { EARLY_MXFP4 = 4 };
    const char *architecture =
        json_get_string(model_file_config(c->source), "general.architecture", "");
    if (id == EARLY_MXFP4 && strcmp(architecture, "gptoss") == 0) {
        t->type = TYPE_MXFP4;
        t->packing.kind = PACKING_NEIGHBOURS;
        return;
    }
    if (gguf_type_of_number(id) != TYPE_COUNT) {
        t->type = gguf_type_of_number(id);
        return;
    }
    t->unsupported_type = gguf_other_type_name(id);
    if (t->unsupported_type) return;
    char name[32];
    snprintf(name, sizeof name, "number %" PRIu32, id);
    t->unsupported_type = check_allocation(c, reader_copy_string(c->source, name, strlen(name)));
}

/* Returns its offset in the data. A tensor of an unsupported type is given no bytes. */
static uint64_t read_tensor(cursor *c, tensor *t) {
    *t = (tensor){.name = read_name(c)};
    uint64_t rank = read_unsigned(c, 4);
    if (rank > TENSOR_MAX_RANK) corrupt(c, "a tensor has too many dimensions");
    if (c->status != LATHE_OK) return 0;
    uint64_t sizes[TENSOR_MAX_RANK]; /* innermost first */
    for (uint64_t i = 0; i < rank; i++) sizes[i] = read_unsigned(c, 8);
    bool has_shape = true;
    while (rank > 0) has_shape &= reader_add_size(t, sizes[--rank]);
    uint32_t number = (uint32_t)read_unsigned(c, 4);
    if (has_shape && gguf_set_scaled_type(t, number)) return read_unsigned(c, 8);
    set_tensor_type(c, number, t);
    if (!has_shape || tensor_matrix(t).columns % block_info_of(t->type)->block_values != 0)
        corrupt(c, "a tensor has an impossible shape");
    if (!t->unsupported_type) t->bytes = block_row_bytes(t->type, reader_value_count(t));
    if (t->unsupported_type &&
        strcmp(t->unsupported_type, "I64") == 0) /* EAGLE-3's list of tokens */
        t->bytes = (size_t)reader_value_count(t) * sizeof(int64_t);
    return read_unsigned(c, 8);
}

static lathe_status read_tensors(cursor *c, uint64_t count, int64_t alignment) {
    if (count > MAX_TENSORS) corrupt(c, "it lists over a million tensors");
    if (alignment <= 0 || alignment > INT32_MAX) corrupt(c, "general.alignment is impossible");
    /* The data starts after the list, so the list is read twice. */
    tensor t;
    size_t list_start = c->at;
    for (uint64_t i = 0; i < count && c->status == LATHE_OK; i++) read_tensor(c, &t);
    TRY(c->status);
    size_t data_start = (size_t)round_up((int64_t)c->at, alignment);
    c->at = list_start;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t offset = read_tensor(c, &t);
        if (offset % (uint64_t)alignment != 0) corrupt(c, "a tensor is not aligned");
        TRY(c->status);
        size_t size = c->file->size;
        if (data_start > size || offset > size - data_start || t.bytes > size - data_start - offset)
            return FAIL(c->error, LATHE_ERROR_FORMAT,
                        "%s is truncated: tensor %s runs past its end" DOWNLOAD_AGAIN, c->path,
                        t.name);
        t.data = c->file->data + data_start + offset;
        TRY(reader_add_tensor(c->source, &t, c->error));
    }
    return LATHE_OK;
}

/* ---- Files ---- */

static const char *describe_other_file(const cursor *c, uint64_t magic) {
    if (magic == 0x67676d6c || magic == 0x67676d66 || magic == 0x67676a74)
        return "is in the GGML format that came before GGUF; use a GGUF copy of the model";
    if (reader_ends_with(c->path, ".json")) return "is not a model; give the folder that holds it";
    if (reader_ends_with(c->path, ".gguf")) return "is corrupt, or not a GGUF file" DOWNLOAD_AGAIN;
    if ((magic & 0xffff) == 0x4b50)
        return "is a zip archive or PyTorch weights; give a GGUF file or a safetensors folder";
    return "is not a model that lathe reads; give a GGUF file or a safetensors folder";
}

static lathe_status check_header(cursor *c) {
    uint64_t magic = read_unsigned(c, (size_t)min64(4, (int64_t)c->file->size));
    if (magic != 0x46554747) /* "GGUF" */
        return FAIL(c->error, LATHE_ERROR_FORMAT, "%s %s", c->path, describe_other_file(c, magic));
    uint64_t version = read_unsigned(c, 4);
    TRY(c->status);
    if (version == 2 << 24 || version == 3 << 24)
        return FAIL(c->error, LATHE_ERROR_UNSUPPORTED,
                    "%s is a big-endian GGUF file; use a little-endian copy", c->path);
    if (version != 2 && version != 3)
        return FAIL(c->error, LATHE_ERROR_UNSUPPORTED,
                    "%s is GGUF version %" PRIu64 "; use a copy in version 2 or 3", c->path,
                    version);
    return LATHE_OK;
}

/* What a file says of its place in a split model. */
typedef struct split_place {
    int64_t number, count; /* from 1 */
    int64_t tensors;       /* in all parts; -1 if not said */
} split_place;

/* Adds the file's tensors. The first part's settings become the model file's. */
static lathe_status read_file(model_file *source, const char *path, split_place *place,
                              lathe_error *error) {
    cursor c = {.source = source, .path = path, .error = error};
    TRY(reader_map(source, path, &c.file, error));
    TRY(check_header(&c));
    uint64_t tensor_count = read_unsigned(&c, 8);
    uint64_t setting_count = read_unsigned(&c, 8);
    json_object *settings = check_allocation(&c, json_object_new_object());
    for (uint64_t i = 0; i < setting_count && c.status == LATHE_OK; i++) read_setting(&c, settings);
    place->count = max64(json_get_integer(settings, "split.count", 1), 1);
    place->number = min64(json_get_integer(settings, "split.no", 0), place->count - 1) + 1;
    place->tensors = json_get_integer(settings, "split.tensors.count", -1);
    int64_t alignment = json_get_integer(settings, "general.alignment", 32);
    if (place->number <= 1 && !source->config)
        source->config = settings;
    else
        json_object_put(settings);
    return read_tensors(&c, tensor_count, alignment);
}

static lathe_status read_other_parts(model_file *source, const char *path, const split_place *given,
                                     lathe_error *error) {
    part_name name;
    if (!reader_parse_part_name(path, &name) || name.count != given->count ||
        name.number != given->number || name.number < 1)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s is part %" PRId64 " of %" PRId64 "; keep all the parts in one folder, with "
                    "names that end like -%05" PRId64 "-of-%05" PRId64 ".gguf",
                    path, given->number, given->count, given->number, given->count);
    for (int number = 1; number <= name.count; number++) {
        if (number == name.number) continue;
        char other[PATH_BYTES];
        reader_part_path(path, &name, number, other);
        split_place place;
        lathe_status status = read_file(source, other, &place, error);
        if (status == LATHE_ERROR_NOT_FOUND)
            return FAIL(error, status, "%s, part %d of %d, is missing; download it to that folder",
                        other, number, name.count);
        TRY(status);
        if (place.number != number || place.count != name.count || place.tensors != given->tensors)
            return FAIL(error, LATHE_ERROR_FORMAT, "%s is not part %d of this model" DOWNLOAD_AGAIN,
                        other, number);
    }
    return LATHE_OK;
}

lathe_status gguf_read(model_file *source, const char *path, lathe_error *error) {
    source->format = FORMAT_GGUF;
    split_place place;
    TRY(read_file(source, path, &place, error));
    if (place.count > 1) TRY(read_other_parts(source, path, &place, error));
    TRY(reader_index_tensors(source, path, error));
    return gguf_join_scales(source, error);
}
