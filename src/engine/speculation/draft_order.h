/* What a draft model and a draft head have in common: how they are asked for tokens, and draw them.
 */
#pragma once

#include "engine/job.h"

enum { DRAFTER_MAX_REPLIES = 8 };

/* The draft tokens are written after the reply's tokens. */
typedef struct draft_order {
    choice *reply;
    int32_t wanted; /* at least 1, with room for as many after the reply's tokens */
    int32_t made;
} draft_order;

/* Draws with each reply's own settings, masks and random numbers, so draft tokens agree with the
 * model's about as often as the two distributions do. */
typedef struct draft_sampler {
    int32_t vocabulary, target_vocabulary;
    int32_t *token_slots;          /* [target_vocabulary] */
    logit_adjustment *adjustments; /* [DRAFTER_MAX_REPLIES][target_vocabulary] */
    uint32_t *masks; /* [DRAFTER_MAX_REPLIES][mask_words], for the larger vocabulary */
    int32_t mask_words;
    double step_seconds; /* to make a draft token for each reply, as lately measured; or 0 */
} draft_sampler;

/* Call draft_sampler_free even if this fails. */
bool draft_sampler_init(draft_sampler *d, int32_t vocabulary, int32_t target_vocabulary);
void draft_sampler_free(draft_sampler *d);

/* Asks for the order's next draft token, as output `index` of a step. */
step_output draft_sampler_ask(draft_sampler *d, const draft_order *order, int32_t index);
/* Adds the result to the order. False if it holds no token that the model can take. */
bool draft_sampler_take(const draft_sampler *d, draft_order *order, const step_result *result);
void draft_sampler_note_time(draft_sampler *d, double seconds);
