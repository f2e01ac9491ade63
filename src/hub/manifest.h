/* What a model is made of, whichever hub or store described it. */
#pragma once

#include "base/buffer.h"
#include "base/model_files.h"
#include "hub/name.h"

enum { MANIFEST_PATH_SIZE = 512 };

/* What a file belongs to. A manifest lists the weights first, and each role's main file first. */
typedef enum file_role { FILE_WEIGHTS, FILE_ADAPTER, FILE_DRAFT, FILE_ROLES } file_role;

typedef struct manifest_file {
    file_role role;
    char name[MANIFEST_PATH_SIZE];   /* within the model's folder, which it cannot leave */
    char remote[MANIFEST_PATH_SIZE]; /* its path on the hub; only during a pull */
    char digest[HUB_DIGEST_SIZE];
    uint64_t size;
} manifest_file;

/* Starts as {0}. */
typedef struct manifest {
    model_name name;
    buffer files; /* of manifest_file */
    /* From an Ollama manifest; `data` is NULL when absent. */
    buffer parts[MODEL_PART_COUNT];
    buffer license;
    bool may_lack_parts; /* it was stored by a release that kept no template or messages */
} manifest;

static inline size_t manifest_file_count(const manifest *model) {
    return model->files.length / sizeof(manifest_file);
}

static inline manifest_file *manifest_file_at(const manifest *model, size_t index) {
    return (manifest_file *)model->files.data + index;
}

/* The one way in for a file, and so the one place where names, digests and sizes from outside are
 * checked. */
lathe_status manifest_add_file(manifest *model, const char *name, const char *remote,
                               const char *digest, int64_t size, lathe_error *error);
static inline manifest_file *manifest_last_file(const manifest *model) {
    return manifest_file_at(model, manifest_file_count(model) - 1);
}
uint64_t manifest_bytes(const manifest *model);

/* To and from the JSON that lathe's store keeps. */
lathe_status manifest_write(const manifest *model, buffer *text, lathe_error *error);
lathe_status manifest_read(const buffer *text, manifest *model, lathe_error *error);

void manifest_free(manifest *model);
