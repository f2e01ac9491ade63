/* Turning a product's input into the forms that it multiplies: the norm or the gate, then int8
 * with a scale for each chunk, floats, or f16 with a scale for the row. */
#pragma once

#include "backends/cuda/common.cuh"

/* A row's largest f16 is this, which leaves room above and 24 binary places below. */
constexpr float HALF_LIMIT = 1024.0F;

/* A quad is four neighbouring columns, which are loaded together. Zero past the row's end. */
__device__ __forceinline__ void read_quad(const float *row, int width, int quad, float (&out)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) out[i] = 4 * quad + i < width ? row[4 * quad + i] : 0.0F;
}

/* Before the norm's factor. */
__device__ __forceinline__ void input_quad(const cuda_input &input, size_t start, int quad,
                                           float (&out)[4]) {
    float ups[4] = {}, gains[4] = {1.0F, 1.0F, 1.0F, 1.0F};
    read_quad(input.values + start, input.width, quad, out);
    if (input.up) read_quad(input.up + start, input.width, quad, ups);
    if (input.gains) read_quad(input.gains, input.width, quad, gains);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (input.up) out[i] = activate(input.activation, out[i], ups[i]);
        out[i] *= gains[i];
    }
}

__device__ __forceinline__ float norm_factor(const cuda_input &input, size_t start,
                                             reduce_space &space) {
    float squares = 0.0F, values[4];
    for (int quad = threadIdx.x; 4 * quad < input.width; quad += blockDim.x) {
        read_quad(input.values + start, input.width, quad, values);
        for (float value : values) squares += value * value;
    }
    squares = block_reduce(squares, add_values(), space);
    return 1.0F / sqrtf(squares / (float)input.width + input.epsilon);
}

__device__ __forceinline__ float largest_input(const cuda_input &input, size_t start,
                                               reduce_space &space) {
    unsigned largest = 0;
    float values[4];
    for (int quad = threadIdx.x; 4 * quad < input.width; quad += blockDim.x) {
        input_quad(input, start, quad, values);
        for (float value : values) largest = keep_larger()(largest, magnitude_bits(value));
    }
    return __uint_as_float(block_reduce(largest, keep_larger(), space));
}

/* Eight neighbouring lanes hold a chunk, four values each. The whole warp must call it. */
__device__ __forceinline__ void stage_codes(const float (&values)[4], const cuda_staged &to,
                                            size_t quad, bool inside) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) bits = keep_larger()(bits, magnitude_bits(values[i]));
    float largest = __uint_as_float(warp_reduce<8>(bits, keep_larger()));
    float stretch = stretch_factor(largest, 127.0F), scale = largest / 127.0F;
    unsigned word = 0;
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int code = (signed char)__float2int_rn(values[i] * stretch);
        word |= (unsigned)(code & 0xff) << 8 * i;
        sum += code;
    }
    sum = warp_reduce<4>(sum, add_values());
    int other_sum = __shfl_xor_sync(WHOLE_WARP, sum, 4);
    if (!inside) return;
    reinterpret_cast<unsigned *>(to.codes)[quad] = word;
    if (quad % 8 == 0)
        reinterpret_cast<float4 *>(to.code_scales)[quad / 8] =
            make_float4(scale, scale * (float)sum, scale * (float)other_sum, 0.0F);
}

/* Stages one of `slices` interleaved shares of row `from`. The whole block must call it. */
__device__ __forceinline__ void stage_row(const cuda_input &input, int from, const cuda_staged &to,
                                          int row, int slice, int slices, reduce_space &space) {
    size_t start = (size_t)from * input.width;
    float factor = input.gains ? norm_factor(input, start, space) : 1.0F;
    float stretch = 0.0F;
    if (to.halves) {
        float largest = largest_input(input, start, space) * factor;
        stretch = stretch_factor(largest, HALF_LIMIT);
        if (threadIdx.x == 0 && slice == 0) to.half_scales[row] = largest / HALF_LIMIT;
    }
    int quads = pieces_in(input.width, CUDA_CHUNK) * (CUDA_CHUNK / 4), lane = threadIdx.x % WARP;
    for (int quad = slice * blockDim.x + threadIdx.x; quad - lane < quads;
         quad += slices * blockDim.x) {
        float values[4];
        input_quad(input, start, quad, values);
        for (float &value : values) value *= factor;
        size_t at = (size_t)row * quads + quad;
        if (to.codes) stage_codes(values, to, at, quad < quads);
        if (to.floats && quad < quads)
            reinterpret_cast<float4 *>(to.floats)[at] =
                make_float4(values[0], values[1], values[2], values[3]);
        if (to.halves && quad < quads)
            reinterpret_cast<uint2 *>(to.halves)[at] =
                make_uint2(pack_halves(values[0] * stretch, values[1] * stretch),
                           pack_halves(values[2] * stretch, values[3] * stretch));
    }
}
