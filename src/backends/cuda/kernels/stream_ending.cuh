/* The streamed product's endings: a norm's factor, a bias, a gate, a residual, and the next
 * product's operand. The whole step waits while one runs, at several cycles for each instruction,
 * so all that can be is worked out before the sums are there. */
#pragma once

#include "backends/cuda/kernels/stream.cuh"

/* Which strips an expert's gate gives to a block depends on the batch. A sum of their squares would
 * then do so too, so every gate leaves the largest instead. */
__device__ __forceinline__ float2 add_squares(float2 a, float2 b, bool are_peaks) {
    return make_float2(a.x + b.x, are_peaks ? fmaxf(a.y, b.y) : a.y + b.y);
}

/* A warp's work on the scalings of four tokens. */
struct token_measurer {
    static constexpr int LANES = 8, AT_ONCE = 12;
    int token, left; /* parts, from the lane's first on */
    const float2 *parts;

    __device__ __forceinline__ token_measurer(const cuda_product &p, int first)
        : token(first + threadIdx.x % WARP / LANES),
          left(token < p.tokens ? p.input.parts - threadIdx.x % LANES : 0),
          parts(squares_of(p.input, token) + threadIdx.x % LANES) {}

    /* The first block also leaves what other kernels need. */
    __device__ __forceinline__ void measure(const stream_job &job, stream_shared &shared) {
        const cuda_product &p = job.product;
        bool is_real = token < p.tokens, are_peaks = p.input.has_peaks;
        float factor = load_if(is_real, p.input.factors + token);
        float addend_length = load_if(is_real && p.addend_lengths, p.addend_lengths + token);
        float2 squares = {};
#pragma unroll 1
        do {
            float2 read[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                read[i] = load_if(i * LANES < left, parts + i * LANES);
            parts += AT_ONCE * LANES, left -= AT_ONCE * LANES;
            if (left > 0 && job.prefetch_room) prefetch_to_l1(parts, &shared.unread);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) squares = add_squares(squares, read[i], are_peaks);
        } while (left > 0);
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2)
            squares = add_squares(squares, other_lane(squares, distance), are_peaks);
        if (are_peaks) squares.y *= (float)pieces_in(p.input.width, CUDA_SIDE);
        const token_scaling scaling(p, factor, squares, addend_length);
        shared.scalings[token] = scaling;
        store_if(is_real && blockIdx.x == 0, p.input.lengths + token, rough_root(squares.x));
        store_if(is_real && blockIdx.x == 0 && p.output.halves, p.output.factors + token,
                 inverse_of(scaling.stretch));
    }
};

/* A warp's work on one strip. Lane 4 g + t has both sides of tokens 2 t and 2 t + 1. */
struct strip_ending {
    ending_note &note;
    /* [token][side]. The second are addends, or gates from memory. */
    float biases[2][2] = {}, others[2][2] = {};
    float gains[2] = {};

    __device__ static int g() { return threadIdx.x % WARP / 4; }
    __device__ static int token_of(int i) { return threadIdx.x % 4 * 2 + i; }

