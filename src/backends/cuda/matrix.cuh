/* Reading a repacked matrix. kernels.h describes the layouts. */
#pragma once

#include "backends/cuda/mma.cuh"

/* A piece is eight columns, a quarter of a chunk. */
constexpr int PIECE = 8, CHUNK_PIECES = CUDA_CHUNK / PIECE;

__host__ __device__ constexpr bool holds_integers(cuda_layout l) { return l < LAYOUT_E4M3; }
__host__ __device__ constexpr bool has_scales(cuda_layout l) { return l < LAYOUT_F16; }
/* Whether the halves of a chunk may be scaled differently. */
__host__ __device__ constexpr bool is_halved(cuda_layout l) {
    return l == LAYOUT_CODES2 || l == LAYOUT_CODES3 || l == LAYOUT_CODES6 || l == LAYOUT_TABLE4;
}
/* A share is what a thread loads at once: a chunk, or as much of one as fits in 32 bytes. */
__host__ __device__ constexpr int chunk_shares(cuda_layout l) {
    return has_scales(l) ? 1 : l == LAYOUT_F32 ? 4 : 2;
}
__host__ __device__ constexpr int share_pieces(cuda_layout l) {
    return CHUNK_PIECES / chunk_shares(l);
}
/* Of the first plane. */
__host__ __device__ constexpr int share_bytes(cuda_layout l) {
    return l <= LAYOUT_CODES3 ? 8 : l <= LAYOUT_CODES6 || l == LAYOUT_TABLE4 ? 16 : 32;
}

template <cuda_layout Layout> struct layout_constant {
    static constexpr cuda_layout value = Layout;
};

/* Calls `body` with the layout as a compile-time constant. */
template <class Body> __device__ __forceinline__ void with_layout(cuda_layout layout, Body body) {
    switch (layout) {
    case LAYOUT_CODES2: body(layout_constant<LAYOUT_CODES2>()); break;
    case LAYOUT_CODES3: body(layout_constant<LAYOUT_CODES3>()); break;
    case LAYOUT_CODES4: body(layout_constant<LAYOUT_CODES4>()); break;
    case LAYOUT_CODES5: body(layout_constant<LAYOUT_CODES5>()); break;
    case LAYOUT_CODES6: body(layout_constant<LAYOUT_CODES6>()); break;
    case LAYOUT_CODES8: body(layout_constant<LAYOUT_CODES8>()); break;
    case LAYOUT_TABLE4: body(layout_constant<LAYOUT_TABLE4>()); break;
    case LAYOUT_E4M3: body(layout_constant<LAYOUT_E4M3>()); break;
    case LAYOUT_F16: body(layout_constant<LAYOUT_F16>()); break;
    case LAYOUT_BF16: body(layout_constant<LAYOUT_BF16>()); break;
    case LAYOUT_F32: body(layout_constant<LAYOUT_F32>()); break;
    }
}

/* ---- Strips ---- */

/* Of the strip that holds an expert's row. Past the edge, of its last. */
__device__ __forceinline__ size_t strip_index(const cuda_matrix &matrix, int expert, int row) {
    return (size_t)expert * pieces_in(matrix.rows, CUDA_STRIP) +
           lesser(row, matrix.rows - 1) / CUDA_STRIP;
}

__device__ __forceinline__ const uint8_t *strip_of(const cuda_matrix &matrix, int expert, int row) {
    return matrix.strips + strip_index(matrix, expert, row) * matrix.strip_bytes;
}

__device__ __forceinline__ float unit_of(const cuda_matrix &matrix, int expert, int row) {
    return __uint_as_float((unsigned)__ldg(matrix.units + strip_index(matrix, expert, row)) << 23);
}

/* Of a power of two. */
__device__ __forceinline__ float inverse_of(float unit) {
    return __uint_as_float((254U << 23) - __float_as_uint(unit));
}

