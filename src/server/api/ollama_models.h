/* What Ollama's routes for managing models share. */
#pragma once

#include "server/http/exchange.h"

const char *ollama_require_name(fields *body);
/* With `stream`, the client is sent its progress. False, with the problem set, if it fails. */
bool ollama_pull_model(exchange *x, const char *name, bool stream);
