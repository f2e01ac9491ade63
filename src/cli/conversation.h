/* The exchange with the model behind `lathe run`: history, prompt, and the streamed reply. */
#pragma once

#include <json-c/json.h>
#include <signal.h>

#include "lathe.h"

typedef struct conversation {
    lathe_model *model;
    lathe_request request; /* the sampling settings; each reply supplies its own prompt */
    const char *system;    /* may be NULL */
    const char *examples;  /* a JSON list of messages that the history starts as, or NULL */
    bool think, no_think;  /* with neither, the template decides */
    const char *effort;    /* may be NULL */
    bool show_timings;
    const volatile sig_atomic_t *interrupted; /* ends a reply early when set; may be NULL */
    json_object *history; /* an array: user, assistant, user, assistant... NULL when empty */
} conversation;

/* Prints the answer to `message`, after any reasoning on standard error, and adds both to the
 * history, first dropping the oldest turns if the context is full. A failure leaves the history as
 * it was. */
lathe_status conversation_answer(conversation *chat, const char *message, lathe_error *error);
/* Prints what follows `text`, with no template and no history. */
lathe_status conversation_continue(conversation *chat, const char *text, lathe_error *error);
void conversation_clear(conversation *chat);
