/* Scores as integers that compare the same way. */
#pragma once

#include "backends/cuda/kernels/common.cuh"

/* Rises with the score. Both zeros get one key, and NaN the highest. */
__device__ __forceinline__ unsigned key_of(float score) {
    if (score != score) return 0xffffffffU;
    unsigned bits = score == 0.0F ? 0 : __float_as_uint(score);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float score_of_key(unsigned key) {
    return __uint_as_float(key >> 31 ? key & 0x7fffffffU : ~key);
}

/* A score and its token in one integer: the larger score wins, then the lower token. */
using rank = unsigned long long;
__device__ __forceinline__ rank rank_of(float score, int token) {
    return (rank)key_of(score) << 32 | ~(unsigned)token;
}
__device__ __forceinline__ unsigned key_in(rank r) { return (unsigned)(r >> 32); }
__device__ __forceinline__ float score_in(rank r) { return score_of_key(key_in(r)); }
__device__ __forceinline__ int token_in(rank r) { return (int)~(unsigned)r; }
