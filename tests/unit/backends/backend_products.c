/* Cases for a back end that has several kernels for a matrix product. The settings are those of
 * CUDA, and small models would reach few of its kernels without them. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend_suite.h"
#include "backend_twin.h"

#include <cmocka.h>

#include "base/common.h"
#include "base/half.h"

/* Each layout of codes in turn. Rows end inside a band, and columns inside a slice. */
static random_shape shape_of_codes(void) {
    return (random_shape){160,
                          288,
                          72,
                          1,
                          2,
                          1,
                          32,
                          .biases = true,
                          .type_count = 9,
                          .types = {TYPE_Q4_0, TYPE_Q4_K, TYPE_Q6_K, TYPE_FP8, TYPE_Q2_K,
                                    block_type_affine(3, 32, SCALE_F32), TYPE_NVFP4, TYPE_Q5_1,
                                    TYPE_Q8_0}};
}

static const random_shape FLOATS = {
    40, 136, 72, 1, 2, 1, 32, {TYPE_F16, TYPE_BF16, TYPE_F32}, 3, .biases = true};

static const random_shape EXPERTS = {64,          0,
                                     67,          1,
                                     1,           1,
                                     32,          {TYPE_Q4_0, TYPE_BF16, TYPE_MXFP4},
                                     3,           .experts = 5,
                                     .chosen = 2, .expert_width = 96};

/* An environment variable, and what to put back in it. */
typedef struct setting {
    const char *name;
    char before[256];
} setting;

static void change(setting *s, const char *value) {
    const char *before = getenv(s->name);
    snprintf(s->before, sizeof s->before, "%s", before ? before : "");
    if (value) setenv(s->name, value, 1);
}

static void restore(const setting *s) {
    if (*s->before)
        setenv(s->name, s->before, 1);
    else
        unsetenv(s->name);
}

/* Only the shim heeds the number of multiprocessors. One makes strips end in their warps, and
 * many make a tile's sum split. */
static const struct {
    const char *values[3];
    int32_t tokens[3];
} WAYS[] = {
    {{"wide_cost=0,split_cost=0", NULL, "24"}, {70, 20, 3}},
    {{NULL, "75", "1"}, {41, 2}},
    {{"wide_cost=1000", NULL, "1"}, {70, 9, 8}},
    {{"split_cost=0", NULL, "60"}, {41, 1}},
    {{NULL, "86", "24"}, {70, 20, 9}},
    {{NULL, "80", NULL}, {41, 5}},
};

static void advance(trial *t, int32_t count) { trial_advance(t, 0, count); }

static void advance_two_tiles(trial *t, int32_t count) {
    if (count > 40) advance(t, 128 + count % 32);
}

static void step_each_way(trial_options options, size_t ways, void (*step_by)(trial *, int32_t)) {
    setting settings[] = {{.name = "LATHE_CUDA_TUNE"},
                          {.name = "LATHE_CUDA_CAPABILITY"},
                          {.name = "LATHE_SHIM_MULTIPROCESSORS"}};
    for (size_t i = 0; i < (suite_is_cuda() ? ways : 1); i++) {
        for (size_t n = 0; n < COUNT_OF(settings); n++) change(&settings[n], WAYS[i].values[n]);
        trial *t = suite_open(options);
        for (int n = 0; n < 3 && WAYS[i].tokens[n]; n++) {
            step_by(t, WAYS[i].tokens[n]);
            assert_false(t->results[0].not_finite);
        }
        trial_close(t);
        for (size_t n = 0; n < COUNT_OF(settings); n++) restore(&settings[n]);
    }
}

static void run_each_way(trial_options options, size_t ways) {
    step_each_way(options, ways, advance);
}

/* MLX repacks some types with a loss, which backend_mlx.c measures. */
static void quantised_products_match_their_twin(void **state) {
    (void)state;
    if (suite_is_mlx()) return;
    trial *t = suite_open(twin_options());
    static const int32_t steps[] = {8, 8, 5, 2, 1, 13, TWIN_TOKENS + 1};
    for (size_t i = 0; i < COUNT_OF(steps); i++) twin_advance(t, steps[i]);
    trial_close(t);
}

static void every_kernel_matches_the_twin(void **state) {
    (void)state;
    if (!suite_is_mlx()) step_each_way(twin_options(), COUNT_OF(WAYS), twin_advance);
}

/* The back end has its own copy of the weights, so only the twin sees a change to the plan's. */
static void the_twin_tells_a_group_scale_that_is_off_by_one(void **state) {
    (void)state;
    if (suite_is_mlx()) return;
    enum { GROUPS = 16, SCALES_AT = 192 }; /* of a Q6_K block */
    trial *t = suite_open(twin_options());
    twin_advance(t, TWIN_TOKENS);
    const op *o = t->plan->ops;
    while (o->kind != OP_LINEAR || o->linear.matrix.type != TYPE_Q6_K) o++;
    int caught = 0;
    for (int group = 0; group < GROUPS; group++) {
        /* In two rows, as a lone token may meet a code of zero, which no scale changes. */
        uint8_t *scale = (uint8_t *)weight_row(&o->linear.matrix, group, NULL) + SCALES_AT + group;
        uint8_t *next = scale + weight_row_bytes(&o->linear.matrix);
        *scale ^= 1, *next ^= 1;
        caught += twin_error(t, (value_id)(o - t->plan->ops)) > 1;
        *scale ^= 1, *next ^= 1;
    }
    assert_int_equal(caught, GROUPS);
    trial_close(t);
}

static void codes_in_every_kernel(void **state) {
    (void)state;
    run_each_way((trial_options){.shape = shape_of_codes()}, COUNT_OF(WAYS));
}