__device__ __forceinline__ unsigned cell_offset(const cuda_plane &plane, int chunk, int row) {
    return plane.start + ((chunk >> plane.shift) * CUDA_STRIP + row) * plane.bytes;
}

/* A warp asks for a strip's chunks from `first` up to `end`, and does not wait for them. */
__device__ __forceinline__ void prefetch_chunks(const cuda_matrix &matrix, const uint8_t *strip,
                                                int first, int end) {
    constexpr int STRIDE = 64;
    auto ask = [&](const cuda_plane &plane) {
        unsigned stop = cell_offset(plane, end - 1, CUDA_STRIP);
#pragma unroll 1
        for (unsigned at = cell_offset(plane, first, 0) + threadIdx.x % WARP * STRIDE; at < stop;
             at += WARP * STRIDE)
            prefetch_to_l2(strip + at);
    };
    if (first >= end) return;
    ask({0, chunk_shares(matrix.layout) * share_bytes(matrix.layout), 0});
    ask(matrix.high_bits);
    ask(matrix.scales);
    ask(matrix.groups);
}

/* ---- Loading, which is apart from unpacking so that several loads can be in flight ---- */

struct packed_share {
    unsigned words[8]; /* the first plane's, and from the fifth the high bits */
    unsigned scales, groups;
};

template <int Bytes> __device__ __forceinline__ void read_words(const uint8_t *from, unsigned *to) {
    if constexpr (Bytes == 16) {
        uint4 four = __ldg(reinterpret_cast<const uint4 *>(from));
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    } else if constexpr (Bytes == 8) {
        uint2 two = __ldg(reinterpret_cast<const uint2 *>(from));
        to[0] = two.x, to[1] = two.y;
    } else {
        to[0] = __ldg(reinterpret_cast<const unsigned *>(from));
    }
}

/* `row` counts within the strip. Small cells are read with the neighbours in their word, so that
 * one instruction serves cells of any size. Even an empty plane is read: nvcc follows a load that
 * has a condition with a move, which waits for it. */
template <cuda_layout Layout>
__device__ __forceinline__ packed_share load_share(const cuda_matrix &matrix, const uint8_t *strip,
                                                   int row, int share) {
    constexpr int BYTES = share_bytes(Layout), CELL = lesser(BYTES, 16);
    constexpr int HIGH = Layout == LAYOUT_CODES6                              ? 8
                         : Layout == LAYOUT_CODES3 || Layout == LAYOUT_CODES5 ? 4
                                                                              : 0;
    packed_share packed = {};
    const uint8_t *values = strip + (unsigned)(share * CUDA_STRIP * BYTES + row * CELL);
    read_words<CELL>(values, packed.words);
    if constexpr (BYTES > CELL) read_words<CELL>(values + CUDA_STRIP * CELL, packed.words + 4);
    if constexpr (HIGH > 0)
        read_words<HIGH>(strip + cell_offset({matrix.high_bits.start, HIGH, 0}, share, row),
                         packed.words + 4);
    if constexpr (has_scales(Layout))
        read_words<4>(strip + (cell_offset(matrix.scales, share, row) & ~3U), &packed.scales);
    if constexpr (holds_integers(Layout))
        read_words<4>(strip + (cell_offset(matrix.groups, share, row) & ~3U), &packed.groups);
    return packed;
}

/* ---- Scales ---- */

/* The 8-bit floats in bytes 1 and 3, as f16 of 1/256 their value. */
__device__ __forceinline__ unsigned halves_of_e4m3(unsigned word) {
    return (word & 0x80008000U) | (word >> 1 & 0x3f803f80U);
}

/* In each half of a chunk, value = scale * (code - zero) - minimum. */
struct chunk_scaling {
    float scale[2], minimum[2];
};

