#include "plan/self_check.h"

#include <stdlib.h>

#include "base/common.h"
#include "base/error.h"
#include "plan/reference.h"
#include "plan/sampling.h"

enum { BLOCKS = SELF_CHECK_POSITIONS / KV_BLOCK_TOKENS };

/* Rounding moves these logits by about 1%; a wrong kernel moves them by their whole size. */
static const float TOLERANCE = 0.05F;

typedef struct outcome {
    const step_result
        *samples;  /* [SELF_CHECK_STEPS] that single tokens are taken from: the GPU's */
    float *logits; /* [SELF_CHECK_STEPS][vocabulary] */
    step_result results[SELF_CHECK_STEPS];
} outcome;

static bool has_step(const self_check *check, int index) {
    return index < SELF_CHECK_STEPS && check->step_tokens[index] > 0;
}

static bool goes_on(const self_check *check, int index) {
    return has_step(check, index + 1) && !has_step(check, index + 2) &&
           check->step_tokens[index] == 1 && check->step_tokens[index + 1] == 1;
}

static float *logits_of(const self_check *check, const outcome *o, int index) {
    return o->logits + (int64_t)index * check->shape.vocabulary;
}

static step_output output_of_step(const self_check *check, int index) {
    return (step_output){
        .row = check->step_tokens[index] - 1,
        .sample = true,
        .sampling = {
            .temperature = 1, .top_k = index % 2 ? 0 : 9, .top_p = 0.6F, .draw = (uint64_t)index}};
}

static lathe_status run_steps(const backend *b, runner *r, const self_check *check, outcome *out,
                              lathe_error *error) {
    static const int32_t blocks[BLOCKS] = {2, 0, 4, 1, 3};
    uint32_t vocabulary = (uint32_t)check->shape.vocabulary;
    lathe_token tokens[SELF_CHECK_POSITIONS];
    step_sequence sequence = {.blocks = blocks, .window_blocks = blocks};
    uint64_t state = 0;
    for (int i = 0; has_step(check, i); i++) {
        sequence.position += sequence.token_count;
        sequence.token_count = check->step_tokens[i];
        for (int32_t t = 0; t < sequence.token_count; t++)
            tokens[t] = (lathe_token)(random_plan_bits(&state) % vocabulary);
        if (i > 0 && sequence.token_count == 1)
            tokens[0] = (lathe_token)((uint32_t)out->samples[i - 1].token % vocabulary);
        step_output output = output_of_step(check, i);
        output.logits = logits_of(check, out, i);
        step s = {tokens, sequence.token_count, &sequence, 1, &output, .output_count = 1};
        s.goes_on = goes_on(check, i);
        TRY(b->submit(r, &s, error));
        TRY(b->wait(r, &out->results[i], error));
    }
    return LATHE_OK;
}

static lathe_status run_plan(const backend *b, const plan *p, const self_check *check, kv_type type,
                             outcome *out, lathe_error *error) {
    runner_options options = {.threads = 1,
                              .kv_type = type,
                              .max_sequences = 1,
                              .max_outputs = 1,
                              .context = SELF_CHECK_POSITIONS,
                              .blocks = BLOCKS,
                              .window_blocks = BLOCKS,
                              .states = 1};
    for (int i = 0; has_step(check, i); i++)
        options.max_tokens = (int32_t)max64(options.max_tokens, check->step_tokens[i]);
    runner_info info;
    runner *r = NULL;
    TRY(b->prepare(p, &options, &r, &info, error));
    lathe_status status =
        info.blocks < BLOCKS ? FAIL_MEMORY(error) : run_steps(b, r, check, out, error);
    b->free(r);
    return status;
}

static lathe_status compare(const self_check *check, const outcome *actual, const outcome *expected,
                            float *scratch /* [2 * vocabulary] */, lathe_error *error) {
    int32_t vocabulary = check->shape.vocabulary;
    for (int i = 0; has_step(check, i); i++) {
        const float *logits = logits_of(check, actual, i);
        float distance = random_plan_distance(logits, logits_of(check, expected, i), vocabulary);
        step_output output = output_of_step(check, i);
        step_result sampled;
        sample_row(&output, logits, vocabulary, scratch, &sampled);
        if (distance <= TOLERANCE && sampled.token == actual->results[i].token) continue;
        return FAIL(
            error, LATHE_ERROR_DEVICE,
            "the GPU failed its self-check on %s, at step %d: logits are off by %.1f%% (at most "
            "%.0f%%), and it sampled %d (should be %d): use --device cpu, and report this",
            check->name, i, 100 * distance, 100 * TOLERANCE, actual->results[i].token,
            sampled.token);
    }
    return LATHE_OK;
}

lathe_status self_check_against_reference(const backend *tested, const self_check *check,
                                          kv_type type, lathe_error *error) {
    plan *p = NULL;
    TRY(random_plan_build(&check->shape, &p, error));
    size_t vocabulary = (size_t)check->shape.vocabulary;
    outcome actual = {actual.results,
                      .logits = calloc(SELF_CHECK_STEPS * vocabulary, sizeof(float))};
    outcome expected = {actual.results,
                        .logits = calloc(SELF_CHECK_STEPS * vocabulary, sizeof(float))};
    float *scratch = calloc(2 * vocabulary, sizeof *scratch);
    lathe_status status = actual.logits && expected.logits && scratch
                              ? run_plan(tested, p, check, type, &actual, error)
                              : FAIL_MEMORY(error);
    if (status != LATHE_OK) error_prefix(error, "in the self-check, on a small model");
    if (status == LATHE_OK) status = run_plan(&reference_backend, p, check, type, &expected, error);
    if (status == LATHE_OK) status = compare(check, &actual, &expected, scratch, error);
    free(actual.logits);
    free(expected.logits);
    free(scratch);
    plan_free(p);
    return status;
}
