/* A conversation to its prompt. */
#pragma once

#include "lathe.h"

/* lathe_chat_prompt, for a reply that is held to `schema`: JSON text, or NULL. */
lathe_status chat_prompt(const lathe_tokenizer *tokenizer, const char *variables,
                         const char *schema, lathe_token **tokens, size_t *count,
                         lathe_error *error);
