/* The streamed product's ending: a norm's factor, a bias, a gate, a residual, and the next
 * product's operand. A thread has one sum, and half a warp has a strip of one token. */
#pragma once

#include "backends/cuda/stream.cuh"

/* Which strips an expert's product gives to a block depends on the batch. A sum of their squares
 * would then do so too, and the largest does not. */
__device__ __forceinline__ float add_squares(float a, float b, bool is_of_experts) {
    return is_of_experts ? fmaxf(a, b) : a + b;
}

/* By a whole warp: its lanes' shares of what the writers of an operand left. */
__device__ __forceinline__ float2 gather_squares(const cuda_operand &operand, int token,
                                                 bool is_of_experts) {
    constexpr int AT_ONCE = 5; /* enough for a part from each multiprocessor */
    float2 sum = {};
#pragma unroll 1
    for (int first = threadIdx.x % WARP; first < operand.parts; first += AT_ONCE * WARP) {
        float2 parts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            parts[i] = squares_of(operand, token)[lesser(first + i * WARP, operand.parts - 1)];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * WARP < operand.parts)
                sum = make_float2(sum.x + parts[i].x,
                                  add_squares(sum.y, parts[i].y, is_of_experts));
    }
    return sum;
}

/* By a whole warp. */
__device__ __forceinline__ token_scaling measure_token(const cuda_product &p, int token) {
    bool is_of_experts = p.role == ROLE_FROM_EXPERTS;
    float factor = p.input.factors[token];
    float2 squares = gather_squares(p.input, token, is_of_experts);
    float addend = warp_reduce(gather_squares(p.addend_operand, token, false).x, add_values());
    squares.x = warp_reduce(squares.x, add_values());
    squares.y =
        warp_reduce(squares.y, [&](float a, float b) { return add_squares(a, b, is_of_experts); });
    if (is_of_experts) squares.y *= (float)pieces_in(p.input.width, CUDA_SIDE);
    return {p, factor, squares, addend};
}

/* One sum's way to the output. */
struct element {
    int token, row; /* of the output, which may be a visit; negative if there is none */
    int column, side;

    __device__ __forceinline__ element(const cuda_matrix &matrix, int strip, int token, int row)
        : token(token), row(row), side(threadIdx.x / CUDA_SIDE % 2) {
        column = cuda_output_of(&matrix, strip, side, threadIdx.x % CUDA_SIDE);
    }
    __device__ bool is_in(const cuda_matrix &matrix) const {
        return row >= 0 && column < matrix.rows;
    }
    __device__ size_t index(const cuda_matrix &matrix) const {
        return (size_t)row * matrix.rows + column;
    }
};

/* What an element takes from memory, which is best asked for long before. */
struct element_terms {
    float bias = 0.0F, gain = 1.0F, addend = 0.0F;

    __device__ __forceinline__ void read_weights(const cuda_product &p, const cuda_part &part,
                                                 const cuda_choices &choices, const element &e) {
        if (!e.is_in(part.matrix)) return;
        if (p.output.gains) gain = __ldg(p.output.gains + e.column);
        const float *biases = part.biases[e.side];
        if (!biases) return;
        auto of_visit = [&](int visit) {
            return __ldg(biases + choices.visit_experts[visit] * part.matrix.rows + e.column);
        };
        if (p.role != ROLE_FROM_EXPERTS) {
            bias = p.role == ROLE_DENSE ? __ldg(biases + e.column) : of_visit(e.row);
            return;
        }
        for (int visit = e.token * p.router.chosen; visit < (e.token + 1) * p.router.chosen; visit++)
            bias += choices.shares[visit] * of_visit(visit);
    }

    __device__ __forceinline__ void read_addend(const cuda_product &p, const cuda_part &part,
                                                const element &e) {
        if (p.addend && e.is_in(part.matrix)) addend = p.addend[e.index(part.matrix)];
    }
};

/* Adds the strip's squares to `squares`, which is [token]. The whole warp must call it. */
__device__ __forceinline__ void finish_element(const cuda_product &p, const cuda_part &part,
                                               const token_scaling &scaling, const element &e,
                                               const element_terms &terms, float sum,
                                               float2 *squares) {
    const cuda_matrix &matrix = part.matrix;
    bool writes = e.is_in(matrix) && !(matrix.is_gated && e.side);
    float value = sum * scaling.factor + terms.bias;
    if (cuda_has_gate(&p)) {
        float gate = p.gates && writes ? p.gates[e.index(matrix)] : value;
        if (matrix.is_gated) value = __shfl_xor_sync(WHOLE_WARP, value, CUDA_SIDE);
        value = activate(p.activation, gate, value);
    }
    value = writes ? value + terms.addend : 0.0F;
    if (part.out && writes) part.out[e.index(matrix)] = value;
    if (!p.output.halves) return;
    float staged = value * terms.gain * scaling.stretch;
    if (writes) *half_at(p.output, e.row, e.column) = half_bits(staged);
    float of_values = warp_reduce<CUDA_STRIP>(value * value, add_values());
    float of_halves = warp_reduce<CUDA_STRIP>(staged * staged, add_values());
    if (e.row < 0 || threadIdx.x % CUDA_STRIP != 0) return;
    float2 &total = squares[e.token];
    total = make_float2(total.x + of_values,
                        add_squares(total.y, of_halves, p.role == ROLE_TO_EXPERTS));
}

/* Once the block's `count` sums of squares are whole. */
__device__ __forceinline__ void finish_operand(const cuda_product &p, const stream_shared &shared,
                                               int count) {
    int token = threadIdx.x;
    if (token < p.tokens) {
        float2 total = {};
        for (int i = 0; i < count; i++)
            total = make_float2(
                total.x + shared.squares[i][token].x,
                add_squares(total.y, shared.squares[i][token].y, p.role == ROLE_TO_EXPERTS));
        squares_of(p.output, token)[blockIdx.x] = total;
        if (blockIdx.x == 0) p.output.factors[token] = inverse_of(shared.scalings[token].stretch);
    }
    if (p.output.width % CUDA_SLICE == 0) return;
    for (int row = blockIdx.x; row < p.output.rows; row += p.output.parts)
        clear_padding(p.output, row, threadIdx.x, STREAM_THREADS);
}
