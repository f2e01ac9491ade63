/* From a projection to what attention reads: a head's norm and rotation, by one warp. */
#pragma once

#include "backends/cuda/cache.cuh"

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

    /* Head `head` of the `heads` in a row of the step. */
    __device__ __forceinline__ void form(int row, int heads, int head, int position) {
        const float *from = source.values + ((size_t)row * heads + head) * head_size;
        each([&](float &value, int column) { value = from[column]; });
        if (source.gains) normalise();
        if (source.turn.pairs) rotate(position);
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

/* Writes the f16 line, with zeros after it up to `padded` columns. */
template <int HeadSize>
__device__ __forceinline__ void form_query(const cuda_attention &job, int row, int head,
                                           uint16_t *line, int padded) {
    head_share<HeadSize> share = {job.queries, job.head_size, {}};
    share.form(row, job.heads, head, job.rows[row].position);
    share.store_halves(line);
    for (int i = job.head_size + threadIdx.x % WARP; i < padded; i += WARP) line[i] = 0;
}

template <int HeadSize>
__device__ __forceinline__ void form_cached(const cuda_attention &job, int row, int kv_head,
                                            bool is_value) {
    const cuda_row place = job.rows[row];
    head_share<HeadSize> share = {is_value ? job.values : job.keys, job.head_size, {}};
    share.form(row, job.kv_heads, kv_head, place.position);
    uint8_t *slab = slab_of(job, job.window ? place.window_block : place.block, kv_head);
    int line = is_value * CUDA_BLOCK_TOKENS + place.position % CUDA_BLOCK_TOKENS;
    if (job.cache.quantised)
        share.store_codes(slab + line * job.head_size, slab_scales(job, slab) + line);
    else
        share.store_halves(reinterpret_cast<uint16_t *>(slab) + line * job.head_size);
}
