/* The CPU's products in int16, against doubles: where their sums are largest, and at the ends of a
 * float's range. Each test runs on every instruction set here that has them. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/kernels.h"

#include <cmocka.h>

#include "base/half.h"
#include "near.h"

enum { MOST_TOKENS = 25 };

static const cpu_kernels *kernels;

/* Every row of a panel is `codes`, and every token is `x`. All results must agree. */
static float multiply(const int16_t *codes, float scale, const short_strip *x, int tokens) {
    static _Alignas(64) int16_t panel[STRIP_COLUMNS / 2][MAX_PANEL_ROWS * 2];
    static short_strip inputs[MOST_TOKENS];
    float scales[MAX_PANEL_ROWS], sums[MOST_TOKENS * MAX_PANEL_ROWS];
    int rows = kernels->panel_rows;
    int16_t *to = panel[0];
    for (int column = 0; column < STRIP_COLUMNS; column += 2)
        for (int row = 0; row < rows; row++, to += 2) memcpy(to, codes + column, 4);
    for (int row = 0; row < rows; row++) scales[row] = scale;
    for (int t = 0; t < tokens; t++) inputs[t] = *x;
    short_piece piece = {(const uint8_t *)panel, .ahead.from = (const uint8_t *)panel};
    kernels->multiply_shorts(&(short_product){&piece, 1, STRIP_COLUMNS / 2, scales, inputs, tokens,
                                              sums, .sums_stride = (size_t)rows});
    for (int i = 1; i < tokens * rows; i++) assert_memory_equal(&sums[i], sums, sizeof *sums);
    return sums[0];
}

static float dot(short_limits w_limits, const float *w, short_limits x_limits, const float *x,
                 int tokens) {
    short_strip weights, input;
    weights.scale = kernels->round_to_shorts(w_limits, w, STRIP_COLUMNS, weights.codes);
    input.scale = kernels->round_to_shorts(x_limits, x, STRIP_COLUMNS, input.codes);
    return multiply(weights.codes, weights.scale, &input, tokens);
}

/* A vector times itself is the largest sum that its length allows. */
static void parallel_vectors_do_not_overflow(void **state) {
    (void)state;
    for (int count = 1; count <= STRIP_COLUMNS; count++)
        for (int step = 0; step < 16; step++) {
            float x[STRIP_COLUMNS] = {0}, size = 1 + (float)step / 16;
            for (int i = 0; i < count; i++) x[i] = i % 3 ? size : -size;
            double sum = (double)count * size * size;
            int tokens = 1 + (count + step) % MOST_TOKENS;
            assert_near(dot(WEIGHT_LIMITS, x, INPUT_LIMITS, x, tokens), sum, 5e-4 * sum);
            assert_near(dot(KEY_LIMITS, x, KEY_LIMITS, x, tokens), sum, 5e-4 * sum);
        }
}

static void shares_of_the_largest_values_do_not_overflow(void **state) {
    (void)state;
    int16_t values[STRIP_COLUMNS];
    float one = 1, shares[STRIP_COLUMNS] = {0}, factors[STRIP_COLUMNS];
    float scale = kernels->round_to_shorts(VALUE_LIMITS, &one, 1, values);
    for (int i = 0; i < STRIP_COLUMNS; i++) values[i] = values[0], factors[i] = scale;
    for (int count = 1; count <= STRIP_COLUMNS; count++) {
        short_strip rounded;
        shares[count - 1] = 1;
        kernels->round_shares(shares, factors, STRIP_COLUMNS, &rounded);
        assert_near(multiply(values, 1, &rounded, 1), count, 5e-4 * count);
    }
}

static float random_between_ones(uint64_t *random) {
    *random = *random * 6364136223846793005U + 1442695040888963407U;
    return (float)(*random >> 40) * 0x1p-23F - 1;
}

/* Rounding each side to BF16 would be ten times as far off. */
static void any_magnitude_keeps_its_precision(void **state) {
    (void)state;
    uint64_t random = 1;
    for (int exponent = -90; exponent <= 90; exponent += 3) {
        float w[STRIP_COLUMNS], x[STRIP_COLUMNS];
        double sum = 0, squares = 0;
        for (int i = 0; i < STRIP_COLUMNS; i++) {
            w[i] = ldexpf(random_between_ones(&random), -exponent);
            x[i] = ldexpf(random_between_ones(&random), exponent);
            sum += (double)w[i] * x[i];
            squares += pow((double)w[i] * x[i], 2);
        }
        assert_near(dot(WEIGHT_LIMITS, w, INPUT_LIMITS, x, 1), sum, 6e-4 * sqrt(squares));
    }
}

static void bf16_weights_of_a_usual_size_are_exact(void **state) {
    (void)state;
    uint64_t random = 2;
    float w[STRIP_COLUMNS];
    int16_t codes[STRIP_COLUMNS];
    for (int i = 0; i < STRIP_COLUMNS; i++)
        w[i] = float_from_bf16(bf16_from_float(random_between_ones(&random)));
    float scale = kernels->round_to_shorts(WEIGHT_LIMITS, w, STRIP_COLUMNS, codes);
    for (int i = 0; i < STRIP_COLUMNS; i++)
        assert_near((float)codes[i] * scale, w[i], fabsf(w[i]) < 0x1p-4F ? scale / 2 : 0);
}

static void what_is_not_finite_spoils_the_sum(void **state) {
    (void)state;
    float ones[STRIP_COLUMNS], x[STRIP_COLUMNS] = {0};
    for (int i = 0; i < STRIP_COLUMNS; i++) ones[i] = 1;
    assert_true(dot(WEIGHT_LIMITS, ones, INPUT_LIMITS, x, 1) == 0);
    for (int is_nan = 0; is_nan < 2; is_nan++) {
        x[77] = is_nan ? NAN : INFINITY;
        assert_true(isnan(dot(WEIGHT_LIMITS, ones, INPUT_LIMITS, x, 1)));
        assert_true(isnan(dot(WEIGHT_LIMITS, x, INPUT_LIMITS, ones, 1)));
        short_strip rounded;
        kernels->round_shares(ones, x, STRIP_COLUMNS, &rounded);
        assert_false(isfinite(rounded.scale));
    }
}

static void some_level_multiplies_shorts(void **state) {
    (void)state;
    print_message("this processor multiplies 16-bit weights as floats\n");
    skip();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parallel_vectors_do_not_overflow),
        cmocka_unit_test(shares_of_the_largest_values_do_not_overflow),
        cmocka_unit_test(any_magnitude_keeps_its_precision),
        cmocka_unit_test(bf16_weights_of_a_usual_size_are_exact),
        cmocka_unit_test(what_is_not_finite_spoils_the_sum),
    };
    const struct CMUnitTest absent[] = {cmocka_unit_test(some_level_multiplies_shorts)};
    int failures = 0, levels = 0;
    for (int i = 0; cpu_level_name(i); i++) {
        setenv("LATHE_CPU", cpu_level_name(i), 1); /* only a cap */
        if (cpu_kernels_choose(&kernels, NULL) != LATHE_OK) return EXIT_FAILURE;
        if (!kernels->multiply_shorts || strcmp(kernels->name, cpu_level_name(i)) != 0) continue;
        failures += cmocka_run_group_tests_name(kernels->name, tests, NULL, NULL);
        levels++;
    }
    return levels ? failures : cmocka_run_group_tests(absent, NULL, NULL);
}
