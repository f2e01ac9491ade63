#include "backend_trial.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/common.h"
#include "plan/reference.h"
#include "plan/sampling.h"

static void *zeroed(int64_t count, size_t size) {
    void *memory = calloc((size_t)count, size);
    if (!memory) abort();
    return memory;
}

static void expect_ok(lathe_status status, const lathe_error *error) {
    if (status != LATHE_OK) fail_msg("%s", error->message);
}

static float bound_for(const trial_options *options) {
    int64_t block = 1;
    for (int32_t i = 0; i < options->shape.type_count; i++)
        block = max64(block, block_info_of(options->shape.types[i])->block_values);
    return block > 1 || options->kv_type == KV_Q8 ? BOUND_INT8 : BOUND_FLOATS;
}

static void scatter_blocks(trial *t, int32_t count) {
    t->tables = zeroed(count, sizeof *t->tables);
    for (int32_t i = 0; i < count; i++) {
        int32_t other = (int32_t)(random_plan_bits(&t->random) % (i + 1));
        t->tables[i] = t->tables[other];
        t->tables[other] = i;
    }
}

trial *trial_open(const backend *tested, const trial_options *options) {
    trial *t = zeroed(1, sizeof *t);
    *t = (trial){
        .tested = tested, .shape = options->shape, .bound = bound_for(options), .traced = true};
    int32_t context = options->context ? options->context : 256;
    t->table_length = (int32_t)divide_up(context, KV_BLOCK_TOKENS);
    runner_options limits = {.threads = options->threads ? options->threads : 2,
                             .kv_type = options->kv_type,
                             .max_tokens = TRIAL_TOKENS,
                             .max_sequences = TRIAL_SEQUENCES,
                             .max_outputs = TRIAL_OUTPUTS,
                             .context = context,
                             .blocks = TRIAL_SEQUENCES * t->table_length};
    lathe_error error;
    expect_ok(random_plan_build(&t->shape, &t->plan, &error), &error);
    if (options->alter) options->alter(t->plan);
    expect_ok(reference_backend.prepare(t->plan, &limits, &t->reference, &t->info, &error), &error);
    expect_ok(tested->prepare(t->plan, &limits, &t->runner, &t->info, &error), &error);
    assert_int_equal(t->info.blocks, limits.blocks);
    scatter_blocks(t, (int32_t)limits.blocks);
    t->logits = zeroed(TRIAL_OUTPUTS * t->shape.vocabulary, sizeof(float));
    t->hidden = zeroed(TRIAL_OUTPUTS * t->shape.width, sizeof(float));
    t->expected = zeroed(t->plan->op_count, sizeof *t->expected);
    return t;
}

void trial_close(trial *t) {
    if (getenv("LATHE_TEST_VERBOSE")) print_message("  off by %g of %g\n", t->worst, t->bound);
    t->tested->free(t->runner);
    reference_backend.free(t->reference);
    for (value_id value = 0; value < t->plan->op_count; value++) buffer_free(&t->expected[value]);
    plan_free(t->plan);
    free(t->expected);
    free(t->tables);
    free(t->logits);
    free(t->hidden);
    free(t);
}

/* ---- Building a step ---- */

int32_t trial_feed(trial *t, int32_t sequence, int32_t count) {
    assert_true(t->step.token_count + count <= TRIAL_TOKENS);
    assert_true(t->positions[sequence] + count <= t->table_length * KV_BLOCK_TOKENS);
    t->sequences[t->step.sequence_count++] =
        (step_sequence){.token_count = count,
                        .position = t->positions[sequence],
                        .blocks = t->tables + sequence * t->table_length};
    for (int32_t i = 0; i < count; i++) {
        uint64_t state = (uint64_t)t->positions[sequence]++ * TRIAL_SEQUENCES + sequence;
        t->tokens[t->step.token_count++] =
            (lathe_token)(random_plan_bits(&state) % t->shape.vocabulary);
    }
    return t->step.token_count - 1;
}

step_output *trial_ask(trial *t, int32_t row) {
    assert_true(t->step.output_count < TRIAL_OUTPUTS);
    int32_t index = t->step.output_count++;
    t->outputs[index] = (step_output){.row = row,
                                      .sample = true,
                                      .sampling.top_p = 1,
                                      .logits = t->logits + index * t->shape.vocabulary,
                                      .hidden = t->hidden + index * t->shape.width};
    return &t->outputs[index];
}

/* ---- Comparing ---- */

static void record_value(void *context, value_id value, const float *rows, int32_t count) {
    trial *t = context;
    buffer_append(&t->expected[value], rows, sizeof *rows * count * t->plan->ops[value].width);
}

