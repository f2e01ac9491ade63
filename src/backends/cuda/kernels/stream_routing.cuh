/* Routing a few tokens. Every block of an expert's product does it for itself, which spares a
 * launch. The way back from the experts needs only the logits, and not the kernel in front, so it
 * asks for its weights while that one runs. */
#pragma once

#include "backends/cuda/kernels/routing.cuh"
#include "backends/cuda/kernels/stream.cuh"

/* The whole block must call each of these. */

__device__ __forceinline__ void clear_choices(const cuda_product &p, stream_shared &shared) {
    int at = threadIdx.x;
    if (at < CUDA_MAX_EXPERTS / 32) shared.is_chosen[at] = 0;
    if (at < CUDA_FEW_ROWS) shared.peaks[at] = 0;
    if (at == 0) shared.choices.turn_experts[0] = 0;
#pragma unroll
    for (int i = at; i < FEW_VISITS * CUDA_FEW_ROWS; i += STREAM_THREADS)
        shared.choices.visits[i / CUDA_FEW_ROWS][i % CUDA_FEW_ROWS] =
            p.role == ROLE_DENSE && i < p.tokens ? i : -1;
    __syncthreads();
}

__device__ __forceinline__ void wait_for_logits(const cuda_product &p) {
    volatile int32_t *flag = p.has_logits;
    if (p.role == ROLE_TO_EXPERTS) {
        wait_for_earlier_kernels();
        if (blockIdx.x == 0 && threadIdx.x == STREAM_THREADS - 1) *flag = 1;
        return;
    }
    /* Every block of the way there has started before this kernel can, so the wait always ends. */
    if (threadIdx.x == 0) {
        while (!*flag) __nanosleep(100);
        __threadfence();
        is_settled(p.router.logits);
    }
    __syncthreads();
}

/* Returns the number of turns. One token's experts take theirs as it chose them, and those of
 * several in order. */
__device__ __forceinline__ int route(const cuda_product &p, stream_shared &shared) {
    expert_choices &choices = shared.choices;
    int token = uniform(threadIdx.x / WARP), lane = threadIdx.x % WARP, chosen = p.router.chosen;
    int first = token * chosen, turn = lane, turns = chosen;
    if (token < p.tokens) {
        choose_experts(p.router, token, choices.visit_experts + first);
        if (p.role == ROLE_FROM_EXPERTS)
            share_among(p.router, token, choices.visit_experts + first, choices.shares + first);
    }
    bool has_visit = token < p.tokens && lane < chosen;
    unsigned expert = has_visit ? choices.visit_experts[first + lane] : 0;
    if (p.tokens > 1) {
        if (has_visit) atomicOr(&shared.is_chosen[expert / 32], 1U << expert % 32);
        __syncthreads();
        turn = __popc(shared.is_chosen[expert / 32] & ((1U << expert % 32) - 1)), turns = 0;
#pragma unroll 1
        for (unsigned i = 0; i * 32 < (unsigned)p.router.expert_count; i++) {
            int count = __popc(shared.is_chosen[i]);
            turns += count, turn += i < expert / 32 ? count : 0;
        }
    }
    if (has_visit) {
        choices.turn_experts[turn] = (uint16_t)expert;
        choices.visits[turn][token] = (int8_t)(first + lane);
    }
    __syncthreads();
    return uniform(turns);
}
