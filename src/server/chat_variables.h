/* Writing a conversation as the variables that lathe_chat_prompt takes. */
#pragma once

#include "server/chat_input.h"

/* `default_system`, if not NULL, opens a conversation that has no system message at its start.
 * Reasoning is asked only of a model that `can_reason`. */
void chat_variables_write(buffer *out, const chat_input *chat, const char *default_system,
                          bool can_reason);
