/* The instructions that kernels spend their time in, kept out of the sanitizers' way. */
#include <instructions.h>
#include <mma.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <vector>

#include "shim.h"

const std::vector<float> FLOAT_OF_HALF = [] {
    std::vector<float> table(1 << 16);
    for (size_t bits = 0; bits < table.size(); bits++) table[bits] = float_from_f16(bits);
    return table;
}();

namespace {

/* A product of two f16 is exact as a float, so fusing it changes no bits, and every host agrees. */
template <int Width, class Widen>
__attribute__((always_inline)) inline void multiply(float (*sums)[16], const shim_operand &a,
                                                    const void *b, int columns, Widen widen) {
    typedef float vector __attribute__((vector_size(4 * Width), aligned(4)));
    constexpr int PARTS = 16 / Width, COLUMNS = 8 / PARTS;
    alignas(32) float left[16][16], right[2][COLUMNS * 8];
    for (int k = 0; k < 16; k++) widen(left[k], a.columns[k], 16);
    for (int first = 0; first < columns; first += COLUMNS) {
        for (int half = 0; half < 2; half++)
            widen(right[half], static_cast<const uint16_t *>(b) + (half * columns + first) * 8,
                  COLUMNS * 8);
        vector patch[8] = {};
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++)
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++)
                patch[i] += ((vector *)left[k])[i % PARTS] * right[k / 8][i / PARTS * 8 + k % 8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) ((vector *)sums[first])[i] += patch[i];
    }
}

void widen_by_table(float *to, const uint16_t *from, int count) {
    for (int i = 0; i < count; i++) to[i] = FLOAT_OF_HALF[from[i]];
}

#ifdef __x86_64__
#define WITH_F16C __attribute__((target("avx2,fma,f16c")))

/* Every processor with these two has F16C. */
const bool HAS_F16C =
    (__builtin_cpu_init(), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));

WITH_F16C void widen_by_f16c(float *to, const uint16_t *from, int count) {
#pragma GCC unroll 4
    for (int i = 0; i < count; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + i))));
}

WITH_F16C __attribute__((flatten)) void multiply_by_f16c(float (*sums)[16], const shim_operand &a,
                                                         const void *b, int columns) {
    multiply<8>(sums, a, b, columns, widen_by_f16c);
}

WITH_F16C unsigned fma_by_f16c(unsigned a, unsigned b, unsigned c) {
    __m128 sum =
        _mm_fmadd_ps(_mm_cvtph_ps(_mm_cvtsi32_si128(a)), _mm_cvtph_ps(_mm_cvtsi32_si128(b)),
                     _mm_cvtph_ps(_mm_cvtsi32_si128(c)));
    return _mm_cvtsi128_si32(_mm_cvtps_ph(sum, _MM_FROUND_TO_NEAREST_INT));
}
#endif

} // namespace

void shim_multiply(float (*sums)[16], const shim_operand &a, const void *b, int columns) {
#ifdef __x86_64__
    if (HAS_F16C) return multiply_by_f16c(sums, a, b, columns);
#endif
    multiply<4>(sums, a, b, columns, widen_by_table);
}

unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
#ifdef __x86_64__
    if (HAS_F16C) return fma_by_f16c(a, b, c);
#endif
    auto half = [&](int shift) -> unsigned {
        auto of = [&](unsigned pair) { return FLOAT_OF_HALF[pair >> shift & 0xffff]; };
        return f16_from_float(of(a) * of(b) + of(c));
    };
    return half(0) | half(16) << 16;
}

/* Adding minus zero changes nothing, not even the sign of a zero. */
unsigned multiply_halves(unsigned a, unsigned b) { return fma_halves(a, b, 0x80008000); }

namespace nvcuda::wmma {

static unsigned first_row() { return threadIdx.x % 8 * 2; }
static unsigned first_column() { return threadIdx.x % 32 / 8 * 4; }

/* The programming guide's rules for load_matrix_sync and store_matrix_sync. */
template <class T> static void check_matrix(const T *start, unsigned stride) {
    if ((uintptr_t)start % 32 != 0 || stride * sizeof(T) % 16 != 0)
        shim_fault("a wmma matrix at %p with a stride of %u is misaligned", (void *)start, stride);
    shim_note_warp_call((uintptr_t)start);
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
    shim_note_warp_call(0);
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
