/* sample_row against its definition, written out with a sort and doubles. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/common.h"
#include "near.h"
#include "plan/sampling.h"

enum { MOST = 151936 };
static float logits[MOST], scratch[2 * MOST], sorted[MOST];
static uint64_t random_count;

static float uniform(void) { return sampling_uniform(++random_count * 0x632be59bd9b4e019U, 0); }

static step_result sample(sampling settings, const float *row, int32_t length) {
    step_output output = {.sample = true, .sampling = settings};
    step_result result;
    sample_row(&output, row, length, scratch, &result);
    return result;
}

static int descending(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

static double weight_of(const sampling *s, float logit) {
    return exp(((double)logit - sorted[0]) / (s->temperature_last ? 1 : s->temperature));
}

/* Reads `sorted`. */
static lathe_token by_definition(const sampling *s, int32_t length) {
    int32_t kept = s->top_k ? (int32_t)min64(s->top_k, length) : length;
    while (kept < length && sorted[kept] == sorted[kept - 1]) kept++;
    double total = 0;
    for (int32_t i = 0; i < kept; i++) total += weight_of(s, sorted[i]);
    int32_t last = 0;
    double reached = 1;
    while (last + 1 < kept && reached < s->top_p * total) reached += weight_of(s, sorted[++last]);
    lathe_token winner = -1;
    double best = -INFINITY;
    for (lathe_token t = 0; t < length; t++) {
        if (logits[t] < sorted[last] || weight_of(s, logits[t]) < s->min_p) continue;
        double noise = -log(-log((double)sampling_uniform(s->draw, t)));
        double merit = (double)logits[t] / s->temperature + noise;
        if (merit <= best) continue;
        best = merit;
        winner = t;
    }
    return winner;
}

static void compare_with_definition(int32_t length, float spread, bool with_ties, int rounds) {
    static const int32_t ks[] = {0, 0, 1, 2, 40, 1000, 5000};
    static const float ps[] = {1, 1, 0, 0.3F, 0.9F};
    static const float min_ps[] = {0, 0, 0.05F};
    for (int32_t t = 0; t < length; t++) {
        float logit = spread * (uniform() + uniform() + uniform() - 1.5F);
        logits[t] = with_ties ? roundf(logit) : logit;
    }
    memcpy(sorted, logits, (size_t)length * sizeof *logits);
    qsort(sorted, (size_t)length, sizeof *sorted, descending);
    for (int i = 0; i < rounds; i++) {
        sampling s = {.temperature = 0.2F + 2 * uniform(),
                      .temperature_last = i % 2,
                      .top_k = ks[i % COUNT_OF(ks)],
                      .top_p = ps[i % COUNT_OF(ps)],
                      .min_p = min_ps[i % COUNT_OF(min_ps)],
                      .draw = random_count * 0xd1342543de82ef95U};
        assert_int_equal(sample(s, logits, length).token, by_definition(&s, length));
    }
}

static void test_agrees_with_the_definition(void **state) {
    (void)state;
    static const int32_t lengths[] = {1, 7, 128, 129, 1000, 6001};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        compare_with_definition(lengths[i], 1, false, 105);
        compare_with_definition(lengths[i], 30, false, 105);
        compare_with_definition(lengths[i], 4, true, 105);
    }
    compare_with_definition(MOST, 10, false, 35);
}

static void test_draws_follow_the_distribution(void **state) {
    (void)state;
    enum { DRAWS = 40000, TOKENS = 6 };
    static const float shares[TOKENS] = {0.05F, 0.4F, 0.03F, 0.2F, 0.02F, 0.3F};
    float row[TOKENS];
    for (int t = 0; t < TOKENS; t++) row[t] = 2 * logf(shares[t]) + 7;
    int counts[TOKENS] = {0};
    for (uint64_t draw = 0; draw < DRAWS; draw++)
        counts[sample((sampling){.temperature = 2, .top_p = 1, .draw = draw}, row, TOKENS).token]++;
    double chi_square = 0;
    for (int t = 0; t < TOKENS; t++)
        chi_square += pow((double)counts[t] - DRAWS * shares[t], 2) / (DRAWS * shares[t]);
    assert_true(chi_square < 20.5); /* p = 0.001, with five degrees of freedom */
}

