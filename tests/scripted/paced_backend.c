/* A back end that computes nothing and takes as long as a GPU would, asleep. Loaded as the CUDA
 * plug-in is, it shows what the engine and the server cost at that pace.
 *
 * PACE_STEP_US is the time of a step of one row, and PACE_ROW_US of each further row. It runs ahead
 * as a GPU does, unless PACE_RUN_AHEAD is 0. When freed, it prints its counts to stderr. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "engine/deadline.h"
#include "plan/backend.h"

struct runner {
    int32_t vocabulary;
    double step_seconds, row_seconds;
    const step *submitted;
    double done_at, idle_at; /* of the submitted step; of all that is queued */
    step_sequence *foreseen; /* [max_sequences]: the step that it has started on unasked */
    int32_t foreseen_count;
    long steps, foreseen_steps, dropped_steps;
};

static double setting(const char *name, double otherwise) {
    const char *text = getenv(name);
    return text ? strtod(text, NULL) : otherwise;
}

static void queue_rows(runner *r, int32_t count) {
    r->idle_at = fmax(r->idle_at, seconds_now()) + r->step_seconds + r->row_seconds * (count - 1);
}

static bool was_foreseen(const runner *r, const step *s) {
    if (s->sequence_count != r->foreseen_count || s->token_count != r->foreseen_count) return false;
    for (int32_t i = 0; i < s->sequence_count; i++)
        if (s->sequences[i].blocks != r->foreseen[i].blocks ||
            s->sequences[i].position != r->foreseen[i].position + 1)
            return false;
    return true;
}

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    (void)error;
    if (was_foreseen(r, s)) {
        r->foreseen_steps++;
    } else {
        r->dropped_steps += r->foreseen_count > 0;
        queue_rows(r, s->token_count);
    }
    r->steps++;
    r->submitted = s;
    r->done_at = r->idle_at;
    return LATHE_OK;
}

static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    (void)error;
    const step *s = r->submitted;
    r->foreseen_count = s->goes_on ? s->sequence_count : 0;
    for (int32_t i = 0; i < r->foreseen_count; i++) r->foreseen[i] = s->sequences[i];
    if (s->goes_on) queue_rows(r, s->token_count);

    for (int32_t i = 0; i < s->output_count; i++) {
        const step_output *output = &s->outputs[i];
        results[i] = (step_result){.token = (lathe_token)(output->sampling.draw % r->vocabulary)};
    }
    struct timespec left = timespec_of(fmax(r->done_at - seconds_now(), 0));
    nanosleep(&left, NULL);
    return LATHE_OK;
}

static lathe_status copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                               lathe_error *error) {
    (void)kind, (void)from, (void)to, (void)error;
    r->dropped_steps += r->foreseen_count > 0;
    r->foreseen_count = 0;
    return LATHE_OK;
}

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    runner *r = malloc(sizeof *r);
    if (!r) return FAIL_MEMORY(error);
    *r = (runner){.vocabulary = p->ops[p->logits].width,
                  .step_seconds = 1e-6 * setting("PACE_STEP_US", 600),
                  .row_seconds = 1e-6 * setting("PACE_ROW_US", 17.5),
                  .foreseen = calloc((size_t)options->max_sequences, sizeof *r->foreseen)};
    if (!r->foreseen) abort();
    *info = (runner_info){.device = "paced",
                          .threads = 1,
                          .blocks = options->blocks,
                          .block_bytes = KV_BLOCK_TOKENS,
                          .runs_ahead = setting("PACE_RUN_AHEAD", 1) != 0};
    *out = r;
    return LATHE_OK;
}

static void free_runner(runner *r) {
    fprintf(stderr, "paced: %ld steps, %ld of them run ahead; %ld more dropped\n", r->steps,
            r->foreseen_steps, r->dropped_steps);
    free(r->foreseen);
    free(r);
}

const backend *lathe_backend(int version);
const backend *lathe_backend(int version) {
    static const backend PACED = {.name = "paced",
                                  .prepare = prepare,
                                  .free = free_runner,
                                  .submit = submit,
                                  .wait = wait_for_step,
                                  .copy_block = copy_block};
    return version == BACKEND_VERSION ? &PACED : NULL;
}
