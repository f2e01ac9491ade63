/* What the parts of the streamed product share. multiply_stream.cu has the method. */
#pragma once

#include "backends/cuda/multiply.cuh"

/* Two more warps stream nothing. They prepare the ending while the others do. */
constexpr int STREAM_WARPS = 14, ALL_WARPS = STREAM_WARPS + 2, STREAM_THREADS = ALL_WARPS * WARP;
constexpr int MOST_STAGES = 8, FEW_VISITS = CUDA_FEW_ROWS * CUDA_MAX_CHOSEN;

/* How a part is dealt out. A band is one strip or two, and a team is a warp for each piece of a
 * band's slices. But for `stages`, none of this depends on the step. */
struct part_cut {
    int first_block, bands, bands_each;
    int pieces, piece_slices, teams;
    int terms;  /* that are added up for one output */
    int stages; /* in each warp's ring */
};

/* A block works on items. Each is a band of a dense matrix; a band of any turn, on the way to the
 * experts; or a turn of the block's one band, on the way from them. */
struct stream_job {
    cuda_product product;
    part_cut cuts[CUDA_MAX_PARTS];
    int blocks; /* that have work */
    int strips; /* in a band */
    int turn_items, item_step;
    float turns_each_item;
    int rings_at; /* in shared memory */
};

/* Each expert that any token chose has a turn, in which it is read once for all. A dense matrix has
 * one turn, which every token visits. */
struct alignas(8) expert_choices {
    int8_t visits[FEW_VISITS][CUDA_FEW_ROWS]; /* [turn][token], or -1 */
    float shares[FEW_VISITS];
    uint16_t visit_experts[FEW_VISITS], turn_experts[FEW_VISITS];
};

/* After this come the slots in which warps leave their sums, and then the rings. */
struct alignas(128) stream_shared {
    expert_choices choices;
    unsigned is_chosen[CUDA_MAX_EXPERTS / 32]; /* bits */
    unsigned unread; /* for prefetch_to_l1 */
    uint64_t barriers[STREAM_WARPS][MOST_STAGES];
    token_scaling scalings[CUDA_FEW_ROWS];
    float2 squares[ALL_WARPS][CUDA_FEW_ROWS]; /* of the strips that each warp has ended */

    /* [strip of the round][term][token][g], each of both sides. A term is a piece, of each of a
     * token's experts if they are to be mixed. */
    __device__ float2 *slots() { return reinterpret_cast<float2 *>(this + 1); }
};
