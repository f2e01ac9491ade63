/* The kernels for AVX2 with FMA and F16C. */
#ifdef __AVX2__
#define PAIRED_PARTIALS 1
#define CENTRES_BYTES 1
#include "backends/cpu/kernels/x86_256.h"

INLINE ints dot_pairs(ints sum, ints a, ints b) {
    return sum + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE ints dot_factor(ints factor) { return (ints)((words)factor << 16) | (factor & 0xffff); }

/* Two products of 8-bit codes could saturate, so these are centred, and widened at every step. */
INLINE ints dot_step(ints partial, words codes, const int8_t *x, int step, int code_bits) {
    __m256i four = (__m256i)splat_word(x + 4 * step);
    if (code_bits < 8) {
        __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, four);
        partial = (ints)((unsigned_shorts)partial + (unsigned_shorts)pairs);
    } else {
        __m256i centred = (__m256i)(codes ^ each_byte(0x80));
        __m256i pairs =
            _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(four, centred));
        partial = dot_pairs(partial, (ints)pairs, (ints)_mm256_set1_epi16(1));
    }
    __asm__("" : "+x"(partial)); /* or the compiler regroups the sums, and runs out of registers */
    return partial;
}

#define KERNEL_TABLE cpu_kernels_avx2
#define KERNEL_TABLE_NAME "avx2"
#include "backends/cpu/kernels/table.h"
#endif
