/* The CPU back end where random weights do not take it: the largest integer sums, a cache full of
 * NaN, and far more threads than work. Each test runs on every instruction set here. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "backend_trial.h"

#include <cmocka.h>

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels.h"
#include "base/common.h"
#include "base/half.h"
#include "near.h"
#include "plan/builder.h"

/* ---- Integer sums ---- */

/* What a token's codes add up to in every 16 columns: the most that they can, the most that is
 * multiplied in one pass, and the least that is not. A token has each with each sign. */
static const int MAGNITUDES[] = {16 * 127, MAX_GROUP_MAGNITUDE, MAX_GROUP_MAGNITUDE + 1};
enum { COLUMNS = 512, KINDS = 2 * COUNT_OF(MAGNITUDES), MANY_TOKENS = 29 };

/* A row of weights for each: between them, every type's least and greatest codes and scales. */
static const uint8_t CODE_FILLS[] = {0x00, 0x77, 0x7f, 0x80, 0xff};
enum { FILLS = COUNT_OF(CODE_FILLS), ROWS = FILLS * FILLS };

/* Where a type's group scales lie. */
static const struct {
    int first, count;
} GROUP_BYTES[TYPE_FIRST_AFFINE] = {
    [TYPE_Q4_K] = {4, 12}, [TYPE_Q5_K] = {4, 12},  [TYPE_Q6_K] = {192, 16},
    [TYPE_Q2_K] = {0, 16}, [TYPE_Q3_K] = {96, 12}, [TYPE_IQ4_XS] = {2, 6},
};

static void fill_block(block_type type, int row, uint8_t *block) {
    const block_info *info = block_info_of(type);
    const uint32_t scales[] = {[SCALE_F16] = f16_from_float(0x1p-7F),
                               [SCALE_BF16] = float_bits(0x1p-7F) >> 16,
                               [SCALE_F32] = float_bits(0x1p-7F),
                               [SCALE_EXPONENT] = 128 - 7};
    int bytes = scale_bytes(info->scale_format);
    uint8_t *scale = block + info->scale_offset, second_fill = CODE_FILLS[row / FILLS];
    memset(block, CODE_FILLS[row % FILLS], info->block_bytes);
    if (type < TYPE_FIRST_AFFINE)
        memset(block + GROUP_BYTES[type].first, second_fill, GROUP_BYTES[type].count);
    block_set_scale(type, block, scales[info->scale_format]);
    if (info->groups_are_e4m3) /* from subnormal to the largest */
        memset(scale + bytes, row / FILLS * 0x7e / (FILLS - 1) | (row < FILLS) * 3, 16);
    else if (info->mins_are_zero_points)
        scale[bytes] = second_fill >> (8 - info->code_bits);
    else if (info->has_mins)
        memcpy(scale + bytes, scale, bytes);
}

/* Codes over 128, which quantise exactly. The first two columns of each four are filled first,
 * because AVX2 adds those in an int16 of their own. */
static float activation_at(int token, int column) {
    int rank = column % 4 / 2 * 8 + column % 16 / 4 * 2 + column % 2;
    int64_t code = min64(127, max64(0, MAGNITUDES[token / 2] - 127 * rank));
    return (float)(token % 2 ? -code : code) / 128;
}

static plan *one_product(weight matrix) {
    static float table[KINDS][COLUMNS];
    for (int token = 0; token < KINDS; token++)
        for (int i = 0; i < COLUMNS; i++) table[token][i] = activation_at(token, i);
    plan_builder builder = {0};
    weight inputs = {.name = "inputs",
                     .type = TYPE_F32,
                     .rows = KINDS,
                     .columns = COLUMNS,
                     .data = (const uint8_t *)table};
    value_id hidden = plan_select(&builder, plan_embed(&builder, inputs));
    plan_linear(&builder, hidden, (linear_op){.matrix = matrix});
    plan *p;
    assert_int_equal(plan_finish(&builder, hidden, &p, NULL), LATHE_OK);
    return p;
}

