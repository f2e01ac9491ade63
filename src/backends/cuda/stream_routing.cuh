/* Routing a few tokens. Every block of the product that leads to the experts does it for itself,
 * which spares a launch. One also tells the next product, which can then ask for its weights while
 * this one runs. */
#pragma once

#include "backends/cuda/routing.cuh"
#include "backends/cuda/stream.cuh"

constexpr int CHOICE_PIECES = sizeof(cuda_choices) / sizeof(uint4);

/* Experts take their turns in order. */
__device__ __forceinline__ int turns_before(const stream_shared &shared, int expert) {
    int turns = 0;
    for (int i = 0; i * 32 < expert; i++)
        turns += __popc(shared.is_chosen[i] & (i < expert / 32 ? ~0U : (1U << expert % 32) - 1));
    return turns;
}

/* Waits for the logits, and returns the number of turns. The whole block must call it. */
__device__ __forceinline__ int route(const cuda_product &p, stream_shared &shared) {
    cuda_choices &choices = shared.choices;
    int token = threadIdx.x / WARP, lane = threadIdx.x % WARP, chosen = p.router.chosen;
    if (threadIdx.x < CUDA_MAX_EXPERTS / 32) shared.is_chosen[threadIdx.x] = 0;
    if (threadIdx.x < CUDA_FEW_VISITS)
        *reinterpret_cast<uint2 *>(choices.visits[threadIdx.x]) = make_uint2(~0U, ~0U);
    __syncthreads();
    wait_for_earlier_kernels();
    expert_choice mine = {};
    if (token < p.tokens) mine = choose_experts(p.router, token);
    bool has_visit = token < p.tokens && lane < chosen;
    if (has_visit) atomicOr(&shared.is_chosen[mine.expert / 32], 1U << mine.expert % 32);
    __syncthreads();
    if (has_visit) {
        int visit = token * chosen + lane, turn = turns_before(shared, mine.expert);
        choices.shares[visit] = mine.share;
        choices.visit_experts[visit] = (uint16_t)mine.expert;
        choices.turn_experts[turn] = (uint16_t)mine.expert;
        choices.visits[turn][token] = (int8_t)visit;
    }
    if (threadIdx.x == STREAM_THREADS - 1)
        shared.turn_count = turns_before(shared, p.router.expert_count);
    __syncthreads();
    return shared.turn_count;
}

/* By one warp. */
__device__ __forceinline__ void send_choices(const cuda_product &p, const stream_shared &shared) {
    for (int i = threadIdx.x % WARP; i < CHOICE_PIECES; i += WARP)
        reinterpret_cast<uint4 *>(p.choices)[i] =
            reinterpret_cast<const uint4 *>(&shared.choices)[i];
    __threadfence();
    __syncwarp();
    if (threadIdx.x % WARP == 0) *static_cast<volatile int32_t *>(p.turn_count) = shared.turn_count;
}

/* Every block of the sender has started before this kernel can, so the wait always ends. The whole
 * block must call it. */
__device__ __forceinline__ int receive_choices(const cuda_product &p, stream_shared &shared) {
    if (threadIdx.x == 0) {
        while ((shared.turn_count = *static_cast<volatile int32_t *>(p.turn_count)) == 0)
            __nanosleep(100);
        __threadfence();
    }
    __syncthreads();
    if (threadIdx.x < CHOICE_PIECES)
        reinterpret_cast<uint4 *>(&shared.choices)[threadIdx.x] =
            __ldcg(reinterpret_cast<const uint4 *>(p.choices) + threadIdx.x);
    __syncthreads();
    return shared.turn_count;
}
