#include "formats/checkpoint.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/json.h"
#include "base/model_files.h"
#include "base/sized_struct.h"
#include "formats/reader.h"

/* ---- Opening ---- */

/* Its first bytes decide, since a file in a store may have any name. */
lathe_status reader_read_file(checkpoint *source, const char *path, lathe_error *error) {
    mapped_file *file;
    TRY(mapped_file_open(path, &file, error));
    bool is_apr = reader_file_starts_with(file, "APR") ||
                  (reader_ends_with(path, ".apr") && !reader_file_starts_with(file, "GGUF"));
    mapped_file_free(file);
    return is_apr ? apr_read(source, path, error) : gguf_read(source, path, error);
}

static lathe_status read_path(checkpoint *source, const char *path, lathe_error *error) {
    struct stat facts;
    if (stat(path, &facts) != 0) {
        if (errno == ENOENT || errno == ENOTDIR)
            return FAIL(error, LATHE_ERROR_NOT_FOUND, "%s: no such file or folder", path);
        return FAIL(error, LATHE_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    }
    if (S_ISDIR(facts.st_mode)) return folder_read(source, path, NULL, error);
    if (!reader_ends_with(path, ".safetensors")) return reader_read_file(source, path, error);
    const char *slash = strrchr(path, '/');
    const char *folder = slash ? reader_copy_string(source, path, (size_t)(slash + 1 - path)) : ".";
    if (!folder) return FAIL_MEMORY(error);
    return folder_read(source, folder, slash ? slash + 1 : path, error);
}

static lathe_status gather_parts(checkpoint *source, lathe_model_files files, lathe_error *error) {
    for (model_part part = 0; part < MODEL_PART_COUNT; part++)
        if (!model_files_get(&files, part))
            model_files_set(&files, part,
                            json_get_string(source->config, MODEL_PARTS[part].key, NULL));
    source->parts = model_files_copy(&files);
    return source->parts ? LATHE_OK : FAIL_MEMORY(error);
}

lathe_status checkpoint_open_files(const lathe_model_files *given, checkpoint **out,
                                   lathe_error *error) {
    *out = NULL;
    lathe_model_files files = {0};
    if (given) TRY(sized_struct_read(&files, sizeof files, given, "lathe_model_files", error));
    if (!files.path) return FAIL(error, LATHE_ERROR_ARGUMENT, "path is NULL: name a model");
    checkpoint *source = calloc(1, sizeof *source);
    if (!source) return FAIL_MEMORY(error);
    lathe_status status = read_path(source, files.path, error);
    if (status == LATHE_OK) status = gather_parts(source, files, error);
    if (status == LATHE_OK)
        *out = source;
    else
        checkpoint_free(source);
    return status;
}

lathe_status checkpoint_open(const char *path, checkpoint **out, lathe_error *error) {
    return checkpoint_open_files(MODEL_FILES_AT(path), out, error);
}

lathe_status lathe_model_files_read(const lathe_model_files *given, lathe_model_files **files,
                                    lathe_error *error) {
    if (!files) return FAIL(error, LATHE_ERROR_ARGUMENT, "files is NULL: pass its address");
    *files = NULL;
    checkpoint *source;
    TRY(checkpoint_open_files(given, &source, error));
    *files = source->parts;
    source->parts = NULL;
    checkpoint_free(source);
    return LATHE_OK;
}

void checkpoint_free(checkpoint *source) {
    if (!source) return;
    for (size_t i = 0; i < source->files.length / sizeof(mapped_file *); i++)
        mapped_file_free(((mapped_file **)source->files.data)[i]);
    for (size_t i = 0; i < source->allocations.length / sizeof(void *); i++)
        free(((void **)source->allocations.data)[i]);
    json_object_put(source->config);
    free(source->parts);
    buffer_free(&source->tensors);
    buffer_free(&source->arrays);
    buffer_free(&source->files);
    buffer_free(&source->allocations);
    free(source);
}

/* ---- Looking things up ---- */

int64_t tensor_row_count(const tensor *t) {
    int64_t rows = 1;
    for (int i = 0; i < t->rank - 1; i++) rows *= t->shape[i];
    return rows;
}

spelled_matrix tensor_matrix(const tensor *t) {
    return (spelled_matrix){t->type, t->rank ? t->shape[t->rank - 1] : 1, t->data, &t->spelling};
}

shape_text shape_spell(const int64_t *shape, int rank) {
    shape_text out = {""};
    for (int i = 0; i < rank; i++) {
        size_t length = strlen(out.text);
        snprintf(out.text + length, sizeof out.text - length, "%s%" PRId64, i ? ", " : "",
                 shape[i]);
    }
    return out;
}

bool shapes_agree(const int64_t *shape, int rank, const int64_t *other, int other_rank) {
    for (int i = 0, j = 0;; i++, j++) {
        while (i < rank && shape[i] == 1) i++;
        while (j < other_rank && other[j] == 1) j++;
        if (i == rank || j == other_rank) return i == rank && j == other_rank;
        if (shape[i] != other[j]) return false;
    }
}

checkpoint_format checkpoint_format_of(const checkpoint *source) { return source->format; }

const char *checkpoint_format_name(const checkpoint *source) {
    return source->apr_path ? "apr" : source->format == FORMAT_GGUF ? "gguf" : "safetensors";
}

bool checkpoint_has_gguf_tokenizer(const checkpoint *source) {
    return !source->folder || checkpoint_array(source, "tokenizer.ggml.tokens");
}

const lathe_model_files *checkpoint_files(const checkpoint *source) { return source->parts; }

json_object *checkpoint_config(const checkpoint *source) { return source->config; }

lathe_status checkpoint_require_weights(const checkpoint *source, lathe_error *error) {
    if (source->weights_error.status != LATHE_OK && error) *error = source->weights_error;
    return source->weights_error.status;
}

lathe_status checkpoint_require_unchanged(const checkpoint *source, lathe_error *error) {
    for (size_t i = 0; i < source->files.length / sizeof(mapped_file *); i++) {
        const mapped_file *file = ((mapped_file **)source->files.data)[i];
        if (file && mapped_file_has_changed(file))
            return FAIL(
                error, LATHE_ERROR_IO,
                "the model's file was overwritten while in use: try again once it is whole");
    }
    return LATHE_OK;
}

bool checkpoint_reads_file(const checkpoint *source, const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0) return false;
    for (size_t i = 0; i < source->files.length / sizeof(mapped_file *); i++) {
        const mapped_file *file = ((mapped_file **)source->files.data)[i];
        if (file && file->device == facts.st_dev && file->inode == facts.st_ino) return true;
    }
    return false;
}

