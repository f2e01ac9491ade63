/* Products in which each head has a matrix of its own. A warp takes 16 rows of one head, for up to
 * 32 tokens. Both operands take their columns in the same shuffled order, so that each lane reads
 * eight neighbours. */
#include "backends/cuda/kernels/mma.cuh"
#include "backends/cuda/latent.h"

namespace {

constexpr int WARPS = 8, OCTETS = 4, WARP_TOKENS = 8 * OCTETS;

/* Zeros past the last column. */
__device__ __forceinline__ uint4 read_inputs(const cuda_head_linear &job, int token, int head,
                                             int column) {
    const float *x =
        job.x + ((size_t)lesser(token, job.count - 1) * job.heads + head) * job.columns;
    const float4 *eight = reinterpret_cast<const float4 *>(x + lesser(column, job.columns - 8));
    float4 low = eight[0], high = eight[1];
    float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    return column < job.columns ? pack_halves(values) : make_uint4(0, 0, 0, 0);
}

__device__ __forceinline__ void multiply(const cuda_head_linear &job, int head, int first_row,
                                         int first_token) {
    int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    int steps = pieces_in(job.columns, CUDA_HEAD_STEP);
    const uint4 *rows[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        size_t row = (size_t)head * job.rows + lesser(first_row + 8 * i + g, job.rows - 1);
        rows[i] = reinterpret_cast<const uint4 *>(job.matrices + row * steps * CUDA_HEAD_STEP) + t;
    }
    float sums[OCTETS][4] = {};
#pragma unroll 4
    for (int step = 0; step < steps; step++) {
        uint4 upper = rows[0][4 * step], lower = rows[1][4 * step];
        unsigned early[4] = {upper.x, lower.x, upper.y, lower.y};
        unsigned late[4] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            if (i > 0 && first_token + 8 * i >= job.count) continue;
            uint4 x =
                read_inputs(job, first_token + 8 * i + g, head, step * CUDA_HEAD_STEP + 8 * t);
            mma_16x8x16(sums[i], early, x.x, x.y);
            mma_16x8x16(sums[i], late, x.z, x.w);
        }
    }
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; i++) {
        int token = first_token + i / 4 * 8 + 2 * t + i % 2, row = first_row + i % 4 / 2 * 8 + g;
        if (token < job.count && row < job.rows)
            job.out[((size_t)token * job.heads + head) * job.rows + row] = sums[i / 4][i % 4];
    }
}

__host__ __device__ inline int task_count(const cuda_head_linear &job) {
    return job.heads * pieces_in(job.count, WARP_TOKENS) * pieces_in(job.rows, CUDA_FRAGMENT);
}

/* The warps' tasks are [head][tokens][rows]. */
__global__ void __launch_bounds__(WARPS *WARP, 2)
    head_linear_kernel(const __grid_constant__ cuda_head_linear job) {
    begin_kernel();
    int strips = pieces_in(job.rows, CUDA_FRAGMENT), bundles = pieces_in(job.count, WARP_TOKENS);
    for (int task = blockIdx.x * WARPS + threadIdx.x / WARP; task < task_count(job);
         task += gridDim.x * WARPS)
        multiply(job, task / strips / bundles, task % strips * CUDA_FRAGMENT,
                 task / strips % bundles * WARP_TOKENS);
}

} // namespace

void cuda_multiply_heads(cuda_device *device, const cuda_head_linear *linear) {
    launch_tasks(device, "multiplying heads", head_linear_kernel, linear->count,
                 pieces_in(task_count(*linear), WARPS), WARPS * WARP, 0, *linear);
}
