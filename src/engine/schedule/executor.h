/* Carries out on a back end what a scheduler has chosen. The engine has one for the model, and the
 * drafter one for the draft model. */
#pragma once

#include "engine/schedule/scheduler.h"
#include "plan/backend.h"

typedef struct executor {
    const backend *backend;
    runner *runner;
    int32_t vocabulary;

    /* The latest step. */
    lathe_token *tokens;      /* [max_tokens] */
    step_sequence *sequences; /* [max_sequences] */
    step_output *outputs;     /* [max_outputs]: by turn, each position from its outputs_from on */
    step_result *results;     /* [max_outputs] */
} executor;

/* Call executor_free even if this fails. */
bool executor_init(executor *x, const backend *chosen, runner *r, const scheduler_limits *limits,
                   int32_t vocabulary);
void executor_free(executor *x);

/* Makes the cache's copies. Returns how many were made: the rest have failed with `error`, and
 * their owners must be removed as not reusable. */
int32_t executor_copy_blocks(const executor *x, paged_cache *cache, lathe_error *error);

/* Whoever a step is run for. */
typedef struct step_client {
    /* What it wants from a position's row, as output `index`. It need not set `row`. */
    step_output (*ask)(void *context, sequence *asker, int32_t position, int32_t index);
    /* Called while the device works, to fill in the masks that `ask` pointed to. May be NULL. */
    void (*fill_masks)(void *context, const scheduler *s);
    void *context;
} step_client;

/* Runs the chosen turns, of which there is at least one, into `results`. The caller then advances
 * them. `goes_on` is as in plan/step.h. */
lathe_status executor_run(executor *x, const scheduler *s, const step_client *client, bool goes_on,
                          lathe_error *error);
