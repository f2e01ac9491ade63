/* Reading a repacked matrix. kernels.h describes the layouts. */
#pragma once

#include "backends/cuda/common.cuh"

__host__ __device__ constexpr bool holds_codes(cuda_layout layout) { return layout < LAYOUT_F16; }

template <cuda_layout Layout> struct layout_constant {
    static constexpr cuda_layout value = Layout;
};

/* Calls `body` with the layout as a compile-time constant. */
template <class Body> __device__ __forceinline__ void with_layout(cuda_layout layout, Body body) {
    switch (layout) {
    case LAYOUT_CODES4: body(layout_constant<LAYOUT_CODES4>()); break;
    case LAYOUT_CODES5: body(layout_constant<LAYOUT_CODES5>()); break;
    case LAYOUT_CODES6: body(layout_constant<LAYOUT_CODES6>()); break;
    case LAYOUT_CODES8: body(layout_constant<LAYOUT_CODES8>()); break;
    case LAYOUT_TABLE4: body(layout_constant<LAYOUT_TABLE4>()); break;
    case LAYOUT_F16: body(layout_constant<LAYOUT_F16>()); break;
    case LAYOUT_BF16: body(layout_constant<LAYOUT_BF16>()); break;
    case LAYOUT_F32: body(layout_constant<LAYOUT_F32>()); break;
    }
}

template <class T> __device__ __forceinline__ T read_plane(const uint8_t *plane, size_t index) {
    return __ldg(reinterpret_cast<const T *>(plane) + index);
}

/* A chunk of codes as it was loaded. Loading is apart from unpacking so that several loads can be
 * in flight. */
struct packed_chunk {
    uint4 low, high;
    unsigned scales, groups;
};

/* value[i] = scale[i / 16] * code[i] - offset[i / 16], with four signed codes in a word. */
struct open_chunk {
    int words[8];
    float scale[2], offset[2];
};

template <cuda_layout Layout>
__device__ __forceinline__ packed_chunk load_chunk(const cuda_matrix &matrix, size_t chunk) {
    packed_chunk packed = {};
    packed.low = read_plane<uint4>(matrix.values, Layout == LAYOUT_CODES8 ? 2 * chunk : chunk);
    if (Layout == LAYOUT_CODES8) packed.high = read_plane<uint4>(matrix.values, 2 * chunk + 1);
    if (Layout == LAYOUT_CODES5) packed.high.x = read_plane<unsigned>(matrix.high_bits, chunk);
    if (Layout == LAYOUT_CODES6) {
        uint2 high = read_plane<uint2>(matrix.high_bits, chunk);
        packed.high.x = high.x;
        packed.high.y = high.y;
    }
    if (Layout == LAYOUT_TABLE4) {
        packed.scales = read_plane<unsigned char>(matrix.scales, chunk);
        return packed;
    }
    size_t block = chunk >> matrix.block_shift;
    packed.scales = matrix.has_mins ? read_plane<unsigned>(matrix.scales, block)
                                    : read_plane<unsigned short>(matrix.scales, block);
    packed.groups = matrix.groups ? read_plane<unsigned short>(matrix.groups, chunk) : 0x0101;
    return packed;
}

/* The codes of the four lowest indexes. A permutation picks among eight bytes, so one looks in each
 * half of the table and a third chooses between them. */
__device__ __forceinline__ unsigned look_up(const uint32_t (&table)[4], unsigned indexes) {
    return __byte_perm(__byte_perm(table[0], table[1], indexes & 0x7777),
                       __byte_perm(table[2], table[3], indexes & 0x7777),
                       0x3210 | (indexes & 0x8888) >> 1);
}

__device__ __forceinline__ open_chunk unpack_indexes(const cuda_matrix &matrix,
                                                     const packed_chunk &packed) {
    const unsigned indexes[4] = {packed.low.x, packed.low.y, packed.low.z, packed.low.w};
    unsigned exponent = packed.scales; /* the two lowest give subnormal numbers */
    float scale = __uint_as_float(exponent < 2 ? 0x00200000U << exponent : (exponent - 1) << 23);
    open_chunk chunk = {{}, {scale, scale}, {}};
#pragma unroll
    for (int w = 0; w < 8; w++)
        chunk.words[w] = (int)look_up(matrix.table, indexes[w / 2] >> 16 * (w % 2));
    return chunk;
}

