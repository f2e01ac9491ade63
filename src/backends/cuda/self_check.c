#include "backends/cuda/self_check.h"

#include <stdatomic.h>

#include "backends/cuda/kernels.h"
#include "backends/cuda/product_check.h"
#include "base/common.h"
#include "base/error.h"
#include "plan/random_plan.h"
#include "plan/reference.h"
#include "plan/sampling.h"

enum { VOCABULARY = CUDA_STRETCH_TOKENS + 16, MOST_TOKENS = 66, BLOCKS = 5 };

/* Rounding moves these logits by about 1%; a wrong kernel moves them by their whole size. */
static const float TOLERANCE = 0.05F;

/* A prompt on tensor cores, in two steps so that attention splits; a small batch; then single
 * tokens that are run directly, recorded, and replayed before they are asked for. */
static const int32_t STEP_TOKENS[] = {MOST_TOKENS, MOST_TOKENS, 3, 1, 1, 1};
enum { STEPS = COUNT_OF(STEP_TOKENS) };

typedef enum check_kind {
    CHECK_DENSE,
    CHECK_EXPERTS,
    CHECK_NARROW_HEADS,
    CHECK_HEADS,
    CHECK_WIDE_HEADS,
    CHECK_RECURRENT,
    CHECK_KINDS
} check_kind;

static const char *const CHECK_NAMES[CHECK_KINDS] = {"dense layers", "experts and windows",
                                                     "narrow heads", "heads of 128",
                                                     "wide heads",   "recurrent layers"};

/* clang-format off */
static const random_shape SHAPES[CHECK_KINDS] = {
    [CHECK_DENSE] = {
        .width = 256, .ffn_width = 256, .vocabulary = VOCABULARY, .layers = 1,
        .heads = 4, .kv_heads = 1, .head_size = 64, .biases = true, .head_norms = true,
        .types = {TYPE_Q5_1, TYPE_Q4_K, TYPE_BF16, TYPE_Q6_K, TYPE_Q8_0, TYPE_Q4_0, TYPE_Q5_K,
                  TYPE_F16, TYPE_F32},
        .type_count = 9},
    /* Every expert is chosen, or rounding could tip a near tie and fail a sound GPU. */
    [CHECK_EXPERTS] = {
        .design = DESIGN_CLAMPED, .width = 64, .vocabulary = VOCABULARY, .layers = 1,
        .heads = 2, .kv_heads = 1, .head_size = 32, .window = 21, .biases = true,
        .experts = 3, .chosen = 3, .expert_width = 32, .types = {TYPE_MXFP4}, .type_count = 1},
    [CHECK_NARROW_HEADS] = {
        .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY, .layers = 1,
        .heads = 1, .kv_heads = 1, .head_size = 64, .types = {TYPE_F16}, .type_count = 1},
    [CHECK_HEADS] = {
        .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY, .layers = 1,
        .heads = 2, .kv_heads = 1, .head_size = 128, .types = {TYPE_F16}, .type_count = 1},
    [CHECK_WIDE_HEADS] = {
        .design = DESIGN_BESIDE, .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY,
        .layers = 2, .heads = 1, .kv_heads = 1, .head_size = 256, .full_head_size = 512,
        .window = 21, .per_layer_width = 32, .types = {TYPE_F16}, .type_count = 1},
    [CHECK_RECURRENT] = {
        .design = DESIGN_HYBRID, .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY,
        .layers = 1, .heads = 1, .kv_heads = 1, .head_size = 32, .taps = 4, .key_heads = 1,
        .value_heads = 2, .key_size = 128, .value_size = 32, .types = {TYPE_F16}, .type_count = 1},
};
/* clang-format on */

typedef struct outcome {
    size_t first_step;
    const step_result *samples; /* [STEPS] that single tokens are taken from: the GPU's */
    float logits[STEPS][VOCABULARY];
    step_result results[STEPS];
} outcome;

static step_output output_of_step(size_t index) {
    return (step_output){
        .row = STEP_TOKENS[index] - 1,
        .sample = true,
        .sampling = {.temperature = 1, .top_k = index % 2 ? 0 : 9, .top_p = 0.6F, .draw = index}};
}

