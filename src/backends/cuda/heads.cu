/* From the three projections to what attention reads: each head's norm and rotation, then the
 * query lines and the cache. One warp does one head of one row. */
#include "backends/cuda/cache.cuh"

namespace {

constexpr int WARPS = 4;

/* A lane's share of a head: whole rotary pairs, so that turning them needs no other lane. Columns
 * that are not turned pair with their neighbours. */
template <int HeadSize> struct head_share {
    static constexpr int LANE_PAIRS = HeadSize / 2 / WARP;
    const cuda_heads &source;
    int head_size;
    float values[LANE_PAIRS][2];

    __device__ static int pair_of(int i) { return i * WARP + threadIdx.x % WARP; }

    /* Calls body(value, column) for each of the lane's values. */
    template <class Body> __device__ __forceinline__ void each(Body body) {
#pragma unroll
        for (int i = 0; i < 2 * LANE_PAIRS; i++) {
            int pair = pair_of(i / 2), side = i % 2;
            bool adjacent = source.turn.adjacent_pairs || pair >= source.turn.pairs;
            if (pair < head_size / 2)
                body(values[i / 2][side],
                     adjacent ? 2 * pair + side : pair + side * source.turn.pairs);
        }
    }

    __device__ __forceinline__ void normalise() {
        float squares = 0.0F;
        each([&](float value, int) { squares += value * value; });
        squares = warp_reduce(squares, add_values());
        float factor = 1.0F / sqrtf(squares / (float)head_size + source.epsilon);
        each([&](float &value, int column) { value = value * factor * source.gains[column]; });
    }

    __device__ __forceinline__ void rotate(int position) {
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            if (pair_of(i) >= source.turn.pairs) continue;
            float sine, cosine, first = values[i][0], second = values[i][1];
            sincosf((float)position * source.turn.frequencies[pair_of(i)], &sine, &cosine);
            values[i][0] = (first * cosine - second * sine) * source.turn.magnitude;
            values[i][1] = (first * sine + second * cosine) * source.turn.magnitude;
        }
    }

    __device__ __forceinline__ void store_halves(uint16_t *line) {
        each([&](float value, int column) { line[column] = half_bits(value); });
    }

    __device__ __forceinline__ void store_codes(uint8_t *line, float *scale) {
        unsigned bits = 0;
        each([&](float value, int) { bits = keep_larger()(bits, magnitude_bits(value)); });
        float largest = __uint_as_float(warp_reduce(bits, keep_larger()));
        float stretch = stretch_factor(largest, 127.0F);
        each([&](float value, int column) {
            line[column] = (uint8_t)__float2int_rn(value * stretch);
        });
        if (threadIdx.x % WARP == 0) *scale = largest / 127.0F;
    }
};

template <class Share>
__device__ __forceinline__ void store_query(const cuda_attention &job, Share &share, int row,
                                            int head) {
    int group = job.heads / job.kv_heads, padded = padded_head_size(job);
    uint16_t *line = query_lines_of(job, head / group, row) + head % group * padded;
    share.store_halves(line);
    int padding = job.head_size + threadIdx.x % WARP;
    if (padding < padded) line[padding] = 0;
}

template <class Share>
__device__ __forceinline__ void store_in_cache(const cuda_attention &job, Share &share,
                                               cuda_row row, int kv_head, bool is_value) {
    uint8_t *slab = slab_of(job, job.window ? row.window_block : row.block, kv_head);
    int line = is_value * CUDA_BLOCK_TOKENS + row.position % CUDA_BLOCK_TOKENS;
    if (job.cache.quantised)
        share.store_codes(slab + line * job.head_size, slab_scales(job, slab) + line);
    else
        share.store_halves(reinterpret_cast<uint16_t *>(slab) + line * job.head_size);
}

__host__ __device__ inline int count_heads(const cuda_attention &job) {
    return job.heads + (job.keys.values ? 2 * job.kv_heads : 0);
}

/* A row's warps take its query heads, then its key heads, then its value heads. */
template <int HeadSize> __global__ void heads_kernel(const __grid_constant__ cuda_attention job) {
    begin_kernel();
    int row = blockIdx.x, index = blockIdx.y * WARPS + threadIdx.x / WARP;
    if (index >= count_heads(job)) return;
    bool is_query = index < job.heads, is_value = index >= job.heads + job.kv_heads;
    const cuda_heads &source = is_query ? job.queries : is_value ? job.values : job.keys;
    int head = is_query ? index : (index - job.heads) % job.kv_heads;
    const float *from =
        source.values +
        ((size_t)row * (is_query ? job.heads : job.kv_heads) + head) * job.head_size;
    head_share<HeadSize> share = {source, job.head_size, {}};
    share.each([&](float &value, int column) { value = from[column]; });
    if (source.gains) share.normalise();
    if (source.turn.pairs) share.rotate(job.rows[row].position);
    if (is_query)
        store_query(job, share, row, head);
    else
        store_in_cache(job, share, job.rows[row], head, is_value);
}

} // namespace

void cuda_store_heads(cuda_device *device, const cuda_attention *attention) {
    dim3 grid(attention->row_count, pieces_in(count_heads(*attention), WARPS));
    auto kernel =
        attention->head_size <= 128 ? heads_kernel<128> : heads_kernel<CUDA_MAX_HEAD_SIZE>;
    launch(device, "writing the cache", kernel, grid, WARPS * WARP, 0, *attention);
}
