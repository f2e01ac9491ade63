#include "plan/self_check.h"

#include "base/common.h"
#include "base/error.h"
#include "plan/reference.h"
#include "plan/sampling.h"

enum { VOCABULARY = SELF_CHECK_VOCABULARY, BLOCKS = SELF_CHECK_POSITIONS / KV_BLOCK_TOKENS };

/* Rounding moves these logits by about 1%; a wrong kernel moves them by their whole size. */
static const float TOLERANCE = 0.05F;

typedef struct outcome {
    float logits[SELF_CHECK_STEPS][VOCABULARY];
    step_result results[SELF_CHECK_STEPS];
} outcome;

static bool has_step(const self_check *check, int index) {
    return index < SELF_CHECK_STEPS && check->step_tokens[index] > 0;
}

static step_output output_of_step(const self_check *check, int index) {
    return (step_output){
        .row = check->step_tokens[index] - 1,
        .sample = true,
        .sampling = {.temperature = 1, .top_k = 9, .top_p = 0.9F, .draw = (uint64_t)index}};
}

static lathe_status run_steps(const backend *b, runner *r, const self_check *check, outcome *out,
                              lathe_error *error) {
    static const int32_t blocks[BLOCKS] = {2, 0, 1, 7, 3, 4, 6, 5};
    lathe_token tokens[SELF_CHECK_POSITIONS];
    step_sequence sequence = {.blocks = blocks, .window_blocks = blocks};
    uint64_t state = 0;
    for (int i = 0; has_step(check, i); i++) {
        sequence.position += sequence.token_count;
        sequence.token_count = check->step_tokens[i];
        for (int32_t t = 0; t < sequence.token_count; t++)
            tokens[t] = (lathe_token)(random_plan_bits(&state) % VOCABULARY);
        step_output output = output_of_step(check, i);
        output.logits = out->logits[i];
        step s = {tokens, sequence.token_count, &sequence, 1, &output, .output_count = 1};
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
                            lathe_error *error) {
    for (int i = 0; has_step(check, i); i++) {
        float distance = random_plan_distance(actual->logits[i], expected->logits[i], VOCABULARY);
        float scratch[2 * VOCABULARY];
        step_output output = output_of_step(check, i);
        step_result sampled;
        sample_row(&output, actual->logits[i], VOCABULARY, scratch, &sampled);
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
    random_shape shape = check->shape;
    shape.vocabulary = VOCABULARY;
    plan *p = NULL;
    TRY(random_plan_build(&shape, &p, error));
    outcome actual = {0}, expected = {0};
    lathe_status status = run_plan(tested, p, check, type, &actual, error);
    if (status != LATHE_OK) error_prefix(error, "in the self-check, on a small model");
    if (status == LATHE_OK) status = run_plan(&reference_backend, p, check, type, &expected, error);
    if (status == LATHE_OK) status = compare(check, &actual, &expected, error);
    plan_free(p);
    return status;
}
