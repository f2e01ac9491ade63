/* Reading and writing operands, which products.h describes.
 *
 * A line is eight f16 that are loaded together, and a row has sixteen in each slice. With few rows
 * they lie as [slice][row / 2][word][row % 2][t], and hold columns 32 t + 8 word and on: what a lane gives to two
 * steps of mma.sync. In tiles they lie as [tile][slice][p][row], and hold columns 32 t + 2 p and the
 * next for each t: wgmma's layout without swizzling, in the order of a cell's steps. */
#pragma once

#include "backends/cuda/common.cuh"

constexpr int LINE = 8, SLICE_LINES = CUDA_SLICE / LINE;

__host__ __device__ inline int slices_of(const cuda_operand &operand) {
    return pieces_in(operand.width, CUDA_SLICE);
}

/* With few rows: the lines from one slice to the next, and from one word to the next. */
__device__ __forceinline__ int lines_in_slice(const cuda_operand &operand) {
    return ((operand.rows + 1) & ~1) * SLICE_LINES;
}
constexpr int WORD_LINES = 8;

/* Tiles are powers of two. */
__device__ __forceinline__ size_t line_index(const cuda_operand &operand, unsigned row,
                                             unsigned line) {
    if (!operand.tile)
        return line / SLICE_LINES * lines_in_slice(operand) + row / 2 * 2 * SLICE_LINES +
               line % SLICE_LINES / 4 * WORD_LINES + row % 2 * 4 + line % 4;
    unsigned in_tile = row & (operand.tile - 1);
    return (size_t)(row - in_tile) * slices_of(operand) * SLICE_LINES + line * operand.tile +
           in_tile;
}

/* The first of the two columns in one word of a line. */
__device__ __forceinline__ int column_in(const cuda_operand &operand, unsigned line, int word) {
    unsigned within = line % SLICE_LINES;
    return line / SLICE_LINES * CUDA_SLICE +
           (operand.tile ? word * CUDA_CHUNK + 2 * within
                         : within % 4 * CUDA_CHUNK + within / 4 * LINE + 2 * word);
}

__device__ __forceinline__ uint16_t *half_at(const cuda_operand &operand, unsigned row,
                                             unsigned column) {
    unsigned t = column % CUDA_SLICE / CUDA_CHUNK, in_chunk = column % CUDA_CHUNK;
    unsigned line =
        column / CUDA_SLICE * SLICE_LINES + (operand.tile ? in_chunk / 2 : in_chunk / LINE * 4 + t);
    return operand.halves + line_index(operand, row, line) * LINE +
           (operand.tile ? 2 * t + column % 2 : column % LINE);
}

/* The weights there are zeros, but would not cancel a NaN that was left in memory. */
__device__ __forceinline__ void clear_padding(const cuda_operand &operand, int row, int thread,
                                              int threads) {
    for (int column = operand.width + thread; column < slices_of(operand) * CUDA_SLICE;
         column += threads)
        *half_at(operand, row, column) = 0;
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

/* What a product's ending does to one token. */
struct token_scaling {
    float factor;  /* multiplies its sums */
    float stretch; /* and this, what it writes to an operand */

    token_scaling() = default;
    /* From the input's factor and squares, and the squares of the addend. */
    __device__ __forceinline__ token_scaling(const cuda_product &p, float input_factor,
                                             float2 squares, float addend_squares) {
        factor = input_factor;
        if (p.input.gains) factor *= rsqrtf(squares.x / (float)p.input.width + p.input.epsilon);
        float length = sqrtf(squares.y) * factor, bound = p.reach.length * length + p.reach.bias;
        if (p.activation.kind == GATING_CLAMPED) bound += 1.0F;
        if (cuda_has_gate(&p) && p.activation.kind != GATING_SIGMOID)
            bound *= p.gate_reach.length * length + p.gate_reach.bias;
        if (p.role == ROLE_FROM_EXPERTS) bound *= p.router.largest_factor;
        stretch = stretch_for((bound + sqrtf(addend_squares)) * p.output.largest_gain);
    }
};
