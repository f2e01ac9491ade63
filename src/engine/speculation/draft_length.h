/* Whether draft tokens pay: their acceptance rate, what they cost, and so how many to try.
 *
 * Prices are in units of the time that one token takes when nothing is drafted. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    MAX_DRAFT_TOKENS = 15,    /* for a sequence in a step */
    MAX_DRAFTING_REPLIES = 16 /* a step with more replies keeps the device busy as it is */
};

/* Recent outcomes of one source of draft tokens. Starts as {0}. */
typedef struct acceptance {
    float hits, trials;
} acceptance;

void acceptance_add(acceptance *t, bool hit);
/* The chance of another hit, which is `prior` until there is evidence. */
float acceptance_rate(const acceptance *t, float prior);

typedef struct draft_length {
    int32_t count; /* of draft tokens */
    float speed;   /* expected, where drafting nothing is 1 */
} draft_length;

typedef struct draft_costs {
    float check_price; /* of one more row in the model's step */
    float make_price;  /* of making a draft token */
    bool miss_reruns;  /* after a miss, the rows before it are run again */
    int32_t limit;     /* up to MAX_DRAFT_TOKENS */
} draft_costs;

/* chances[i] is that of draft token i being right if all before it are. */
draft_length draft_length_best(const float *chances, const draft_costs *terms);

/* Measures the price of a row, from the times of steps that carry only replies. */
typedef struct step_meter {
    float check_prices[MAX_DRAFTING_REPLIES + 1]; /* by the number of replies */
    int32_t replies;                              /* in the steps of `plain_seconds` */
    double plain_seconds;                         /* of a step without draft tokens; 0 if unknown */
    int32_t steps_since_plain;
} step_meter;

void step_meter_init(step_meter *meter);
/* To be called when other sequences start to run, whose steps take another time. */
static inline void step_meter_forget(step_meter *meter) { meter->plain_seconds = 0; }
/* False if a step without draft tokens must be timed first. */
bool step_meter_is_ready(const step_meter *meter, int32_t replies);
void step_meter_record(step_meter *meter, int32_t replies, int32_t drafts, double seconds);