template <cuda_layout Layout>
__device__ __forceinline__ chunk_scaling scaling_of(const cuda_matrix &matrix, int row,
                                                    const packed_share &packed) {
    if (!has_scales(Layout)) return {};
    if (Layout == LAYOUT_E4M3) {
        float scale = 256.0F * __uint_as_float(packed.scales);
        return {{scale, scale}, {}};
    }
    const cuda_scaling &how = matrix.scaling;
    unsigned scales = packed.scales >> (row * matrix.scales.bytes & 3) * 8;
    unsigned groups = packed.groups >> (row * matrix.groups.bytes & 3) * 8;
    auto pick_scale = [&](unsigned pick, unsigned beyond) {
        unsigned bits = __byte_perm(scales, beyond, pick);
        if (Layout == LAYOUT_TABLE4 && how.scale_form == SCALES_EXPONENT)
            bits = bits >> 25 ? (bits >> 1) - (1 << 23) : 1 << (21 + (bits >> 24)); /* subnormal */
        return how.scale_form == SCALES_F16 ? low_half(bits >> 16) : __uint_as_float(bits);
    };
    if (Layout == LAYOUT_CODES2 && how.group_form == GROUPS_NIBBLES)
        groups = (groups & 0x0f0f) | 0x8080 | (groups & 0xf0f0) << 12;
    /* A byte at the foot of the float 2^23 adds itself to it. The constant's bytes are those of
     * CUDA_NO_GROUP_MIN, zero, CUDA_NO_GROUP_SCALE and that exponent. */
    auto pick_byte = [&](unsigned at, float bias) {
        return __uint_as_float(__byte_perm(groups, 0x4b810001U, 0x7550 | at)) - (0x1p23F + bias);
    };
    float scale = pick_scale(how.scale_pick, 0);
    float min_scale = Layout == LAYOUT_TABLE4
                          ? 0.0F
                          : pick_scale(how.min_scale_pick, packed.groups & how.wide_min_mask);
    chunk_scaling scaling = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float group = pick_byte(how.group_scale_at[is_halved(Layout) ? half : 0], 128.0F);
        if (Layout == LAYOUT_TABLE4 && how.group_form == GROUPS_E4M3)
            group = 256.0F * low_half(halves_of_e4m3(half ? groups : groups << 8));
        scaling.scale[half] = scale * group;
        if (Layout != LAYOUT_TABLE4)
            scaling.minimum[half] =
                min_scale * pick_byte(how.group_min_at[Layout == LAYOUT_CODES2 ? half : 0], 0.0F);
    }
    return scaling;
}

/* ---- Codes ---- */

/* The codes of the four lowest indexes. A permutation picks among eight bytes, so one looks in each
 * half of the table and a third chooses between them. */
__device__ __forceinline__ unsigned look_up(const uint32_t (&table)[4], unsigned indexes) {
    return __byte_perm(__byte_perm(table[0], table[1], indexes & 0x7777),
                       __byte_perm(table[2], table[3], indexes & 0x7777),
                       0x3210 | (indexes & 0x8888) >> 1);
}

/* High nibbles are left where they lie, so a half's codes come multiplied by this. */
__host__ __device__ constexpr int code_step(cuda_layout layout, int half) {
    return layout == LAYOUT_CODES4 && half ? 16 : 1;
}

/* Word w of a chunk: columns 4w, 4w + 2, 4w + 1 and 4w + 3. */
template <cuda_layout Layout>
__device__ __forceinline__ unsigned code_word(const cuda_matrix &matrix, const packed_share &packed,
                                              int w) {
    const unsigned *low = packed.words, *high = packed.words + 4;
    if (share_bytes(Layout) == 32) return low[w];
    if (Layout == LAYOUT_TABLE4) return look_up(matrix.table, low[w / 2] >> w % 2 * 16);
    if (Layout == LAYOUT_CODES4) return low[w % 4] & 0x0f0f0f0fU << w / 4 * 4;
    unsigned word = share_bytes(Layout) == 8 ? low[w / 4] >> w % 4 * 2 & 0x03030303U
                                             : low[w % 4] >> w / 4 * 4 & 0x0f0f0f0fU;
    if (Layout == LAYOUT_CODES3) word |= (high[0] >> w & 0x01010101U) << 2;
    if (Layout == LAYOUT_CODES5) word |= (high[0] >> w & 0x01010101U) << 4;
    if (Layout == LAYOUT_CODES6) word |= (high[w / 4] >> w % 4 * 2 & 0x03030303U) << 4;
    return word;
}

