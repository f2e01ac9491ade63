/* Turning a request's penalties and biases into adjustments of single logits. */
#pragma once

#include "plan/step.h"

/* The most adjustments that a sequence of `token_count` tokens can need. */
int32_t penalties_capacity(const lathe_request *request, int32_t token_count, int32_t vocabulary);

/* Writes the adjustments for the token that follows `tokens`, which start with the prompt, and
 * returns their count. `slots` is scratch: [vocabulary] zeros, before and after. */
int32_t penalties_collect(const lathe_request *request, const lathe_token *tokens,
                          int32_t token_count, int32_t *slots, logit_adjustment *adjustments);
