/* A LoRA adapter, bound to a plan. It belongs to a sequence of a step: for that sequence's rows, a
 * matrix W of a linear or feed-forward op gives W x + scale * B A x. */
#pragma once

#include "base/common.h"
#include "plan/plan.h"

enum { MAX_ADAPTER_RANK = 512 };
/* Zeros pad the rank, A's columns and B's rows to multiples of these. */
enum { LOW_RANK_STEP = 4, LOW_RANK_COLUMNS = 16, LOW_RANK_TILE = 32 };

/* A is [rank][columns] and B is [tile][rank][LOW_RANK_TILE rows], both in f16. */
typedef struct low_rank {
    int32_t rank;          /* with its padding */
    int32_t rows, columns; /* those of W */
    float scale;
    int64_t a, b; /* where they start in the adapter's `halves` */
} low_rank;

static inline int64_t low_rank_a_at(const low_rank *l, int32_t k, int64_t column) {
    return l->a + k * round_up(l->columns, LOW_RANK_COLUMNS) + column;
}

static inline int64_t low_rank_b_at(const low_rank *l, int64_t row, int32_t k) {
    return l->b + (row / LOW_RANK_TILE * l->rank + k) * LOW_RANK_TILE + row % LOW_RANK_TILE;
}

typedef struct adapter {
    low_rank (*pairs)[OP_MAX_MATRICES]; /* [op_count], in the order of op_weights */
    int32_t op_count;                   /* of the model's pass */
    uint16_t *halves;
    size_t bytes;
    uint16_t *device_halves; /* a GPU's copy; or NULL */
} adapter;

/* NULL if `a` is, or if it leaves that matrix of the op alone. */
static inline const low_rank *adapter_pair(const adapter *a, value_id value, int32_t matrix) {
    return a && value < a->op_count && a->pairs[value][matrix].rank ? &a->pairs[value][matrix]
                                                                    : NULL;
}
