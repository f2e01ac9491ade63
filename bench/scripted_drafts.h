/* Gives a draft head with random weights the acceptance rate of a trained one.
 *
 * It wraps a real back end, which does all the work. A model without its head first makes the
 * replies, and each token is noted under the random number that drew it. When the same requests are
 * run with the head, each of its tokens is then swapped for the right one, or for a wrong one. */
#pragma once

#include "engine/model.h"

extern struct draft_script {
    const backend *real;
    double acceptance;
    bool misses_off_shortlist; /* as a real head must, beside what `acceptance` has it miss */
    const lathe_token
        *text; /* if set, the model gives text[p] at each position p, as a trained one might */
    /* If set, every step of the model takes the same time and the head's take none, so that drafts
     * always pay. */
    bool has_fake_clock;
    /* If set, is shown each draft: how many came before it since the model's last step, the
     * position of the token that it was given, that token, and its logits. */
    void (*watch)(int32_t depth, int32_t position, lathe_token token, const float *logits);
    int64_t model_steps, model_rows;
    /* Of the model's steps, by their rows; and at 0, of the head's. */
    double seconds[MAX_DRAFT_TOKENS + 2];
    int64_t timed_steps[MAX_DRAFT_TOKENS + 2];
} draft_script;

/* Without prompt lookup. Each of these exits with a message if it fails. */
lathe_model *draft_script_load(const char *path, lathe_model_options options);

enum { SCRIPT_CHOICES = 3, SCRIPT_TOKENS = 512 };

typedef struct scripted_reply {
    lathe_token tokens[SCRIPT_CHOICES][SCRIPT_TOKENS];
    float logprobs[SCRIPT_CHOICES][SCRIPT_TOKENS];
    lathe_event end;
} scripted_reply;

/* Requests that differ need different seeds. */
void draft_script_run(lathe_model *model, lathe_request request, scripted_reply *reply);
