/* A back end for byte_model.h that does no arithmetic. Each cached position holds a hash of its
 * token and of all the cached positions before it, so any wrong block changes the logits. It aborts
 * on a step that breaks the contract of plan/step.h, or whose window or state is another prefix's.
 * Of two runners, the one that was prepared first is the draft. */
#pragma once

#include <stdatomic.h>

#include "plan/backend.h"

extern const backend fake_backend;
/* What `prepare` reports. */
extern bool fake_runs_ahead;
extern int32_t fake_exact_tokens;

enum {
    FAKE_NAN_TOKEN = 280,   /* a row with this token gives NaN */
    FAKE_ERROR_TOKEN = 281, /* a step with this token fails */
    /* What the engine works out for the plans that rig_load_design makes. */
    FAKE_WINDOW_BLOCK_BYTES = 4096,
    FAKE_STATE_BYTES = 768,
};

/* Reset by `prepare`. */
extern struct fake_controls {
    const char *script; /* if set, the likeliest token at position p, and past its end the stop */
    int slip_one_in;    /* if set, one row in this many ignores the script */
    int draft_error_one_in; /* if set, one of the draft's rows in this many differs from the model's
                             */
    atomic_bool fail_copies, fail_imports, fail_draft;
    atomic_long steps, tokens, copies; /* the draft's are not counted */
    atomic_long draft_tokens;
    atomic_long most_outputs;               /* in one step */
    atomic_long steps_ahead, steps_dropped; /* foreseen, and then asked for or not */
    /* Simulated time: a step takes its own ticks, and `row_ticks` for each row after the first. */
    int step_ticks, row_ticks, draft_step_ticks;
    atomic_long ticks;
    atomic_long highest_ids[CACHE_KIND_COUNT]; /* written to, so committed in memory */
} fake;

double fake_seconds(void);

/* Lets this many more steps run, and waits until the next one has been submitted, so that the
 * engine stands still at a known place. A negative count lets all run, and returns at once. */
void fake_allow_steps(int count);
/* Makes the next step wait for fake_allow_steps. */
void fake_hold(void);

/* What the back end should give after `tokens`, worked out with no cache. Either may be NULL. */
void fake_expect(const lathe_token *tokens, int32_t count, float *logits, float *hidden);
