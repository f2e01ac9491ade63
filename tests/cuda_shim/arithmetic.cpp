/* The instructions that kernels spend their time in, kept out of the sanitizers' way. */
#include <mma.h>

#include <vector>

#include "shim.h"

const std::vector<float> FLOAT_OF_HALF = [] {
    std::vector<float> table(1 << 16);
    for (size_t bits = 0; bits < table.size(); bits++) table[bits] = float_from_f16(bits);
    return table;
}();

unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    /* The instruction gives a selector's fourth bit a meaning that the function does not have. */
    if (selectors & 0x8888) shim_fault("a byte selector above 7");
    uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

namespace nvcuda::wmma {

static unsigned first_row() { return threadIdx.x % 8 * 2; }
static unsigned first_column() { return threadIdx.x % 32 / 8 * 4; }

/* The programming guide's rules for load_matrix_sync and store_matrix_sync. */
template <class T> static void check_matrix(const T *start, unsigned stride) {
    if ((uintptr_t)start % 32 != 0 || stride * sizeof(T) % 16 != 0)
        shim_fault("a wmma matrix at %p with a stride of %u is misaligned", (void *)start, stride);
    shim_note_warp_call(start);
}

void fill_fragment(shim_sums &sums, float value) {
    for (float &sum : sums.x) sum = value;
}

void load_matrix_sync(shim_sums &to, const float *from, unsigned stride, layout_t) {
    check_matrix(from, stride);
    for (int i = 0; i < 8; i++)
        to.x[i] = from[(first_row() + i / 4) * stride + first_column() + i % 4];
}

void store_matrix_sync(float *to, const shim_sums &sums, unsigned stride, layout_t) {
    check_matrix(to, stride);
    for (int i = 0; i < 8; i++)
        to[(first_row() + i / 4) * stride + first_column() + i % 4] = sums.x[i];
}

void load_matrix_sync(shim_rows &to, const __half *from, unsigned stride) {
    check_matrix(from, stride);
    from += first_row() * stride;
#pragma GCC unroll 32
    for (int i = 0; i < 32; i++)
        to.rows[i / 16][i % 16] = FLOAT_OF_HALF[from[i / 16 * stride + i % 16].bits];
}

static inline void load_columns(shim_columns &to, const __half *from, size_t row_step,
                                size_t column_step) {
    from += first_column() * column_step;
    for (int row = 0; row < 16; row++)
#pragma GCC unroll 4
        for (int column = 0; column < 4; column++)
            to.columns[row][column] =
                FLOAT_OF_HALF[from[row * row_step + column * column_step].bits];
}

void load_matrix_sync(fragment<matrix_b, 16, 16, 16, __half, row_major> &to, const __half *from,
                      unsigned stride) {
    check_matrix(from, stride);
    load_columns(to, from, stride, 1);
}

void load_matrix_sync(fragment<matrix_b, 16, 16, 16, __half, col_major> &to, const __half *from,
                      unsigned stride) {
    check_matrix(from, stride);
    load_columns(to, from, 1, stride);
}

void mma_sync(shim_sums &out, const shim_rows &a, const shim_columns &b, const shim_sums &sums) {
    shim_note_warp_call(nullptr);
    using four = float __attribute__((vector_size(16)));
    four patch[2], line;
    memcpy(patch, sums.x, sizeof patch);
    for (int k = 0; k < 16; k++) {
        memcpy(&line, b.columns[k], sizeof line);
        patch[0] += a.rows[0][k] * line;
        patch[1] += a.rows[1][k] * line;
    }
    memcpy(out.x, patch, sizeof patch);
}

} // namespace nvcuda::wmma
