/* What a template does with messages, tools and reasoning, learned from trial conversations. */
#pragma once

#include "text/chat/effort.h"
#include "text/chat/template.h"

typedef enum reasoning_place {
    REASONING_NOT_SHOWN,
    REASONING_IN_OWN_FIELD, /* "reasoning_content" */
    REASONING_IN_THINKING,  /* "thinking" */
    REASONING_IN_CONTENT,   /* as a part of type "thinking" */
} reasoning_place;

/* A template that fails every trial is given the conversation as it came. */
typedef struct template_capabilities {
    bool drops_messages, drops_tools, drops_calls, drops_results;
    bool drops_definitions;    /* a tool's "$defs" */
    bool drops_nested_fields;  /* of an object or a list of them, or what describes those */
    bool joins_parts;          /* it reads content in parts, and puts nothing between two */
    bool knows_developer;      /* the role */
    bool needs_short_ids;      /* Mistral's nine letters and digits */
    bool needs_text_arguments; /* JSON text, not an object */
    bool needs_single_calls;   /* one in each message */
    bool needs_calls;          /* it drops or refuses a result that follows none */
    bool needs_content;        /* it fails on null, or prints it */
    /* What the model said before a call is shown in its place only if given as reasoning. */
    bool content_is_reasoning;
    bool content_hides_calls; /* it shows what the model said, or its calls, but never both */
    reasoning_place reasoning;
    bool takes_effort[EFFORT_COUNT];
} template_capabilities;

/* A model's own template is probed once, by whichever thread first asks. */
lathe_status chat_capabilities_of(chat_rendering *rendering, template_capabilities *capabilities,
                                  lathe_error *error);
/* Whether the model's template leaves out the tools that it is given. */
lathe_status chat_templates_drop_tools(const chat_templates *chat, bool *drops, lathe_error *error);
