#include "backend_trial.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/common.h"
#include "diagnose/rounding.h"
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

int32_t trial_below(trial *t, int32_t limit) {
    return (int32_t)(random_plan_bits(&t->random) % limit);
}

static int32_t *scattered(trial *t, int32_t count) {
    int32_t *blocks = zeroed(count, sizeof *blocks);
    for (int32_t i = 0; i < count; i++) {
        int32_t other = trial_below(t, i + 1);
        blocks[i] = blocks[other];
        blocks[other] = i;
    }
    return blocks;
}

static void hand_out_blocks(trial *t) {
    int32_t count = (int32_t)t->limits.blocks;
    t->tables = scattered(t, count);
    t->free_window_blocks = scattered(t, count);
    t->free_window_count = count;
    t->window_tables = zeroed(count, sizeof *t->window_tables);
    memset(t->window_tables, -1, count * sizeof *t->window_tables);
    for (int32_t i = 0; i < TRIAL_SEQUENCES; i++) t->states[i] = t->next_states[i] = i;
}

static runner *prepare(trial *t, const backend *b) {
    runner *r = NULL;
    lathe_error error;
    expect_ok(b->prepare(t->plan, &t->limits, &r, &t->info, &error), &error);
    assert_int_equal(t->info.blocks, t->limits.blocks);
    return r;
}

trial *trial_open(const backend *tested, const trial_options *options) {
    trial *t = zeroed(1, sizeof *t);
    *t = (trial){
        .tested = tested, .shape = options->shape, .bound = bound_for(options), .traced = true};
    t->table_bound = INFINITY;
    lathe_error error;
    expect_ok(random_plan_build(&options->shape, &t->plan, &error), &error);
    if (options->alter) options->alter(t->plan);
    int32_t context = options->context ? options->context : 256;
    t->table_length = (int32_t)divide_up(context, KV_BLOCK_TOKENS);
    int32_t blocks = TRIAL_SEQUENCES * t->table_length;
    t->limits = (runner_options){.threads = options->threads ? options->threads : 2,
                                 .kv_type = options->kv_type,
                                 .max_tokens = TRIAL_TOKENS,
                                 .max_sequences = TRIAL_SEQUENCES,
                                 .max_outputs = TRIAL_OUTPUTS,
                                 .context = context,
                                 .blocks = blocks,
                                 .weight_memory = options->weight_memory,
                                 .window_blocks = t->plan->window ? blocks : 0,
                                 .states = t->plan->is_recurrent ? TRIAL_STATES : 0};
    if (!options->unchecked) t->reference = prepare(t, &reference_backend);
    t->runner = prepare(t, tested);
    hand_out_blocks(t);
    t->logits = zeroed(TRIAL_OUTPUTS * t->shape.vocabulary, sizeof(float));
    t->hidden = zeroed(TRIAL_OUTPUTS * t->shape.width, sizeof(float));
    t->seen = zeroed(t->plan->op_count, sizeof *t->seen);
    t->expected = zeroed(t->plan->op_count, sizeof *t->expected);
    t->bounds = zeroed(t->plan->op_count, sizeof *t->bounds);
    return t;
}

void trial_close(trial *t) {
    if (getenv("LATHE_TEST_VERBOSE") && t->reference)
        print_message("  off by %.0f%% of the bound\n", 100 * t->worst);
    t->tested->free(t->runner);
    if (t->twin) t->tested->free(t->twin);
    reference_backend.free(t->reference);
    for (value_id value = 0; value < t->plan->op_count; value++) {
        buffer_free(&t->seen[value]);
        buffer_free(&t->expected[value]);
    }
    plan_free(t->plan);
    free(t->seen);
    free(t->expected);
    free(t->bounds);
    free(t->tables);
    free(t->window_tables);
    free(t->free_window_blocks);
    free(t->logits);
    free(t->hidden);
    free(t);
}

/* ---- Building a step ---- */

/* Leaves the sequence just the window blocks that its next `count` tokens need. */
static const int32_t *slide_window(trial *t, int32_t sequence, int32_t count) {
    if (!t->plan->window) return NULL;
    int32_t *table = t->window_tables + sequence * t->table_length;
    int64_t first = max64(0, t->positions[sequence] + 1 - t->plan->window) / KV_BLOCK_TOKENS;
    int64_t end = divide_up(t->positions[sequence] + count, KV_BLOCK_TOKENS);
    for (int32_t i = 0; i < t->table_length; i++) {
        if (table[i] < 0 || (i >= first && i < end)) continue;
        t->free_window_blocks[t->free_window_count++] = table[i];
        table[i] = -1;
    }
    for (int64_t i = first; i < end; i++)
        if (table[i] < 0) table[i] = t->free_window_blocks[--t->free_window_count];
    return table;
}

