/* Turning a product's input into the forms that it multiplies: the gains or the gate, then int8
 * with a scale for each chunk, or floats. A norm's factor is left for the product's output, so that
 * one pass over the row is enough. */
#pragma once

#include "backends/cuda/common.cuh"

/* A quad is four neighbouring columns, which are loaded together. */
constexpr int CHUNK_QUADS = CUDA_CHUNK / 4;

__host__ __device__ inline int quads_of(const cuda_input &input) {
    return pieces_in(input.width, CUDA_CHUNK) * CHUNK_QUADS;
}

/* A quad as it was loaded. Past the row's end it is zero. */
struct input_quad {
    float values[4], others[4]; /* the ups or the gains */

    input_quad() = default;
    __device__ __forceinline__ input_quad(const cuda_input &input, int row, int quad) {
        size_t start = (size_t)row * input.width;
        const float *from = input.values + start;
        const float *beside = input.up ? input.up + start : input.gains ? input.gains : from;
        if (input.width % 4 == 0) {
            float4 a = {}, b = {};
            if (4 * quad < input.width) {
                a = reinterpret_cast<const float4 *>(from)[quad];
                b = reinterpret_cast<const float4 *>(beside)[quad];
            }
            values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
            others[0] = b.x, others[1] = b.y, others[2] = b.z, others[3] = b.w;
            return;
        }
#pragma unroll
        for (int i = 0, at = 4 * quad; i < 4; i++, at++) {
            values[i] = at < input.width ? from[at] : 0.0F;
            others[i] = at < input.width ? beside[at] : 0.0F;
        }
    }

    /* Applies the gate or the gains. Returns the sum of squares from before. */
    __device__ __forceinline__ float finish(const cuda_input &input) {
        float squares = 0.0F;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            squares += values[i] * values[i];
            if (input.up) values[i] = activate(input.activation, values[i], others[i]);
            if (input.gains) values[i] *= others[i];
        }
        return squares;
    }
};

/* From each thread's sum of squares. The whole block must call it. */
__device__ __forceinline__ float norm_factor(const cuda_input &input, float squares,
                                             reduce_space &space) {
    if (!input.gains) return 1.0F;
    return 1.0F /
           sqrtf(block_reduce(squares, add_values(), space) / (float)input.width + input.epsilon);
}

/* Eight neighbouring lanes hold a chunk. The whole warp must call it. */
__device__ __forceinline__ void stage_quad(const float (&values)[4], const cuda_staged &to,
                                           size_t quad, bool inside) {
    if (to.floats && inside)
        reinterpret_cast<float4 *>(to.floats)[quad] =
            make_float4(values[0], values[1], values[2], values[3]);
    if (!to.codes) return;
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) bits = keep_larger()(bits, magnitude_bits(values[i]));
    float largest = __uint_as_float(warp_reduce<CHUNK_QUADS>(bits, keep_larger()));
    float stretch = stretch_factor(largest, 127.0F), scale = largest * (1.0F / 127.0F);
    unsigned word = 0;
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int code = (signed char)__float2int_rn(values[i] * stretch);
        word |= (unsigned)(code & 0xff) << (i % 2 * 16 + i / 2 * 8);
        sum += code;
    }
    sum = warp_reduce<CHUNK_QUADS / 2>(sum, add_values());
    int other_sum = __shfl_xor_sync(WHOLE_WARP, sum, CHUNK_QUADS / 2);
    if (!inside) return;
    reinterpret_cast<unsigned *>(to.codes)[quad] = word;
    if (quad % CHUNK_QUADS == 0)
        reinterpret_cast<float4 *>(to.code_scales)[quad / CHUNK_QUADS] =
            make_float4(scale, scale * (float)sum, scale * (float)other_sum, 0.0F);
}

/* Stages row `from` as row `row`, and returns its factor. The whole block must call it. */
__device__ __forceinline__ float stage_row(const cuda_input &input, int from, const cuda_staged &to,
                                           int row, reduce_space &space) {
    int quads = quads_of(input), lane = threadIdx.x % WARP;
    float squares = 0.0F;
    for (int quad = threadIdx.x; quad - lane < quads; quad += blockDim.x) {
        input_quad mine(input, from, quad);
        squares += mine.finish(input);
        stage_quad(mine.values, to, (size_t)row * quads + quad, quad < quads);
    }
    return norm_factor(input, squares, space);
}
