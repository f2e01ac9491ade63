/* The kernels for AVX2 with FMA and F16C. */
#ifdef __AVX2__
#include <immintrin.h>

#define LANES 8
#define QUANTISED_TILE 4
#define FLOAT_TILE 6
#include "backends/cpu/kernels/vector.h"

INLINE floats splat(float value) { return _mm256_set1_ps(value); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE void store_f16(void *to, floats values) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words load_u16(const void *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE ints load_int8(const void *from) { return (ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }

INLINE void store_int8(void *to, ints values) {
    __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                     _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storeu_si64(to, _mm_packs_epi16(narrow, narrow));
}

INLINE words look_up(const uint8_t *table, words indexes) {
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (words)_mm256_shuffle_epi8(twice, (__m256i)indexes);
}

INLINE ints dot_widen_scaled(ints partial, ints factor) {
    return (ints)_mm256_madd_epi16((__m256i)partial, (__m256i)factor);
}

INLINE ints dot_factor(ints factor) { return (ints)((words)factor << 16) | (factor & 0xffff); }
INLINE ints dot_pairs(ints sum, ints a, ints b) { return sum + dot_widen_scaled(a, b); }

/* Partial sums are int16. A step adds at most 2 * 127 * (2^bits - 1), so 4-bit codes last for a
 * whole chunk. 8-bit codes would overflow at once: they are centred, and widened at every step. */
INLINE int dot_steps(int code_bits) { return code_bits == 8 ? CHUNK_STEPS : 8 >> (code_bits - 4); }
INLINE bool dot_is_centred(int code_bits) { return code_bits == 8; }

INLINE ints dot_step(ints partial, words codes, ints x, int code_bits) {
    if (code_bits < 8) {
        __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
        partial = (ints)_mm256_add_epi16((__m256i)partial, pairs);
    } else {
        __m256i centred = (__m256i)(codes ^ 0x80808080U);
        __m256i pairs =
            _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8((__m256i)x, centred));
        partial = dot_pairs(partial, (ints)pairs, (ints)_mm256_set1_epi16(1));
    }
    __asm__("" : "+x"(partial)); /* or the compiler regroups the sums, and runs out of registers */
    return partial;
}

INLINE ints dot_widen(ints partial, int code_bits) {
    return code_bits == 8 ? partial : dot_widen_scaled(partial, (ints)_mm256_set1_epi16(1));
}

#define KERNEL_TABLE cpu_kernels_avx2
#define KERNEL_TABLE_NAME "avx2"
#include "backends/cpu/kernels/table.h"
#endif
