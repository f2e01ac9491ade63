/* The markup of a Go template whose family has no entry in formats.c. As in Ollama, the template
 * itself shows how the model writes its calls and its reasoning. */
#pragma once

#include "text/reply/formats.h"

enum { LEARNED_PATTERN_BYTES = 256 };

typedef struct learned_format {
    reply_format format; /* points into the rest */
    call_format calls;
    reasoning_format reasoning;
    struct {
        char text[LEARNED_PATTERN_BYTES];
    } opener, head, middle, between, tail;
} learned_format;

/* The result lasts as long as `compiled`, and goes to free(). */
lathe_status learned_format_create(const jinja_template *compiled, learned_format **out,
                                   lathe_error *error);
