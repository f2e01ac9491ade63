/* Writes the query lines and the cache, for attention over a prompt. */
#include "backends/cuda/heads.cuh"

namespace {

constexpr int WARPS = 4;

__host__ __device__ inline int count_heads(const cuda_attention &job) {
    return job.heads + (job.keys.values ? 2 * job.kv_heads : 0);
}

/* A row's warps take its query heads, then its key heads, then its value heads. */
template <int HeadSize> __global__ void heads_kernel(const __grid_constant__ cuda_attention job) {
    begin_kernel();
    int row = blockIdx.x, index = blockIdx.y * WARPS + threadIdx.x / WARP;
    int group = job.heads / job.kv_heads, padded = padded_head_size(job);
    if (index >= count_heads(job)) return;
    int cached = index - job.heads;
    head_kind kind = cached < 0 ? HEAD_QUERY : cached < job.kv_heads ? HEAD_KEY : HEAD_VALUE;
    new_head<HeadSize> head(job, kind, row, cached < 0 ? index : cached % job.kv_heads);
    head.read(job);
    head.store(job, query_lines_of(job, index / group, row) + index % group * padded, padded);
}

} // namespace

void cuda_store_heads(cuda_device *device, const cuda_attention *attention) {
    dim3 grid(attention->row_count, pieces_in(count_heads(*attention), WARPS));
    auto kernel =
        attention->head_size <= 128 ? heads_kernel<128> : attention->head_size <= 256 ? heads_kernel<256> : heads_kernel<CUDA_MAX_HEAD_SIZE>;
    launch(device, "writing the cache", kernel, grid, WARPS * WARP, 0, *attention);
}
