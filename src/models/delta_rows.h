/* The order of rows in Qwen3-Next's in_proj_qkvz, for reading it and for writing it. */
#pragma once

#include "plan/plan.h"

/* `row` counts through all queries, then keys, values and gates. Returns its place in a matrix that
 * has those four for each key head in turn. */
static inline int32_t delta_rule_row_by_key_head(const delta_rule_op *rule, int32_t row) {
    int32_t values = rule->value_heads / rule->key_heads * rule->value_size;
    const int32_t sizes[] = {rule->key_size, rule->key_size, values, values}; /* for a key head */
    int32_t part = 0, first = 0;
    for (; part < 3 && row >= sizes[part] * rule->key_heads; part++) {
        row -= sizes[part] * rule->key_heads;
        first += sizes[part];
    }
    return row / sizes[part] * 2 * (rule->key_size + values) + first + row % sizes[part];
}