static void multiply(const plan *p, int32_t count, float logits[][ROWS]) {
    lathe_token tokens[MANY_TOKENS];
    step_output outputs[MANY_TOKENS];
    step_result results[MANY_TOKENS];
    for (int32_t i = 0; i < count; i++) {
        tokens[i] = i % KINDS;
        outputs[i] = (step_output){.row = i, .logits = logits[i]};
    }
    runner *r;
    runner_options options = {.threads = 1,
                              .kv_type = KV_F16,
                              .max_tokens = count,
                              .max_sequences = 1,
                              .max_outputs = count,
                              .context = KV_BLOCK_TOKENS,
                              .blocks = 1};
    assert_int_equal(cpu_backend.prepare(p, &options, &r, &(runner_info){0}, NULL), LATHE_OK);
    step_sequence sequence = {.token_count = count, .position = 0, .blocks = (const int32_t[]){0}};
    step s = {tokens, count, &sequence, 1, outputs, .output_count = count};
    assert_int_equal(cpu_backend.submit(r, &s, NULL), LATHE_OK);
    assert_int_equal(cpu_backend.wait(r, results, NULL), LATHE_OK);
    cpu_backend.free(r);
}

static void check_largest_sums(block_type type, int32_t tokens) {
    static uint8_t bytes[ROWS * 2 * COLUMNS];
    size_t row_bytes = block_row_bytes(type, COLUMNS);
    for (size_t at = 0; at < ROWS * row_bytes; at += block_info_of(type)->block_bytes)
        fill_block(type, (int)(at / row_bytes), bytes + at);
    plan *p = one_product((weight){
        .name = "extremes", .type = type, .rows = ROWS, .columns = COLUMNS, .data = bytes});
    float logits[MANY_TOKENS][ROWS], weights[COLUMNS];
    multiply(p, tokens, logits);
    for (int row = 0; row < ROWS; row++) {
        block_decode(type, bytes + row * row_bytes, weights, COLUMNS);
        for (int32_t t = 0; t < tokens; t++) {
            double sum = 0; /* exact: all are small multiples of a power of two */
            for (int i = 0; i < COLUMNS; i++)
                sum += (double)weights[i] * activation_at(t % KINDS, i);
            assert_near(logits[t][row], sum, 0.01F);
        }
    }
    plan_free(p);
}

static void the_largest_codes_do_not_overflow(void **state) {
    (void)state;
    for (block_type type = 0; type < TYPE_COUNT; type++) {
        const block_info *info = block_info_of(type);
        if (!info->code_bits || info->codes_are_e4m3) continue; /* those take floats */
        /* The other grouped types form the same integer sums as these. */
        bool is_usual = type == block_type_affine(info->code_bits, 64, SCALE_BF16);
        if (type >= TYPE_FIRST_AFFINE && !is_usual && !getenv("LATHE_TEST_FULL")) continue;
        check_largest_sums(type, 1);
        check_largest_sums(type, KINDS);
        check_largest_sums(type, MANY_TOKENS);
    }
}

static void an_8_bit_nan_spoils_its_row_alone(void **state) {
    (void)state;
    static uint8_t bytes[ROWS * 2 * COLUMNS];
    for (block_type type = TYPE_FP8; type <= TYPE_NVFP4; type++) {
        memset(bytes, 0x33, sizeof bytes);
        bytes[block_row_bytes(type, COLUMNS) + 9] = 0xff; /* a code of one, a scale of the other */
        plan *p = one_product(
            (weight){.name = "nan", .type = type, .rows = ROWS, .columns = COLUMNS, .data = bytes});
        float logits[1][ROWS];
        multiply(p, 1, logits);
        for (int row = 0; row < ROWS; row++) assert_int_equal(!!isnan(logits[0][row]), row == 1);
        plan_free(p);
    }
}

/* ---- Attention ---- */

enum { VOCABULARY = 67, WIDTH = 64, POISON = VOCABULARY - 1, LONG_CONTEXT = 544 };
static const random_shape SHAPE = {WIDTH, 32, VOCABULARY, 1, 6, 2, 24, {TYPE_F32}, .type_count = 1};

static void poison_one_token(plan *p) {
    float *row = (float *)p->ops[0].embed.table.data + POISON * WIDTH;
    row[0] = float_from_bits(0x7fc00000);
}

