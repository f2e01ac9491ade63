/* Whether guessed tokens pay: how often they are right, what they cost, and so how many to try.
 *
 * Prices are in units of the time that one token takes when nothing is guessed. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    MAX_GUESSES = 15,         /* for a sequence in a step */
    MAX_GUESSING_REPLIES = 16 /* a step with more replies keeps the device busy as it is */
};

/* Recent outcomes of one kind of guess. Starts as {0}. */
typedef struct tally {
    float hits, trials;
} tally;

void tally_add(tally *t, bool hit);
/* The chance of another hit, which is `prior` until there is evidence. */
float tally_chance(const tally *t, float prior);

typedef struct wager {
    int32_t count; /* of guesses */
    float speed;   /* expected, where guessing nothing is 1 */
} wager;

typedef struct wager_terms {
    float check_price; /* of one more row in the model's step */
    float make_price;  /* of making a guess */
    bool miss_reruns;  /* after a miss, the rows before it are run again */
    int32_t limit;     /* up to MAX_GUESSES */
} wager_terms;

/* chances[i] is that of guess i being right if all before it are. */
wager odds_best_wager(const float *chances, const wager_terms *terms);

/* Measures the price of a row, from the times of steps that carry only replies. */
typedef struct step_meter {
    float check_prices[MAX_GUESSING_REPLIES + 1]; /* by the number of replies */
    int32_t replies;                              /* in the steps of `plain_seconds` */
    double plain_seconds;                         /* of a step without guesses; 0 if unknown */
    int32_t steps_since_plain;
} step_meter;

void step_meter_init(step_meter *meter);
/* To be called when other sequences start to run, whose steps take another time. */
static inline void step_meter_forget(step_meter *meter) { meter->plain_seconds = 0; }
/* False if a step without guesses must be timed first. */
bool step_meter_is_ready(const step_meter *meter, int32_t replies);
void step_meter_record(step_meter *meter, int32_t replies, int32_t guesses, double seconds);
