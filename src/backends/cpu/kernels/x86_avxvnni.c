/* The kernels for AVX-VNNI: the integer dot products of AVX-512, on the vectors of AVX2. */
#ifdef __AVXVNNI__
#define PAIRED_PARTIALS 0
#define CENTRES_BYTES 0
#include "backends/cpu/kernels/x86_256.h"

/* Without the prefix, the assembler picks the encoding of AVX-512. */
INLINE ints dot_pairs(ints sum, ints a, ints b) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE ints dot_step(ints partial, words codes, const int8_t *x, int step, int code_bits UNUSED) {
    ints four = splat_word(x + 4 * step);
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(partial) : "x"(codes), "x"(four));
    return partial;
}

INLINE ints dot_factor(ints factor) { return factor & 0xffff; }

#define KERNEL_TABLE cpu_kernels_avxvnni
#define KERNEL_TABLE_NAME "avxvnni"
#include "backends/cpu/kernels/table.h"
#endif
