/* What a template does with functions and reasoning, learned from small trial conversations. */
#pragma once

#include "text/chat_template.h"

typedef enum reasoning_place {
    REASONING_NOT_SHOWN,
    REASONING_IN_OWN_FIELD, /* "reasoning_content" */
    REASONING_IN_THINKING,  /* "thinking" */
    REASONING_IN_CONTENT,   /* as a part of type "thinking" */
} reasoning_place;

/* A template that fails every trial gets {0}, and so the conversation as it was given. */
typedef struct template_capabilities {
    bool drops_calls, drops_results;
    bool needs_short_ids;      /* Mistral's nine letters and digits */
    bool needs_text_arguments; /* JSON text, not an object */
    bool needs_single_calls;   /* one in each message */
    bool needs_calls;          /* it drops or refuses a result that follows none */
    bool needs_content;        /* it fails on null, or prints it */
    /* What the model said before a call is shown in its place only if given as reasoning. */
    bool content_is_reasoning;
    reasoning_place reasoning;
} template_capabilities;

lathe_status chat_capabilities_probe(chat_rendering *rendering, template_capabilities *capabilities,
                                     lathe_error *error);
lathe_status chat_shows_tools(chat_rendering *rendering, bool *shown, lathe_error *error);
