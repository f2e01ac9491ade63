#include "plan/routing.h"

#include <math.h>
#include <string.h>

int32_t route_rank(const route *chosen, int32_t expert) {
    for (int32_t rank = 0; rank < chosen->count; rank++)
        if (chosen->experts[rank] == expert) return rank;
    return -1;
}

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

static float group_merit(const experts_op *settings, const float *merits, int32_t size) {
    float best = -INFINITY, second = -INFINITY;
    for (int32_t i = 0; i < size; i++) {
        float lower = merits[i] > best ? best : merits[i];
        if (merits[i] > best) best = merits[i];
        if (lower > second) second = lower;
    }
    return settings->sigmoid_scores ? best + second : best;
}

static void keep_best_groups(const experts_op *settings, float *merits) {
    int32_t size = settings->count / settings->groups;
    float totals[MAX_EXPERT_GROUPS];
    for (int64_t group = 0; group < settings->groups; group++)
        totals[group] = group_merit(settings, merits + group * size, size);
    for (int32_t group = 0; group < settings->groups; group++) {
        int32_t ahead = 0;
        for (int32_t other = 0; other < settings->groups; other++)
            ahead += other < group ? totals[other] >= totals[group] : totals[other] > totals[group];
        for (int32_t i = 0; ahead >= settings->groups_chosen && i < size; i++)
            merits[group * size + i] = -INFINITY;
    }
}

const float *route_merits(const experts_op *settings, const float *logits, float *merits) {
    if (route_follows_logits(settings)) return logits;
    memcpy(merits, logits, settings->count * sizeof *merits);
    for (int32_t expert = 0; settings->sigmoid_scores && expert < settings->count; expert++) {
        merits[expert] = sigmoid(logits[expert]);
        if (settings->choice_biases) merits[expert] += settings->choice_biases[expert];
    }
    if (settings->groups) keep_best_groups(settings, merits);
    return merits;
}

void route_choose(const experts_op *settings, const float *logits, route *out) {
    float room[MAX_EXPERTS];
    const float *merits = route_merits(settings, logits, room);
    for (out->count = 0; out->count < settings->chosen; out->count++) {
        int32_t best = -1;
        for (int32_t expert = 0; expert < settings->count; expert++)
            if ((best < 0 || merits[expert] > merits[best]) && route_rank(out, expert) < 0)
                best = expert;
        out->experts[out->count] = best;
    }
}

void route_share(const experts_op *settings, const float *logits, route *chosen) {
    float largest = logits[chosen->experts[0]], total = 0;
    for (int32_t rank = 0; rank < chosen->count; rank++) {
        float logit = logits[chosen->experts[rank]];
        chosen->shares[rank] = settings->sigmoid_scores ? sigmoid(logit) : expf(logit - largest);
        total += chosen->shares[rank];
    }
    if (settings->renormalise) {
        total += 1e-20F; /* every sigmoid may have underflowed */
    } else {
        total = settings->sigmoid_scores ? 1 : 0;
        for (int32_t expert = 0; !settings->sigmoid_scores && expert < settings->count; expert++)
            total += expf(logits[expert] - largest);
    }
    for (int32_t rank = 0; rank < chosen->count; rank++) {
        chosen->shares[rank] /= total;
        if (settings->factors) chosen->shares[rank] *= settings->factors[chosen->experts[rank]];
    }
}
