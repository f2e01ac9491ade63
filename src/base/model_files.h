/* The parts of lathe_model_files as one table, so that no code that carries them can miss one. */
#pragma once

#include "lathe.h"

typedef enum model_part {
    PART_SYSTEM,
    PART_PARAMETERS,
    PART_MESSAGES,
    PART_TEMPLATE,
    PART_RENDERER,
    PART_PARSER,
    MODEL_PART_COUNT,
} model_part;

typedef struct model_part_info {
    const char *name; /* in the store's manifests */
    const char *key;  /* in a converted model's GGUF keys or config.json */
    size_t offset;
} model_part_info;

extern const model_part_info MODEL_PARTS[MODEL_PART_COUNT];

#define MODEL_FILES_AT(where) (&(lathe_model_files){sizeof(lathe_model_files), .path = (where)})

const char *model_files_get(const lathe_model_files *files, model_part part);
void model_files_set(lathe_model_files *files, model_part part, const char *text);
/* The struct and its strings in one block, for free(); or NULL. */
lathe_model_files *model_files_copy(const lathe_model_files *files);
