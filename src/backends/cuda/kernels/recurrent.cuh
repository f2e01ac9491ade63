/* Stepping a state token by token. A warp holds a few of its columns, and its lanes share out the
 * numbers of each. */
#pragma once

#include "backends/cuda/kernels/mma.cuh"

__device__ __forceinline__ float softplus(float x) { return x > 20.0F ? x : log1pf(expf(x)); }

/* A lane's share of a query or key: every 32nd number, and zeros past the end. */
template <int Each>
__device__ __forceinline__ void read_share(const float *from, int size, float (&out)[Each]) {
#pragma unroll
    for (int i = 0; i < Each; i++) {
        int at = i * WARP + threadIdx.x % WARP;
        out[i] = at < size ? from[at] : 0.0F;
    }
}

template <int Each>
__device__ __forceinline__ float lane_dot(const float (&a)[Each], const float (&b)[Each]) {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < Each; i++) sum += a[i] * b[i];
    return sum;
}

constexpr int STEP_COLUMNS = 4, STEP_WARPS = 16;

/* Over the warp. Each lane gets the sum for column `lane % 4`. */
__device__ __forceinline__ float add_each_column(const float (&terms)[STEP_COLUMNS]) {
    auto add_pair = [](float even, float odd, int distance) {
        bool is_odd = threadIdx.x & distance;
        return (is_odd ? odd : even) + __shfl_xor_sync(WHOLE_WARP, is_odd ? even : odd, distance);
    };
    float sum = add_pair(add_pair(terms[0], terms[1], 1), add_pair(terms[2], terms[3], 1), 2);
#pragma unroll
    for (int distance = STEP_COLUMNS; distance < WARP; distance *= 2)
        sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    return sum;
}
