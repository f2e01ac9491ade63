/* Writes the query lines and the cache, for attention over a prompt. */
#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/heads.cuh"

namespace {

constexpr int HEADS = 8; /* in a block */

__host__ __device__ inline int count_heads(const cuda_attention &job) {
    return job.heads + (job.sources[HEAD_KEY].values ? 2 * job.kv_heads : 0);
}

/* A row's half-warps take its query heads, then its key heads, then its value heads. */
template <int HeadSize, bool Quantised>
__global__ void heads_kernel(const __grid_constant__ cuda_attention job) {
    let_next_kernel_start();
    int row = blockIdx.x, index = blockIdx.y * HEADS + threadIdx.x / HEAD_LANES;
    int group = job.heads / job.kv_heads, padded = padded_head_size(job),
        cached = index - job.heads;
    head_kind kind = cached < 0 ? HEAD_QUERY : cached < job.kv_heads ? HEAD_KEY : HEAD_VALUE;
    new_head<HeadSize> head(job, kind, row, cached < 0 ? index : cached - (kind - 1) * job.kv_heads,
                            index < count_heads(job));
    int kv_head = quotient(index, group);
    uint16_t *line = query_lines_of(job, kv_head, row) + (index - kv_head * group) * padded;
    wait_for_earlier_kernels();
    head.form(job);
    head.template cache<Quantised>([&](int column, bool is_there, uint16_t half) {
        store_if(kind == HEAD_QUERY && column < padded, line + column,
                 (uint16_t)(is_there ? half : 0));
    });
}

} // namespace

void cuda_store_heads(cuda_device *device, const cuda_attention *attention) {
    dim3 grid(attention->row_count, pieces_in(count_heads(*attention), HEADS));
    with_head_size(attention->head_size, [&](auto size) {
        constexpr int SIZE = decltype(size)::value;
        auto kernel =
            attention->cache.quantised ? heads_kernel<SIZE, true> : heads_kernel<SIZE, false>;
        launch(device, "writing the cache", kernel, grid, HEADS * HEAD_LANES, 0, *attention);
    });
}
