/* Which experts a token goes to, and with what shares: the definition. */
#pragma once

#include "plan/plan.h"

typedef struct route {
    int32_t count;
    int32_t experts[MAX_CHOSEN_EXPERTS]; /* the best first */
    float shares[MAX_CHOSEN_EXPERTS];
} route;

/* Whether the choice is simply that of the largest logits. */
static inline bool route_follows_logits(const experts_op *settings) {
    return !settings->sigmoid_scores && !settings->groups;
}

/* What the experts are chosen by: the logits themselves, or merits[count], which it fills in. An
 * expert outside the best groups has minus infinity. */
const float *route_merits(const experts_op *settings, const float *logits, float *merits);
/* Fills in count and experts, which are valid and distinct even if logits[count] hold NaN. */
void route_choose(const experts_op *settings, const float *logits, route *out);
/* Fills in the shares of the experts that were chosen. */
void route_share(const experts_op *settings, const float *logits, route *chosen);
/* Where an expert stands in the route, or -1. */
int32_t route_rank(const route *chosen, int32_t expert);
