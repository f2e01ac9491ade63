/* A back end for byte_model.h that does no arithmetic. Each cached position holds a hash of its
 * token and of all the cached positions before it, so any wrong block changes the logits. It aborts
 * on a step that breaks the contract of plan/step.h. */
#pragma once

#include <stdatomic.h>

#include "plan/backend.h"

extern const backend fake_backend;

enum {
    FAKE_NAN_TOKEN = 280,   /* a row with this token gives NaN */
    FAKE_ERROR_TOKEN = 281, /* a step with this token fails */
};

/* Reset by `prepare`. */
extern struct fake_controls {
    const char *script; /* if set, the likeliest token at position p, and past its end the stop */
    atomic_bool fail_copies;
    atomic_long steps, tokens, copies;
} fake;

/* Lets this many more steps run, and waits until the next one has been submitted, so that the
 * engine stands still at a known place. A negative count lets all run, and returns at once. */
void fake_allow_steps(int count);
/* Makes the next step wait for fake_allow_steps. */
void fake_hold(void);

/* What the back end should give after `tokens`, worked out with no cache. Either may be NULL. */
void fake_expect(const lathe_token *tokens, int32_t count, float *logits, float *hidden);
