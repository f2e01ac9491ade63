/* Reading a cell of a repacked matrix. matrix.h describes the layout. */
#pragma once

#include "backends/cuda/kernels/mma.cuh"

/* A cell is multiplied in steps of 16 columns, four from each lane of a row. */
constexpr int STEPS = CUDA_SLICE / 16;

/* A matrix's codes and, unless that is SCALES_NONE, its scales. */
template <cuda_codes Codes, cuda_scales Scales = SCALES_NONE> struct cell_kind {
    static constexpr cuda_codes CODES = Codes;
    static constexpr cuda_scales SCALES = Scales;
};

/* Q4_K and Q6_K, which most files are made of, have kinds of their own. */
template <class Body>
__device__ __forceinline__ void with_kind_of_codes(const cuda_matrix &m, Body body) {
    if (m.codes == CODES_4 && m.scales == SCALES_GROUP_AND_MIN)
        return body(cell_kind<CODES_4, SCALES_GROUP_AND_MIN>());
    if (m.codes == CODES_6 && m.scales == SCALES_TWO_GROUPS)
        return body(cell_kind<CODES_6, SCALES_TWO_GROUPS>());
    switch (m.codes) {
    case CODES_2: return body(cell_kind<CODES_2>());
    case CODES_3: return body(cell_kind<CODES_3>());
    case CODES_4: return body(cell_kind<CODES_4>());
    case CODES_5: return body(cell_kind<CODES_5>());
    case CODES_6: return body(cell_kind<CODES_6>());
    case CODES_8: return body(cell_kind<CODES_8>());
    case CODES_TABLE: return body(cell_kind<CODES_TABLE>());
    case CODES_E2M1: return body(cell_kind<CODES_E2M1>());
    case CODES_E4M3: return body(cell_kind<CODES_E4M3>());
    case CODES_F16: return body(cell_kind<CODES_F16>());
    case CODES_BOOK: return;
    }
}

/* Calls `body` with the matrix's kind. A kernel serves either codebooks or all the rest, so that
 * neither crowds the other out of the registers and the instruction caches. */
template <bool Books, class Body>
__device__ __forceinline__ void with_kind(const cuda_matrix &m, Body body) {
    if constexpr (Books)
        body(cell_kind<CODES_BOOK>());
    else
        with_kind_of_codes(m, body);
}

/* ---- Arithmetic on two numbers: in f16 for products, or in floats, which lose nothing ---- */

struct half_pair {
    unsigned bits;

    __device__ static half_pair of_halves(unsigned bits) { return {bits}; }
    __device__ static half_pair of_floats(float x, float y) { return {pack_halves(x, y)}; }
    __device__ half_pair firsts() const { return {both_low(bits)}; }
    __device__ half_pair seconds() const { return {both_high(bits)}; }
    __device__ half_pair times(half_pair b) const { return {multiply_halves(bits, b.bits)}; }
    __device__ half_pair times(half_pair b, half_pair plus) const {
        return {fma_halves(bits, b.bits, plus.bits)};
    }
};

struct float_pair {
    float x, y;

    __device__ static float_pair of_halves(unsigned bits) {
        return {low_half(bits), low_half(bits >> 16)};
    }
    __device__ static float_pair of_floats(float x, float y) { return {x, y}; }
    __device__ float_pair firsts() const { return {x, x}; }
    __device__ float_pair seconds() const { return {y, y}; }
    __device__ float_pair times(float_pair b) const { return {x * b.x, y * b.y}; }
    __device__ float_pair times(float_pair b, float_pair plus) const {
        return {fmaf(x, b.x, plus.x), fmaf(y, b.y, plus.y)};
    }
};

/* Constants, as the bits of an f16. */
__host__ __device__ constexpr unsigned power_of_two(int exponent) {
    return exponent >= -14 ? (exponent + 15) << 10 : 1 << (exponent + 24);
}
constexpr unsigned NEGATIVE = 0x8000, BOTH_HALVES = 0x10001;

/* ---- Scales ---- */

/* A weight is its code times a scale, plus an offset. */
template <class Pair> struct chunk_scales {
    Pair scales, offsets; /* of the first 16 columns, and of the second */
};

