/* Lays the scheduler's turns out as a step, and hands the results back to their jobs. */
#pragma once

#include "engine/job.h"
#include "engine/speculation.h"

typedef struct batch {
    step step;
    lathe_token *tokens;      /* [max_tokens] */
    step_sequence *sequences; /* [max_sequences] */
    step_output *outputs;     /* [max_outputs] */
    step_result *results;     /* [max_outputs] */
    float *hidden;            /* [max_outputs][width] */
    int32_t *token_slots;     /* [vocabulary] */
    uint32_t *masks;          /* [max_outputs][mask_words] */
    int32_t mask_words;
    logit_adjustment *guess_adjustments; /* [MAX_STEP_GUESSES][vocabulary] */
    int32_t guess_count;
} batch;

/* Call batch_free even if this fails. */
bool batch_init(batch *b, const scheduler_limits *limits, const job_model *model);
void batch_free(batch *b);

void batch_build(batch *b, const scheduler *s);
/* Fills in the masks that the step points to. Call it between `submit` and `wait`. */
void batch_fill_masks(batch *b, const scheduler *s);
/* Once the step has run into b->results. Advances the sequences, and removes the finished. */
void batch_deliver(const batch *b, scheduler *s);
