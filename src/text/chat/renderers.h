/* Ollama builds some families' prompts in code, which a manifest names as its "renderer". The
 * templates in renderers/ make the same prompts. */
#pragma once

#include "text/chat/template.h"

/* Replaces the templates with that renderer's. `config` holds the model's settings, in either
 * format. LATHE_ERROR_NOT_FOUND, with nothing changed, if there is none of that name. */
lathe_status chat_use_renderer(chat_templates *chat, const char *name, const json_object *config,
                               lathe_error *error);
