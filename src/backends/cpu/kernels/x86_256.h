/* The primitives that AVX2 and AVX-VNNI share. */
#pragma once

#include <immintrin.h>

#define LANES 8
#define QUANTISED_TILE 4
#define FLOAT_TILE 6
#define MULTIPLIES_SHORTS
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

INLINE ints dot_scaled(ints total, ints partial, ints factor) {
    return dot_pairs(total, partial, factor);
}
