/* The steps of reading an APR file. Private to this folder.
 *
 * The file is shown to the rest of lathe in GGUF's spelling or in Hugging Face's, whichever its
 * weights follow, so that no family needs a third. */
#pragma once

#include "formats/apr/apr.h"
#include "formats/reader.h"

typedef struct apr_reader {
    model_file *source;
    const char *path;
    json_object *metadata;                  /* owned; without the arrays below */
    metadata_array arrays[APR_ARRAY_COUNT]; /* all zero where absent */
    bool has_gguf_settings;                 /* it keeps those of the GGUF that it was made from */
    bool needs_folder;                      /* the files beside it supply what it lacks */
    lathe_error *error;
} apr_reader;

/* Sets `metadata` and `arrays`. The strings point into `text` where they can. */
lathe_status apr_parse_metadata(apr_reader *r, string_view text);
/* Sets the model file's format and settings, and renames its tensors to match. */
lathe_status apr_adapt_model(apr_reader *r);
lathe_status apr_adapt_tokenizer(apr_reader *r);
bool apr_has_token(const apr_reader *r, const char *spelling);

/* Shares `value` with the model file's settings, unless it is NULL or they have that key. */
lathe_status apr_share(apr_reader *r, const char *key, json_object *value);
/* The same for a new value, which it takes over. NULL is an allocation that failed. */
lathe_status apr_supply(apr_reader *r, const char *key, json_object *value);
