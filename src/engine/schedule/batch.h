/* Asks the jobs what they want from a step, and hands the results back to them. */
#pragma once

#include "engine/job.h"
#include "engine/schedule/executor.h"
#include "engine/speculation/speculation.h"

typedef struct batch {
    executor *executor;
    head_drafter *head;
    const scheduler *scheduler; /* of the step in hand */
    float *hidden;              /* [max_outputs][width] */
    int32_t *token_slots;       /* [vocabulary] */
    uint32_t *masks;            /* [max_outputs][mask_words] */
    int32_t mask_words;
    logit_adjustment *draft_adjustments; /* [MAX_STEP_DRAFT_TOKENS][vocabulary] */
    int32_t draft_count;
} batch;

/* Call batch_free even if this fails. */
bool batch_init(batch *b, executor *x, head_drafter *head, const scheduler_limits *limits,
                const job_model *model);
void batch_free(batch *b);

/* Runs the chosen turns. `goes_on` is as in plan/step.h. */
lathe_status batch_run(batch *b, const scheduler *s, bool goes_on, lathe_error *error);
/* Once they have run. Advances the sequences, and removes the finished. */
void batch_deliver(const batch *b, scheduler *s);
