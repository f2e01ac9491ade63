/* Speculative decoding: lengthens a step's turns with draft tokens, where that is likely to pay.
 *
 * A draft token is kept only if it equals what the model then samples at its position, with the
 * random numbers that it would have used anyway. So draft tokens change the speed and nothing else.
 *
 * A run of tokens that a constraint forces goes the same way, whether or not speculation is on. */
#pragma once

#include "engine/schedule/scheduler.h"
#include "engine/speculation/drafter.h"
#include "engine/speculation/head_drafter.h"

enum { MAX_STEP_DRAFT_TOKENS = 48 };

typedef struct speculation {
    bool uses_lookup;
    drafter *drafter;   /* or NULL */
    head_drafter *head; /* or NULL, as it is if there is a drafter */
    int32_t
        exact_tokens; /* if set, draft tokens make no step larger, so that they change no reply */
    step_meter meter;
    int64_t drafted, accepted; /* tokens, over all requests */

    /* Of the step in hand. */
    int32_t replies; /* 0 if it is not one to speculate in */
    int32_t drafts;
    int32_t most_each; /* draft tokens, for a reply */
    bool has_forced_run;
    bool has_started; /* the back end ran ahead into it, so draft tokens would throw that work away
                       */
    bool held_back;   /* draft tokens, for that reason */
} speculation;

void speculation_init(speculation *p, bool uses_lookup, drafter *d, head_drafter *head,
                      int32_t exact_tokens);
/* Readies a new job's choices. False if memory ran out. */
bool speculation_adopt(const speculation *p, job *j);

/* Adds draft tokens to the turns that the scheduler chose. Only a device can fail.
 */
lathe_status speculation_extend(speculation *p, scheduler *s, bool has_started, lathe_error *error);
/* Whether it may use a device between this step and the next. */
bool speculation_needs_device(const speculation *p, const scheduler *s);
/* Learns from a step that took this long, once its results have been delivered. */
void speculation_review(speculation *p, const scheduler *s, double seconds);
