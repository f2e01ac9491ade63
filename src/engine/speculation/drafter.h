/* Runs a draft model, on the engine's thread, to propose how replies go on.
 *
 * It keeps nothing of a reply between calls but what its own prefix cache holds. Draft tokens never
 * enter that cache, so there is nothing to take back. */
#pragma once

#include "engine/job.h"
#include "engine/load/device.h"

enum { DRAFTER_MAX_REPLIES = 8 };

typedef struct drafter drafter;

/* Opens the draft's file, with the options that it would be loaded by. Close it either way. */
lathe_status drafter_open_spec(model_spec *draft, const model_spec *target, lathe_error *error);
/* Loads the draft that target->options names. Fails, naming a token, unless it has the vocabulary
 * of `target_tokenizer`. `forced` is as for device_open. */
lathe_status drafter_open(const model_spec *target, const lathe_tokenizer *target_tokenizer,
                          const backend *forced, drafter **out, lathe_error *error);
void drafter_free(drafter *d);

/* The most tokens that the replies of one call may have in all, prompts and draft tokens included.
 */
int32_t drafter_capacity(const drafter *d);
/* Of one step that makes a draft token for each reply, as lately measured; 0 before any. */
double drafter_step_seconds(const drafter *d);

typedef struct draft_order {
    choice *reply;
    int32_t wanted; /* at least 1, with room for as many after the reply's tokens */
    int32_t made;   /* 0 while the draft is still in prefill, a step's worth in each call */
} draft_order;

/* Writes the draft tokens after each reply's tokens. They are drawn with the reply's own settings,
 * masks and random numbers, so they agree with the model's about as often as the two distributions
 * do. */
lathe_status drafter_propose(drafter *d, draft_order *orders, int32_t count, lathe_error *error);