template <cuda_layout Layout>
__device__ __forceinline__ open_chunk unpack_chunk(const cuda_matrix &matrix,
                                                   const packed_chunk &packed) {
    if (Layout == LAYOUT_TABLE4) return unpack_indexes(matrix, packed);
    const unsigned low[4] = {packed.low.x, packed.low.y, packed.low.z, packed.low.w};
    const unsigned high[4] = {packed.high.x, packed.high.y, packed.high.z, packed.high.w};
    open_chunk chunk;
#pragma unroll
    for (int w = 0; w < 8; w++) {
        unsigned word = low[w % 4] >> 4 * (w / 4) & 0x0f0f0f0fU;
        if (Layout == LAYOUT_CODES5) word |= (high[0] >> w & 0x01010101U) << 4;
        if (Layout == LAYOUT_CODES6) word |= (high[w / 4] >> 2 * (w % 4) & 0x03030303U) << 4;
        if (Layout == LAYOUT_CODES8) word = w < 4 ? low[w % 4] : high[w % 4];
        chunk.words[w] = (int)word;
    }
    constexpr bool halved = Layout == LAYOUT_CODES6;
    float minimum = halved ? 0.0F : low_half(packed.scales >> 16) * (float)(packed.groups >> 8);
#pragma unroll
    for (int side = 0; side < 2; side++) {
        chunk.scale[side] = low_half(packed.scales) * signed_byte(packed.groups, halved ? side : 0);
        chunk.offset[side] = chunk.scale[side] * (float)matrix.code_zero + minimum;
    }
    return chunk;
}

/* A piece is eight columns, a quarter of a chunk. */
constexpr int PIECE = 8, CHUNK_PIECES = CUDA_CHUNK / PIECE;

__device__ __forceinline__ void expand_codes(const open_chunk &chunk, int piece,
                                             float (&out)[PIECE]) {
#pragma unroll
    for (int i = 0; i < PIECE; i++)
        out[i] = chunk.scale[piece / 2] * signed_byte(chunk.words[2 * piece + i / 4], i % 4) -
                 chunk.offset[piece / 2];
}

template <cuda_layout Layout>
__device__ __forceinline__ void expand_16_bits(uint4 bits, float (&out)[PIECE]) {
    const unsigned pairs[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < PIECE; i++) {
        unsigned value = pairs[i / 2] >> 16 * (i % 2);
        out[i] = Layout == LAYOUT_F16 ? low_half(value) : __uint_as_float(value << 16);
    }
}

__device__ __forceinline__ void join_floats(float4 first, float4 second, float (&out)[PIECE]) {
    out[0] = first.x, out[1] = first.y, out[2] = first.z, out[3] = first.w;
    out[4] = second.x, out[5] = second.y, out[6] = second.z, out[7] = second.w;
}

template <cuda_layout Layout>
__device__ __forceinline__ void load_floats(const cuda_matrix &matrix, size_t piece,
                                            float (&out)[PIECE]) {
    if (Layout == LAYOUT_F32)
        join_floats(read_plane<float4>(matrix.values, 2 * piece),
                    read_plane<float4>(matrix.values, 2 * piece + 1), out);
    else
        expand_16_bits<Layout>(read_plane<uint4>(matrix.values, piece), out);
}

/* A product's parts are cut into bands of `band_rows` rows, numbered through all the parts. */
__host__ __device__ inline int count_bands(const cuda_product &product, int band_rows) {
    int bands = 0;
    for (int i = 0; i < product.part_count; i++)
        bands += pieces_in(product.parts[i].matrix.rows, band_rows);
    return bands;
}

__device__ __forceinline__ const cuda_part &find_band(const cuda_product &product, int band_rows,
                                                      int band, int *first_row) {
    int i = 0;
    while (band * band_rows >= product.parts[i].matrix.rows)
        band -= pieces_in(product.parts[i++].matrix.rows, band_rows);
    *first_row = band * band_rows;
    return product.parts[i];
}

/* The first chunk of one of an expert's rows. Past the edge, that of its last. */
__device__ __forceinline__ size_t row_start(const cuda_matrix &matrix, int expert, int row) {
    return ((size_t)expert * matrix.rows + lesser(row, matrix.rows - 1)) * matrix.chunks;
}

/* Drops rows that a band or tile computed past the edge. */
__device__ __forceinline__ void write_output(const cuda_product &product, const cuda_part &part,
                                             int expert, int token, int row, float sum) {
    if (row >= part.matrix.rows) return;
    size_t at = (size_t)token * part.matrix.rows + row;
    if (part.bias) sum += part.bias[(size_t)expert * part.matrix.rows + row];
    part.out[at] = product.addend ? product.addend[at] + sum : sum;
}