/* What a lane reads the scales of one of its sides from. */
template <class Pair> struct scale_reader {
    const cuda_matrix &matrix;
    const uint8_t *start, *blocks;
    int lane, side;

    template <class T> __device__ static T read(const uint8_t *from, int index) {
        return reinterpret_cast<const T *>(from)[index];
    }
    __device__ unsigned groups() const { return read<unsigned>(start, lane); }
    __device__ Pair own_half(unsigned word) const {
        return side ? Pair::of_halves(word).seconds() : Pair::of_halves(word).firsts();
    }
    __device__ Pair block_scale() const { return own_half(read<unsigned>(blocks, lane / 4)); }
    __device__ unsigned own_word(const uint8_t *from, int index) const {
        uint2 sides = read<uint2>(from, index);
        return side ? sides.y : sides.x;
    }
    __device__ Pair block_scale_and_min() const {
        return Pair::of_halves(own_word(blocks, lane / 4));
    }

    /* A byte at the foot of the f16 1024 adds itself to it. */
    __device__ static Pair raised(unsigned word, unsigned first, unsigned second) {
        return Pair::of_halves(__byte_perm(word, 0x64, 0x4040 | first | second << 8));
    }
    template <int First, int Second> __device__ static Pair lowered(Pair x, unsigned zero = 0) {
        return x.times(
            Pair::of_halves(power_of_two(First) | power_of_two(Second) << 16),
            Pair::of_halves((power_of_two(First + 10) | power_of_two(Second + 10) << 16) +
                            (NEGATIVE + zero) * BOTH_HALVES));
    }

    /* Each of these gives a whole chunk's scale, and then its offset. */

    __device__ Pair plain(bool is_wide) const {
        int index = lane >> matrix.group_shift;
        const uint8_t *mins = start + matrix.mins_at; /* or the scales again */
        unsigned factors = matrix.offset_factors;
        if (matrix.zero_points_at) factors |= start[matrix.zero_points_at + 2 * index + side] << 16;
        if (is_wide)
            return Pair::of_floats(__uint_as_float(own_word(start, index)),
                                   __uint_as_float(own_word(mins, index)))
                .times(Pair::of_halves(factors));
        unsigned both = __byte_perm(read<unsigned>(start, index), read<unsigned>(mins, index),
                                    side ? 0x7632 : 0x5410);
        return Pair::of_halves(both).times(Pair::of_halves(factors));
    }
    __device__ Pair group_and_min() const {
        return lowered<0, -CUDA_MIN_LIFT>(raised(groups(), side, 2 + side))
            .times(block_scale_and_min());
    }
    __device__ Pair one_group() const {
        Pair group = lowered<0, 0>(raised(read<uint16_t>(start, lane), side, side), 128);
        return group.times(block_scale()).times(Pair::of_halves(matrix.offset_factors));
    }

    /* And these tell a chunk's halves apart. */

    __device__ chunk_scales<Pair> nibbles() const {
        auto nibble = [&](int index) {
            return Pair::of_halves((groups() >> (8 * side + 4 * index) & 15 * BOTH_HALVES) |
                                   power_of_two(10) * BOTH_HALVES);
        };
        Pair block = block_scale_and_min();
        return {lowered<0, 0>(nibble(0)).times(block.firsts()),
                lowered<-CUDA_MIN_LIFT, -CUDA_MIN_LIFT>(nibble(1)).times(block.seconds())};
    }
    __device__ chunk_scales<Pair> two_groups() const {
        Pair scales = lowered<0, 0>(raised(groups(), side, 2 + side), 128).times(block_scale());
        return {scales, scales.times(Pair::of_halves(matrix.offset_factors).seconds())};
    }
    __device__ Pair exponent() const {
        return Pair::of_halves(__byte_perm(read<uint16_t>(start, lane), 0, side ? 0x1414 : 0x0404));
    }
    __device__ Pair two_e4m3() const {
        unsigned bytes = side ? groups() : groups() << 8;
        float block = __uint_as_float(own_word(blocks, lane / 4));
        return Pair::of_halves((bytes & NEGATIVE * BOTH_HALVES) | (bytes >> 1 & 0x3f803f80U))
            .times(Pair::of_floats(block, block));
    }
};

/* ---- A cell ---- */

