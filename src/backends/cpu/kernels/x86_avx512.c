/* The kernels for AVX-512 with VNNI. */
#ifdef __AVX512VNNI__
#include <immintrin.h>

#define LANES 16
#define QUANTISED_TILE 6
#define FLOAT_TILE 12
#define PAIRED_PARTIALS 0
#define CENTRES_BYTES 0
#define MULTIPLIES_SHORTS
#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/kernels/x86_vbmi.h"

INLINE floats splat(float value) { return _mm512_set1_ps(value); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE void store_f16(void *to, floats values) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words load_u16(const void *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE ints load_int8(const void *from) {
    return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE void store_int8(void *to, ints values) {
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE words look_up(const uint8_t *table, words indexes) {
    __m512i repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (words)_mm512_shuffle_epi8(repeated, (__m512i)indexes);
}

/* In assembly, and kept in order, or GCC 12 copies accumulators from register to register. */
INLINE ints dot_pairs(ints sum, ints a, ints b) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE ints dot_step(ints partial, words codes, const int8_t *x, int step, int code_bits UNUSED) {
    __asm__ volatile("vpdpbusd %2, %1, %0"
                     : "+v"(partial)
                     : "v"(codes), "v"(splat_word(x + 4 * step)));
    return partial;
}

INLINE ints dot_scaled(ints total, ints partial, ints factor) {
    return dot_pairs(total, partial, factor);
}

INLINE ints dot_factor(ints factor) { return factor & 0xffff; }

#define KERNEL_TABLE cpu_kernels_avx512
#define KERNEL_TABLE_NAME "avx512"
#include "backends/cpu/kernels/table.h"
#endif
