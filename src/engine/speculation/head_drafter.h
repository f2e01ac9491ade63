/* Drafts with a head: the second pass of the model's own runner.
 *
 * The head's row at position p takes the model's features at p, and the token at p + 1. Its keys
 * and values lie in the model's blocks, so they are shared, moved and evicted with them. Where a
 * request branches off a cached prefix, one of those rows was made with another next token, which
 * can only make a draft token less likely to be right. */
#pragma once

#include "engine/schedule/executor.h"
#include "engine/speculation/draft_order.h"

typedef struct head_drafter {
    const executor *model; /* NULL without a head */
    const plan *plan;
    double (*step_clock)(void);
    int32_t width;      /* of the features */
    float logits_price; /* as for shortlist_length */
    draft_sampler sampler;
    lathe_token *tokens; /* [max_tokens] */
    float *features;     /* [max_outputs][width], from the model's latest step */
    float *rows;         /* [DRAFTER_MAX_REPLIES][width], for the head's next */
    float *expected;     /* the same, from its latest */
} head_drafter;

/* Does nothing for a plan without a head. Call head_drafter_free even if this fails. */
bool head_drafter_init(head_drafter *h, const executor *model, const plan *p,
                       const scheduler_limits *limits, double (*step_clock)(void));
void head_drafter_free(head_drafter *h);

/* Where output `index` of the model's step is to leave its features; NULL if they are not needed.
 */
float *head_drafter_features(const head_drafter *h, const scheduler *s, int32_t index);
/* Keeps those of a reply's newest row, from which it will draft. */
void head_drafter_remember(const head_drafter *h, choice *c, int32_t position,
                           const float *features);
static inline bool head_drafter_knows(const choice *c) {
    return c->drafting.features_end == c->sequence.computed;
}

/* Whether the step is too busy for the head to take any part in. */
bool head_drafter_rests(const scheduler *s);
/* Straight after each of the model's steps, before any turn is advanced: fills the head's cache. */
lathe_status head_drafter_follow(head_drafter *h, const scheduler *s, lathe_error *error);
/* Each reply must be known, and have the blocks for its draft tokens. */
lathe_status head_drafter_propose(head_drafter *h, draft_order *orders, int32_t count,
                                  lathe_error *error);