/* A lane's part of one. Only that of codebook_cell.cuh needs the last argument. */
template <class Kind, class Pair = half_pair> struct cell {
    static constexpr cuda_codes Codes = Kind::CODES;
    static constexpr cuda_scales Scales = Kind::SCALES;
    static constexpr int BITS = cuda_code_bits(Codes), WHOLE = 16 / BITS, SPARE = 16 % BITS;
    /* Integers are masked where they lie within an f16's ten bits, and their scale makes up. */
    static constexpr int PLACES = Codes > CODES_8 ? 1 : lesser(10 / BITS, 4);
    static constexpr bool IS_HALVED =
        Codes == CODES_2 || Codes == CODES_3 || Codes == CODES_6 || Codes == CODES_E2M1;
    using reader = scale_reader<Pair>;

    const cuda_matrix &matrix;
    unsigned words[2 * BITS];
    /* [side][place]. Unless it is halved, the first place also has the offset. */
    Pair scales[2][PLACES], offsets[2];

    __device__ __forceinline__ cell(const cuda_matrix &matrix, const uint8_t *window, int slice,
                                    int lane, const uint8_t *)
        : matrix(matrix) {
        constexpr bool IS_USUAL = Scales == SCALES_GROUP_AND_MIN || Scales == SCALES_TWO_GROUPS;
        int cell_bytes = IS_USUAL ? (BITS * 8 + 4) * WARP : matrix.cell_bytes;
        int block_bytes =
            IS_USUAL ? CUDA_STRIP * (Scales == SCALES_TWO_GROUPS ? 2 : 4) : matrix.block_bytes;
        bool is_second = Codes != CODES_8 && Codes < CODES_E4M3 && slice & 1;
        const uint8_t *codes = window + (is_second ? block_bytes : 0);
#pragma unroll
        for (int i = 0; i < BITS / 2; i++) {
            uint4 four = reinterpret_cast<const uint4 *>(codes)[i * WARP + lane];
            words[4 * i] = four.x, words[4 * i + 1] = four.y;
            words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
        }
        if constexpr (BITS % 2) {
            uint2 two = reinterpret_cast<const uint2 *>(codes)[(BITS - 1) * WARP + lane];
            words[2 * BITS - 2] = two.x, words[2 * BITS - 1] = two.y;
        }
        const uint8_t *start = codes + BITS * 8 * WARP;
        const uint8_t *blocks = window + (is_second ? 0 : cell_bytes);
        if constexpr (Codes != CODES_F16)
            read_scales({matrix, start, blocks, lane, 0}, {matrix, start, blocks, lane, 1});
#pragma unroll
        for (int i = 2; i < 2 * PLACES; i++)
            scales[i % 2][i / 2] =
                scales[i % 2][0].times(Pair::of_halves(power_of_two(-i / 2 * BITS) * BOTH_HALVES));
    }

    __device__ __forceinline__ void set(int side, chunk_scales<Pair> halves) {
        scales[side][0] = halves.scales, offsets[side] = halves.offsets;
    }
    __device__ __forceinline__ void set(int side, Pair scale_and_offset) {
        if (IS_HALVED) return set(side, {scale_and_offset.firsts(), scale_and_offset.seconds()});
        scales[side][0] = scale_and_offset;
    }

    /* Only the forms that such codes can have are compiled. */
    __device__ __forceinline__ void read_scales(const reader &upper, const reader &lower) {
        auto both = [&](auto form) { set(0, form(upper)), set(1, form(lower)); };
        cuda_scales form = Scales == SCALES_NONE ? matrix.scales : Scales;
        if (Codes == CODES_E2M1 && form == SCALES_EXPONENT)
            both([](const reader &r) { return chunk_scales<Pair>{r.exponent(), {}}; });
        else if (Codes == CODES_E2M1)
            both([](const reader &r) { return chunk_scales<Pair>{r.two_e4m3(), {}}; });
        else if ((Codes == CODES_5 || Scales != SCALES_NONE) && form == SCALES_GROUP_AND_MIN)
            both([](const reader &r) { return r.group_and_min(); });
        else if ((Codes == CODES_3 || Scales != SCALES_NONE) && form == SCALES_TWO_GROUPS)
            both([](const reader &r) { return r.two_groups(); });
        else if (Codes == CODES_2 && form == SCALES_NIBBLES)
            both([](const reader &r) { return r.nibbles(); });
        else if (Codes == CODES_TABLE && form == SCALES_ONE_GROUP)
            both([](const reader &r) { return r.one_group(); });
        else if (Codes == CODES_E4M3 || (Codes != CODES_TABLE && form == SCALES_F32))
            both([](const reader &r) { return r.plain(true); });
        else
            both([](const reader &r) { return r.plain(false); });
    }

    /* A permutation picks among eight bytes, so one looks in each half of the table and a third
     * chooses between them. */
    __device__ __forceinline__ unsigned look_up(unsigned indexes) const {
        return __byte_perm(__byte_perm(matrix.table[0], matrix.table[1], indexes & 0x7777),
                           __byte_perm(matrix.table[2], matrix.table[3], indexes & 0x7777),
                           0x3210 | (indexes & 0x8888) >> 1);
    }

    /* Code `index` of those that are made of the words' spare bits. */
    __device__ __forceinline__ unsigned gather(int side, int index) const {
        unsigned codes = 0;
#pragma unroll
        for (int i = 0; i < BITS; i++) {
            int at = i * SPARE - index * BITS; /* in the code, of this word's first spare bit */
            int low = greater(at, 0), high = lesser(at + SPARE, BITS);
            if (low < high)
                codes |= words[2 * i + side] >> (16 - SPARE - at) &
                         ((1U << high) - (1U << low)) * BOTH_HALVES;
        }
        return codes;
    }

    __host__ __device__ static constexpr int place_of(int p) {
        return p < WHOLE * BITS ? p % WHOLE % PLACES : 0;
    }

    /* Columns 2 p and 2 p + 1 of the chunk, as f16. */
    __device__ __forceinline__ unsigned codes_of(int side, int p) const {
        if (p >= WHOLE * BITS) return gather(side, p - WHOLE * BITS);
        unsigned word = words[p / WHOLE * 2 + side];
        int field = p % WHOLE;
        if (Codes == CODES_F16) return word;
        if (Codes == CODES_E2M1 || Codes == CODES_E4M3) {
            int at = cuda_magnitude_at(Codes, 0);
            unsigned magnitudes = ((1U << (BITS - 1)) - 1) * BOTH_HALVES << at;
            return (word << (15 - cuda_sign_at(Codes, field)) & NEGATIVE * BOTH_HALVES) |
                   (word << (at - cuda_magnitude_at(Codes, field)) & magnitudes);
        }
        if (Codes == CODES_TABLE) word = look_up(word >> field / 2 * 16);
        if (Codes == CODES_TABLE || Codes == CODES_8)
            return p % 2 ? __byte_perm(word, 0, 0x4341) : word & 0xff * BOTH_HALVES;
        return word >> (field - place_of(p)) * BITS & ((1U << BITS) - 1) * BOTH_HALVES
                                                          << place_of(p) * BITS;
    }

    /* The same, as weights in their side's unit. */
    __device__ __forceinline__ Pair weights(int side, int p) const {
        Pair codes = Pair::of_halves(codes_of(side, p));
        if (Codes == CODES_F16) return codes;
        bool is_second = IS_HALVED && p >= CUDA_CHUNK / 4;
        const Pair &scale = scales[side][place_of(p)];
        Pair factor = is_second ? scale.seconds() : scale.firsts();
        if (Codes == CODES_E2M1 || Codes == CODES_E4M3) return codes.times(factor);
        if (!IS_HALVED) return codes.times(factor, scales[side][0].seconds());
        return codes.times(factor, is_second ? offsets[side].seconds() : offsets[side].firsts());
    }
};

/* The first operand of a tensor-core product. */
template <class Kind>
__device__ __forceinline__ void operand_of(const cell<Kind> &from, int step, unsigned (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = from.weights(i % 2, 2 * step + i / 2).bits;
}

/* A byte for each side of a strip, which is counted over all experts. */
__device__ __forceinline__ unsigned units_of(const cuda_matrix &matrix, unsigned strip) {
    return __ldg(reinterpret_cast<const unsigned short *>(matrix.units) + strip);
}

__device__ __forceinline__ float unit_in(unsigned units, int side) {
    return __uint_as_float((units >> 8 * side & 0xff) << 23);
}
