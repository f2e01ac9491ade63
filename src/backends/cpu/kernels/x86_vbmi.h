/* Looks codebooks up with AVX-512 VBMI, whose one instruction finds 64 indexes in 128 bytes.
 * Cascade Lake lacks it, so it is asked for at run time, and written in assembly. */
#pragma once

#include <immintrin.h>

#include "backends/cpu/kernels/vector.h"

#define PERMUTES_ENTRIES

INLINE bool can_permute_entries(void) { return __builtin_cpu_supports("avx512vbmi"); }

/* Only the `chosen` indexes give way to their bytes of table[128]. */
INLINE words permute_chosen(words indexes, __mmask64 chosen, const uint8_t *table) {
    __asm__("vpermi2b %2, %1, %0%{%3%}"
            : "+v"(indexes)
            : "v"(load_words(table)), "v"(load_words(table + VECTOR_BYTES)), "Yk"(chosen));
    return indexes;
}

/* Looks up to 8 vectors of indexes up in both tables. They have `bits` bits, given as their `low`
 * bytes and their `tops`. The results are paired as by pair_bytes. */
INLINE void permute_entries(const uint8_t *first_bytes, const uint8_t *second_bytes, int bits,
                            int count, const words *low, const words *tops, words out[][2]) {
    words firsts[8], seconds[8], pieces[8];
    UNROLLED (int i = 0; i < count; i++) {
        firsts[i] = seconds[i] = low[i];
        pieces[i] = (low[i] & each_byte(0x80)) | tops[i];
    }
    words wanted = {0};
    size_t entries = (size_t)1 << bits;
#pragma GCC unroll 1
    for (size_t at = 0; at < entries; at += 256, wanted += each_byte(1))
        UNROLLED (size_t top_bit = 0; top_bit <= 0x80; top_bit += 0x80)
            UNROLLED (int i = 0; i < count; i++) {
                __mmask64 chosen = _mm512_cmpeq_epi8_mask((__m512i)pieces[i],
                                                          (__m512i)(wanted | each_byte(top_bit)));
                firsts[i] = permute_chosen(firsts[i], chosen, first_bytes + at + top_bit);
                seconds[i] = permute_chosen(seconds[i], chosen, second_bytes + at + top_bit);
            }
    UNROLLED (int i = 0; i < count; i++) pair_bytes(firsts[i], seconds[i], out[i]);
}
