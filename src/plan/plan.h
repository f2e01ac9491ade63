/* A plan: a model's forward pass as a list of ops, written once and run by any back end.
 *
 * Ops read and write values. A value is a float matrix with one row for each token of the step,
 * written by exactly one op: value i is the output of ops[i]. */
#pragma once

#include <stdbool.h>

#include "quant/quant.h"

typedef int32_t value_id;

/* A matrix as its file holds it. The bytes stay mapped for as long as the plan lives. Two ops may
 * name the same bytes, as a tied output head does. */
typedef struct weight {
    const char *name;
    block_type type;
    int64_t rows;    /* outputs */
    int64_t columns; /* inputs; a whole number of blocks */
    const uint8_t *data;
} weight;

typedef enum op_kind {
    OP_EMBED,     /* the table's row for each token */
    OP_NORM,      /* x / sqrt(mean(x^2) + epsilon) * gains, over each group of columns */
    OP_LINEAR,    /* matrix * x + bias */
    OP_ROTARY,    /* turns pairs of each head's columns by position * frequency */
    OP_ATTENTION, /* of inputs q, k, v: caches k and v, then attends causally */
    OP_GATED_FFN, /* down * (silu(gate * x) . (up * x)) */
    OP_ADD,       /* of two inputs */
    OP_SELECT,    /* keeps the rows that the step asks about; later ops see only those */
    OP_KIND_COUNT,
} op_kind;

typedef struct embed_op {
    weight table;
} embed_op;

typedef struct norm_op {
    const float *gains; /* [group] */
    int32_t group;      /* the input's width, or a head's */
    float epsilon;
} norm_op;

typedef struct linear_op {
    weight matrix;
    const float *bias; /* [matrix.rows], or NULL */
} linear_op;

typedef struct rotary_op {
    const float *frequencies; /* [head_size / 2]; layers that share them share the pointer */
    int32_t head_size;
    bool adjacent_pairs; /* pairs are columns (2i, 2i + 1), not (i, i + head_size / 2) */
    float magnitude;     /* multiplies the result */
} rotary_op;

typedef struct attention_op {
    int32_t cache_index; /* counts the plan's attention ops from 0 */
    int32_t heads, kv_heads, head_size;
    float scale; /* multiplies q . k */
} attention_op;

typedef struct gated_ffn_op {
    weight gate, up, down;
} gated_ffn_op;

enum { OP_MAX_INPUTS = 3 };

typedef struct op {
    op_kind kind;
    int32_t layer; /* for messages; -1 outside the layers */
    int32_t width; /* of its output */
    int32_t input_count;
    value_id inputs[OP_MAX_INPUTS];
    union {
        embed_op embed;
        norm_op norm;
        linear_op linear;
        rotary_op rotary;
        attention_op attention;
        gated_ffn_op gated_ffn;
    };
} op;

/* Immutable once built. It owns its ops and their float vectors. */
typedef struct plan {
    op *ops;
    int32_t op_count;
    int32_t cache_count; /* attention ops */
    value_id hidden;     /* the final normalised state, after the one OP_SELECT */
    value_id logits;     /* the last op */
    struct plan_storage *storage;
} plan;

const char *op_kind_name(op_kind kind);
void plan_free(plan *p);
