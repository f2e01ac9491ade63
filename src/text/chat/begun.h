/* Reasoning that the caller has begun. Templates close any reasoning that they are given, so the
 * prompt is that of a fresh reply, with the reasoning opened after it. */
#pragma once

#include "text/reply/formats.h"

/* Whether "continue_final_message" asks for more of a last message that has reasoning and no answer
 * yet: in "reasoning_content", or in content that opens the reasoning and does not close it. */
bool chat_has_begun_reasoning(json_object *variables, const reasoning_format *format);
/* `prompt` opens a reply. `message` is that last one, and its content is a string or null. */
lathe_status chat_append_begun_reasoning(jinja_output *prompt, json_object *message,
                                         const reasoning_format *format, lathe_error *error);
