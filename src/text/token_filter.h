/* A request's own rules on tokens: those that it allows, its bad words, and the stop tokens that
 * wait for `min_tokens`. They reach the device as a mask, so every back end obeys them. */
#pragma once

#include "lathe.h"

typedef struct token_filter token_filter;

/* Whether the request has any such rule, or stop tokens of its own. */
bool token_filter_is_wanted(const lathe_request *request);
/* The request has been checked, and nothing of it is kept. NULL if memory ran out. */
token_filter *token_filter_create(const lathe_tokenizer *tokenizer, int32_t token_count,
                                  const lathe_request *request);
void token_filter_free(token_filter *f);

/* Whether the token ends a reply: one of the request's, or of the model's unless it ignores them.
 */
bool token_filter_stops_at(const token_filter *f, lathe_token token);
/* Whether any token may be forbidden after a reply of this length, or a longer one. */
bool token_filter_is_active(const token_filter *f, int32_t reply_length);
/* Clears from `mask` the tokens that may not follow `reply`. */
void token_filter_narrow(const token_filter *f, const lathe_token *reply, int32_t reply_length,
                         uint32_t *mask);
