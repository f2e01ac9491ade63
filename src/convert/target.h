/* The formats that a model can be written in. */
#pragma once

#include "convert/output_model.h"

/* Takes bytes in order, into a hidden file or folder that gets its name once it is complete. */
typedef struct output output;

typedef struct target {
    const char *name;      /* for messages */
    const char *extension; /* of the file; NULL for a folder */
    bool has_gguf_names;   /* of settings and tensors; or else Hugging Face's */
    bool copies_tied_head; /* `write` writes output_model_tied_table a second time */
    /* `wanted` if the format can hold rows of that type and width; or else a type that it can hold,
     * and that block_encode writes. With a quantised `wanted`, `columns` is a multiple of 32. */
    block_type (*stored_type)(block_type wanted, int64_t columns, bool is_portable);
    lathe_status (*write)(const output_model *model, output *out, lathe_error *error);
} target;

extern const target gguf_target, safetensors_target, apr_target;

/* ---- For `write` ---- */

/* In a folder, ends the current file and starts another. */
lathe_status output_start_file(output *out, const char *name, lathe_error *error);
lathe_status output_write(output *out, const void *bytes, size_t length, lathe_error *error);
/* Writes zeros until the file's length is a multiple of `alignment`, which is at most 64. */
lathe_status output_align(output *out, size_t alignment, lathe_error *error);
/* Writes output_tensor_bytes, made on all cores. Tensors may go in any order. */
lathe_status output_write_tensor(output *out, const output_tensor *t, lathe_error *error);

/* Shows every later byte to `watch`, for a checksum. */
typedef void output_watcher(void *context, const void *bytes, size_t length);
void output_watch(output *out, output_watcher *watch, void *context);
