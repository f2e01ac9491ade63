/* A safetensors file: the length of a JSON header, the header, then the tensors' bytes. */
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "formats/reader.h"

enum { MAX_HEADER_BYTES = 100000000 }; /* the format's own limit */

typedef struct payload {
    const char *path;
    const uint8_t *data;
    size_t size;
} payload;

/* -1 for anything but a count. */
static int64_t count_at(const json_object *array, size_t index) {
    json_object *item = json_object_array_get_idx(array, index);
    return json_object_is_type(item, json_type_int) ? max64(json_object_get_int64(item), -1) : -1;
}

static lathe_status set_type(model_file *source, const char *name, tensor *t, lathe_error *error) {
    static const block_type floats[] = {TYPE_F32, TYPE_F16, TYPE_BF16};
    for (size_t i = 0; i < COUNT_OF(floats); i++) {
        if (strcmp(name, block_info_of(floats[i])->name) != 0) continue;
        t->type = floats[i];
        return LATHE_OK;
    }
    t->unsupported_type = reader_copy_string(source, name, strlen(name));
    return t->unsupported_type ? LATHE_OK : FAIL_MEMORY(error);
}

/* Of floats, and of the types that quantised weights are made of. 0 for any other. */
static int value_bytes(const tensor *t) {
    static const struct {
        const char *name;
        int bytes;
    } parts[] = {{"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E8M0", 1},
                 {"U32", 4}, {"I32", 4}, {"I64", 8}};
    if (!t->unsupported_type) return block_info_of(t->type)->block_bytes;
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (strcmp(t->unsupported_type, parts[i].name) == 0) return parts[i].bytes;
    return 0;
}

static bool set_shape(const json_object *shape, tensor *t) {
    for (size_t i = 0; i < json_length(shape); i++)
        if (!reader_add_size(t, (uint64_t)count_at(shape, i))) return false;
    return true;
}

static lathe_status read_tensor(model_file *source, const payload *file, const char *name,
                                const json_object *entry, lathe_error *error) {
    const char *type = json_get_string(entry, "dtype", NULL);
    const json_object *shape = json_get_array(entry, "shape");
    const json_object *offsets = json_get_array(entry, "data_offsets");
    int64_t begin = json_length(offsets) == 2 ? count_at(offsets, 0) : -1;
    int64_t end = begin >= 0 ? count_at(offsets, 1) : -1;
    tensor t = {.name = reader_copy_string(source, name, strlen(name))};
    if (!t.name) return FAIL_MEMORY(error);
    if (!type || !shape || !set_shape(shape, &t) || begin < 0 || end < begin)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s is corrupt: tensor %s lacks a valid type, shape or place" DOWNLOAD_AGAIN,
                    file->path, name);
    TRY(set_type(source, type, &t, error));
    int bytes = value_bytes(&t);
    if (bytes && bytes * reader_value_count(&t) != end - begin)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s is corrupt: the shape of tensor %s disagrees with its size" DOWNLOAD_AGAIN,
                    file->path, name);
    if ((size_t)end > file->size)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s is truncated: tensor %s runs past its end" DOWNLOAD_AGAIN, file->path,
                    name);
    t.data = file->data + begin;
    t.bytes = (size_t)(end - begin);
    return reader_add_tensor(source, &t, error);
}

static lathe_status read_tensors(model_file *source, const payload *file, json_object *header,
                                 lathe_error *error) {
    json_object_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") != 0) TRY(read_tensor(source, file, name, entry, error));
    }
    return LATHE_OK;
}

lathe_status safetensors_read(model_file *source, const char *path, lathe_error *error) {
    const mapped_file *file;
    TRY(reader_map(source, path, &file, error));
    uint64_t header_bytes = 0;
    if (file->size >= sizeof header_bytes) memcpy(&header_bytes, file->data, sizeof header_bytes);
    if (header_bytes > MAX_HEADER_BYTES)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s is corrupt, or not a safetensors file" DOWNLOAD_AGAIN, path);
    size_t data_start = sizeof header_bytes + header_bytes;
    if (data_start > file->size)
        return FAIL(error, LATHE_ERROR_FORMAT, "%s is truncated inside its header" DOWNLOAD_AGAIN,
                    path);
    json_object *header;
    string_view text = {(const char *)file->data + sizeof header_bytes, header_bytes};
    payload rest = {path, file->data + data_start, file->size - data_start};
    lathe_status status = reader_parse_header(path, "header", text, &header, error);
    if (status == LATHE_OK) status = read_tensors(source, &rest, header, error);
    json_object_put(header);
    return status;
}
