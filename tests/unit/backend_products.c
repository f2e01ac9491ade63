/* Cases for a back end that has several kernels for a matrix product. The settings are those of
 * CUDA, and small models would reach few of its kernels without them. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend_suite.h"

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

static const struct {
    const char *tuning, *capability;
    int32_t tokens[2];
} WAYS[] = {
    {"tile_fill=0", NULL, {70, 20}},
    {"tile_fill=0", "75", {41, 2}},
    {"blas_tokens=9,panel_mb=0", NULL, {9, 0}},
    {"dot_tokens=8,dot_shared_kb=0,stage_warps=1", NULL, {2, 1}},
    {"dot_warps=6,gate_team=2,dot_resident=1,dot_fill=1000", NULL, {1, 0}},
    {"dot_tokens=0,visit_tokens=0,tile_warps=1,stage_warps=1", NULL, {1, 0}},
    {"tile_warps=8,tile_resident=32,fused_gate=0", NULL, {17, 1}},
};

static void run_each_way(trial_options options, size_t ways) {
    setting tuning = {.name = "LATHE_CUDA_TUNE"}, capability = {.name = "LATHE_CUDA_CAPABILITY"};
    bool is_cuda = true;
    for (size_t i = 0; i < ways && is_cuda; i++) {
        change(&tuning, WAYS[i].tuning);
        change(&capability, WAYS[i].capability);
        trial *t = suite_open(options);
        is_cuda = strncmp(t->info.device, "cuda", 4) == 0;
        for (int n = 0; n < 2 && WAYS[i].tokens[n]; n++) {
            trial_advance(t, 0, WAYS[i].tokens[n]);
            assert_false(t->results[0].not_finite);
        }
        trial_close(t);
        setenv(tuning.name, tuning.before, 1);
        setenv(capability.name, capability.before, 1);
    }
}

static void codes_in_every_kernel(void **state) {
    (void)state;
    run_each_way((trial_options){.shape = shape_of_codes()}, COUNT_OF(WAYS));
}

static void floats_in_every_kernel(void **state) {
    (void)state;
    run_each_way((trial_options){.shape = FLOATS}, COUNT_OF(WAYS));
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

void suite_add_products(void) {
    static const backend_case cases[] = {
        LONG_CASE(codes_in_every_kernel),
        BACKEND_CASE(floats_in_every_kernel),
        LONG_CASE(experts_in_every_kernel),
        LONG_CASE(float_weights_may_pass_16_bits),
    };
    suite_add("products", cases, COUNT_OF(cases), NULL);
}