static lathe_status run_steps(const backend *b, runner *r, outcome *out, lathe_error *error) {
    static const int32_t blocks[BLOCKS] = {2, 0, 4, 1, 3};
    lathe_token tokens[MOST_TOKENS];
    step_sequence sequence = {.blocks = blocks, .window_blocks = blocks};
    uint64_t state = 0;
    for (size_t i = out->first_step; i < STEPS; i++) {
        sequence.position += sequence.token_count;
        sequence.token_count = STEP_TOKENS[i];
        for (int32_t t = 0; t < sequence.token_count; t++)
            tokens[t] = (lathe_token)(random_plan_bits(&state) % VOCABULARY);
        if (sequence.token_count == 1)
            tokens[0] = (lathe_token)((uint32_t)out->samples[i - 1].token % VOCABULARY);
        step_output output = output_of_step(i);
        output.logits = out->logits[i];
        step s = {tokens,
                  sequence.token_count,
                  &sequence,
                  1,
                  &output,
                  .output_count = 1,
                  .goes_on = i == STEPS - 2};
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
                              .blocks = BLOCKS,
                              .window_blocks = BLOCKS,
                              .states = 1};
    runner_info info;
    runner *r = NULL;
    TRY(b->prepare(p, &options, &r, &info, error));
    lathe_status status = info.blocks < BLOCKS ? FAIL_MEMORY(error) : run_steps(b, r, out, error);
    b->free(r);
    return status;
}

static lathe_status compare(check_kind kind, const outcome *actual, const outcome *expected,
                            lathe_error *error) {
    for (size_t i = actual->first_step; i < STEPS; i++) {
        float distance = random_plan_distance(actual->logits[i], expected->logits[i], VOCABULARY);
        float scratch[2 * VOCABULARY];
        step_output output = output_of_step(i);
        step_result sampled;
        sample_row(&output, actual->logits[i], VOCABULARY, scratch, &sampled);
        if (distance <= TOLERANCE && sampled.token == actual->results[i].token) continue;
        return FAIL(
            error, LATHE_ERROR_DEVICE,
            "the GPU failed its self-check on %s, at step %zu: logits are off by %.1f%% (at most "
            "%.0f%%), and it sampled %d (should be %d): use --device cpu, and report this",
            CHECK_NAMES[kind], i, 100 * distance, 100 * TOLERANCE, actual->results[i].token,
            sampled.token);
    }
    return LATHE_OK;
}

static lathe_status run_check(const backend *tested, check_kind kind, kv_type type,
                              lathe_error *error) {
    plan *p = NULL;
    TRY(random_plan_build(&SHAPES[kind], &p, error));
    /* Only attention needs the longer prompt. */
    size_t first_step = kind < CHECK_NARROW_HEADS || kind > CHECK_WIDE_HEADS;
    outcome actual = {first_step, .samples = actual.results};
    outcome expected = {first_step, .samples = actual.results};
    lathe_status status = run_plan(tested, p, type, &actual, error);
    if (status != LATHE_OK) error_prefix(error, "in the self-check, on a small model");
    if (status == LATHE_OK) status = run_plan(&reference_backend, p, type, &expected, error);
    if (status == LATHE_OK) status = compare(kind, &actual, &expected, error);
    plan_free(p);
    return status;
}

static bool needs(const op *o, check_kind kind) {
    const attention_op *attention = o->kind == OP_ATTENTION ? &o->attention : &(attention_op){0};
    switch (kind) {
    case CHECK_EXPERTS: return o->kind == OP_EXPERTS || attention->window || attention->sinks;
    case CHECK_NARROW_HEADS: return attention->head_size > 0 && attention->head_size <= 64;
    case CHECK_HEADS: return attention->head_size > 64 && attention->head_size <= 128;
    case CHECK_WIDE_HEADS: return attention->head_size > 128;
    case CHECK_RECURRENT: return op_state_floats(o) > 0;
    default: return true;
    }
}

lathe_status self_check_run(const backend *tested, const plan *p, kv_type type,
                            lathe_error *error) {
    static atomic_bool passed[KV_Q8 + 1][CHECK_KINDS];
    TRY(product_check_run(p, error));
    for (const op *o = p->ops; o < p->ops + p->op_count; o++)
        for (check_kind kind = 0; kind < CHECK_KINDS; kind++) {
            if (passed[type][kind] || !needs(o, kind)) continue;
            TRY(run_check(tested, kind, type, error));
            passed[type][kind] = true;
        }
    return LATHE_OK;
}
