/* Stands in for the toolkit's tensor-core API, for 16x16x16 products of f16 into floats.
 *
 * A lane sums a patch of 2 rows by 4 columns, and loads for itself the operands that those need.
 * No GPU shares the work out like this, so code that depends on the mapping fails here. None of
 * these calls is a barrier, so a missing __syncwarp shows too. */
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Order = void> struct fragment;

template <> struct fragment<accumulator, 16, 16, 16, float> {
    static constexpr int num_elements = 8;
    float x[num_elements];
};
template <> struct fragment<matrix_a, 16, 16, 16, __half, row_major> { float rows[2][16]; };
struct shim_columns {
    float columns[16][4];
};
template <class Order> struct fragment<matrix_b, 16, 16, 16, __half, Order> : shim_columns {};

using shim_sums = fragment<accumulator, 16, 16, 16, float>;
using shim_rows = fragment<matrix_a, 16, 16, 16, __half, row_major>;

void fill_fragment(shim_sums &sums, float value);
void load_matrix_sync(shim_sums &to, const float *from, unsigned stride, layout_t layout);
void load_matrix_sync(shim_rows &to, const __half *from, unsigned stride);
void load_matrix_sync(fragment<matrix_b, 16, 16, 16, __half, row_major> &to, const __half *from,
                      unsigned stride);
void load_matrix_sync(fragment<matrix_b, 16, 16, 16, __half, col_major> &to, const __half *from,
                      unsigned stride);
void store_matrix_sync(float *to, const shim_sums &sums, unsigned stride, layout_t layout);
void mma_sync(shim_sums &out, const shim_rows &a, const shim_columns &b, const shim_sums &sums);

} // namespace nvcuda::wmma
