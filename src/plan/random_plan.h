/* A small decoder with random weights, for checking one back end against another. */
#pragma once

#include "lathe.h"
#include "plan/plan.h"

/* Each has the ops of the families that it is named for, in their order. */
typedef enum random_design {
    DESIGN_DENSE,   /* Llama */
    DESIGN_ROUTED,  /* Qwen3-MoE, Mixtral */
    DESIGN_BESIDE,  /* Gemma 4: even layers slide, and those after the second borrow a cache */
    DESIGN_HYBRID,  /* Qwen3.5: even layers are recurrent */
    DESIGN_CLAMPED, /* gpt-oss: even layers slide */
    /* Nemotron-H and LFM2: even layers have a scan and a short convolution. No feed-forward has a
     * gate. A scan's groups and state size are `key_heads` and `key_size`. */
    DESIGN_SCAN,
    DESIGN_LATENT, /* DeepSeek-V3: latent attention, and a shared expert */
} random_design;

typedef struct random_shape {
    int32_t width, ffn_width, vocabulary, layers;
    int32_t heads, kv_heads, head_size;
    /* Matrices take these types in turn, so every width must suit each of them. */
    block_type types[12];
    int32_t type_count;
    bool biases, head_norms, adjacent_pairs, tied;
    float residual_size; /* of a typical embedding value; 0 for 1 */

    random_design design;
    int32_t experts, chosen, expert_width; /* no experts leaves the dense feed-forward alone */
    bool shares_over_all;                  /* the chosen experts' shares are not renormalised */
    bool sigmoid_scores;                   /* with biases and a factor */
    int32_t groups, groups_chosen;
    int32_t latent_size, rotary_size; /* head_size is then that of plain keys, and of values */
    int32_t window;
    int32_t kept_columns;
    int32_t original_context; /* of LongRoPE */
    int32_t full_head_size;   /* of DESIGN_BESIDE's full layers, which have one KV head */
    int32_t per_layer_width;  /* of its embeddings for each layer; may be 0 */
    int32_t taps, key_heads, value_heads, key_size, value_size;
    bool tiled_heads;
    /* Layouts of all matrices but tables. */
    bool rearranged;  /* floats are transposed, and MXFP4 has its exponents apart */
    bool interleaved; /* with the rows of something else */
} random_shape;

/* The same shape gives the same weights. The plan owns them. */
lathe_status random_plan_build(const random_shape *shape, plan **out, lathe_error *error);

/* The next of a fixed series of random numbers; `state` may start at any value. */
uint32_t random_plan_bits(uint64_t *state);

/* |actual - expected| / |expected|, as vectors. Not a number if either holds NaN. */
float random_plan_distance(const float *actual, const float *expected, int64_t length);