static void advance(trial *t, int32_t count, bool poisoned) {
    trial_ask(t, trial_feed(t, 0, count));
    for (int32_t i = 0; i < count; i++) t->tokens[i] = poisoned ? POISON : t->tokens[i] % POISON;
    trial_run(t);
    assert_int_equal(t->results[0].not_finite, poisoned);
}

static void nan_left_in_a_reused_block_is_not_seen(void **state) {
    (void)state;
    for (kv_type type = KV_F16; type <= KV_Q8; type++) {
        trial *t =
            trial_open(&cpu_backend, &(trial_options){SHAPE, type, .alter = poison_one_token});
        t->traced = false;
        advance(t, 2 * KV_BLOCK_TOKENS, true);
        t->positions[0] = 0;
        advance(t, 1, false);
        advance(t, KV_BLOCK_TOKENS + 3, false);
        advance(t, 1, false);
        trial_close(t);
    }
}

static void fill_context(trial_options options, int32_t piece, float *logits) {
    trial *t = trial_open(&cpu_backend, &options);
    t->traced = false;
    while (t->positions[0] < LONG_CONTEXT)
        advance(t, (int32_t)min64(piece, LONG_CONTEXT - t->positions[0]), false);
    memcpy(logits, t->logits, VOCABULARY * sizeof *logits);
    trial_close(t);
}

/* One thread walks each query's whole context; many share out its spans and fold them. */
static void expect_the_bits_of_one_thread(random_shape shape, kv_type type) {
    float alone[VOCABULARY], shared[VOCABULARY];
    fill_context((trial_options){shape, type, LONG_CONTEXT, .threads = 1}, TRIAL_TOKENS, alone);
    fill_context((trial_options){shape, type, LONG_CONTEXT, .threads = 33, .unchecked = true}, 59,
                 shared);
    assert_memory_equal(alone, shared, sizeof alone);
}

static void many_threads_give_the_bits_of_one(void **state) {
    (void)state;
    for (kv_type type = KV_F16; type <= KV_Q8; type++) expect_the_bits_of_one_thread(SHAPE, type);
}

/* The window is long enough to be shared out too, and each span must count the sink once. */
static void many_threads_share_windows_experts_and_states(void **state) {
    (void)state;
    random_shape shape = {32,
                          32,
                          VOCABULARY,
                          1,
                          2,
                          1,
                          16,
                          {TYPE_Q8_0},
                          .type_count = 1,
                          .design = DESIGN_CLAMPED,
                          .experts = 3,
                          .chosen = 2,
                          .expert_width = 32,
                          .window = 300};
    expect_the_bits_of_one_thread(shape, KV_F16);
    shape.design = DESIGN_HYBRID;
    shape.taps = 4;
    shape.key_heads = 1;
    shape.value_heads = 2;
    shape.key_size = shape.value_size = 16;
    expect_the_bits_of_one_thread(shape, KV_F16);
}

static void the_level_runs_here(void **state) {
    (void)state;
    print_message("this processor lacks %s\n", getenv("LATHE_CPU"));
    skip();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_largest_codes_do_not_overflow),
        cmocka_unit_test(an_8_bit_nan_spoils_its_row_alone),
        cmocka_unit_test(nan_left_in_a_reused_block_is_not_seen),
        cmocka_unit_test(many_threads_give_the_bits_of_one),
        cmocka_unit_test(many_threads_share_windows_experts_and_states),
    };
    const struct CMUnitTest absent[] = {cmocka_unit_test(the_level_runs_here)};
    int failures = 0;
    for (int i = 0; cpu_level_name(i); i++) {
        const char *level = cpu_level_name(i);
        const cpu_kernels *chosen;
        setenv("LATHE_CPU", level, 1); /* only a cap */
        if (cpu_kernels_choose(&chosen, NULL) != LATHE_OK) return EXIT_FAILURE;
        failures += strcmp(chosen->name, level) == 0
                        ? cmocka_run_group_tests_name(level, tests, NULL, NULL)
                        : cmocka_run_group_tests_name(level, absent, NULL, NULL);
    }
    return failures > 0;
}
