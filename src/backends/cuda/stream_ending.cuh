/* The streamed product's ending: a norm's factor, a bias, a gate, a residual, and the next
 * product's operand. The whole step waits while it runs, at several cycles for each instruction, so
 * all that can be is worked out before the sums are there. */
#pragma once

#include "backends/cuda/stream.cuh"

/* Which strips an expert's product gives to a block depends on the batch. A sum of their squares
 * would then do so too, and the largest does not. */
__device__ __forceinline__ float2 add_squares(float2 a, float2 b, bool is_of_experts) {
    return make_float2(a.x + b.x, is_of_experts ? fmaxf(a.y, b.y) : a.y + b.y);
}

/* So that measure_tokens finds all that it reads in the cache. By a whole warp. */
__device__ __forceinline__ void prefetch_measures(const cuda_product &p, stream_shared &shared,
                                                  int first) {
    constexpr int SECTOR = 4;
    int end = lesser(first + 4, p.tokens) * p.input.parts;
#pragma unroll 1
    for (int at = first * p.input.parts + threadIdx.x % WARP * SECTOR; at < end; at += WARP * SECTOR)
        prefetch_to_l1(squares_of(p.input, 0) + at, &shared.unread);
    prefetch_to_l1(threadIdx.x % 2 && p.addend_lengths ? p.addend_lengths : p.input.factors,
                   &shared.unread);
}

/* By a whole warp, for four tokens from `first` on. The first block also leaves what other kernels
 * need of that. */
__device__ __forceinline__ void measure_tokens(const cuda_product &p, stream_shared &shared,
                                               int first) {
    constexpr int LANES = 8, AT_ONCE = 6;
    bool is_of_experts = p.role == ROLE_FROM_EXPERTS;
    int wanted = first + threadIdx.x % WARP / LANES, token = lesser(wanted, p.tokens - 1);
    int lane = threadIdx.x % LANES, count = p.input.parts;
    const float2 *parts = squares_of(p.input, token);
    float factor = p.input.factors[token];
    float addend_length = load_if(p.addend_lengths, p.addend_lengths + token);
    float2 squares = {};
#pragma unroll 1
    for (int at = lane; at < count; at += AT_ONCE * LANES) {
        float2 read[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            read[i] = load_if(at + i * LANES < count, parts + at + i * LANES);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) squares = add_squares(squares, read[i], is_of_experts);
    }
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        squares = add_squares(squares, other_lane(squares, distance), is_of_experts);
    if (is_of_experts) squares.y *= (float)pieces_in(p.input.width, CUDA_SIDE);
    const token_scaling scaling(p, factor, squares, addend_length);
    if (wanted != token || lane != 0) return;
    shared.scalings[token] = scaling;
    if (blockIdx.x > 0) return;
    p.input.lengths[token] = rough_root(squares.x);
    if (p.output.halves) p.output.factors[token] = inverse_of(scaling.stretch);
}

/* A warp's work on one strip. Lane 4 g + t has both sides of tokens 2 t and 2 t + 1. */
struct strip_ending {
    const float2 *slots;
    bool writes[2][2]; /* [token][side], like the next two */
    float biases[2][2], others[2][2]; /* the second are addends, or gates from memory */
    float gains[2];
    int outs[2], halves[2]; /* of each token's side 0 */

    __device__ static int token_of(int i) { return threadIdx.x % 4 * 2 + i; }

