#include "backends/cuda/self_check.h"

#include "base/common.h"
#include "base/error.h"
#include "plan/random_plan.h"
#include "plan/reference.h"
#include "plan/sampling.h"

enum { VOCABULARY = 96, MOST_TOKENS = 66, BLOCKS = 3 };

/* Rounding moves these logits by about 1%; a wrong kernel moves them by their whole size. */
static const float TOLERANCE = 0.05F;

/* A prompt on tensor cores, long enough for attention to split; a small batch; then single tokens
 * that are run directly, recorded, and replayed. */
static const int32_t STEP_TOKENS[] = {MOST_TOKENS, 3, 1, 1, 1};

static const random_shape SHAPE = {
    .width = 256,
    .ffn_width = 256,
    .vocabulary = VOCABULARY,
    .layers = 1,
    .heads = 4,
    .kv_heads = 1,
    .head_size = 64,
    .types = {TYPE_Q5_1, TYPE_Q4_K, TYPE_BF16, TYPE_Q6_K, TYPE_Q8_0, TYPE_Q4_0, TYPE_Q5_K, TYPE_F16,
              TYPE_F32},
    .type_count = 9,
    .biases = true,
    .head_norms = true,
};

typedef struct outcome {
    float logits[COUNT_OF(STEP_TOKENS)][VOCABULARY];
    step_result results[COUNT_OF(STEP_TOKENS)];
} outcome;

static step_output output_of_step(size_t index) {
    return (step_output){.row = STEP_TOKENS[index] - 1,
                         .sample = true,
                         .sampling = {.temperature = 1, .top_k = 9, .top_p = 0.9F, .draw = index}};
}

static lathe_status run_steps(const backend *b, runner *r, outcome *out, lathe_error *error) {
    static const int32_t blocks[BLOCKS] = {2, 0, 1};
    lathe_token tokens[MOST_TOKENS];
    step_sequence sequence = {.blocks = blocks};
    uint64_t state = 0;
    for (size_t i = 0; i < COUNT_OF(STEP_TOKENS); i++) {
        sequence.position += sequence.token_count;
        sequence.token_count = STEP_TOKENS[i];
        for (int32_t t = 0; t < sequence.token_count; t++)
            tokens[t] = (lathe_token)(random_plan_bits(&state) % VOCABULARY);
        step_output output = output_of_step(i);
        output.logits = out->logits[i];
        step s = {tokens, sequence.token_count, &sequence, 1, &output, 1, NULL, NULL};
        TRY(b->submit(r, &s, error));
        TRY(b->wait(r, &out->results[i], error));
    }
    return LATHE_OK;
}

static lathe_status run_plan(const backend *b, const plan *p, kv_type type, outcome *out,
                             lathe_error *error) {
    runner_options options = {.threads = 1,
                              .kv_type = type,
                              .max_tokens = MOST_TOKENS,
                              .max_sequences = 1,
                              .max_outputs = 1,
                              .context = BLOCKS * KV_BLOCK_TOKENS,
                              .blocks = BLOCKS};
    runner_info info;
    runner *r = NULL;
    TRY(b->prepare(p, &options, &r, &info, error));
    lathe_status status = info.blocks < BLOCKS ? FAIL_MEMORY(error) : run_steps(b, r, out, error);
    b->free(r);
    return status;
}

static lathe_status compare(const outcome *actual, const outcome *expected, lathe_error *error) {
    for (size_t i = 0; i < COUNT_OF(STEP_TOKENS); i++) {
        float distance = random_plan_distance(actual->logits[i], expected->logits[i], VOCABULARY);
        float scratch[2 * VOCABULARY];
        step_output output = output_of_step(i);
        step_result sampled;
        sample_row(&output, actual->logits[i], VOCABULARY, scratch, &sampled);
        if (distance <= TOLERANCE && sampled.token == actual->results[i].token) continue;
        return FAIL(error, LATHE_ERROR_DEVICE,
                    "the GPU failed its self-check at step %zu: logits are off by %.1f%% (at most "
                    "%.0f%%), and it sampled %d (should be %d): use --device cpu, and report this",
                    i, 100 * distance, 100 * TOLERANCE, actual->results[i].token, sampled.token);
    }
    return LATHE_OK;
}

lathe_status self_check_run(const backend *tested, kv_type type, lathe_error *error) {
    plan *p = NULL;
    TRY(random_plan_build(&SHAPE, &p, error));
    outcome actual, expected;
    lathe_status status = run_plan(tested, p, type, &actual, error);
    if (status != LATHE_OK) error_prefix(error, "in the self-check, on a small model");
    if (status == LATHE_OK) status = run_plan(&reference_backend, p, type, &expected, error);
    if (status == LATHE_OK) status = compare(&actual, &expected, error);
    plan_free(p);
    return status;
}