/* Gates share a matrix with ups of their type, in whole slices and in part of one. */
static void gated_matrices_in_every_kernel(void **state) {
    (void)state;
    random_shape dense = {64, 288, 600, 1, 1, 1, 32, {TYPE_Q5_0}, .type_count = 1};
    random_shape routed = EXPERTS;
    routed.design = DESIGN_CLAMPED, routed.expert_width = 160, routed.type_count = 1;
    run_each_way((trial_options){.shape = dense}, COUNT_OF(WAYS));
    run_each_way((trial_options){.shape = routed}, COUNT_OF(WAYS));
}

/* Q, K and V have two codebooks and a type without one, and the gates' type is not the ups'. */
static void codebooks_in_every_kernel(void **state) {
    (void)state;
    random_shape shape = shape_of_codes();
    const block_type types[] = {TYPE_IQ2_S,  TYPE_IQ3_S, TYPE_Q4_K,    TYPE_IQ1_M, TYPE_IQ2_XXS,
                                TYPE_IQ2_XS, TYPE_TQ1_0, TYPE_IQ3_XXS, TYPE_Q1_0};
    memcpy(shape.types, types, sizeof types);
    run_each_way((trial_options){.shape = shape}, COUNT_OF(WAYS));
}

/* IQ1's codebook takes the most shared memory. */
static void experts_with_a_codebook_in_every_kernel(void **state) {
    (void)state;
    random_shape shape = EXPERTS;
    shape.width = 288, shape.types[0] = TYPE_IQ1_S, shape.type_count = 1;
    run_each_way((trial_options){.shape = shape}, COUNT_OF(WAYS));
}

static void floats_in_every_kernel(void **state) {
    (void)state;
    run_each_way((trial_options){.shape = FLOATS}, COUNT_OF(WAYS));
}

/* On Hopper, blocks with neighbouring tiles share them. Each way has more slices than stages. */
static void floats_in_pairs_of_tiles(void **state) {
    (void)state;
    random_shape shape = {40, 520, 72, 1, 1, 1, 32, {TYPE_BF16}, .type_count = 1};
    step_each_way((trial_options){.shape = shape}, 4, advance_two_tiles);
}

static void experts_in_every_kernel(void **state) {
    (void)state;
    run_each_way((trial_options){.shape = EXPERTS}, COUNT_OF(WAYS));
}

/* In the upper half of a 32-bit float, or in a BF16. */
static void shift_exponents(const weight *w, int shift) {
    size_t bytes = block_row_bytes(w->type, 1);
    for (size_t at = bytes - 2; at < weight_bytes(w); at += bytes) {
        uint16_t top;
        memcpy(&top, w->data + at, sizeof top);
        top = (uint16_t)(float_bits(ldexpf(float_from_bf16(top), shift)) >> 16);
        memcpy((uint8_t *)w->data + at, &top, sizeof top);
    }
}

static void spread_feed_forward(plan *p) {
    const op *o = p->ops;
    while (o->kind != OP_GATED_FFN) o++;
    shift_exponents(&o->gated_ffn.up, -30);
    shift_exponents(&o->gated_ffn.down, 30);
}

static void float_weights_may_pass_16_bits(void **state) {
    (void)state;
    random_shape shape = {40, 72, 67, 1, 1, 1, 32, {TYPE_BF16, TYPE_F32}, .type_count = 2};
    run_each_way((trial_options){shape, .alter = spread_feed_forward}, 3);
}

/* Each long row meets a partner of zeros, so the activations stay as small as they were. */
static void lengthen_two_rows(plan *p) {
    const op *o = p->ops;
    while (o->kind != OP_GATED_FFN) o++;
    const weight *pair[] = {&o->gated_ffn.gate, &o->gated_ffn.up};
    size_t row_bytes = weight_row_bytes(pair[0]), block_bytes = block_row_bytes(TYPE_Q8_0, 32);
    for (size_t side = 0; side < 2; side++) {
        size_t first = side * 64 * row_bytes; /* in strips of their own */
        for (size_t at = first; at < first + row_bytes; at += block_bytes) {
            uint16_t scale;
            memcpy(&scale, pair[side]->data + at, sizeof scale);
            scale += 11 << 10; /* times 2,048, as an f16 */
            memcpy((uint8_t *)pair[side]->data + at, &scale, sizeof scale);
        }
        memset((uint8_t *)pair[!side]->data + first, 0, row_bytes);
    }
}

static void activations_may_be_far_under_their_bound(void **state) {
    (void)state;
    random_shape shape = {256, 256, 67, 1, 1, 1, 32, {TYPE_Q8_0}, .type_count = 1};
    trial *t = suite_open((trial_options){shape, .alter = lengthen_two_rows});
    trial_advance(t, 0, 40);
    trial_advance(t, 0, 1);
    trial_close(t);
}

void suite_add_products(void) {
    static const backend_case cases[] = {
        BACKEND_CASE(quantised_products_match_their_twin),
        LONG_CASE(every_kernel_matches_the_twin),
        LONG_CASE(the_twin_tells_a_group_scale_that_is_off_by_one),
        LONG_CASE(codes_in_every_kernel),
        LONG_CASE(gated_matrices_in_every_kernel),
        LONG_CASE(codebooks_in_every_kernel),
        LONG_CASE(experts_with_a_codebook_in_every_kernel),
        BACKEND_CASE(floats_in_every_kernel),
        LONG_CASE(floats_in_pairs_of_tiles),
        LONG_CASE(experts_in_every_kernel),
        LONG_CASE(float_weights_may_pass_16_bits),
        BACKEND_CASE(activations_may_be_far_under_their_bound),
    };
    suite_add("products", cases, COUNT_OF(cases), NULL);
}