static bool all_finite(const float *values, int32_t length) {
    for (int32_t i = 0; i < length; i++)
        if (!isfinite(values[i])) return false;
    return true;
}

static void compare_rows(trial *t, value_id value, const float *rows, int32_t count) {
    const op *o = &t->plan->ops[value];
    assert_int_equal(sizeof *rows * count * o->width, t->expected[value].length);
    const float *expected = (const float *)t->expected[value].data;
    for (int32_t row = 0; row < count; row++, rows += o->width, expected += o->width) {
        /* A broken row must stay broken, and not turn into plausible numbers. */
        if (!all_finite(expected, o->width) && !all_finite(rows, o->width)) continue;
        float distance = random_plan_distance(rows, expected, o->width);
        t->worst = fmaxf(t->worst, distance);
        /* Repacking loses nothing, so a looked-up row differs by one rounding at most. */
        if (distance <= (o->kind == OP_EMBED ? 1e-6F : t->bound)) continue;
        fail_msg("%s, %s weights, width %d, heads of %d: op %d (%s) is off by %g in row %d of %d",
                 t->info.device, block_info_of(t->shape.types[0])->name, t->shape.width,
                 t->shape.head_size, value, op_kind_name(o->kind), distance, row, count);
    }
}

static void compare_value(void *context, value_id value, const float *rows, int32_t count) {
    trial *t = context;
    assert_true(value > t->last_traced);
    t->last_traced = value;
    compare_rows(t, value, rows, count);
}

static void expect_logprob(float actual, float expected) {
    if (actual != expected && !(fabsf(actual - expected) <= 2e-5F * (1 + fabsf(expected))))
        fail_msg("a log-probability is %g, and should be %g", actual, expected);
}

static void compare_result(const trial *t, int32_t index) {
    step_output output = t->outputs[index];
    const step_result *actual = &t->results[index];
    step_result expected;
    float *scratch = zeroed(2 * t->shape.vocabulary, sizeof *scratch);
    output.logits = NULL;
    sample_row(&output, t->outputs[index].logits, t->shape.vocabulary, scratch, &expected);
    free(scratch);
    assert_int_equal(actual->not_finite, expected.not_finite);
    if (expected.not_finite) return;
    const sampling *s = &output.sampling;
    if (output.sample && actual->token != expected.token)
        fail_msg("sampled %d, not %d: temperature %g, top-k %d, top-p %g, min-p %g", actual->token,
                 expected.token, s->temperature, s->top_k, s->top_p, s->min_p);
    if (output.want_logprob) expect_logprob(actual->logprob, expected.logprob);
    for (int32_t i = 0; i < output.top_count; i++) {
        assert_int_equal(actual->top[i].token, expected.top[i].token);
        expect_logprob(actual->top[i].logprob, expected.top[i].logprob);
    }
}

static void run_on(const backend *b, runner *r, const step *s, step_result *results) {
    lathe_error error;
    expect_ok(b->submit(r, s, &error), &error);
    expect_ok(b->wait(r, results, &error), &error);
}

/* It follows the tested back end's samples, which rounding may have made differ from its own. */
static void run_reference(trial *t, step s) {
    lathe_token tokens[TRIAL_TOKENS];
    step_output *outputs = t->reference_outputs;
    step_result results[TRIAL_OUTPUTS];
    for (int32_t i = 0; i < s.token_count; i++)
        tokens[i] = s.tokens[i] < 0 ? t->results[-1 - s.tokens[i]].token : s.tokens[i];
    for (int32_t i = 0; i < s.output_count; i++)
        outputs[i] = (step_output){.row = s.outputs[i].row};
    for (value_id value = 0; value < t->plan->op_count; value++)
        buffer_truncate(&t->expected[value], 0);
    s.tokens = tokens;
    s.outputs = outputs;
    s.trace = record_value;
    run_on(&reference_backend, t->reference, &s, results);
}

void trial_run(trial *t) {
    step s = t->step;
    t->step = (step){0};
    s.tokens = t->tokens;
    s.sequences = t->sequences;
    s.outputs = t->outputs;
    s.trace_context = t;
    run_reference(t, s);
    s.trace = t->traced ? compare_value : NULL;
    t->last_traced = -1;
    run_on(t->tested, t->runner, &s, t->results);
    assert_int_equal(t->last_traced >= 0, t->traced);
    compare_rows(t, t->plan->hidden, t->hidden, s.output_count);
    compare_rows(t, t->plan->logits, t->logits, s.output_count);
    for (int32_t i = 0; i < s.output_count; i++) compare_result(t, i);
}

void trial_advance(trial *t, int32_t sequence, int32_t count) {
    trial_ask(t, trial_feed(t, sequence, count));
    trial_run(t);
}
