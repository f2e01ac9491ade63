#include "formats/reader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_census.h"

/* Far above any real model. They bound the time and memory that a damaged one can claim. */
enum { MAX_FILES = 1 << 12, MAX_JSON_OBJECTS = 1 << 18, MAX_JSON_VALUES = 1 << 22 };

/* ---- Memory ---- */

void *reader_allocate(model_file *source, size_t bytes) {
    void **slot = buffer_extend(&source->allocations, sizeof *slot);
    if (!slot) return NULL;
    *slot = malloc(bytes ? bytes : 1);
    return *slot;
}

char *reader_copy_string(model_file *source, const char *data, size_t length) {
    char *copy = reader_allocate(source, length + 1);
    if (!copy) return NULL;
    memcpy(copy, data, length);
    copy[length] = '\0';
    return copy;
}

void *reader_keep(model_file *source, buffer *bytes) {
    buffer_append(bytes, "", 0);
    void **slot = bytes->failed ? NULL : buffer_extend(&source->allocations, sizeof *slot);
    if (!slot) {
        buffer_free(bytes);
        return NULL;
    }
    *slot = bytes->data;
    *bytes = (buffer){0};
    return *slot;
}

/* ---- Files ---- */

bool reader_file_starts_with(const mapped_file *file, const char *start) {
    return file->size >= strlen(start) && memcmp(file->data, start, strlen(start)) == 0;
}

lathe_status reader_refuse_lfs_pointer(const mapped_file *file, const char *path,
                                       lathe_error *error) {
    if (!reader_file_starts_with(file, "version https://git-lfs")) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_FORMAT,
                "%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                path);
}

lathe_status reader_map(model_file *source, const char *path, const mapped_file **file,
                        lathe_error *error) {
    if (source->files.length == MAX_FILES * sizeof(mapped_file *))
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "%s is one of over %d parts, which is the limit; use a copy in fewer", path,
                    MAX_FILES);
    mapped_file **slot = buffer_extend(&source->files, sizeof(mapped_file *));
    if (!slot) return FAIL_MEMORY(error);
    TRY(mapped_file_open(path, slot, error));
    *file = *slot;
    if ((*file)->size == 0)
        return FAIL(error, LATHE_ERROR_FORMAT, "%s is empty" DOWNLOAD_AGAIN, path);
    if (reader_file_starts_with(*file, "<!DOCTYPE") ||
        reader_file_starts_with(*file, "<!doctype") || reader_file_starts_with(*file, "<html"))
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s is a web page, not a model; download the file itself, or use `lathe pull`",
                    path);
    return reader_refuse_lfs_pointer(*file, path, error);
}

lathe_status reader_parse_json(string_view text, json_object **json, lathe_error *error) {
    *json = NULL;
    json_counts seen = json_count(text.data, text.length);
    if (seen.objects > MAX_JSON_OBJECTS || seen.arrays + seen.commas > MAX_JSON_VALUES)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "its JSON has over %d objects or %d values, which are the limits",
                    MAX_JSON_OBJECTS, MAX_JSON_VALUES);
    return json_parse_text(text.data, text.length, json, error);
}

lathe_status reader_parse_header(const char *path, const char *part, string_view text,
                                 json_object **object, lathe_error *error) {
    lathe_error cause;
    lathe_status status = reader_parse_json(text, object, &cause);
    if (json_object_is_type(*object, json_type_object)) return LATHE_OK;
    if (status == LATHE_ERROR_MEMORY) return FAIL_MEMORY(error);
    if (status == LATHE_ERROR_UNSUPPORTED)
        return FAIL(error, status, "%s: %s", path, cause.message);
    return FAIL(error, LATHE_ERROR_FORMAT,
                "%s is corrupt: its %s is not a JSON object" DOWNLOAD_AGAIN, path, part);
}

/* ---- Tensors ---- */

bool reader_add_size(tensor *t, uint64_t size) {
    int64_t room = INT64_C(1) << 48;
    for (int i = 0; i < t->rank; i++) room /= max64(t->shape[i], 1);
    if (size > (uint64_t)room) return false;
    if (t->rank < TENSOR_MAX_RANK)
        t->shape[t->rank++] = (int64_t)size;
    else
        t->shape[TENSOR_MAX_RANK - 1] *= (int64_t)size;
    return true;
}

int64_t reader_value_count(const tensor *t) {
    return tensor_row_count(t) * tensor_matrix(t).columns;
}

lathe_status reader_add_tensor(model_file *source, const tensor *added, lathe_error *error) {
    if (model_file_tensor_count(source) == MAX_TENSORS)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the model has over a million tensors, which is the limit");
    buffer_append(&source->tensors, added, sizeof *added);
    return source->tensors.failed ? FAIL_MEMORY(error) : LATHE_OK;
}

static int compare_places(const void *a, const void *b) {
    const tensor *first = a, *second = b;
    if (first->data != second->data)
        return (uintptr_t)first->data < (uintptr_t)second->data ? -1 : 1;
    return (first->bytes > second->bytes) - (first->bytes < second->bytes);
}

lathe_status reader_index_tensors(model_file *source, const char *path, lathe_error *error) {
    tensor *tensors = (tensor *)source->tensors.data;
    size_t count = model_file_tensor_count(source);
    if (count == 0) return LATHE_OK;
    qsort(tensors, count, sizeof *tensors, compare_places);
    for (size_t i = 1; i < count; i++)
        if ((uintptr_t)tensors[i].data - (uintptr_t)tensors[i - 1].data < tensors[i - 1].bytes)
            return FAIL(error, LATHE_ERROR_FORMAT,
                        "%s is corrupt: tensors %s and %s overlap" DOWNLOAD_AGAIN, path,
                        tensors[i - 1].name, tensors[i].name);
    qsort(tensors, count, sizeof *tensors, reader_compare_names);
    for (size_t i = 1; i < count; i++)
        if (reader_compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return FAIL(error, LATHE_ERROR_FORMAT,
                        "%s is corrupt: tensor %s appears twice" DOWNLOAD_AGAIN, path,
                        tensors[i].name);
    return LATHE_OK;
}

/* ---- Names ---- */

bool reader_parse_part_name(const char *path, part_name *part) {
    static const char pattern[] = "-#####-of-#####";
    const char *extension = strrchr(path, '.');
    if (!extension || (size_t)(extension - path) < strlen(pattern)) return false;
    const char *start = extension - strlen(pattern);
    for (size_t i = 0; pattern[i]; i++)
        if (pattern[i] == '#' ? start[i] < '0' || start[i] > '9' : start[i] != pattern[i])
            return false;
    *part = (part_name){.number = (int)strtol(start + 1, NULL, 10),
                        .count = (int)strtol(extension - 5, NULL, 10),
                        .stem_length = (int)(start - path),
                        .extension = extension};
    return true;
}

void reader_part_path(const char *path, const part_name *part, int number, char out[PATH_BYTES]) {
    snprintf(out, PATH_BYTES, "%.*s-%05d-of-%05d%s", part->stem_length, path, number, part->count,
             part->extension);
}

bool reader_view_is(string_view view, const char *text) {
    return view.length == strlen(text) && memcmp(view.data, text, view.length) == 0;
}

bool reader_ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

lathe_status reader_join(const char *folder, const char *name, char out[PATH_BYTES],
                         lathe_error *error) {
    const char *separator = reader_ends_with(folder, "/") ? "" : "/";
    if (snprintf(out, PATH_BYTES, "%s%s%s", folder, separator, name) < PATH_BYTES) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT, "a path is longer than %d bytes: %s", PATH_BYTES - 1,
                name);
}
