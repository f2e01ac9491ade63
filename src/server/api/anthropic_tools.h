/* Tools that Anthropic defines and the client runs. A request names only their type, since Claude
 * was trained on them; any other model has to be shown a description and a schema. */
#pragma once

#include "server/chat_input.h"

/* Declares the tool as a function. One that the provider would run is ignored. */
void anthropic_read_defined_tool(chat_input *chat, fields *tool);
