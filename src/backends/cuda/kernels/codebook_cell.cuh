/* Reading a cell of records, which matrix.h describes. Each form has a few instructions of its own,
 * which look its entries up. From there on they all share their code. */
#pragma once

#include "backends/cuda/kernels/cell.cuh"

/* A lane's two records. */
template <cuda_form Form> struct record_pair {
    static constexpr int BYTES = cuda_record_bytes(cuda_record_of(Form));
    unsigned words[2][pieces_in(BYTES, 4)] = {};

    __device__ __forceinline__ record_pair(const uint8_t *records, int lane) {
        constexpr int WHOLE = BYTES / 4;
#pragma unroll
        for (int i = 0; i < WHOLE; i++) {
            uint2 sides = reinterpret_cast<const uint2 *>(records)[i * WARP + lane];
            words[0][i] = sides.x, words[1][i] = sides.y;
        }
        if constexpr (BYTES % 4 != 0) {
            const uint8_t *twos = records + WHOLE * 8 * WARP, *ones = twos + (BYTES & 2) * 2 * WARP;
            unsigned two = BYTES & 2 ? reinterpret_cast<const unsigned *>(twos)[lane] : 0;
            unsigned one = BYTES & 1 ? reinterpret_cast<const uint16_t *>(ones)[lane] : 0;
            words[0][WHOLE] = BYTES & 2 ? __byte_perm(two, one, 0x6410) : one;
            words[1][WHOLE] = BYTES & 2 ? __byte_perm(two, one, 0x6532) : one >> 8;
        }
    }

    __device__ __forceinline__ unsigned field(int side, int at, int bits) const {
        unsigned value = words[side][at / 32] >> at % 32;
        if (at % 32 + bits > 32) value |= words[side][at / 32 + 1] << (32 - at % 32);
        return value & ((1U << bits) - 1);
    }

    /* The eighth signs belong in the top four bits. */
    __device__ __forceinline__ unsigned even_signs(int side) const {
        unsigned stored = field(side, 0, 28), folded = stored ^ stored << 16;
        folded ^= folded << 8;
        return stored | ((folded ^ folded << 4) & 0xf0000000U);
    }
};

template <class Pair> struct cell<cell_kind<CODES_BOOK>, Pair> {
    static constexpr unsigned ALL_BYTES = 0x01010101;
    unsigned bytes[2][CUDA_CHUNK / 4], signs[2];
    unsigned groups[2]; /* the scales of a chunk's halves, in a word's halves */
    unsigned blocks;    /* both sides' f16 */
    Pair scales[2], offsets[2];

    template <cuda_form Form>
    __device__ __forceinline__ void look_up(const uint8_t *window, int slice, int lane,
                                            const uint8_t *book) {
        constexpr cuda_record R = cuda_record_of(Form);
        constexpr int INDEXES_AT = R.signs + R.shifts;
        constexpr int SCALES_AT = INDEXES_AT + R.indexes * R.index_bits;
        bool is_second = Form != FORM_SIGNS && slice & 1;
        const record_pair<Form> records(window + (is_second ? 2 * CUDA_STRIP : 0), lane);
        const uint8_t *after = window + (is_second ? 0 : 2 * WARP * records.BYTES);
        blocks = reinterpret_cast<const unsigned *>(after)[lane / 4];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            auto index = [&](int i) {
                return records.field(side, INDEXES_AT + i * R.index_bits, R.index_bits);
            };
            auto scale = [&](int i) {
                return records.field(side, SCALES_AT + i * R.scale_bits, R.scale_bits);
            };
#pragma unroll
            for (int i = 0; i < CUDA_CHUNK / 8; i++) {
                uint2 eight = {ALL_BYTES, ALL_BYTES};
                if constexpr (R.indexes == 4)
                    eight = reinterpret_cast<const uint2 *>(book)[index(i)];
                if constexpr (R.indexes == 8)
                    eight = {reinterpret_cast<const unsigned *>(book)[index(2 * i)],
                             reinterpret_cast<const unsigned *>(book)[index(2 * i + 1)]};
                unsigned shift = R.shifts ? records.field(side, R.signs + i * R.shifts / 4, 1) : 0;
                bytes[side][2 * i] = eight.x + shift * 2 * ALL_BYTES;
                bytes[side][2 * i + 1] = eight.y + shift * 2 * ALL_BYTES;
            }
            signs[side] = R.signs == 28 ? records.even_signs(side)
                          : R.signs     ? records.words[side][0]
                                        : 0;
            groups[side] = 0;
            if constexpr (R.scales > 0) groups[side] = scale(0) | scale(R.scales - 1) << 16;
        }
    }

    /* `book` has the codebook's entries, in any kind of memory. */
    __device__ __forceinline__ cell(const cuda_matrix &matrix, const uint8_t *window, int slice,
                                    int lane, const uint8_t *book) {
        switch (matrix.book.form) {
        case FORM_IQ1_S: look_up<FORM_IQ1_S>(window, slice, lane, book); break;
        case FORM_IQ1_M: look_up<FORM_IQ1_M>(window, slice, lane, book); break;
        case FORM_IQ2_XXS: look_up<FORM_IQ2_XXS>(window, slice, lane, book); break;
        case FORM_IQ2_XS: look_up<FORM_IQ2_XS>(window, slice, lane, book); break;
        case FORM_IQ2_S: look_up<FORM_IQ2_S>(window, slice, lane, book); break;
        case FORM_IQ3_XXS: look_up<FORM_IQ3_XXS>(window, slice, lane, book); break;
        case FORM_IQ3_S: look_up<FORM_IQ3_S>(window, slice, lane, book); break;
        case FORM_TERNARY: look_up<FORM_TERNARY>(window, slice, lane, book); break;
        default: look_up<FORM_SIGNS>(window, slice, lane, book);
        }
        /* 2 s + 1 is 2 (1024 + s) - 2047, with no rounding. */
        const Pair two = Pair::of_halves(power_of_two(1) * BOTH_HALVES);
        const Pair less = Pair::of_halves((NEGATIVE + power_of_two(11) - 1) * BOTH_HALVES);
        const Pair block = Pair::of_halves(blocks);
#pragma unroll
        for (int side = 0; side < 2; side++) {
            Pair raised = Pair::of_halves(groups[side] | power_of_two(10) * BOTH_HALVES);
            scales[side] = raised.times(two, less).times(side ? block.seconds() : block.firsts());
            offsets[side] = scales[side].times(Pair::of_halves(matrix.offset_factors).seconds());
        }
    }

    /* Columns 2 p and 2 p + 1. A byte below its sign is the subnormal f16 of that many 2^-24. */
    __device__ __forceinline__ Pair weights(int side, int p) const {
        unsigned tops = signs[side] << (7 - cuda_record_sign_at(p / 2 * 4)) & 0x80 * ALL_BYTES;
        Pair codes =
            Pair::of_halves(__byte_perm(bytes[side][p / 2], tops, p % 2 ? 0x7362 : 0x5140));
        if (p < CUDA_CHUNK / 4) return codes.times(scales[side].firsts(), offsets[side].firsts());
        return codes.times(scales[side].seconds(), offsets[side].seconds());
    }
};

/* Starts to copy a matrix's codebook to shared memory. The whole block must call it. */
template <int Threads>
__device__ __forceinline__ void copy_codebook(uint8_t *to, const cuda_matrix &matrix) {
#pragma unroll 1
    for (int at = threadIdx.x * 16; at < matrix.book.bytes; at += Threads * 16)
        copy_async(to + at, matrix.book.entries + at);
}