    /* `within` counts the strips of the round, and `strip` those of one expert. */
    __device__ static __forceinline__ ending_note locate(const cuda_product &p,
                                                         const cuda_part &part,
                                                         const expert_choices &choices, int terms,
                                                         int within, int strip, int turn) {
        const cuda_matrix &matrix = part.matrix;
        ending_note made;
        made.terms = terms, made.term_slots = term_slots_for(p.tokens);
        made.slot = within * terms * made.term_slots + threadIdx.x % 4 * CUDA_SIDE;
        made.column = cuda_output_of(&matrix, strip, 0, 0);
        int half = half_among_few(p.output, 0, made.column);
        made.half_jump = cuda_output_of(&matrix, strip, 0, 2) - made.column > 2 ? LINE : 2;
        made.squares = squares_of(p.output, token_of(0)) + strip;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int row = token_of(i) < p.tokens ? token_of(i) : -1;
            if (p.role == ROLE_TO_EXPERTS) row = choices.visits[turn][token_of(i)];
            made.rooms[i] = row < 0 ? 0 : lesser(matrix.rows - made.column, CUDA_STRIP);
            row = greater(row, 0);
            made.outs[i] = (p.gates ? p.gates : part.out) + (row * matrix.rows + made.column);
            made.halves[i] = p.output.halves + (half + row * CUDA_SLICE);
        }
        return made;
    }

    /* The bias is that of the turn's expert, or a mix of those of the token's. */
    __device__ __forceinline__ void read_weights(const cuda_product &p, const cuda_part &part,
                                                 const expert_choices &choices, int turn) {
        const cuda_matrix &matrix = part.matrix;
        bool mixes = p.role == ROLE_FROM_EXPERTS;
        int column = note.column + g() / 2 * (note.half_jump > 2 ? CUDA_CHUNK : 2) + g() % 2;
        int gap = matrix.is_gated ? 0 : CUDA_SIDE;
#pragma unroll
        for (int side = 0; side < 2; side++)
            gains[side] = load_if(p.output.gains && column + side * gap < matrix.rows,
                                  p.output.gains + column + side * gap);
        if (!part.biases[0] && !part.biases[1]) return;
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
                        share *
                        load_if(part.biases[side] && column + side * gap < matrix.rows,
                                part.biases[side] + (expert * matrix.rows + column + side * gap));
            }
    }

    __device__ __forceinline__ void read_others(const stream_job &job) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int at = g() + i % 2 * CUDA_SIDE;
            others[i / 2][i % 2] = load_if(job.has_others && at < note.rooms[i / 2],
                                           note.outs[i / 2] + job.others_at + at);
        }
    }

    /* Of the two tokens, over the warp. Lane 4 g + t gets that of token 2 t + g % 2. */
    __device__ static __forceinline__ float add_over_strip(float first, float second) {
        bool is_odd = g() % 2;
        float sum =
            (is_odd ? second : first) + __shfl_xor_sync(WHOLE_WARP, is_odd ? first : second, 4);
        sum += __shfl_xor_sync(WHOLE_WARP, sum, 8);
        return sum + __shfl_xor_sync(WHOLE_WARP, sum, 16);
    }

    /* The whole block must call it, as it has the barrier behind which the sums are whole. */
    __device__ __forceinline__ void finish(const stream_job &job, stream_shared &shared) const {
        const cuda_product &p = job.product;
        const ending_note n = note;
        const float4 *slots = shared.slots() + n.slot + g();
        __syncthreads();
        if (n.terms == 0) return;
        const token_scaling scalings[2] = {shared.scalings[token_of(0)],
                                           shared.scalings[token_of(1)]};
        float values[2][2] = {};
        int left = n.terms;
#pragma unroll 1
        do {
#pragma unroll
            for (int k = 0; k < TERMS_AT_ONCE; k++, slots += n.term_slots) {
                float4 sums = *slots; /* any at all, for a token that is not there */
                if (k >= left) continue;
                values[0][0] += sums.x, values[0][1] += sums.y;
                values[1][0] += sums.z, values[1][1] += sums.w;
            }
        } while ((left -= TERMS_AT_ONCE) > 0);
        auto each = [&](auto body) {
#pragma unroll
            for (int i = 0; i < 4; i++) body(values[i / 2][i % 2], i / 2, i % 2);
        };
        auto writes = [&](int i, int side) { return g() + side * CUDA_SIDE < n.rooms[i]; };
        each([&](float &x, int i, int side) { x = x * scalings[i].factor + biases[i][side]; });
        float of_values[2] = {}, of_halves[2] = {};
        auto stage = [&](float x, int i, int side, float gain) {
            x = writes(i, side) ? x : 0.0F;
            float staged = x * gain * scalings[i].stretch;
            int at = g() / 2 * n.half_jump + g() % 2;
            store_if(writes(i, side), n.halves[i] + at + side * WORD_LINES * LINE,
                     half_bits(staged));
            of_values[i] += x * x, of_halves[i] += staged * staged;
        };
        int token = token_of(g() % 2);

        if (job.ending >= ENDS_IN_GATE) {
            if (job.ending == ENDS_IN_GATE) {
#pragma unroll
                for (int i = 0; i < 2; i++)
                    stage(activate(p.activation, values[i][0], values[i][1]), i, 0, 1.0F);
            } else {
                each([&](float x, int i, int side) {
                    stage(activate(p.activation, others[i][side], x), i, side, 1.0F);
                });
            }
            float squares = add_over_strip(of_halves[0], of_halves[1]);
            if (g() < 2) atomicMax(&shared.peaks[token], __float_as_uint(squares));
            return;
        }
        each([&](float &x, int i, int side) {
            x += others[i][side];
            store_if(writes(i, side), n.outs[i] + g() + side * CUDA_SIDE, x);
        });
        if (job.ending == ENDS_PLAINLY) return;
        each([&](float x, int i, int side) {
            stage(x, i, side, p.output.gains ? gains[side] : 1.0F);
        });
        store_if(g() < 2 && token < p.tokens, n.squares + g() * p.output.parts,
                 make_float2(add_over_strip(of_values[0], of_values[1]),
                             add_over_strip(of_halves[0], of_halves[1])));
    }
};
