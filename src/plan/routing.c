#include "plan/routing.h"

#include <math.h>

int32_t route_rank(const route *chosen, int32_t expert) {
    for (int32_t rank = 0; rank < chosen->count; rank++)
        if (chosen->experts[rank] == expert) return rank;
    return -1;
}

void route_choose(const experts_op *settings, const float *logits, route *out) {
    for (out->count = 0; out->count < settings->chosen; out->count++) {
        int32_t best = -1;
        for (int32_t expert = 0; expert < settings->count; expert++)
            if ((best < 0 || logits[expert] > logits[best]) && route_rank(out, expert) < 0)
                best = expert;
        out->experts[out->count] = best;
    }
}

void route_share(const experts_op *settings, const float *logits, route *chosen) {
    float largest = logits[chosen->experts[0]], total = 0;
    for (int32_t expert = 0; expert < settings->count; expert++)
        if (!settings->renormalise || route_rank(chosen, expert) >= 0)
            total += expf(logits[expert] - largest);
    for (int32_t rank = 0; rank < chosen->count; rank++) {
        int32_t expert = chosen->experts[rank];
        float factor = settings->factors ? settings->factors[expert] : 1;
        chosen->shares[rank] = expf(logits[expert] - largest) / total * factor;
    }
}
