#include "backends/cuda/check/self_check.h"

#include <stdatomic.h>
#include <string.h>

#include "backends/cuda/check/product_check.h"
#include "backends/cuda/kernels.h"
#include "base/error.h"
#include "plan/self_check.h"

enum { VOCABULARY = CUDA_STRETCH_TOKENS + 16 };

/* A prompt on tensor cores; a small batch; then single tokens that are run directly, recorded, and
 * replayed before they are asked for. Attention splits only in a prompt's second step. */
#define STEPS 66, 3, 1, 1, 1
#define ATTENTION_STEPS 66, STEPS

typedef enum check_kind {
    CHECK_DENSE,
    CHECK_EXPERTS,
    CHECK_NARROW_HEADS,
    CHECK_HEADS,
    CHECK_WIDE_HEADS,
    CHECK_RECURRENT,
    CHECK_SCAN,
    CHECK_LATENT,
    CHECK_KINDS
} check_kind;

/* clang-format off */
static const self_check CHECKS[CHECK_KINDS] = {
    [CHECK_DENSE] = {"dense layers", {
        .width = 256, .ffn_width = 256, .vocabulary = VOCABULARY, .layers = 1,
        .heads = 4, .kv_heads = 1, .head_size = 64, .biases = true, .head_norms = true,
        .types = {TYPE_Q5_1, TYPE_Q4_K, TYPE_BF16, TYPE_Q6_K, TYPE_Q8_0, TYPE_Q5_K, TYPE_Q5_K,
                  TYPE_F16, TYPE_F32},
        .type_count = 9},
        {STEPS}},
    /* Every expert is chosen, or rounding could tip a near tie and fail a sound GPU. */
    [CHECK_EXPERTS] = {"experts and windows", {
        .design = DESIGN_CLAMPED, .width = 64, .vocabulary = VOCABULARY, .layers = 1,
        .heads = 2, .kv_heads = 1, .head_size = 32, .window = 21, .biases = true,
        .experts = 3, .chosen = 3, .expert_width = 32, .types = {TYPE_MXFP4}, .type_count = 1},
        {STEPS}},
    [CHECK_NARROW_HEADS] = {"narrow heads", {
        .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY, .layers = 1,
        .heads = 1, .kv_heads = 1, .head_size = 64, .types = {TYPE_F16}, .type_count = 1},
        {ATTENTION_STEPS}},
    [CHECK_HEADS] = {"heads of 128", {
        .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY, .layers = 1,
        .heads = 2, .kv_heads = 1, .head_size = 128, .types = {TYPE_F16}, .type_count = 1},
        {ATTENTION_STEPS}},
    [CHECK_WIDE_HEADS] = {"wide heads", {
        .design = DESIGN_BESIDE, .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY,
        .layers = 2, .heads = 1, .kv_heads = 1, .head_size = 256, .full_head_size = 512,
        .window = 21, .per_layer_width = 32, .types = {TYPE_F16}, .type_count = 1},
        {ATTENTION_STEPS}},
    [CHECK_RECURRENT] = {"recurrent layers", {
        .design = DESIGN_HYBRID, .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY,
        .layers = 1, .heads = 1, .kv_heads = 1, .head_size = 32, .taps = 4, .key_heads = 1,
        .value_heads = 2, .key_size = 128, .value_size = 32, .types = {TYPE_F16}, .type_count = 1},
        {STEPS}},
    [CHECK_SCAN] = {"scans, short convolutions and feed-forwards without a gate", {
        .design = DESIGN_SCAN, .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY,
        .layers = 1, .heads = 1, .kv_heads = 1, .head_size = 32, .taps = 4, .key_heads = 1,
        .value_heads = 2, .key_size = 128, .value_size = 8, .experts = 2, .chosen = 2,
        .expert_width = 32, .types = {TYPE_F16}, .type_count = 1},
        {STEPS}},
    [CHECK_LATENT] = {"latent attention and sigmoid routers", {
        .design = DESIGN_LATENT, .width = 32, .ffn_width = 32, .vocabulary = VOCABULARY,
        .layers = 1, .heads = 2, .head_size = 32, .latent_size = 512, .rotary_size = 64,
        .experts = 3, .chosen = 3, .expert_width = 32, .sigmoid_scores = true,
        .types = {TYPE_F16}, .type_count = 1},
        {ATTENTION_STEPS}},
};
/* clang-format on */

static bool needs(const op *o, check_kind kind) {
    const attention_op *attention = o->kind == OP_ATTENTION ? &o->attention : &(attention_op){0};
    switch (kind) {
    case CHECK_EXPERTS: return o->kind == OP_EXPERTS || attention->window || attention->sinks;
    case CHECK_NARROW_HEADS: return attention->head_size > 0 && attention->head_size <= 64;
    case CHECK_HEADS: return attention->head_size > 64 && attention->head_size <= 128;
    case CHECK_WIDE_HEADS: return attention->head_size > 128;
    case CHECK_RECURRENT: return o->kind == OP_DELTA_RULE;
    case CHECK_SCAN:
        return o->kind == OP_SCAN || (o->kind == OP_CONVOLUTION && o->convolution.is_linear) ||
               (o->kind == OP_GATED_FFN && !ffn_has_gate(&o->gated_ffn));
    case CHECK_LATENT:
        return o->kind == OP_LATENT_ATTENTION ||
               (o->kind == OP_EXPERTS && o->experts.sigmoid_scores);
    case CHECK_DENSE:
    case CHECK_KINDS: break;
    }
    return true;
}

/* A pass is remembered for the process, apart for the kernels that only Hopper has. */
static lathe_status run_checks(const backend *tested, const plan *p, kv_type type, bool is_hopper,
                               lathe_error *error) {
    static atomic_bool passed[2][KV_Q8 + 1][CHECK_KINDS], types_passed[2][TYPE_COUNT];
    TRY(product_check_run(p, types_passed[is_hopper], error));
    for (const op *o = p->ops; o < p->ops + p->op_count; o++)
        for (check_kind kind = 0; kind < CHECK_KINDS; kind++) {
            if (passed[is_hopper][type][kind] || !needs(o, kind)) continue;
            TRY(self_check_against_reference(tested, &CHECKS[kind], type, error));
            passed[is_hopper][type][kind] = true;
        }
    return LATHE_OK;
}

lathe_status self_check_run(const backend *tested, const plan *p, kv_type type,
                            lathe_error *warning, lathe_error *error) {
    cuda_device device = {0};
    lathe_status status = cuda_open(&device, error);
    cuda_close(&device);
    TRY(status);
    if (!device.is_hopper) return run_checks(tested, p, type, false, error);
    status = run_checks(tested, p, type, true, warning);
    if (status != LATHE_ERROR_DEVICE) {
        if (error && status != LATHE_OK) *error = *warning;
        return status;
    }
    cuda_avoid_hopper();
    char *advice = strstr(warning->message, ": use --device cpu");
    if (advice) *advice = 0;
    error_prefix(warning, "using slower kernels in place of Hopper's");
    return run_checks(tested, p, type, false, error);
}
