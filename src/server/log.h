/* The server's log, on standard error: a line for each request, and its other news. A reader that
 * has stopped reading never holds the server up; lines are dropped and counted instead. */
#pragma once

#include "base/json.h"
#include "server/problem.h"
#include "server/server.h"

/* Over the prompts that have started. */
typedef struct usage {
    long long prompt_tokens, cached_tokens, generated_tokens, reasoning_tokens, truncated_tokens;
    long long truncated_items; /* messages or files that were left out */
    double load_seconds, prompt_seconds, generation_seconds;
} usage;

/* What a handler found out on the way. */
typedef struct request_work {
    char model[HUB_NAME_SIZE]; /* empty if it had none */
    usage usage;
    double queue_seconds, first_token_seconds; /* the longest wait; and 0 without a token */
    const char *finish;                        /* of its first reply, or NULL */
} request_work;

typedef struct request_record {
    const char *client, *method, *path;
    int status;
    double seconds;
    const request_work *work; /* or NULL */
    const problem *problem;
    const char *ignored; /* fields, or NULL */
    json_object *body;   /* or NULL */
} request_record;

/* Any thread may call these. */
void log_request(const log_options *options, const request_record *record);
/* As lathe_model_options' `log`, with the log_options as its context. */
void log_message(void *context, bool is_warning, const char *line);
