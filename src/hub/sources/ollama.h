/* Ollama's manifests, and the store in which Ollama keeps them. */
#pragma once

#include <json-c/json.h>

#include "hub/store.h"

/* Reads a small blob, from a store or a registry. `digest` is 64 hexadecimal digits. */
typedef struct ollama_blobs {
    lathe_status (*read)(void *context, const char *digest, buffer *contents, lathe_error *error);
    void *context;
} ollama_blobs;

/* Fills in `model`, whose name is set, with the one GGUF file and the parts of the
 * Modelfile. LATHE_ERROR_UNSUPPORTED for a variant that only Ollama reads. */
lathe_status ollama_read_manifest(const json_object *root, ollama_blobs blobs, manifest *model,
                                  lathe_error *error);

/* As store_find and store_each, over each of Ollama's stores. A model is listed if lathe can take
 * its weights from the manifest. */
lathe_status ollama_store_find(const model_name *name, stored_model *model, lathe_error *error);
lathe_status ollama_store_each(store_visitor *visit, void *context, lathe_error *error);
/* The path of this blob in one of the stores, or "". */
disk_path ollama_store_blob(const manifest_file *file);
