/* What Ollama's routes for managing models share. */
#pragma once

#include "server/http/exchange.h"

const char *ollama_require_name(fields *body);
/* With `stream`, the client is sent its progress. Without, warnings go to the log and to
 * `warnings`, as the items of a JSON array. False, with the problem set, if it fails. */
bool ollama_pull_model(exchange *x, const char *name, bool stream, buffer *warnings);
/* The last line of an answer, with any such warnings. */
void ollama_write_success(exchange *x, const buffer *warnings);
