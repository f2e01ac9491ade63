/* For a template that has no place for tools: they are described in the system prompt, and calls
 * and results are written into messages, in the markup of the "qwen" format. */
#pragma once

#include <json-c/json.h>

#include "lathe.h"

/* Appends `messages`, so rewritten, to `out`. Each content is a string or null, and each call's
 * arguments are an object. `tools` may be NULL. */
lathe_status written_tools_rewrite(json_object *tools, json_object *messages, json_object *out,
                                   lathe_error *error);
/* Replies will be read in the format of this name, or for NULL in the template's. */
void written_tools_note_format(lathe_tokenizer *tokenizer, const char *name);
