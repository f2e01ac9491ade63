/* From a projection to what attention reads: a head's norm and rotation, by one warp. */
#pragma once

#include "backends/cuda/cache.cuh"

/* sincosf is long, and would be repeated for each pair. Taking out whole turns in two exact steps
 * leaves an angle whose sine the hardware gives to a millionth. */
__device__ __forceinline__ float2 sine_and_cosine(float angle) {
    constexpr double TURN = 6.283185307179586;
    constexpr float MOST = (float)TURN, REST = (float)(TURN - MOST);
    float turns = rintf(angle * (float)(1 / TURN));
    angle = fmaf(-turns, REST, fmaf(-turns, MOST, angle));
    return make_float2(__sinf(angle), __cosf(angle));
}

/* A lane's share of a head: whole rotary pairs, so that turning them needs no other lane. Columns
 * that are not turned pair with their neighbours.
 *
 * Making one needs nothing from earlier kernels, so it can come before the wait for them. */
template <int HeadSize> struct head_share {
    static constexpr int LANE_PAIRS = HeadSize / 2 / WARP;
    const cuda_heads &source;
    int head_size;
    float values[LANE_PAIRS][2] = {}, gains[LANE_PAIRS][2] = {};
    float cosines[LANE_PAIRS], sines[LANE_PAIRS]; /* times the rotation's magnitude */

    __device__ static int pair_of(int i) { return i * WARP + threadIdx.x % WARP; }

    /* Calls body(pair, side, column) for each of the lane's values. */
    template <class Body> __device__ __forceinline__ void each(Body body) const {
#pragma unroll
        for (int i = 0; i < 2 * LANE_PAIRS; i++) {
            int pair = pair_of(i / 2), side = i % 2;
            bool adjacent = source.turn.adjacent_pairs || pair >= source.turn.pairs;
            if (pair < head_size / 2)
                body(i / 2, side, adjacent ? 2 * pair + side : pair + side * source.turn.pairs);
        }
    }

    __device__ __forceinline__ head_share(const cuda_heads &source, int head_size, int position)
        : source(source), head_size(head_size) {
        const cuda_turn &turn = source.turn;
        if (source.gains)
            each([&](int i, int side, int column) { gains[i][side] = __ldg(source.gains + column); });
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++)
            sines[i] = pair_of(i) < turn.pairs ? __ldg(turn.frequencies + pair_of(i)) : 0.0F;
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            float2 turned = sine_and_cosine((float)position * sines[i]);
            float magnitude = pair_of(i) < turn.pairs ? turn.magnitude : 1.0F;
            sines[i] = turned.x * magnitude, cosines[i] = turned.y * magnitude;
        }
    }

    /* Head `head` of the `heads` in a row of the step. */
    __device__ __forceinline__ void read(int row, int heads, int head) {
        const float *from = source.values + ((size_t)row * heads + head) * head_size;
        each([&](int i, int side, int column) { values[i][side] = from[column]; });
    }

    __device__ __forceinline__ void normalise_and_rotate() {
        if (source.gains) {
            float squares = 0.0F;
            each([&](int i, int side, int) { squares += values[i][side] * values[i][side]; });
            squares = warp_reduce(squares, add_values());
            float factor = rsqrtf(squares / (float)head_size + source.epsilon);
            each([&](int i, int side, int) { values[i][side] *= factor * gains[i][side]; });
        }
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            float first = values[i][0], second = values[i][1];
            values[i][0] = first * cosines[i] - second * sines[i];
            values[i][1] = first * sines[i] + second * cosines[i];
        }
    }

    /* With zeros after it, up to `padded` columns. */
    __device__ __forceinline__ void store_halves(uint16_t *line, int padded) const {
        each([&](int i, int side, int column) { line[column] = half_bits(values[i][side]); });
        for (int i = head_size + threadIdx.x % WARP; i < padded; i += WARP) line[i] = 0;
    }

    __device__ __forceinline__ void store_codes(uint8_t *line, float *scale) const {
        unsigned bits = 0;
        each([&](int i, int side, int) { bits = keep_larger()(bits, magnitude_bits(values[i][side])); });
        float largest = __uint_as_float(warp_reduce(bits, keep_larger()));
        float stretch = stretch_factor(largest, 127.0F);
        each([&](int i, int side, int column) {
            line[column] = (uint8_t)__float2int_rn(values[i][side] * stretch);
        });
        if (threadIdx.x % WARP == 0) *scale = largest / 127.0F;
    }
};

/* A head of one row, on its way to a query line or to the cache. */
enum head_kind { HEAD_QUERY, HEAD_KEY, HEAD_VALUE };

template <int HeadSize> struct new_head {
    head_kind kind;
    int row, head;
    cuda_row place;
    head_share<HeadSize> share;

    __device__ __forceinline__ new_head(const cuda_attention &job, head_kind kind, int row, int head)
        : kind(kind), row(row), head(head), place(job.rows[row]),
          share(kind == HEAD_QUERY ? job.queries
                : kind == HEAD_KEY ? job.keys
                                   : job.values,
                job.head_size, place.position) {}

    __device__ __forceinline__ void read(const cuda_attention &job) {
        share.read(row, kind == HEAD_QUERY ? job.heads : job.kv_heads, head);
    }

    /* Only a query goes to `query_line`. */
    __device__ __forceinline__ void store(const cuda_attention &job, uint16_t *query_line,
                                          int padded) {
        share.normalise_and_rotate();
        if (kind == HEAD_QUERY) return share.store_halves(query_line, padded);
        uint8_t *slab = slab_of(job, job.window ? place.window_block : place.block, head);
        int line = (kind == HEAD_VALUE) * CUDA_BLOCK_TOKENS + place.position % CUDA_BLOCK_TOKENS;
        if (job.cache.quantised)
            share.store_codes(slab + line * job.head_size, slab_scales(job, slab) + line);
        else
            share.store_halves(reinterpret_cast<uint16_t *>(slab) + line * job.head_size, 0);
    }
};
