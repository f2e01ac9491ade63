#include "engine/penalties.h"

#include "base/common.h"
#include "engine/dry.h"

typedef struct collector {
    logit_adjustment *adjustments;
    int32_t count;
    int32_t *slots; /* [vocabulary]: 1 + the index of the token's adjustment, or 0 */
} collector;

static logit_adjustment *adjustment_for(collector *c, lathe_token token) {
    if (c->slots[token] == 0) {
        c->adjustments[c->count] = (logit_adjustment){token, 1, 0};
        c->slots[token] = ++c->count;
    }
    return &c->adjustments[c->slots[token] - 1];
}

static bool counts_tokens(const lathe_request *request) {
    return request->presence_penalty != 0 || request->frequency_penalty != 0;
}

int32_t penalties_capacity(const lathe_request *request, int32_t token_count, int32_t vocabulary) {
    bool penalises =
        counts_tokens(request) || request->repeat_penalty != 1 || dry_is_wanted(request);
    return min64((penalises ? token_count : 0) + (int64_t)request->bias_count, vocabulary);
}

int32_t penalties_collect(const lathe_request *request, const lathe_token *tokens,
                          int32_t token_count, int32_t *slots, logit_adjustment *adjustments) {
    collector c = {adjustments, 0, slots};
    int32_t window_start =
        request->repeat_window < 0 ? 0 : max64(token_count - request->repeat_window, 0);
    /* These come first, so that a token without a slot is one that they have not yet seen. */
    if (counts_tokens(request)) {
        int32_t first = request->windowed_penalties ? window_start : (int32_t)request->prompt_count;
        for (int32_t i = first; i < token_count; i++) {
            float presence = slots[tokens[i]] == 0 ? request->presence_penalty : 0;
            adjustment_for(&c, tokens[i])->bias -= presence + request->frequency_penalty;
        }
    }
    if (request->repeat_penalty != 1)
        for (int32_t i = window_start; i < token_count; i++)
            adjustment_for(&c, tokens[i])->penalty = request->repeat_penalty;
    for (size_t i = 0; i < request->bias_count; i++)
        adjustment_for(&c, request->biases[i].token)->bias += request->biases[i].bias;

    for (int32_t i = 0; i < c.count; i++) slots[adjustments[i].token] = 0;
    return c.count;
}