/* Columns 2i and 2i + 1 of a chunk, in 16 bits each: integers, or f16 for 8-bit floats. */
template <cuda_layout Layout>
__device__ __forceinline__ unsigned code_pair(const cuda_matrix &matrix, const packed_share &packed,
                                              int i) {
    unsigned word = code_word<Layout>(matrix, packed, i / 2);
    if (Layout == LAYOUT_E4M3) return halves_of_e4m3(i % 2 ? word : word << 8);
    /* The compiler folds the second form's mask into that of the nibbles. */
    if (i % 2 && Layout != LAYOUT_CODES4) return __byte_perm(word, 0, 0x4341);
    return word >> i % 2 * 8 & 0x00ff00ffU;
}

/* ---- Values ---- */

/* Column i of a share, exactly. */
template <cuda_layout Layout>
__device__ __forceinline__ float value_in(const cuda_matrix &matrix, const packed_share &packed,
                                          const chunk_scaling &scaling, int i) {
    if (Layout == LAYOUT_F32) return __uint_as_float(packed.words[i % 8]);
    unsigned pair =
        has_scales(Layout) ? code_pair<Layout>(matrix, packed, i / 2) : packed.words[i / 2 % 8];
    if (Layout == LAYOUT_BF16) return __uint_as_float(i % 2 ? pair & 0xffff0000U : pair << 16);
    unsigned bits = pair >> i % 2 * 16 & 0xffff;
    int half = i / (CUDA_CHUNK / 2);
    if (Layout == LAYOUT_F16) return low_half(bits);
    if (Layout == LAYOUT_E4M3) return scaling.scale[0] * low_half(bits);
    return scaling.scale[half] * ((float)(bits / code_step(Layout, half)) - matrix.scaling.zero) -
           scaling.minimum[half];
}

/* Turns a share into f16, in its strip's units. The bits of an integer code are those of the
 * subnormal f16 code * 2^-24, so one multiply-add gives two weights. */
template <cuda_layout Layout> struct half_scaling {
    unsigned scale[2], offset[2]; /* each twice over */
    float stretch;

    half_scaling() = default;
    __device__ __forceinline__ half_scaling(const cuda_matrix &matrix, int row,
                                            const packed_share &packed, float inverse_unit)
        : stretch(inverse_unit) {
        chunk_scaling from = scaling_of<Layout>(matrix, row, packed);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float step = from.scale[half] * stretch;
            float lift = holds_integers(Layout) ? 0x1p24F / code_step(Layout, half) : 1.0F;
            float shift = -step * matrix.scaling.zero - from.minimum[half] * stretch;
            scale[half] = pack_halves(step * lift, step * lift);
            offset[half] = holds_integers(Layout) ? pack_halves(shift, shift) : 0;
        }
    }

    /* Columns 2i and 2i + 1 of the share. */
    __device__ __forceinline__ unsigned pair(const cuda_matrix &matrix, const packed_share &packed,
                                             int i) const {
        if (Layout == LAYOUT_F16) return packed.words[i % 8];
        if (has_scales(Layout))
            return fma_halves(code_pair<Layout>(matrix, packed, i), scale[i / 8], offset[i / 8]);
        return pack_halves(value_in<Layout>(matrix, packed, {}, 2 * i) * stretch,
                           value_in<Layout>(matrix, packed, {}, 2 * i + 1) * stretch);
    }
};