static void test_greedy_takes_the_lowest_of_equals(void **state) {
    (void)state;
    float row[400] = {[130] = 3, [131] = 3, [399] = 3};
    assert_int_equal(sample((sampling){0}, row, 400).token, 130);
}

static void test_extreme_temperatures(void **state) {
    (void)state;
    const float row[] = {1, 5, -INFINITY, 4, 2};
    for (uint64_t draw = 0; draw < 100; draw++) {
        sampling cold = {.temperature = draw % 2 ? 1e-30F : 1e-44F, .top_p = 1, .draw = draw};
        assert_int_equal(sample(cold, row, 5).token, 1);
        sampling hot = {.temperature = 1e30F, .top_k = 2, .top_p = 1, .draw = draw};
        assert_true(row[sample(hot, row, 5).token] >= 4);
    }
}

static void test_penalties_bias_and_mask(void **state) {
    (void)state;
    const float row[] = {4, 3, -1, -1.5F};
    const logit_adjustment changes[] = {{0, 2, 0}, {2, 2, 0}, {3, 1, 5}};
    assert_int_equal(sample((sampling){changes, .adjustment_count = 2}, row, 4).token, 1);
    assert_int_equal(sample((sampling){changes, .adjustment_count = 3}, row, 4).token, 3);
    uint32_t negatives = 0xc, none = 0;
    assert_int_equal(sample((sampling){.allowed = &negatives}, row, 4).token, 2);
    assert_int_equal(sample((sampling){changes, 2, .allowed = &negatives}, row, 4).token, 3);
    assert_true(sample((sampling){.allowed = &none}, row, 4).not_finite);
}

static void test_reports_values_that_are_not_finite(void **state) {
    (void)state;
    for (int t = 0; t < 300; t++) {
        float row[300] = {0};
        row[t] = NAN;
        assert_true(sample((sampling){0}, row, 300).not_finite);
        row[t] = INFINITY;
        assert_true(sample((sampling){0}, row, 300).not_finite);
        row[t] = -INFINITY;
        assert_false(sample((sampling){0}, row, 300).not_finite);
    }
}

static void test_logprobs_are_those_of_the_raw_logits(void **state) {
    (void)state;
    double total = 0;
    for (int32_t t = 0; t < MOST; t++) {
        sorted[t] = logits[t] = 40 * uniform() * uniform() * uniform();
        total += exp((double)logits[t]);
    }
    qsort(sorted, MOST, sizeof *sorted, descending);
    logit_adjustment favour = {77, 1, 100};
    step_output output = {.want_logprob = true, .target = 5, .top_count = MAX_TOP_LOGPROBS};
    step_result result;
    sample_row(&output, logits, MOST, scratch, &result);
    assert_near(result.logprob, logits[5] - log(total), 1e-5);
    output.sample = true;
    output.sampling = (sampling){&favour, 1, .temperature = 0.5F, .top_p = 1};
    sample_row(&output, logits, MOST, scratch, &result);
    assert_int_equal(result.token, 77);
    assert_near(result.logprob, logits[77] - log(total), 1e-5);
    for (int i = 0; i < MAX_TOP_LOGPROBS; i++) {
        assert_true(logits[result.top[i].token] == sorted[i]);
        assert_near(result.top[i].logprob, sorted[i] - log(total), 1e-5);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_agrees_with_the_definition),
        cmocka_unit_test(test_draws_follow_the_distribution),
        cmocka_unit_test(test_greedy_takes_the_lowest_of_equals),
        cmocka_unit_test(test_extreme_temperatures),
        cmocka_unit_test(test_penalties_bias_and_mask),
        cmocka_unit_test(test_reports_values_that_are_not_finite),
        cmocka_unit_test(test_logprobs_are_those_of_the_raw_logits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
