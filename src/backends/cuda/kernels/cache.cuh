/* Finding things in the cache and in the query lines. kernels.h describes both. */
#pragma once

#include "backends/cuda/kernels/common.cuh"

/* A slab's lines are its keys, then its values. */
constexpr int SLAB_LINES = 2 * CUDA_BLOCK_TOKENS;

__device__ __forceinline__ uint8_t *slab_of(const cuda_attention &job, int block, int kv_head) {
    return job.cache.slabs + ((size_t)block * job.kv_heads + kv_head) * job.cache.slab_bytes;
}

/* Lines in the cache's form, and their scales if they have any. */
struct cached_lines {
    uint8_t *bytes;
    float *scales;
};

__device__ __forceinline__ cached_lines lines_of(const cuda_attention &job, uint8_t *slab) {
    return {slab, reinterpret_cast<float *>(slab + SLAB_LINES * job.head_size)};
}

/* Eight columns of a line as the cache holds them: f16, or codes and then their scale. */
template <bool Quantised>
__device__ __forceinline__ uint4 read_cached(const cuda_attention &job, cached_lines from, int line,
                                             int piece) {
    int index = line * (job.head_size / 8) + piece;
    if (!Quantised) return reinterpret_cast<const uint4 *>(from.bytes)[index];
    uint2 codes = reinterpret_cast<const uint2 *>(from.bytes)[index];
    return make_uint4(codes.x, codes.y, __float_as_uint(from.scales[line]), 0);
}

template <bool Quantised> __device__ __forceinline__ uint4 cached_halves(uint4 cached) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        values[i] = __uint_as_float(cached.z) * signed_byte(i < 4 ? cached.x : cached.y, i % 4);
    return Quantised ? pack_halves(values) : cached;
}

__host__ __device__ inline int padded_head_size(const cuda_attention &job) {
    return pieces_in(job.head_size, CUDA_FRAGMENT) * CUDA_FRAGMENT;
}

/* The lines of a row's query heads that share `kv_head`; the next row's follow them. */
__device__ __forceinline__ uint16_t *query_lines_of(const cuda_attention &job, int kv_head,
                                                    int row) {
    size_t line = ((size_t)kv_head * job.row_count + row) * (job.heads / job.kv_heads);
    return job.query_lines + line * padded_head_size(job);
}
