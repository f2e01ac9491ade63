#include "formats/model_file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "formats/reader.h"

void model_file_free(model_file *source) {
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

stored_matrix tensor_matrix(const tensor *t) {
    return (stored_matrix){t->type, t->rank ? t->shape[t->rank - 1] : 1, t->data, &t->packing};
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

model_file_format model_file_format_of(const model_file *source) { return source->format; }

const char *model_file_format_name(const model_file *source) {
    return source->apr_path ? "apr" : source->format == FORMAT_GGUF ? "gguf" : "safetensors";
}

bool model_file_has_gguf_tokenizer(const model_file *source) {
    return !source->folder || model_file_array(source, "tokenizer.ggml.tokens");
}

const lathe_model_files *model_file_parts(const model_file *source) { return source->parts; }

json_object *model_file_config(const model_file *source) { return source->config; }

lathe_status model_file_require_weights(const model_file *source, lathe_error *error) {
    if (source->weights_error.status != LATHE_OK && error) *error = source->weights_error;
    return source->weights_error.status;
}

lathe_status model_file_require_unchanged(const model_file *source, lathe_error *error) {
    for (size_t i = 0; i < source->files.length / sizeof(mapped_file *); i++) {
        const mapped_file *file = ((mapped_file **)source->files.data)[i];
        if (file && mapped_file_has_changed(file))
            return FAIL(
                error, LATHE_ERROR_IO,
                "the model's file was overwritten while in use: try again once it is whole");
    }
    return LATHE_OK;
}

bool model_file_reads_file(const model_file *source, const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0) return false;
    for (size_t i = 0; i < source->files.length / sizeof(mapped_file *); i++) {
        const mapped_file *file = ((mapped_file **)source->files.data)[i];
        if (file && file->device == facts.st_dev && file->inode == facts.st_ino) return true;
    }
    return false;
}

size_t model_file_mapping_count(const model_file *source) {
    return source->files.length / sizeof(mapped_file *);
}

const mapped_file *model_file_mapping_at(const model_file *source, size_t index) {
    return ((mapped_file **)source->files.data)[index];
}

size_t model_file_tensor_count(const model_file *source) {
    return source->tensors.length / sizeof(tensor);
}

const tensor *model_file_tensor_at(const model_file *source, size_t index) {
    return (const tensor *)source->tensors.data + index;
}

int reader_compare_names(const void *a, const void *b) {
    return strcmp(((const tensor *)a)->name, ((const tensor *)b)->name);
}

const tensor *model_file_find_tensor(const model_file *source, const char *name) {
    size_t count = model_file_tensor_count(source);
    tensor wanted = {.name = name};
    return count
               ? bsearch(&wanted, source->tensors.data, count, sizeof wanted, reader_compare_names)
               : NULL;
}

const metadata_array *model_file_array(const model_file *source, const char *key) {
    const named_array *arrays = (const named_array *)source->arrays.data;
    for (size_t i = 0; i < source->arrays.length / sizeof *arrays; i++)
        if (strcmp(arrays[i].key, key) == 0) return &arrays[i].array;
    return NULL;
}
