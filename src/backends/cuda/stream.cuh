/* What the parts of the streamed product share. multiply_stream.cu has the method. */
#pragma once

#include "backends/cuda/multiply.cuh"

constexpr int STREAM_WARPS = 16, STREAM_THREADS = STREAM_WARPS * WARP;
constexpr int MOST_RUNS = 256; /* of a block */
constexpr int MOST_SLOTS = 32; /* runs of one matrix whose sums can wait for the block's end */
constexpr int MOST_STAGES = 12;

/* How a part's strips are dealt out. None of this depends on the step. */
struct part_cut {
    int first_block, strips_each;
    int pieces, piece_slices; /* of a strip */
    bool is_deferred;         /* sums wait in slots; if not, a warp ends its own strips */
};

struct stream_job {
    cuda_product product;
    part_cut cuts[CUDA_MAX_PARTS];
    int blocks;               /* that have work */
    int rings_at, ring_bytes; /* in shared memory, of all warps */
};

/* One piece of one strip. */
struct alignas(8) run {
    unsigned strip; /* counted over all experts */
    uint8_t piece, slot, turn;
};

/* After this come the slots, as float[slot][token or visit][CUDA_STRIP], and then the rings. */
struct alignas(128) stream_shared {
    alignas(16) cuda_choices choices;
    unsigned is_chosen[CUDA_MAX_EXPERTS / 32]; /* bits */
    int turn_count;
    uint64_t barriers[STREAM_WARPS][MOST_STAGES];
    run runs[MOST_RUNS];
    token_scaling scalings[CUDA_FEW_ROWS];
    float2 squares[MOST_SLOTS][CUDA_FEW_ROWS]; /* of each strip; or of each warp, if not deferred */

    __device__ float *slots() { return reinterpret_cast<float *>(this + 1); }
};
