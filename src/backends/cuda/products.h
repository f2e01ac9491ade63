/* Matrix products and their arguments. As in kernels.h, pointers are to device memory. */
#pragma once

#include "backends/cuda/device.h"
#include "backends/cuda/matrix.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    /* Up to this many rows, products stream, and a row's bits do not depend on the others. */
    CUDA_FEW_ROWS = 8,
    CUDA_SMALLEST_TILE = 16, /* of tokens, in larger steps */
    CUDA_LARGEST_TILE = 128,
    CUDA_MAX_PARTS = 4,
    CUDA_MAX_EXPERTS = 4096,
    CUDA_MAX_CHOSEN = 16, /* experts for a token */
};

/* Room for kernels that split a sum over thread blocks, the last of which adds the parts up. */
typedef struct cuda_split_space {
    float *partials;    /* [floats] */
    uint32_t *arrivals; /* [counters], zero between kernels */
    int32_t floats, counters;
} cuda_split_space;

/* Every activation of plan/plan.h, in one form without branches. With g at most `limit` and x
 * within it, this is (g, or 1 if `is_sigmoid`) * (x + shift) / (1 + 2^(g (linear + cubic g^2))). */
typedef struct cuda_activation {
    float limit, shift, linear, cubic;
    bool is_sigmoid;
} cuda_activation;

/* ---- Operands ---- */

/* A value as products read it: times a norm's gains, and stretched by a power of two to suit f16.
 * Whatever makes the value writes this too, or else cuda_stage does. A norm's own factor is left
 * for the product's ending, so no writer needs to see a whole row. operand.cuh has the layouts. */
typedef struct cuda_operand {
    uint16_t *halves; /* NULL for no operand */
    float *factors;   /* [tokens], which undo the stretch */
    float *squares;   /* [tokens][parts][2]: sums over the value, and over the halves */
    float *lengths;   /* [tokens] of the value, which a product of few rows leaves */
    const float *gains;
    float epsilon, largest_gain;
    int32_t width;
    bool is_gated; /* its stretch comes from so loose a bound that sums in f16 would underflow */

    /* Of the step. */
    int32_t rows;
    int32_t tile;     /* 0 for few rows */
    int32_t parts;    /* 0 until a kernel that writes it has been queued */
    bool has_peaks;   /* its parts are only the largest among those of strips */
    bool has_lengths; /* a product that leaves them has been */
} cuda_operand;

/* For a step of that many rows. */
int32_t cuda_tile_for(const cuda_device *device, int32_t rows);

/* ---- Routing ---- */

typedef struct cuda_router {
    const float *logits;  /* [tokens][expert_count] */
    const float *factors; /* [expert_count], or NULL */
    float largest_factor;
    int32_t expert_count, chosen;
    bool renormalise;
} cuda_router;

/* Visit t * chosen + j is that of token t to its j-th expert. A larger step groups them into tiles
 * of one expert each. */
typedef struct cuda_groups {
    int32_t *tile_count;
    int32_t *tile_experts; /* [tiles] */
    int32_t *slot_visits;  /* [tiles][tile], or -1 */
} cuda_groups;

/* Each expert that is visited may end in a tile that is not full. */
CUDA_SHARED_CODE int32_t cuda_most_expert_tiles(int32_t visits, int32_t experts, int32_t tile) {
    return visits / tile + (visits < experts ? visits : experts);
}

/* A third larger than an expert's usual visits, so that most need only one. */
int32_t cuda_expert_tile_for(const cuda_device *device, int32_t visits, int32_t experts);

/* ---- Products ---- */

typedef struct cuda_part {
    cuda_matrix matrix;
    const float *biases[2]; /* [experts][matrix.rows] for each side; or NULL */
    float *out;             /* [tokens or visits][matrix.rows]; or NULL */
} cuda_part;

/* No output of a matrix is beyond `length` times its input's length, plus `bias`. */
typedef struct cuda_reach {
    float length, bias;
} cuda_reach;

typedef enum cuda_role {
    ROLE_DENSE,
    ROLE_TO_EXPERTS,   /* from tokens to visits */
    ROLE_FROM_EXPERTS, /* from visits; with few rows, it mixes them into tokens again */
} cuda_role;

/* Several matrices times one input, in one launch. The fields from `gates` on are for a product of
 * one part. With few rows it always writes `output`; with more, only through a gate. */
typedef struct cuda_product {
    cuda_operand input;
    cuda_part parts[CUDA_MAX_PARTS];
    int32_t part_count, tokens;
    int32_t load; /* of the conveyor, which brings its matrices; 0 if they are resident */

    float *gates; /* shaped like the output, where they could not share its matrix */
    cuda_activation activation;
    const float *addend;         /* likewise; or NULL */
    const float *addend_lengths; /* [tokens], if there is an output too */
    cuda_reach reach, gate_reach;
    cuda_operand output;

    cuda_role role;
    cuda_router router;
    int32_t *has_logits; /* 0 at the step's start; the way to the experts sets it */
    cuda_groups groups;
} cuda_product;

CUDA_SHARED_CODE bool cuda_has_gate(const cuda_product *p) {
    return p->gates || p->parts[0].matrix.is_gated;
}

/* Sets the `parts` of its output, if it writes that. */
void cuda_multiply(cuda_device *device, cuda_product *product, const cuda_split_space *split);

/* For a router that does not simply take the largest logits; its shares must be renormalised. */
typedef struct cuda_choosing {
    cuda_router router;
    const float *biases; /* these four are as in experts_op */
    int32_t groups, groups_chosen;
    bool sigmoid_scores;
    int32_t tokens;
    float *out; /* logits with which a plain router gives the same experts and shares */
} cuda_choosing;

void cuda_choose_experts(cuda_device *device, const cuda_choosing *choosing);

/* What comes before the products of experts in a larger step. */
typedef struct cuda_grouping {
    cuda_router router;
    float *shares;     /* [visits] */
    uint16_t *experts; /* [visits] */
    cuda_groups groups;
    cuda_operand input, gathered; /* the second has a row for each slot of the tiles */
} cuda_grouping;

void cuda_group_by_expert(cuda_device *device, const cuda_grouping *grouping);

#ifdef __cplusplus
}
#endif
