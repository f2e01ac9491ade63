/* Showing the model the schemas that it is held to. A mask only forbids: it explains nothing. */
#pragma once

#include "base/buffer.h"
#include "text/chat/capabilities.h"

/* For a template that does not print "$defs": puts each definition where it is referred to. If the
 * template would still leave fields out, the function's description also gets the whole schema. */
lathe_status chat_show_definitions(json_object *function, const template_capabilities *capabilities,
                                   lathe_error *error);

/* Appends a paragraph that asks for an answer in `schema`. Appends nothing if the schema says only
 * "an object", or a message to the model quotes it already. Each content is a string or null. */
void chat_ask_for_schema(json_object *schema, json_object *messages, buffer *text);
