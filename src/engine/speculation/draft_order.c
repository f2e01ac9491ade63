#include "engine/speculation/draft_order.h"

#include <math.h>
#include <stdlib.h>

#include "base/common.h"

bool draft_sampler_init(draft_sampler *d, int32_t vocabulary, int32_t target_vocabulary) {
    int32_t mask_words = divide_up(max64(vocabulary, target_vocabulary), 32);
    *d =
        (draft_sampler){.vocabulary = vocabulary,
                        .target_vocabulary = target_vocabulary,
                        .token_slots = calloc((size_t)target_vocabulary, sizeof *d->token_slots),
                        .adjustments = calloc(DRAFTER_MAX_REPLIES * (size_t)target_vocabulary,
                                              sizeof *d->adjustments),
                        .masks = calloc(DRAFTER_MAX_REPLIES * (size_t)mask_words, sizeof *d->masks),
                        .mask_words = mask_words};
    return d->token_slots && d->adjustments && d->masks;
}

void draft_sampler_free(draft_sampler *d) {
    free(d->token_slots);
    free(d->adjustments);
    free(d->masks);
}

/* The mask for an order's next draft token, or NULL. */
static const uint32_t *mask_for(draft_sampler *d, const draft_order *order, int32_t index) {
    choice *c = order->reply;
    const lathe_token *made = c->sequence.tokens + c->sequence.token_count;
    uint32_t *mask = d->masks + (int64_t)index * d->mask_words;
    bool is_known = choice_is_masked(c) && choice_fit_drafts(c, made, order->made) == order->made;
    return is_known && choice_mask(c, made, order->made, mask) ? mask : NULL;
}

/* Either model may have padded its vocabulary with ids that the other cannot take. */
step_output draft_sampler_ask(draft_sampler *d, const draft_order *order, int32_t index) {
    int32_t position = order->reply->sequence.token_count + order->made - 1;
    logit_adjustment *adjustments = d->adjustments + (int64_t)index * d->target_vocabulary;
    step_output output = {.sample = true,
                          .sampling =
                              choice_sampling(order->reply, position, d->token_slots, adjustments)};
    int32_t kept = 0;
    for (int32_t i = 0; i < output.sampling.adjustment_count; i++)
        if (adjustments[i].token < d->vocabulary) adjustments[kept++] = adjustments[i];
    output.sampling.adjustment_count = kept;
    output.sampling.allowed = mask_for(d, order, index);
    return output;
}

bool draft_sampler_take(const draft_sampler *d, draft_order *order, const step_result *result) {
    if (result->not_finite || result->token >= d->target_vocabulary) return false;
    sequence *s = &order->reply->sequence;
    s->tokens[s->token_count + order->made++] = result->token;
    return true;
}

void draft_sampler_note_time(draft_sampler *d, double seconds) {
    double known = d->step_seconds;
    d->step_seconds =
        known > 0 && seconds > known / 2 ? known + (fmin(seconds, 2 * known) - known) / 8 : seconds;
}
