/* Looking up rows of a table. */
#include "backends/cuda/kernels/codebook_cell.cuh"

namespace {

constexpr int THREADS = 256;

/* A chunk of one row, as exactly as floats allow. */
template <class Kind>
__device__ __forceinline__ void copy_chunk(const cuda_embedding &job, int token, int chunk,
                                           float *out) {
    const cuda_matrix &table = job.table;
    int strip = token / CUDA_STRIP, slice = chunk / 4, side = token / CUDA_SIDE % 2;
    int lane = token % CUDA_SIDE * 4 + chunk % 4;
    size_t at = (size_t)strip * table.strip_bytes + cuda_window_at(&table, slice);
    float unit = unit_in(units_of(table, strip), side);
    const uint8_t *book = table.book.entries;
    const cell<Kind, float_pair> weights(table, table.strips + at, slice, lane, book);
    bool has_remainders = Kind::CODES == CODES_F16 && job.remainders;
    const cell<Kind, float_pair> remainders(
        table, (has_remainders ? job.remainders : table.strips) + at, slice, lane, book);
#pragma unroll
    for (int p = 0; p < CUDA_CHUNK / 2; p++) {
        float_pair pair = side ? weights.weights(1, p) : weights.weights(0, p);
        if (has_remainders)
            pair = pair.times({1, 1}, side ? remainders.weights(1, p) : remainders.weights(0, p));
        int column = chunk * CUDA_CHUNK + 2 * p;
        if (column < job.width) out[column] = pair.x * unit;
        if (column + 1 < job.width) out[column + 1] = pair.y * unit;
    }
}

/* A block for each row. */
template <bool Books>
__global__ void __launch_bounds__(THREADS, 2)
    embed_kernel(const __grid_constant__ cuda_embedding job) {
    begin_kernel();
    for (int row = blockIdx.x; row < job.count; row += gridDim.x) {
        int token = job.rows[row].token;
        if (token < 0) token = job.last_samples[-1 - token];
        for (int chunk = threadIdx.x; chunk * CUDA_CHUNK < job.width; chunk += blockDim.x)
            with_kind<Books>(job.table, [&](auto kind) {
                copy_chunk<decltype(kind)>(job, token, chunk, job.out + (size_t)row * job.width);
            });
    }
}

} // namespace

void cuda_embed(cuda_device *device, const cuda_embedding *embedding) {
    auto kernel = embedding->table.codes == CODES_BOOK ? embed_kernel<true> : embed_kernel<false>;
    launch_tasks(device, "embedding", kernel, embedding->count, embedding->count,
                 threads_for(embedding->width, CUDA_CHUNK, THREADS), 0, *embedding);
}
