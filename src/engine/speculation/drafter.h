/* Runs a draft model, on the engine's thread, to propose how replies go on.
 *
 * It keeps nothing of a reply between calls but what its own prefix cache holds. Draft tokens never
 * enter that cache, so there is nothing to take back. */
#pragma once

#include "engine/load/device.h"
#include "engine/speculation/draft_order.h"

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

/* An order gets no tokens while the draft is still in prefill, a step's worth in each call. */
lathe_status drafter_propose(drafter *d, draft_order *orders, int32_t count, lathe_error *error);
