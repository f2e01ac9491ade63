/* What the parts of the streamed product share. multiply_stream.cu has the method. */
#pragma once

#include "backends/cuda/kernels/multiply.cuh"

/* Two more warps prepare the ending while the others stream. On the way from the experts, which
 * often come in eights, they stream too. */
constexpr int STREAM_WARPS = 14, ALL_WARPS = STREAM_WARPS + 2, STREAM_THREADS = ALL_WARPS * WARP;
constexpr int MOST_STAGES = 8, TERMS_AT_ONCE = 4, FEW_VISITS = CUDA_FEW_ROWS * CUDA_MAX_CHOSEN;

/* How a part is dealt out. A band is one strip or two, and a team is a warp for each piece of a
 * band's slices. But for `stages`, none of this depends on the step. */
struct part_cut {
    int first_block, bands, bands_each;
    int pieces, piece_slices, teams;
    int terms;  /* that are added up for one output */
    int stages; /* in each warp's ring */
};

enum ending_kind { ENDS_PLAINLY, ENDS_IN_OPERAND, ENDS_IN_GATE, ENDS_IN_GATE_APART };

/* A block works on items. Each is a band of a dense matrix; a band of any turn, on the way to the
 * experts; or a turn of the block's one band, on the way from them. */
struct stream_job {
    cuda_product product;
    part_cut cuts[CUDA_MAX_PARTS];
    int blocks; /* that have work */
    int strips; /* in a band */
    int turn_items, item_step;
    float turns_each_item;
    int prefetch_room; /* in the first-level cache, in bytes */
    bool prefetches;   /* its input */
    ending_kind ending;
    bool has_terms;  /* its ending reads weights or other values */
    bool has_others; /* the second, which lie this many floats after its output */
    ptrdiff_t others_at;
    /* A ring is filled beside earlier kernels, whose few loads would queue behind a burst. So warps
     * start this many nanoseconds apart. */
    int pace;
    int slices_ahead;          /* past the ring, which it brings as far as the second-level cache */
    int rings_at, codebook_at; /* in shared memory */
};

/* Each expert that any token chose has a turn, in which it is read once for all. A dense matrix has
 * one turn, which every token visits. */
struct alignas(8) expert_choices {
    int8_t visits[FEW_VISITS][CUDA_FEW_ROWS]; /* [turn][token], or -1 */
    float shares[FEW_VISITS];
    uint16_t visit_experts[FEW_VISITS], turn_experts[FEW_VISITS];
};

/* The next two are notes that lanes 4 g + t leave for themselves before the wait, as for g = 0. In
 * registers, the compiler would work them out again while the step waits, or spill them. */

/* Where a warp's sums go. */
struct alignas(16) sums_note {
    float shares[2];   /* of each token */
    int16_t slots[2];  /* in halves of slots, or -1 */
    int16_t strip_gap; /* likewise; 0 if there is no second strip */
    int16_t units_at;  /* in the warp's line of units */
};

/* Of a strip that a warp ends. */
struct alignas(16) ending_note {
    int slot, terms, term_slots, column;
    float *outs[2];      /* of each token */
    uint16_t *halves[2]; /* likewise */
    int16_t rooms[2];    /* the columns that each has from there on */
    int half_jump;       /* from each two of them to the next */
    float2 *squares;     /* of the first token */
};

/* After this come the slots in which warps leave their sums, any codebook, and the rings. */
struct alignas(128) stream_shared {
    expert_choices choices;
    unsigned is_chosen[CUDA_MAX_EXPERTS / 32]; /* bits */
    unsigned unread;                           /* for prefetch_to_l1 */
    alignas(MOST_STAGES * sizeof(uint64_t)) uint64_t barriers[ALL_WARPS][MOST_STAGES];
    alignas(16) token_scaling scalings[CUDA_FEW_ROWS];
    sums_note sums_notes[ALL_WARPS][4];
    uint4 unit_lines[ALL_WARPS];
    ending_note ending_notes[ALL_WARPS][4];
    unsigned peaks[CUDA_FEW_ROWS]; /* of a gate's strips' squares, as bits */

    /* [strip of the round][term][t][g], each of both sides of two tokens. A term is a piece, of
     * each of a token's experts if they are to be mixed. */
    __device__ float4 *slots() { return reinterpret_cast<float4 *>(this + 1); }
};

__host__ __device__ constexpr int term_slots_for(int tokens) {
    return (tokens + 1) / 2 * CUDA_SIDE;
}
