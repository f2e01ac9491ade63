#include "backends/mlx/self_check.h"

#include <stdatomic.h>

#include "base/error.h"
#include "plan/self_check.h"

enum { VOCABULARY = 96 };

typedef enum check_kind {
    CHECK_DENSE,
    CHECK_EXPERTS,
    CHECK_RECURRENT,
    CHECK_SCAN,
    CHECK_KINDS
} check_kind;

/* Heads of 64 and these step sizes reach each of Metal's attention and product kernels. */
/* clang-format off */
static const self_check CHECKS[CHECK_KINDS] = {
    [CHECK_DENSE] = {"dense layers",
        {.width = 128, .ffn_width = 128, .layers = 1, .heads = 2, .kv_heads = 1, .head_size = 64,
         .biases = true, .head_norms = true,
         .types = {TYPE_Q5_1, TYPE_Q4_0, TYPE_BF16, TYPE_Q8_0}, .type_count = 4},
        {35, 3, 1, 1}},
    /* Every expert is chosen, or rounding could tip a near tie and fail a sound GPU. */
    [CHECK_EXPERTS] = {"experts and windows",
        {.design = DESIGN_CLAMPED, .width = 64, .layers = 1, .heads = 2, .kv_heads = 1,
         .head_size = 64, .window = 21, .biases = true, .experts = 3, .chosen = 3,
         .expert_width = 64, .types = {TYPE_MXFP4}, .type_count = 1},
        {35, 22, 3, 1}},
    [CHECK_RECURRENT] = {"recurrent layers",
        {.design = DESIGN_HYBRID, .width = 32, .ffn_width = 32, .layers = 1, .heads = 1,
         .kv_heads = 1, .head_size = 32, .taps = 4, .types = {TYPE_F16}, .type_count = 1},
        {35, 3, 1}},
    [CHECK_SCAN] = {"Mamba-2 layers",
        {.design = DESIGN_SCAN, .width = 32, .ffn_width = 32, .layers = 1, .heads = 1,
         .kv_heads = 1, .head_size = 32, .taps = 4, .types = {TYPE_F16}, .type_count = 1},
        {35, 3, 1}},
};
/* clang-format on */

static check_kind check_for(const op *o) {
    if (o->kind == OP_DELTA_RULE) return CHECK_RECURRENT;
    if (o->kind == OP_SCAN) return CHECK_SCAN;
    bool is_unusual = o->kind == OP_ATTENTION && (o->attention.window || o->attention.sinks);
    return is_unusual || o->kind == OP_EXPERTS ? CHECK_EXPERTS : CHECK_DENSE;
}

/* MLX chooses its recurrent kernel by these sizes, so a check holds for them alone. Never 0. */
static uint64_t take_sizes(random_shape *shape, const op *o) {
    const scan_op *scan = &o->scan;
    const delta_rule_op *rule = o->kind == OP_SCAN
                                    ? &(delta_rule_op){scan->groups, scan->heads, scan->state_size,
                                                       .value_size = scan->head_size}
                                    : &o->delta_rule;
    shape->key_heads = rule->key_heads;
    shape->value_heads = rule->value_heads;
    shape->key_size = rule->key_size;
    shape->value_size = rule->value_size;
    return (uint64_t)rule->key_heads << 48 ^ (uint64_t)rule->value_heads << 32 ^
           (uint64_t)rule->key_size << 16 ^ (uint64_t)rule->value_size;
}

lathe_status self_check_run(const backend *tested, const plan *p, kv_type type,
                            lathe_error *error) {
    static _Atomic uint64_t passed[KV_Q8 + 1][CHECK_KINDS]; /* the sizes that last did */
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) {
        check_kind kind = check_for(o);
        self_check check = CHECKS[kind];
        check.shape.vocabulary = VOCABULARY;
        uint64_t sizes =
            kind == CHECK_RECURRENT || kind == CHECK_SCAN ? take_sizes(&check.shape, o) : 1;
        if (passed[type][kind] == sizes) continue;
        TRY(self_check_against_reference(tested, &check, type, error));
        passed[type][kind] = sizes;
    }
    return LATHE_OK;
}
