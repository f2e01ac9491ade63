#include "engine/speculation/draft_length.h"

#include <math.h>

static const float TALLY_DECAY = 0.97F; /* so about the last thirty outcomes count */
static const float PRIOR_TRIALS = 4;
/* A smaller gain than this is within the error of the estimates. */
static const float LEAST_SPEED = 1.05F;

/* A second row's share of a one-row step on a typical CPU, until it is measured. */
static const float FIRST_PRICE = 0.25F;
/* Below 1, so that near-certain draft tokens are still tried, and can correct a bad measurement. */
static const float HIGHEST_PRICE = 0.8F;
static const float LOWEST_PRICE = 0.01F;
enum { STEPS_BETWEEN_PLAIN = 64 }; /* steps slow down as the context grows */

void acceptance_add(acceptance *t, bool hit) {
    t->hits = t->hits * TALLY_DECAY + (hit ? 1.0F : 0.0F);
    t->trials = t->trials * TALLY_DECAY + 1;
}

float acceptance_rate(const acceptance *t, float prior) {
    return (t->hits + prior * PRIOR_TRIALS) / (t->trials + PRIOR_TRIALS);
}

draft_length draft_length_best(const float *chances, const draft_costs *terms) {
    draft_length best = {0, 1};
    float all_right = 1;
    float tokens = 1;
    float time = 1;
    for (int32_t i = 0; i < terms->limit; i++) {
        float first_miss = all_right * (1 - chances[i]);
        all_right *= chances[i];
        tokens += all_right;
        time += terms->check_price + terms->make_price;
        if (terms->miss_reruns) time += first_miss * (float)(i + 1) * terms->check_price;
        if (tokens / time > fmaxf(best.speed, LEAST_SPEED))
            best = (draft_length){i + 1, tokens / time};
    }
    return best;
}

void step_meter_init(step_meter *meter) {
    *meter = (step_meter){0};
    for (int32_t replies = 1; replies <= MAX_DRAFTING_REPLIES; replies++) {
        float plain_step = 1 + FIRST_PRICE * (float)(replies - 1);
        meter->check_prices[replies] = FIRST_PRICE * (float)replies / plain_step;
    }
}

bool step_meter_is_ready(const step_meter *meter, int32_t replies) {
    return meter->plain_seconds > 0 && meter->replies == replies &&
           meter->steps_since_plain < STEPS_BETWEEN_PLAIN;
}

static void record_plain(step_meter *meter, int32_t replies, double seconds) {
    double known = meter->replies == replies ? meter->plain_seconds : 0;
    /* Other work on the machine only ever adds time, so a slow step is believed in part. */
    meter->plain_seconds = known > 0 ? known + (fmin(seconds, 1.5 * known) - known) / 3 : seconds;
    meter->replies = replies;
    meter->steps_since_plain = 0;
}

void step_meter_record(step_meter *meter, int32_t replies, int32_t drafts, double seconds) {
    if (drafts == 0) {
        record_plain(meter, replies, seconds);
        return;
    }
    meter->steps_since_plain++;
    float *price = &meter->check_prices[replies];
    float seen = (float)(seconds / meter->plain_seconds - 1) * (float)replies / (float)drafts;
    /* The more draft tokens share a step's noise, the more it is believed. */
    float weight = (float)drafts / (float)(drafts + 24 * replies);
    *price += weight * (fminf(fmaxf(seen, -0.25F), 1) - *price);
    *price = fminf(fmaxf(*price, LOWEST_PRICE), HIGHEST_PRICE);
}
