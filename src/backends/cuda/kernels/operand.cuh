/* Reading and writing operands, which products.h describes.
 *
 * A line is eight f16 that are loaded together, and a row has sixteen in each slice. With few rows
 * they lie as [slice][row][word][t], and hold columns 32 t + 8 word and on: what a lane gives to
 * two steps of mma.sync. In tiles they lie as [tile][slice][p][row], and hold columns 32 t + 2 p
 * and the next for each t: wgmma's layout without swizzling, in the order of a cell's steps. */
#pragma once

#include "backends/cuda/kernels/mma.cuh"

constexpr int LINE = 8, SLICE_LINES = CUDA_SLICE / LINE;

__host__ __device__ inline int slices_of(const cuda_operand &operand) {
    return pieces_in(operand.width, CUDA_SLICE);
}

constexpr int WORD_LINES = 4; /* with few rows */

__device__ __forceinline__ unsigned line_among_few(const cuda_operand &operand, unsigned row,
                                                   unsigned line) {
    return (line / SLICE_LINES * operand.rows + row) * SLICE_LINES + line % SLICE_LINES;
}

/* Tiles are powers of two. */
__device__ __forceinline__ unsigned line_index(const cuda_operand &operand, unsigned row,
                                               unsigned line) {
    if (!operand.tile) return line_among_few(operand, row, line);
    unsigned in_tile = row & (operand.tile - 1);
    return (row - in_tile) * slices_of(operand) * SLICE_LINES + line * operand.tile + in_tile;
}

/* The first of the two columns in one word of a line. */
__device__ __forceinline__ int column_in(const cuda_operand &operand, unsigned line, int word) {
    unsigned within = line % SLICE_LINES;
    return line / SLICE_LINES * CUDA_SLICE +
           (operand.tile ? word * CUDA_CHUNK + 2 * within
                         : within % 4 * CUDA_CHUNK + within / 4 * LINE + 2 * word);
}

__device__ __forceinline__ unsigned half_among_few(const cuda_operand &operand, unsigned row,
                                                   unsigned column) {
    unsigned t = column % CUDA_SLICE / CUDA_CHUNK, word = column % CUDA_CHUNK / LINE;
    unsigned line = column / CUDA_SLICE * SLICE_LINES + word * WORD_LINES + t;
    return line_among_few(operand, row, line) * LINE + column % LINE;
}

__device__ __forceinline__ unsigned half_index(const cuda_operand &operand, unsigned row,
                                               unsigned column) {
    if (!operand.tile) return half_among_few(operand, row, column);
    unsigned t = column % CUDA_SLICE / CUDA_CHUNK, p = column % CUDA_CHUNK / 2;
    return line_index(operand, row, column / CUDA_SLICE * SLICE_LINES + p) * LINE + 2 * t +
           column % 2;
}

/* The weights there are zeros, but would not cancel a NaN that was left in memory. */
__device__ __forceinline__ void clear_padding(const cuda_operand &operand, int row, int thread,
                                              int threads) {
#pragma unroll 1
    for (int column = operand.width + thread; column < slices_of(operand) * CUDA_SLICE;
         column += threads)
        operand.halves[half_index(operand, row, column)] = 0;
}

/* ---- Keeping within f16 ----
 *
 * A product's ending sees few columns of its output, so it cannot measure a row. It stretches by a
 * bound instead, from the length of its input and the reach of its weights. That is some thousands
 * of times too large, or a million through a gate, and f16 has a billion in hand. */

/* The power of two that brings `bound` just under the limit. */
__device__ __forceinline__ float stretch_for(float bound) {
    constexpr int BIAS = 127, MOST = 60;
    int exponent = (int)(magnitude_bits(bound) >> 23) - BIAS;
    return __uint_as_float((BIAS + lesser(CUDA_OPERAND_LIMIT - 1 - exponent, MOST)) << 23);
}

/* Of a power of two. */
__device__ __forceinline__ float inverse_of(float stretch) {
    return __uint_as_float((254U << 23) - __float_as_uint(stretch));
}

__device__ __forceinline__ float2 *squares_of(const cuda_operand &operand, int token) {
    return reinterpret_cast<float2 *>(operand.squares) + (size_t)token * operand.parts;
}

/* For the writer of a whole row, with its squares from before the stretch. */
__device__ __forceinline__ void leave_measures(const cuda_operand &operand, int token,
                                               float2 squares, float stretch) {
    operand.factors[token] = inverse_of(stretch);
    *squares_of(operand, token) = make_float2(squares.x, squares.y * stretch * stretch);
}

/* What a product's ending does to one token. */
struct alignas(8) token_scaling {
    float factor;  /* multiplies its sums */
    float stretch; /* and this, what it writes to an operand */

    token_scaling() = default;
    __device__ __forceinline__ token_scaling(const cuda_product &p, float input_factor,
                                             float2 input_squares, float addend_length) {
        float mean = input_squares.x * rough_inverse((float)p.input.width);
        factor = input_factor * (p.input.gains ? rough_inverse_root(mean + p.input.epsilon) : 1.0F);
        float length = rough_root(input_squares.y) * factor;
        float bound = p.reach.length * length + p.reach.bias;
        float gate_bound = p.gate_reach.length * length + p.gate_reach.bias;
        const cuda_activation &how = p.activation;
        /* A gate's output is never summed in f16, so it may take the room that such sums need. */
        if (cuda_has_gate(&p))
            bound = (fminf(bound, how.limit) + how.shift) * 0.125F *
                    (how.is_sigmoid ? 1.0F : fminf(gate_bound, how.limit + 1.0F));
        if (p.role == ROLE_FROM_EXPERTS) bound *= p.router.largest_factor;
        stretch = stretch_for((bound + addend_length) * p.output.largest_gain);
    }
};
