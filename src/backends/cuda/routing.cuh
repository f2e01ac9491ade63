/* Choosing a token's experts, as plan/routing.h defines it. */
#pragma once

#include "backends/cuda/mma.cuh"
#include "backends/cuda/ranks.cuh"

struct expert_choice {
    int expert;
    float share;
};

/* By a whole warp, whose lane j gets the j-th choice. NaN ranks first, so every choice is a real
 * expert and the shares pass the NaN on. */
__device__ __forceinline__ expert_choice choose_experts(const cuda_router &router, int token) {
    constexpr int HELD = 8; /* logits in a lane's registers; any others are read in each round */
    const float *logits = router.logits + (size_t)token * router.expert_count;
    int lane = threadIdx.x % WARP, count = router.expert_count;
    float held[HELD];
    unsigned keys[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) held[i] = logits[lesser(i * WARP + lane, count - 1)];
#pragma unroll
    for (int i = 0; i < HELD; i++) keys[i] = i * WARP + lane < count ? key_of(held[i]) : 0;

    unsigned key = 0, my_key = 0, first_key = 0;
    int expert = 0, my_expert = 0;
#pragma unroll 1
    for (int round = 0; round < router.chosen; round++) {
        unsigned best = 0;
        int at = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) best = keep_larger()(best, keys[i]);
#pragma unroll
        for (int i = HELD - 1; i >= 0; i--) at = keys[i] == best ? i * WARP + lane : at;
#pragma unroll 1
        for (int other = HELD * WARP + lane; other < count; other += WARP) {
            unsigned k = key_of(logits[other]);
            bool is_left = round == 0 || k < key || (k == key && other > expert);
            if (is_left && k > best) best = k, at = other;
        }
        key = warp_max(best);
        expert = (int)~warp_max(best == key ? ~(unsigned)at : 0);
#pragma unroll
        for (int i = 0; i < HELD; i++) keys[i] = i * WARP + lane == expert ? 0 : keys[i];
        if (round == 0) first_key = key;
        if (round == lane) my_key = key, my_expert = expert;
    }

    float factor = router.factors ? __ldg(router.factors + my_expert) : 1.0F;
    float largest = score_of_key(first_key);
    float weight = lane < router.chosen ? expf(score_of_key(my_key) - largest) : 0.0F;
    float total = router.renormalise ? weight : 0.0F;
    for (int other = lane; !router.renormalise && other < count; other += WARP)
        total += expf(logits[other] - largest);
    return {my_expert, weight / warp_reduce(total, add_values()) * factor};
}
