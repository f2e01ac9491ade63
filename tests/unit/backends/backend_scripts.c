/* Series of steps that cases of several designs run. */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "backend_suite.h"

#include <cmocka.h>

#include "base/common.h"

void suite_run_step_sizes(trial *t) {
    static const int32_t sizes[] = {33, 1, 2, 3, 7, 9};
    size_t count = suite_is_short() ? 3 : COUNT_OF(sizes);
    for (size_t i = 0; i < count; i++) trial_advance(t, 0, sizes[i]);
}

void suite_run_ragged_step(trial *t) {
    int32_t first = trial_below(t, TRIAL_SEQUENCES);
    for (int32_t i = 0, count = 1 + trial_below(t, 5); i < count; i++) {
        int32_t length = trial_below(t, 2) ? 1 : 1 + trial_below(t, 30);
        int32_t last = trial_feed(t, (first + 5 * i) % TRIAL_SEQUENCES, length);
        for (int32_t row = last - trial_below(t, (int32_t)min64(length, 4)); row <= last; row++)
            for (int32_t times = trial_below(t, 3); times > 0; times--) trial_ask(t, row);
    }
    trial_run(t);
}

void suite_decode_own_samples(random_shape shape) {
    static const int32_t batches[] = {12, 12, 12, 3, 3, 3, 1, 1, 1};
    trial *t = suite_open((trial_options){.shape = shape});
    t->traced = false;
    for (int32_t i = 0; i < TRIAL_SEQUENCES; i++) trial_ask(t, trial_feed(t, i, i ? i : 59));
    trial_run(t);
    for (size_t n = 0; n < COUNT_OF(batches); n++) {
        for (int32_t i = 0; i < batches[n]; i++) {
            int32_t row = trial_feed(t, i, 1);
            t->tokens[row] = token_from_last_step(batches[n] - 1 - i);
            trial_ask(t, row)->sampling = (sampling){.temperature = 1, .top_p = 1, .draw = n + i};
        }
        trial_run(t);
    }
    trial_close(t);
}

enum { PROMPT = 75 };

/* The logits after a prompt that is fed in pieces, beside `others` other sequences. */
static void run_prompt(trial_options options, int32_t piece, int32_t others, float *logits) {
    assert_int_equal(options.shape.vocabulary, SUITE_VOCABULARY);
    options.unchecked = true;
    trial *t = suite_open(options);
    while (t->positions[0] < PROMPT) {
        for (int32_t i = 1; i <= others; i++) {
            if (t->positions[i] + i > t->limits.context) t->positions[i] = 0;
            trial_ask(t, trial_feed(t, i, i));
        }
        if (others) t->next_states[0] = t->states[0] ? 0 : TRIAL_SEQUENCES;
        trial_advance(t, 0, (int32_t)min64(piece, PROMPT - t->positions[0]));
    }
    assert_false(t->results[others].not_finite);
    memcpy(logits, t->logits + others * SUITE_VOCABULARY, SUITE_VOCABULARY * sizeof *logits);
    trial_close(t);
}

void suite_expect_repeatable(random_shape shape) {
    float first[SUITE_VOCABULARY], second[SUITE_VOCABULARY];
    run_prompt((trial_options){.shape = shape}, PROMPT - 1, 0, first);
    run_prompt((trial_options){.shape = shape}, PROMPT - 1, 0, second);
    assert_memory_equal(first, second, sizeof first);
}

void suite_expect_invariant_bits(random_shape shape, kv_type cache) {
    static const struct {
        int32_t piece, others, threads;
    } ways[] = {{1, 0, 1}, {7, 3, 2}, {33, 1, 3}};
    trial_options options = {shape, cache, .threads = 1};
    float whole[SUITE_VOCABULARY], pieced[SUITE_VOCABULARY];
    run_prompt(options, PROMPT, 0, whole);
    for (size_t w = 0; w < COUNT_OF(ways); w++) {
        options.threads = ways[w].threads;
        run_prompt(options, ways[w].piece, ways[w].others, pieced);
        assert_memory_equal(whole, pieced, sizeof whole);
    }
}

void suite_expect_invariant_bits_in_small_steps(random_shape shape, kv_type cache) {
    static const struct { int32_t piece, others; } ways[] = {{8, 0}, {2, 3}, {5, 2}};
    if (suite_is_mlx()) return;
    /* A context that is nearly full is split. */
    trial_options options = {shape, cache, .context = PROMPT};
    float alone[SUITE_VOCABULARY], together[SUITE_VOCABULARY];
    run_prompt(options, 1, 0, alone);
    for (size_t w = 0; w < COUNT_OF(ways); w++) {
        run_prompt(options, ways[w].piece, ways[w].others, together);
        assert_memory_equal(alone, together, sizeof alone);
    }
}

void suite_expect_fusion(random_shape shape) {
    trial *t = suite_open((trial_options){shape, .unchecked = true});
    value_id kernel_of[256], kernels = 0;
    assert_true(t->plan->op_count <= (int32_t)COUNT_OF(kernel_of));
    memset(kernel_of, -1, sizeof kernel_of);
    t->tested->describe_fusion(t->runner, kernel_of);
    for (value_id value = 0; value < t->plan->op_count; value++) {
        assert_in_range(kernel_of[value], 0, value);
        assert_int_equal(kernel_of[kernel_of[value]], kernel_of[value]);
        kernels += kernel_of[value] == value;
    }
    assert_true(kernels < t->plan->op_count);
    trial_close(t);
}
