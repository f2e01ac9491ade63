/* The files that lie beside a model's weights, such as its settings and its tokenizer. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "formats/reader.h"

/* Leaves `*file` NULL if there is none. The caller frees it, even after a failure. */
static lathe_status map_optional(const model_file *source, const char *name, char path[PATH_BYTES],
                                 mapped_file **file, lathe_error *error) {
    *file = NULL;
    if (!source->folder) return LATHE_OK;
    char own_name[PATH_BYTES];
    snprintf(own_name, sizeof own_name, "%s.%s", source->stem ? source->stem : "", name);
    if (!source->stem || reader_join(source->folder, own_name, path, NULL) != LATHE_OK ||
        access(path, F_OK) != 0)
        TRY(reader_join(source->folder, name, path, error));
    lathe_error failure;
    lathe_status status = mapped_file_open(path, file, &failure);
    if (status == LATHE_ERROR_NOT_FOUND) return LATHE_OK;
    if (status != LATHE_OK) return FAIL(error, status, "%s", failure.message);
    return reader_refuse_lfs_pointer(*file, path, error);
}

lathe_status model_file_read_text(const model_file *source, const char *name, char **text,
                                  size_t *length, lathe_error *error) {
    char path[PATH_BYTES];
    mapped_file *file;
    buffer copy = {0};
    lathe_status status = map_optional(source, name, path, &file, error);
    if (status == LATHE_OK && file && file->size && !length && memchr(file->data, 0, file->size))
        status = FAIL(error, LATHE_ERROR_FORMAT,
                      "%s is not UTF-8 text (it has a zero byte); save it as UTF-8", path);
    if (status == LATHE_OK && file) {
        size_t mark = reader_file_starts_with(file, "\xef\xbb\xbf") ? 3 : 0;
        buffer_append(&copy, mark ? file->data + mark : file->data, file->size - mark);
        if (copy.failed) status = FAIL_MEMORY(error);
    }
    mapped_file_free(file);
    *text = copy.data;
    if (length) *length = copy.length;
    return status;
}

lathe_status model_file_read_json(const model_file *source, const char *name, json_object **json,
                                  lathe_error *error) {
    char path[PATH_BYTES];
    mapped_file *file;
    *json = NULL;
    lathe_status status = map_optional(source, name, path, &file, error);
    if (status == LATHE_OK && file) {
        status =
            reader_parse_json((string_view){(const char *)file->data, file->size}, json, error);
        if (status != LATHE_OK && error)
            error_set(error, status, "%s: %s; correct it, or download it again", path,
                      error->message);
    }
    mapped_file_free(file);
    return status;
}

lathe_status model_file_open_beside(const model_file *source, const char *name, model_file **out,
                                    lathe_error *error) {
    char path[PATH_BYTES];
    *out = calloc(1, sizeof **out);
    if (!*out) return FAIL_MEMORY(error);
    if (!source->folder) return FAIL(error, LATHE_ERROR_NOT_FOUND, "the model has no folder");
    (*out)->format = FORMAT_HUGGING_FACE;
    TRY(reader_join(source->folder, name, path, error));
    TRY(safetensors_read(*out, path, error));
    return reader_index_tensors(*out, path, error);
}
