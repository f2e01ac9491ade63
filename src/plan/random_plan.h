/* A small decoder with random weights, for checking one back end against another. */
#pragma once

#include "lathe.h"
#include "plan/plan.h"

typedef struct random_shape {
    int32_t width, ffn_width, vocabulary, layers;
    int32_t heads, kv_heads, head_size;
    /* Matrices take these types in turn, so every width must suit each of them. */
    block_type types[TYPE_COUNT];
    int32_t type_count;
    bool biases, head_norms, adjacent_pairs, tied;
    float residual_size; /* of a typical embedding value; 0 for 1 */
} random_shape;

/* The same shape gives the same weights. The plan owns them. */
lathe_status random_plan_build(const random_shape *shape, plan **out, lathe_error *error);

/* The next of a fixed series of random numbers; `state` may start at any value. */
uint32_t random_plan_bits(uint64_t *state);

/* |actual - expected| / |expected|, as vectors. Not a number if either holds NaN. */
float random_plan_distance(const float *actual, const float *expected, int64_t length);
