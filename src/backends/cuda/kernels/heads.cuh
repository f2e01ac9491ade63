/* From a projection to what attention reads: a head's norm and rotation, by half a warp. */
#pragma once

#include "backends/cuda/kernels/cache.cuh"
#include "backends/cuda/kernels/mma.cuh"

/* sincosf is long, and would be repeated for each pair. Taking out whole turns in two exact steps
 * leaves an angle whose sine the hardware gives to a millionth. */
__device__ __forceinline__ float2 sine_and_cosine(float angle) {
    constexpr double TURN = 6.283185307179586;
    constexpr float MOST = (float)TURN, REST = (float)(TURN - MOST);
    float turns = rintf(angle * (float)(1 / TURN));
    angle = fmaf(-turns, REST, fmaf(-turns, MOST, angle));
    return make_float2(__sinf(angle), __cosf(angle));
}

enum head_kind { HEAD_QUERY, HEAD_KEY, HEAD_VALUE };
constexpr int HEAD_LANES = WARP / 2;

/* A lane's share of one row's head, on its way to a query line or to the cache. It has whole rotary
 * pairs, so that turning them needs no other lane. Columns that are not turned pair with their
 * neighbours. The whole warp must make each call, whatever the kinds of its two heads.
 *
 * Making one needs nothing from earlier kernels, so it can come before the wait for them. */
template <int HeadSize> struct new_head {
    static constexpr int LANE_PAIRS = HeadSize / 2 / HEAD_LANES;
    const float *from;
    cached_lines place; /* in the cache; without bytes, for a query */
    int pairs, turned;  /* the second are not adjacent */
    float epsilon;      /* negative for no norm */
    float values[LANE_PAIRS][2], gains[LANE_PAIRS][2];
    float cosines[LANE_PAIRS], sines[LANE_PAIRS]; /* times the rotation's magnitude */

    __device__ static int pair_of(int i) { return i * HEAD_LANES + threadIdx.x % HEAD_LANES; }

    /* Calls body(value, gain, column, whether there is one) for each of the lane's values. */
    template <class Body> __device__ __forceinline__ void each(Body body) {
#pragma unroll
        for (int i = 0; i < 2 * LANE_PAIRS; i++) {
            int pair = pair_of(i / 2), side = i % 2;
            body(values[i / 2][side], gains[i / 2][side],
                 pair < turned ? pair + side * turned : 2 * pair + side, pair < pairs);
        }
    }

    /* One that is not `is_real` reads and writes nothing. */
    __device__ __forceinline__ new_head(const cuda_attention &job, head_kind kind, int row,
                                        int head, bool is_real)
        : pairs(is_real ? job.head_size / 2 : 0) {
        const cuda_heads &source = job.sources[kind];
        const cuda_turn turn = source.turn;
        const cuda_row &at = job.rows[row];
        int position = at.position;
        int line =
            (kind == HEAD_VALUE) * CUDA_BLOCK_TOKENS + (unsigned)position % CUDA_BLOCK_TOKENS;
        place = lines_of(job, slab_of(job, job.window ? at.window_block : at.block, head));
        place.bytes += line * job.head_size * (job.cache.quantised ? 1 : 2), place.scales += line;
        if (kind == HEAD_QUERY || !is_real) place.bytes = nullptr;
        from = source.values +
               (row * (kind == HEAD_QUERY ? job.heads : job.kv_heads) + head) * job.head_size;
        turned = turn.adjacent_pairs ? 0 : turn.pairs;
        epsilon = source.gains ? source.epsilon : -1.0F;
        each([&](float, float &gain, int column, bool is_there) {
            gain = load_if(is_there && source.gains, source.gains + column);
        });
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++)
            sines[i] = load_if(pair_of(i) < turn.pairs, turn.frequencies + pair_of(i));
        /* Apart, so that other models' frequencies do not wait for the row. */
        if (source.turn.long_frequencies && at.is_long)
#pragma unroll
            for (int i = 0; i < LANE_PAIRS; i++)
                sines[i] =
                    load_if(pair_of(i) < turn.pairs, source.turn.long_frequencies + pair_of(i));
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            float2 angle = sine_and_cosine((float)position * sines[i]);
            float magnitude = pair_of(i) < turn.pairs ? turn.magnitude : 1.0F;
            sines[i] = angle.x * magnitude, cosines[i] = angle.y * magnitude;
            settle(sines[i]), settle(cosines[i]);
        }
    }

    __device__ __forceinline__ void form(const cuda_attention &job) {
        each([&](float &x, float, int column, bool is_there) {
            x = load_if(is_there, from + column);
        });
        if (job.sources[HEAD_QUERY].gains || job.sources[HEAD_KEY].gains ||
            job.sources[HEAD_VALUE].gains) {
            float squares = 0.0F;
            each([&](float x, float, int, bool) { squares += x * x; });
            squares = warp_reduce<HEAD_LANES>(squares, add_values());
            float factor =
                rough_inverse_root(squares * rough_inverse((float)job.head_size) + epsilon);
            each([&](float &x, float gain, int, bool) {
                x *= epsilon < 0.0F ? 1.0F : factor * gain;
            });
        }
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            float first = values[i][0], second = values[i][1];
            values[i][0] = first * cosines[i] - second * sines[i];
            values[i][1] = first * sines[i] + second * cosines[i];
        }
    }

    /* Calls put(column, whether there is one, its f16 or its code) for each of the lane's values.
     * Only keys and values are quantised; this returns their scale. */
    template <bool Quantised, class Put> __device__ __forceinline__ float cache(Put put) {
        if (!Quantised) {
            each([&](float x, float, int column, bool is_there) {
                store_if(is_there && place.bytes,
                         reinterpret_cast<uint16_t *>(place.bytes) + column, half_bits(x));
                put(column, is_there, half_bits(x));
            });
            return 1.0F;
        }
        unsigned bits = 0;
        each([&](float x, float, int, bool) { bits = keep_larger()(bits, magnitude_bits(x)); });
        float largest = __uint_as_float(warp_reduce<HEAD_LANES>(bits, keep_larger()));
        float stretch = stretch_factor(largest, 127.0F), scale = largest * (1.0F / 127.0F);
        each([&](float x, float, int column, bool is_there) {
            uint8_t code = (uint8_t)__float2int_rn(x * stretch);
            if (is_there && place.bytes) place.bytes[column] = code;
            put(column, is_there, place.bytes ? code : half_bits(x));
        });
        store_if(place.bytes && threadIdx.x % HEAD_LANES == 0, place.scales, scale);
        return scale;
    }
};
