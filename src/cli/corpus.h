/* What `lathe embed` and `lathe rerank` share: taking a file's texts through a model, in order. */
#pragma once

#include "cli/records.h"
#include "cli/results.h"

typedef struct corpus_settings {
    const char *output, *format, *field, *prompt, *prompt_name;
    int64_t max_tokens;
    bool no_truncate;
} corpus_settings;

enum { CORPUS_OPTION_COUNT = 7 };
void corpus_list_options(corpus_settings *settings, cli_option options[CORPUS_OPTION_COUNT]);

/* One text's result. */
typedef struct corpus_item {
    const record *source;
    size_t index, cut_count;
    const lathe_event *event;
} corpus_item;

typedef struct corpus_job {
    const corpus_settings *settings;
    const char *path;   /* NULL for standard input */
    const char *query;  /* NULL to embed */
    int64_t dimensions; /* of an embedding; 0 for all */
    bool unit_length;
    lathe_status (*take)(void *context, const corpus_item *item, results *out, lathe_error *error);
    lathe_status (*finish)(void *context, results *out, lathe_error *error); /* may be NULL */
    void *context;
} corpus_job;

/* Opens both files, and only then loads the model. */
lathe_status corpus_run(cli_model *model, const corpus_job *job, lathe_error *error);
/* Opens an item's JSON object, with the members that say which it is. */
void corpus_write_opening(buffer *line, const corpus_item *item);
