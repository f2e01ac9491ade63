/* Checking a caller's request, and copying it. */
#pragma once

#include "models/family.h"

enum {
    REQUEST_MAX_CHOICES = 128,
    REQUEST_MAX_STOPS = 256,
    REQUEST_MAX_STOP_BYTES = 1024,
    REQUEST_MAX_BAD_WORDS = 256,
    REQUEST_MAX_BAD_WORD_BYTES = 256,
    REQUEST_MAX_BREAKERS = 64,
    REQUEST_MAX_BREAKER_BYTES = 64,
};

/* The model's own settings, with a seed of 0. */
lathe_request request_defaults(const model_traits *traits);

/* `name` is the field or argument that holds the tokens, for messages. */
lathe_status request_check_tokens(const char *name, const lathe_token *tokens, size_t count,
                                  int32_t vocabulary, int32_t context, lathe_error *error);
/* Checks all but the prompt, and replaces each zero that stands for another value. */
lathe_status request_check_sampling(lathe_request *request, int32_t vocabulary, lathe_error *error);
/* After that: refuses a stop token that could end a constrained answer before it is whole. */
lathe_status request_check_stop_tokens(const lathe_request *request,
                                       const lathe_tokenizer *tokenizer, lathe_error *error);

/* One allocation that holds the request with its biases and stops, but no prompt or other lists.
 * Further biases ban the tokens that the model suppresses. */
lathe_request *request_clone(const lathe_request *request, const model_traits *traits);
