/* Putting declared functions, earlier calls, their results and reasoning into the form that a
 * template takes. */
#pragma once

#include <string.h>

#include "text/chat/capabilities.h"

enum { CHAT_MAX_TOOLS = 1024, CHAT_MAX_NAME_BYTES = 256 };

/* Names stand unescaped in markup, so they cannot hold what ends one. */
static inline bool chat_is_name_byte(char byte) {
    return (uint8_t)byte > ' ' && !strchr("\"\\<>[]{}", byte);
}

/* `tools` may be NULL. */
lathe_status chat_check_tools(json_object *tools, lathe_error *error);

/* Rewrites the variables' "tools", and the messages, in which each content is a string or null.
 * The caller's reference in `*conversation` may be exchanged for one to another list. */
lathe_status chat_fit_calls(chat_rendering *rendering, const template_capabilities *capabilities,
                            json_object **conversation, lathe_error *error);
/* For a template that has failed: gives the tools what some templates take for granted. Sets
 * `changed` if they lacked any of it. */
lathe_status chat_complete_tools(chat_rendering *rendering, bool *changed, lathe_error *error);
