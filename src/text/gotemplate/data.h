/* A chat's variables in the shapes that Ollama gives to a template. */
#pragma once

#include "text/gotemplate/value.h"
#include "text/jinja/value.h"

/* A JSON object's member. Anything else, and a member that is absent, gives None. */
value go_data_member(context *c, value object, const char *key);
/* The same for a string, or else "". */
text go_data_text(context *c, value object, const char *key);

go_value go_data_tools(context *c, value tools);
/* Neighbours of one role become one message, but for tools' results. */
go_value go_data_messages(context *c, value messages);
/* The contents of the system messages, as paragraphs. */
text go_data_system(context *c, value messages);
