/* A model as it lies on disk, whatever its format: tensors and metadata, not yet interpreted. */
#pragma once

#include <json-c/json.h>

#include "lathe.h"
#include "quant/packing.h"

enum { TENSOR_MAX_RANK = 4 };

/* Codes and scales that a file keeps in several tensors appear as one, of their true shape. */
typedef struct tensor {
    const char *name;
    block_type type;
    /* Set, instead of `type`, for a type that lathe lacks: only using the tensor is an error. */
    const char *unsupported_type;
    int rank;
    int64_t shape[TENSOR_MAX_RANK]; /* outermost first, as in PyTorch */
    const uint8_t *data;            /* in a mapped file; checked to lie inside it */
    size_t bytes;                   /* at `data` */
    matrix_packing packing;         /* all zero if those bytes are whole rows of blocks */
} tensor;

/* The last size gives the columns, and the others together the rows. */
int64_t tensor_row_count(const tensor *t);
/* For packing_rows, which gives any tensor's rows as blocks of its type. */
stored_matrix tensor_matrix(const tensor *t);

typedef struct shape_text {
    char text[24 * TENSOR_MAX_RANK];
} shape_text;

shape_text shape_spell(const int64_t *shape, int rank);
/* Whether the shapes are the same but for sizes of 1, which leave values where they are. */
bool shapes_agree(const int64_t *shape, int rank, const int64_t *other, int other_rank);

/* How settings and tensors are spelled. An APR file is shown in whichever its weights follow. */
typedef enum model_file_format { FORMAT_GGUF, FORMAT_HUGGING_FACE } model_file_format;

typedef struct model_file model_file;

/* `path` is a GGUF file, any part of a split one, an APR file, a Hugging Face folder, or a
 * safetensors file in such a folder. A folder may lack weights, so that its tokenizer alone can be
 * read. */
lathe_status model_file_open(const char *path, model_file **out, lathe_error *error);
/* The same for files->path, with the other parts laid over those that the file holds. */
lathe_status model_file_open_all(const lathe_model_files *files, model_file **out,
                                 lathe_error *error);
/* A LoRA adapter: a GGUF file, or PEFT's folder or a file in it, whose adapter_config.json is then
 * the config. The caller frees `*out` either way. */
lathe_status model_file_open_adapter(const char *path, model_file **out, lathe_error *error);
/* The tensors of another safetensors file in the model's folder. The caller frees `*out` either
 * way. */
lathe_status model_file_open_beside(const model_file *source, const char *name, model_file **out,
                                    lathe_error *error);
const lathe_model_files *model_file_parts(const model_file *source);
void model_file_free(model_file *source);
/* Fails with the reason if a folder's weights are absent or unreadable; it then has no tensors. */
lathe_status model_file_require_weights(const model_file *source, lathe_error *error);

/* Fails if a file of its weights has been overwritten since it was opened, so that nothing read
 * from it can be trusted. */
lathe_status model_file_require_unchanged(const model_file *source, lathe_error *error);

/* Reads the whole file and checks its checksum, if it has one. 0 threads means the default. */
lathe_status model_file_verify(const model_file *source, int threads, lathe_error *error);

model_file_format model_file_format_of(const model_file *source);
const char *model_file_format_name(const model_file *source); /* "gguf", "safetensors" or "apr" */
/* Whether the tokenizer is in GGUF's keys, and not in a folder's files. In APR, either goes with
 * either spelling of the rest. */
bool model_file_has_gguf_tokenizer(const model_file *source);
/* Whether the file holds some of its weights, under this name or another. */
bool model_file_reads_file(const model_file *source, const char *path);
/* The files that hold its weights. An entry may be NULL. */
size_t model_file_mapping_count(const model_file *source);
const struct mapped_file *model_file_mapping_at(const model_file *source, size_t index);
size_t model_file_tensor_count(const model_file *source);
const tensor *model_file_tensor_at(const model_file *source, size_t index); /* in order of name */
const tensor *model_file_find_tensor(const model_file *source, const char *name); /* or NULL */

/* Settings, as one JSON object that the model file owns. For a folder it is config.json (NULL if
 * absent). For GGUF it holds every key by its full dotted name, except the "tokenizer.ggml."
 * arrays, which are too long for JSON objects: see model_file_array. */
json_object *model_file_config(const model_file *source);

typedef struct string_view {
    const char *data; /* not zero-ended */
    size_t length;
} string_view;

/* One of the pointers is set, by the array's element type. */
typedef struct metadata_array {
    size_t count;
    const string_view *strings;
    const int32_t *integers;
    const float *floats;
} metadata_array;

/* A GGUF array under "tokenizer.ggml.", by its full name, or NULL. */
const metadata_array *model_file_array(const model_file *source, const char *key);

/* A file in the model's folder, without any byte-order mark; the caller frees the result. Both
 * succeed and give NULL if there is no such file, or if the model file is GGUF. With a NULL
 * `length`, a zero byte in the text is an error. */
lathe_status model_file_read_text(const model_file *source, const char *name, char **text,
                                  size_t *length, lathe_error *error);
lathe_status model_file_read_json(const model_file *source, const char *name, json_object **json,
                                  lathe_error *error);