static void copy_block(trial *t, cache_kind kind, int32_t from, int32_t to) {
    lathe_error error;
    expect_ok(t->tested->copy_block(t->runner, kind, from, to, &error), &error);
    if (t->twin) expect_ok(t->tested->copy_block(t->twin, kind, from, to, &error), &error);
    if (t->reference) reference_backend.copy_block(t->reference, kind, from, to, &error);
}

void trial_fork(trial *t, int32_t parent, int32_t child) {
    int32_t whole = t->positions[parent] / KV_BLOCK_TOKENS;
    int32_t *from = t->tables + parent * t->table_length, *to = t->tables + child * t->table_length;
    t->positions[child] = t->positions[parent];
    memcpy(to, from, whole * sizeof *to);
    copy_block(t, CACHE_FULL, from[whole], to[whole]);
    const int32_t *window_from = slide_window(t, parent, 0), *window_to = slide_window(t, child, 0);
    for (int32_t i = 0; window_from && i < t->table_length; i++)
        if (window_from[i] >= 0) copy_block(t, CACHE_WINDOW, window_from[i], window_to[i]);
    if (t->plan->is_recurrent) copy_block(t, CACHE_STATE, t->states[parent], t->states[child]);
}

int32_t trial_feed(trial *t, int32_t sequence, int32_t count) {
    assert_true(t->step.token_count + count <= TRIAL_TOKENS);
    assert_true(t->positions[sequence] + count <= t->table_length * KV_BLOCK_TOKENS);
    t->sequences[t->step.sequence_count++] =
        (step_sequence){.token_count = count,
                        .position = t->positions[sequence],
                        .blocks = t->tables + sequence * t->table_length,
                        .window_blocks = slide_window(t, sequence, count),
                        .state_from = t->states[sequence],
                        .state_to = t->next_states[sequence],
                        .is_long = t->is_long[sequence]};
    t->states[sequence] = t->next_states[sequence];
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

/* Rounding may change a close choice of experts, so the reference takes the same logits. */
static bool is_followed(const trial *t) {
    return t->shape.design != DESIGN_DENSE || t->shape.experts;
}

static size_t bytes_of(const trial *t, value_id value, int32_t count) {
    return sizeof(float) * count * t->plan->ops[value].width;
}

static void record_seen(void *context, value_id value, const float *rows, int32_t count) {
    trial *t = context;
    assert_true(value > t->last_traced);
    t->last_traced = value;
    buffer_append(&t->seen[value], rows, bytes_of(t, value, count));
}

/* MLX has one level of scales, and neither small groups nor tables of codes: see docs/metal.md. */
static float repacking_loss(const trial *t, block_type type) {
    const block_info *info = block_info_of(type);
    if (strcmp(t->tested->name, "mlx") != 0 || !info->code_bits || type == TYPE_MXFP4)
        return BOUND_EXACT;
    /* These keep their levels. Only a group's scale times its block's is rounded. */
    if (block_type_is_low_bit(type) && type != TYPE_IQ2_XS && type != TYPE_IQ2_S)
        return info->codebook ? 0.001F : BOUND_EXACT;
    /* 64 values span at most sqrt(2 * 64) of their usual size; rounding costs step / sqrt(12). */
    if (info->group_values < 32 || info->code_table || info->codes_are_e4m3) return 0.013F;
    if (type == TYPE_Q4_K || type == TYPE_Q5_K || info->mins_are_zero_points)
        return info->scale_format == SCALE_BF16 ? 0.01F : 0.001F;
    return BOUND_EXACT;
}

/* The reference shows its own storage, so writing to it changes what its later ops read. */
static void record_expected(void *context, value_id value, const float *rows, int32_t count) {
    trial *t = context;
    const op *o = &t->plan->ops[value];
    const buffer *seen = &t->seen[value];
    buffer_append(&t->expected[value], rows, bytes_of(t, value, count));
    bool is_rough = !is_followed(t) || rounding_is_int8(o, t->limits.kv_type);
    value_id sources[ROUNDING_MAX_SOURCES];
    for (int32_t i = rounding_sources(t->plan, o, sources) - 1; i >= 0; i--)
        is_rough |= !t->seen[sources[i]].length && t->bounds[sources[i]] > BOUND_FLOATS;
    t->bounds[value] = is_rough ? t->bound : BOUND_FLOATS;
    if (o->kind == OP_EMBED)
        t->bounds[value] = fminf(t->table_bound, repacking_loss(t, o->embed.table.type));
    if (o->kind == OP_EXPERTS && !t->seen[o->inputs[1]].length)
        fail_msg("%s did not trace op %d, a router's logits", t->info.device, o->inputs[1]);
    if (!is_followed(t) || !seen->length) return;
    assert_int_equal(seen->length, t->expected[value].length);
    memcpy((float *)rows, seen->data, seen->length);
}

static bool all_finite(const float *values, int32_t length) {
    for (int32_t i = 0; i < length; i++)
        if (!isfinite(values[i])) return false;
    return true;
}

static void compare_rows(trial *t, value_id value, const void *actual, size_t bytes) {
    enum { FEW_COLUMNS = 16 };
    const op *o = &t->plan->ops[value];
    assert_int_equal(bytes, t->expected[value].length);
    const float *rows = actual, *expected = (const float *)t->expected[value].data;
    size_t count = bytes / bytes_of(t, value, 1);
    /* A few numbers of usual size 1 may all be near zero, while their errors are as large as ever.
     */
    double usual_length = o->width < FEW_COLUMNS ? sqrt(o->width) : 0;
    for (size_t row = 0; row < count; row++, rows += o->width, expected += o->width) {
        /* A broken row must stay broken, and not turn into plausible numbers. */
        if (!all_finite(expected, o->width) && !all_finite(rows, o->width)) continue;
        float distance = (float)rounding_error(rows, expected, o->width, usual_length);
        t->worst = fmaxf(t->worst, distance / t->bounds[value]);
        if (distance <= t->bounds[value]) continue;
        fail_msg("%s, %s weights, width %d, heads of %d: op %d (%s in layer %d) is off by %g, not "
                 "%g at most, in row %zu of %zu",
                 t->info.device, block_info_of(t->shape.types[0])->name, t->shape.width,
                 t->shape.head_size, value, op_kind_name(o->kind), o->layer, distance,
                 t->bounds[value], row, count);
    }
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

static void invert_masks(const trial *t, const step *s) {
    for (int32_t i = 0; i < s->output_count; i++) {
        uint32_t *mask = (uint32_t *)s->outputs[i].sampling.allowed;
        for (int32_t at = 0; mask && at * 32 < t->shape.vocabulary; at++) mask[at] = ~mask[at];
    }
}

/* Masks are wrong until the step has been submitted, as in the engine. */
static void run_on(const trial *t, const backend *b, runner *r, const step *s,
                   step_result *results) {
    lathe_error error;
    invert_masks(t, s);
    expect_ok(b->submit(r, s, &error), &error);
    invert_masks(t, s);
    expect_ok(b->wait(r, results, &error), &error);
}

/* The step that the twin and the reference run. It takes the tested back end's samples, which
 * rounding may have made differ from their own, and asks for nothing. */
static step bare_step(trial *t, step s, lathe_token *tokens) {
    for (int32_t i = 0; i < s.token_count; i++)
        tokens[i] = s.tokens[i] < 0 ? t->results[-1 - s.tokens[i]].token : s.tokens[i];
    for (int32_t i = 0; i < s.output_count; i++)
        t->reference_outputs[i] = (step_output){.row = s.outputs[i].row};
    s.tokens = tokens;
    s.outputs = t->reference_outputs;
    return s;
}

static void check_against_reference(trial *t, step bare) {
    const plan *p = t->plan;
    step_result ignored[TRIAL_OUTPUTS];
    if (!t->traced && is_followed(t)) {
        if (!t->twin) t->twin = prepare(t, t->tested);
        bare.trace = record_seen;
        run_on(t, t->tested, t->twin, &bare, ignored);
    }
    assert_int_equal(t->last_traced >= 0, t->traced || t->twin);
    bare.trace = record_expected;
    run_on(t, &reference_backend, t->reference, &bare, ignored);
    for (value_id value = 0; value < p->op_count; value++)
        if (t->seen[value].length)
            compare_rows(t, value, t->seen[value].data, t->seen[value].length);
    compare_rows(t, p->hidden, t->hidden, bytes_of(t, p->hidden, bare.output_count));
    compare_rows(t, p->logits, t->logits, bytes_of(t, p->logits, bare.output_count));
    for (int32_t i = 0; i < bare.output_count; i++) compare_result(t, i);
}

void trial_run(trial *t) {
    step s = t->step;
    t->step = (step){0};
    s.tokens = t->tokens;
    s.sequences = t->sequences;
    s.outputs = t->outputs;
    s.trace = t->traced && t->reference ? record_seen : NULL;
    s.trace_context = t;
    lathe_token tokens[TRIAL_TOKENS];
    step bare = bare_step(t, s, tokens);
    for (value_id value = 0; value < t->plan->op_count; value++) {
        buffer_truncate(&t->seen[value], 0);
        buffer_truncate(&t->expected[value], 0);
    }
    t->last_traced = -1;
    run_on(t, t->tested, t->runner, &s, t->results);
    if (t->reference) check_against_reference(t, bare);
}

void trial_advance(trial *t, int32_t sequence, int32_t count) {
    trial_ask(t, trial_feed(t, sequence, count));
    trial_run(t);
}
