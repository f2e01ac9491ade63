/* What the engine's tests share: a model on the fake back end, and reading its streams. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "byte_model.h"
#include "fake_backend.h"

enum { RIG_MAX_CHOICES = 4, RIG_LONGEST_PROMPT = 16000 };

typedef struct rig_reply {
    lathe_token tokens[BYTE_MODEL_CONTEXT];
    int32_t count;
    char text[BYTE_MODEL_CONTEXT + 1];
    lathe_finish finish;
    char stop_string[32];
} rig_reply;

typedef struct rig_result {
    rig_reply choices[RIG_MAX_CHOICES];
    lathe_event end;
    lathe_error error;
} rig_result;

/* What the byte model is made to look like. Only the fake back end can run the result. */
typedef struct rig_design {
    int32_t window;
    bool is_recurrent;
    bool has_draft;
    bool runs_ahead;
    int32_t exact_tokens;
} rig_design;

/* A cmocka test whose state is a rig_design. */
#define ON(design, test) \
    { .name = #test " (" #design ")", .test_func = (test), .initial_state = &(design) }

/* Without speculation, so that steps can be counted. */
lathe_model *rig_load(lathe_model_options options, const char *pooling_mode);
lathe_model *rig_load_design(rig_design design, lathe_model_options options);
/* Checks that every block has come back. */
void rig_free(lathe_model *model);
lathe_activity rig_activity(const lathe_model *model);

void rig_fill(lathe_token *tokens, size_t count, uint64_t seed);
/* Greedy. */
lathe_request rig_request(const lathe_model *model, const lathe_token *prompt, size_t count,
                          int32_t max_tokens);
lathe_stream *rig_start(lathe_model *model, const lathe_request *request);
/* Reads the stream to its end and frees it. May be called on any thread. */
void rig_drain(lathe_stream *stream, rig_result *result);
/* Both of those, for a request that must succeed. The result lasts until the next call. */
const rig_result *rig_run(lathe_model *model, const lathe_request *request);

/* Whether the reply is whole, and is what the greedy request gives without any cache. */
bool rig_is_right(const lathe_request *request, const rig_reply *reply);
