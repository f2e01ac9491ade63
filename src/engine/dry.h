/* DRY ("don't repeat yourself"): a penalty on each token that would go on with a run of tokens that
 * has occurred before. It grows exponentially with the run's length. The definition is llama.cpp's,
 * but a sequence breaker is found in the text, however that was cut into tokens. */
#pragma once

#include "plan/step.h"

typedef struct dry_penalty dry_penalty;

static inline bool dry_is_wanted(const lathe_request *request) {
    return request->dry_multiplier > 0 && request->dry_window != 0;
}

/* For sequences of up to `token_limit` tokens. NULL if memory ran out; free() frees it. */
dry_penalty *dry_create(const lathe_request *request, const lathe_tokenizer *tokenizer,
                        int32_t token_limit);

/* Adds the penalties for the token that follows `tokens` to `count` adjustments, and returns their
 * new count. `slots` is scratch: [vocabulary] zeros, before and after. */
int32_t dry_collect(dry_penalty *d, const lathe_token *tokens, int32_t token_count, int32_t *slots,
                    logit_adjustment *adjustments, int32_t count);
