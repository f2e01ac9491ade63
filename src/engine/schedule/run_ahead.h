/* Decides when a back end may start on the next step before the host has seen this one's tokens.
 *
 * That hides the host's work between steps. But if a reply then ends, a whole
 * step's work is thrown away, so a batch must first have stayed the same for a while. */
#pragma once

#include "engine/speculation/speculation.h"

typedef struct run_ahead {
    bool has_started; /* the last step said that it goes on */
    bool is_yielding; /* new requests are waiting for this step */
    int64_t steady_steps;
    int64_t arrivals; /* at the last step */
    int32_t replies;  /* likewise */
} run_ahead;

/* Whether the chosen step goes on, as plan/step.h means it. If so, it has been given the blocks. */
bool run_ahead_decide(run_ahead *a, scheduler *s, const speculation *p);
/* Whether new requests should wait for the step that has been started, as they would have to even
 * if it were thrown away. That step then does not go on. */
bool run_ahead_defers_arrivals(run_ahead *a, const scheduler *s);
