/* What the readers of each format share. Private to this folder. */
#pragma once

#include "base/buffer.h"
#include "base/mapped_file.h"
#include "formats/model_file.h"

#define DOWNLOAD_AGAIN "; download the model again"

enum { PATH_BYTES = 4096 };
/* Far above any real model: its tensors in all files, and the items of a tokenizer's array. */
enum { MAX_TENSORS = 1 << 20, MAX_ARRAY_ITEMS = 1 << 24 };

typedef struct named_array {
    const char *key;
    metadata_array array;
} named_array;

struct model_file {
    model_file_format format;
    const char *folder; /* NULL for a file that needs no others */
    const char *stem; /* or NULL; STEM.tokenizer.json then comes before tokenizer.json, and so on */
    const char *apr_path;           /* NULL for other formats */
    const mapped_file *checksummed; /* ends with the CRC-32 of the rest; or NULL */
    json_object *config;
    lathe_model_files *parts;  /* those given, or else those that `config` holds */
    lathe_error weights_error; /* why a folder has no tensors; LATHE_OK if it has */
    buffer tensors;            /* tensor[], sorted by name once open */
    buffer arrays;             /* named_array[] */
    buffer files;              /* mapped_file *[] */
    buffer allocations;        /* void *[] */
};

/* Memory that lasts as long as the model file, or NULL. */
void *reader_allocate(model_file *source, size_t bytes);
char *reader_copy_string(model_file *source, const char *data, size_t length);
/* Takes over a buffer's bytes for as long, and leaves it empty. NULL if it had failed. */
void *reader_keep(model_file *source, buffer *bytes);
bool reader_view_is(string_view view, const char *text);

/* Maps a file for as long as the model file lasts. Refuses what failed downloads leave behind. */
lathe_status reader_map(model_file *source, const char *path, const mapped_file **file,
                        lathe_error *error);
bool reader_file_starts_with(const mapped_file *file, const char *start);
lathe_status reader_refuse_lfs_pointer(const mapped_file *file, const char *path,
                                       lathe_error *error);

/* json_parse_text, but for text that would take too much memory. */
lathe_status reader_parse_json(string_view text, json_object **json, lathe_error *error);
/* The same for a `part` of a file that must be an object. The caller releases it either way. */
lathe_status reader_parse_header(const char *path, const char *part, string_view text,
                                 json_object **object, lathe_error *error);

/* Adds an inner dimension; those beyond TENSOR_MAX_RANK are folded into the last. False if the
 * sizes but for any zeros would multiply to over 2^48, so that no later product overflows. */
bool reader_add_size(tensor *t, uint64_t size);
int64_t reader_value_count(const tensor *t);
lathe_status reader_add_tensor(model_file *source, const tensor *added, lathe_error *error);
int reader_compare_names(const void *a, const void *b); /* of two tensors */
/* Sorts the tensors, and refuses two with one name or with shared bytes. */
lathe_status reader_index_tensors(model_file *source, const char *path, lathe_error *error);

/* A name such as model-00002-of-00005.gguf */
typedef struct part_name {
    int number, count;
    int stem_length; /* of what comes before the first dash shown above */
    const char *extension;
} part_name;

bool reader_parse_part_name(const char *path, part_name *part);
/* `path` with another part's number. `path` is shorter than PATH_BYTES. */
void reader_part_path(const char *path, const part_name *part, int number, char out[PATH_BYTES]);
bool reader_ends_with(const char *text, const char *end);
lathe_status reader_join(const char *folder, const char *name, char out[PATH_BYTES],
                         lathe_error *error);

/* A GGUF or APR file. */
lathe_status reader_read_file(model_file *source, const char *path, lathe_error *error);
lathe_status gguf_read(model_file *source, const char *path, lathe_error *error);
/* Sets the type and the bytes of a shaped tensor, if GGUF's `number` is NVFP4's or F8_E4M3's. */
bool gguf_set_scaled_type(tensor *t, uint32_t number);
/* Moves the scales of those types into their matrices, among the indexed tensors. */
lathe_status gguf_join_scales(model_file *source, lathe_error *error);
lathe_status apr_read(model_file *source, const char *path, lathe_error *error);
/* Replaces the parts of each quantised matrix in a folder's indexed tensors by one tensor. */
lathe_status quantised_join(model_file *source, lathe_error *error);
lathe_status safetensors_read(model_file *source, const char *path, lathe_error *error);
/* `weights` names one safetensors file to use, or is NULL to look for them. */
lathe_status folder_read(model_file *source, const char *folder, const char *weights,
                         lathe_error *error);
