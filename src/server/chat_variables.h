/* Writing a conversation as the variables that lathe_chat_prompt takes. */
#pragma once

#include "server/chat_input.h"

/* `files`, if not NULL, gives the system prompt of a conversation that starts with none, and the
 * messages that follow it. `schema` is the answer's, as JSON text, or NULL. Reasoning is asked only
 * of a model that `can_reason`. */
void chat_variables_write(buffer *out, const chat_input *chat, const lathe_model_files *files,
                          const char *schema, bool can_reason);
