/* Most of a draft head's time goes on its logits. Tokenizers tend to number tokens from the
 * commonest on, so the first part of the vocabulary often holds nearly all of a text's. */
#pragma once

#include "lathe.h"

/* How many leading tokens are worth a logit, to judge by the end of this text. `logits_price` is
 * the time that all the logits take, as a share of the model's step. */
int32_t shortlist_length(const lathe_token *tokens, int32_t count, int32_t vocabulary,
                         float logits_price);
