/* The TEMPLATE of an Ollama Modelfile: Go's text/template, with Ollama's data and functions.
 *
 * Go's scopes, truth and printing are not Jinja's, so it has a tree of its own. It runs in the
 * Jinja engine's context, and so has the same bounds, and text that remembers who wrote it. */
#pragma once

#include "text/jinja/jinja.h"

/* As jinja_compile. The result goes to jinja_render with a chat's usual variables; or else with
 * "prompt" and "suffix" and no "messages", to fill in the middle. */
lathe_status go_template_compile(const char *source, size_t length, jinja_template **compiled,
                                 lathe_error *error);

/* What Ollama reads off a template without running it. */
typedef struct go_template_traits {
    bool names_messages, names_system, names_response, names_tools, names_calls, names_suffix;
    const char *thinking_open, *thinking_close; /* around a message's .Thinking; both or neither */
} go_template_traits;

/* NULL for a Jinja template. */
const go_template_traits *go_template_describe(const jinja_template *compiled);
