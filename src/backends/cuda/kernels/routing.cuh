/* Choosing a token's experts, as plan/routing.h defines it. Each function is a whole warp's. */
#pragma once

#include "backends/cuda/kernels/mma.cuh"
#include "backends/cuda/kernels/ranks.cuh"

/* Lane j gets the j-th best. NaN ranks first, so every choice is a real expert. */
__device__ __forceinline__ int choose_one_by_one(const cuda_router &router, const float *logits) {
    int lane = threadIdx.x % WARP;
    rank mine = 0, last = 0;
#pragma unroll 1
    for (int round = 0; round < router.chosen; round++) {
        rank best = 0;
#pragma unroll 1
        for (int expert = lane; expert < router.expert_count; expert += WARP) {
            rank r = rank_of(logits[expert], expert);
            if (round == 0 || r < last) best = keep_larger()(best, r);
        }
        last = warp_reduce(best, keep_larger());
        if (round == lane) mine = last;
    }
    return token_in(mine);
}

constexpr int HELD = 8; /* logits in a lane's registers */

/* Finds the least logit that is chosen, and lists the experts that reach it. False if ties make
 * them too many. */
__device__ __forceinline__ bool choose_by_cutoff(const cuda_router &router, const float *logits,
                                                 uint16_t *experts) {
    int lane = threadIdx.x % WARP, count = 0;
    unsigned keys[HELD], cutoff = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        keys[i] = key_of(load_if(i * WARP + lane < router.expert_count, logits + i * WARP + lane));
#pragma unroll
    for (int i = 0; i < HELD; i++) keys[i] = i * WARP + lane < router.expert_count ? keys[i] : 0;
#pragma unroll 1
    for (int round = 0; round < router.chosen; round++) {
        unsigned best = 0; /* keys under the cutoff wrap around to the top */
#pragma unroll
        for (int i = 0; i < HELD; i++) best = keep_larger()(best, keys[i] - cutoff);
        cutoff += warp_max(best);
    }
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        if (i == HELD / 2 && i * WARP >= router.expert_count) break;
        unsigned reach = __ballot_sync(WHOLE_WARP, keys[i] >= cutoff);
        int at = count + __popc(reach & ((1U << lane) - 1));
        if (keys[i] >= cutoff && at < router.chosen) experts[at] = (uint16_t)(i * WARP + lane);
        count += __popc(reach);
    }
    /* With fewer distinct keys than choices, the cutoff may have come round again. */
    return count == router.chosen && cutoff > 0;
}

/* Into experts[chosen], in an order that depends on the token alone. */
__device__ __forceinline__ void choose_experts(const cuda_router &router, int token,
                                               uint16_t *experts) {
    const float *logits = router.logits + (size_t)token * router.expert_count;
    bool is_done = router.expert_count <= HELD * WARP && choose_by_cutoff(router, logits, experts);
    __syncwarp();
    if (is_done) return;
    int expert = choose_one_by_one(router, logits);
    if ((int)threadIdx.x % WARP < router.chosen) experts[threadIdx.x % WARP] = (uint16_t)expert;
    __syncwarp();
}

/* Into shares[chosen]. They pass on a NaN among the chosen. */
__device__ __forceinline__ void share_among(const cuda_router &router, int token,
                                            const uint16_t *experts, float *shares) {
    const float *logits = router.logits + (size_t)token * router.expert_count;
    int lane = threadIdx.x % WARP, expert = experts[lesser(lane, router.chosen - 1)];
    float logit = logits[expert], factor = router.factors ? __ldg(router.factors + expert) : 1.0F;
    float largest = score_of_key(warp_max(key_of(logit)));
    float weight = lane < router.chosen ? rough_exp2((logit - largest) * LOG2_E) : 0.0F;
    float total = router.renormalise ? weight : 0.0F;
#pragma unroll 1
    for (int other = lane; !router.renormalise && other < router.expert_count; other += WARP)
        total += rough_exp2((logits[other] - largest) * LOG2_E);
    total = warp_reduce(total, add_values());
    if (lane < router.chosen) shares[lane] = weight * rough_inverse(total) * factor;
}
