/* What the matrix products share. multiply.cu chooses between them. */
#pragma once

#include "backends/cuda/matrix.cuh"

/* Writes the forms in `to` that are not NULL: either halves, or codes and floats. */
void stage_input(cuda_device *device, const cuda_input &input, const cuda_staged &to);

/* For up to CUDA_DOT_TOKENS rows, or for visits one by one. */
void multiply_dots(cuda_device *device, const cuda_product &product, const cuda_staged &space);
void feed_forward_dots(cuda_device *device, const cuda_product &widen, const cuda_product &narrow,
                       const cuda_staged &space);

/* The least tile that holds this many tokens, or else the largest. */
int tile_for(const cuda_device *device, int tokens);
/* Both take an input that has been staged as halves. The second may decline the product. */
void multiply_tiles(cuda_device *device, const cuda_product &product,
                    const cuda_product_space &space);
bool multiply_panels(cuda_device *device, const cuda_product &product,
                     const cuda_product_space &space);

/* A slice is the chunks of a row that four neighbouring lanes take. */
constexpr int SLICE_CHUNKS = 4, SLICE_PIECES = SLICE_CHUNKS * CHUNK_PIECES;

/* A piece's place in a line of shared memory. Eight neighbouring lanes take the same piece of each
 * chunk in two lines, and this spreads them over all the banks. */
__device__ __forceinline__ unsigned swizzled(unsigned line, unsigned piece) {
    return piece ^ (piece / 8 | line % 2 * 2);
}

/* Where the setting is a count that only makes sense within limits. */
inline int tuned_within(const cuda_device *device, const char *name, int otherwise, int least,
                        int most) {
    return greater(least, lesser(cuda_tuned(device, name, otherwise), most));
}

/* How many of a strip's chunks take up this many bytes. */
inline int chunks_in_bytes(const cuda_matrix &matrix, int bytes) {
    return bytes / (matrix.strip_bytes / matrix.chunks);
}

/* A product's parts are cut into bands of `band_rows` rows, numbered through all the parts. */
inline int count_bands(const cuda_product &product, int band_rows) {
    int bands = 0;
    for (int i = 0; i < product.part_count; i++)
        bands += pieces_in(product.parts[i].matrix.rows, band_rows);
    return bands;
}

/* Returns the band's part. */
__device__ __forceinline__ int find_band(const cuda_product &product, int band_rows, int band,
                                         int *first_row) {
    int part = 0;
    *first_row = band * band_rows;
    while (*first_row >= product.parts[part].matrix.rows)
        *first_row -= pieces_in(product.parts[part++].matrix.rows, band_rows) * band_rows;
    return part;
}

/* Zero past the edge. */
__device__ __forceinline__ float bias_of(const cuda_part &part, int expert, int row) {
    return part.bias && row < part.matrix.rows
               ? __ldg(part.bias + (size_t)expert * part.matrix.rows + row)
               : 0.0F;
}

/* Likewise. */
__device__ __forceinline__ float addend_of(const cuda_product &product, int token, int row) {
    int rows = product.parts[0].matrix.rows;
    return product.addend && row < rows ? product.addend[(size_t)token * rows + row] : 0.0F;
}

/* Drops rows that a band computed past the edge. */
__device__ __forceinline__ void write_output(const cuda_part &part, int token, int row,
                                             float value) {
    if (row < part.matrix.rows) part.out[(size_t)token * part.matrix.rows + row] = value;
}