size_t checkpoint_tensor_count(const checkpoint *source) {
    return source->tensors.length / sizeof(tensor);
}

const tensor *checkpoint_tensor_at(const checkpoint *source, size_t index) {
    return (const tensor *)source->tensors.data + index;
}

const tensor *checkpoint_find_tensor(const checkpoint *source, const char *name) {
    size_t count = checkpoint_tensor_count(source);
    tensor wanted = {.name = name};
    return count
               ? bsearch(&wanted, source->tensors.data, count, sizeof wanted, reader_compare_names)
               : NULL;
}

const metadata_array *checkpoint_array(const checkpoint *source, const char *key) {
    const named_array *arrays = (const named_array *)source->arrays.data;
    for (size_t i = 0; i < source->arrays.length / sizeof *arrays; i++)
        if (strcmp(arrays[i].key, key) == 0) return &arrays[i].array;
    return NULL;
}

/* ---- The folder's other files ---- */

/* Leaves `*file` NULL if there is none. The caller frees it, even after a failure. */
static lathe_status map_optional(const checkpoint *source, const char *name, char path[PATH_BYTES],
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

lathe_status checkpoint_read_text(const checkpoint *source, const char *name, char **text,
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

lathe_status checkpoint_read_json(const checkpoint *source, const char *name, json_object **json,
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
