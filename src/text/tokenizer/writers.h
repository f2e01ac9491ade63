/* Describing a tokenizer, with its chat templates and stop ids, in either format. */
#pragma once

#include "text/tokenizer/tokenizer.h"

/* A text on which the known ways of splitting all differ. */
extern const char TOKENIZER_PROBE[];

/* Adds GGUF's keys to `settings`. The tokens are cut or padded to `rows`, as llama.cpp wants. */
lathe_status tokenizer_write_gguf(const lathe_tokenizer *tokenizer, int32_t rows,
                                  json_object *settings, lathe_error *error);

/* Adds a folder's files to `files`, by name: text as a string, and JSON as itself. For tokenizers
 * that were read from GGUF's keys. */
lathe_status tokenizer_write_folder(const lathe_tokenizer *tokenizer, json_object *files,
                                    lathe_error *error);
/* Adds eos_token_id and its kin, for config.json or generation_config.json. */
lathe_status tokenizer_write_ids(const lathe_tokenizer *tokenizer, json_object *settings,
                                 lathe_error *error);