    /* That of the turn's expert, or a mix of those of the token's. */
    __device__ __forceinline__ void add_biases(const cuda_product &p, const cuda_part &part,
                                               const expert_choices &choices, int turn,
                                               const int (&columns)[2]) {
        bool mixes = p.role == ROLE_FROM_EXPERTS;
#pragma unroll 1
        for (int k = 0; k < (mixes ? p.router.chosen : 1); k++)
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int visit = lesser(token_of(i), p.tokens - 1) * p.router.chosen + k;
                int expert = mixes ? choices.visit_experts[visit] : choices.turn_experts[turn];
                float share = mixes ? choices.shares[visit] : 1.0F;
#pragma unroll
                for (int side = 0; side < 2; side++)
                    biases[i][side] +=
                        share * load_if(part.biases[side] && writes[i][side],
                                        part.biases[side] + (expert * part.matrix.rows + columns[side]));
            }
    }

    /* `within` counts the strips of the round, and `strip` those of one expert. */
    __device__ __forceinline__ void prepare(const cuda_product &p, const cuda_part &part,
                                            stream_shared &shared, int terms, int within, int strip,
                                            int turn) {
        const cuda_matrix &matrix = part.matrix;
        int g = threadIdx.x % WARP / 4, column = cuda_output_of(&matrix, strip, 0, g);
        const int columns[2] = {column, matrix.is_gated ? column : column + CUDA_SIDE};
        const float *from = p.gates ? p.gates : p.addend;
        int first_half = half_index(p.output, 0, column);
        slots = shared.slots() + (within * terms * p.tokens + token_of(0)) * CUDA_SIDE + g;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int row = token_of(i) < p.tokens ? token_of(i) : -1;
            if (p.role == ROLE_TO_EXPERTS) row = shared.choices.visits[turn][token_of(i)];
            outs[i] = row * matrix.rows + column;
            halves[i] = first_half + row * CUDA_SLICE;
            gains[i] = load_if(p.output.gains && columns[i] < matrix.rows,
                               p.output.gains + column + i * CUDA_SIDE);
#pragma unroll
            for (int side = 0; side < 2; side++) {
                writes[i][side] = row >= 0 && columns[side] < matrix.rows;
                others[i][side] = load_if(from && writes[i][side], from + outs[i] + side * CUDA_SIDE);
                biases[i][side] = 0.0F;
            }
            settle(outs[i]), settle(halves[i]);
        }
        if (part.biases[0] || part.biases[1]) add_biases(p, part, shared.choices, turn, columns);
    }

    __device__ __forceinline__ void finish(const cuda_product &p, const cuda_part &part,
                                           stream_shared &shared, int terms) {
        const token_scaling scalings[2] = {shared.scalings[token_of(0)],
                                           shared.scalings[token_of(1)]};
        constexpr int AT_ONCE = 4;
        float values[2][2] = {};
#pragma unroll 1
        for (int term = 0; term < terms; term += AT_ONCE)
#pragma unroll
            for (int k = 0; k < 2 * AT_ONCE; k++) {
                /* Any at all, for a token or a term that is not there. */
                float2 sums = slots[((term + k / 2) * p.tokens + k % 2) * CUDA_SIDE];
                if (term + k / 2 < terms) values[k % 2][0] += sums.x, values[k % 2][1] += sums.y;
            }
        auto each = [&](auto body) {
#pragma unroll
            for (int i = 0; i < 4; i++) body(values[i / 2][i % 2], i / 2, i % 2);
        };
        each([&](float &x, int i, int side) { x = x * scalings[i].factor + biases[i][side]; });
        if (part.matrix.is_gated) {
#pragma unroll
            for (int i = 0; i < 2; i++)
                values[i][0] = activate(p.activation, values[i][0], values[i][1]), writes[i][1] = false;
        } else if (p.gates) {
            each([&](float &x, int i, int side) { x = activate(p.activation, others[i][side], x); });
        } else {
            each([&](float &x, int i, int side) { x += others[i][side]; });
        }
        each([&](float x, int i, int side) {
            store_if(part.out && writes[i][side], part.out + outs[i] + side * CUDA_SIDE, x);
        });
        if (!p.output.halves) return;
        float2 squares[2] = {};
        each([&](float x, int i, int side) {
            float staged = x * (p.output.gains ? gains[side] : 1.0F) * scalings[i].stretch;
            store_if(writes[i][side], p.output.halves + halves[i] + side * WORD_LINES * LINE,
                     half_bits(staged));
            squares[i].x += writes[i][side] ? x * x : 0.0F;
            squares[i].y += writes[i][side] ? staged * staged : 0.0F;
        });
        /* The first step leaves each lane with one token. */
        bool is_odd = threadIdx.x / 4 % 2;
        float2 total = add_squares(is_odd ? squares[1] : squares[0],
                                   other_lane(is_odd ? squares[0] : squares[1], 4), false);
        total = add_squares(total, other_lane(total, 8), false);
        total = add_squares(total, other_lane(total, 16), false);
        if (threadIdx.x % WARP >= 8) return;
        float2 &kept = shared.squares[ALL_WARPS - 1 - threadIdx.x / WARP][token_of(is_odd)];
        kept = add_squares(kept, total, p.role == ROLE_TO_EXPERTS);
    }
};

/* By one warp, once all have ended their last strips. */
__device__ __forceinline__ void leave_squares(const cuda_product &p, const stream_shared &shared) {
    bool is_of_experts = p.role == ROLE_TO_EXPERTS;
    int token = threadIdx.x % CUDA_FEW_ROWS;
    float2 total = {};
#pragma unroll
    for (int i = 0; i < ALL_WARPS; i += 4)
        total = add_squares(total, shared.squares[i + threadIdx.x / 8][token], is_of_experts);
    total = add_squares(total, other_lane(total, 8), is_of_experts);
    total = add_squares(total, other_lane(total, 16), is_of_experts);
    store_if((int)threadIdx.x < p.tokens, squares_of(p.output, token) + blockIdx.x, total);
}
