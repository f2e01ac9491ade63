/* The kernels are written once, over vectors of LANES 32-bit lanes. An instruction set's file
 * defines LANES, includes this, supplies the primitives below, and then includes kernels/table.h.
 *
 * It also defines:
 *
 *     QUANTISED_TILE, FLOAT_TILE  how many tokens' sums its registers hold
 *     PAIRED_PARTIALS  1 if a lane of a partial sum is two int16, for the first and the second two
 *                      columns of each step, which may wrap on the way; 0 if it is an int32
 *     CENTRES_BYTES    1 if dot_step itself takes the zero off 8-bit codes, with int32 lanes
 *     MULTIPLIES_SHORTS  only if dot_pairs does more in a cycle than multiply_add */
#pragma once

#include <string.h>

#include "backends/cpu/kernels.h"
#include "backends/cpu/prefetch.h"

/* Kernels are specialised by inlining with constant arguments, and loops over registers unrolled.
 */
#define INLINE static inline __attribute__((always_inline))
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) /* or compiling takes minutes */
#define FOR_EACH_TYPE static __attribute__((noinline))
#define UNROLLED for
#elif defined(__clang__)
#define FOR_EACH_TYPE INLINE
#define UNROLLED _Pragma("clang loop unroll(full)") for
#else
#define FOR_EACH_TYPE INLINE
#define UNROLLED _Pragma("GCC unroll 16") for
#endif
#define UNUSED __attribute__((unused))

enum { PANEL_ROWS = 2 * LANES, VECTOR_BYTES = 4 * LANES };

/* Adding this to a small float leaves the nearest integer in the low bits of the sum. */
#define ROUNDER 0x1.8p23F

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t unsigned_bytes __attribute__((vector_size(VECTOR_BYTES)));

INLINE floats splat(float value);
INLINE floats multiply_add(floats a, floats b, floats c);
INLINE floats larger(floats a, floats b); /* b if either is NaN */
INLINE floats load_f16(const void *from);
INLINE void store_f16(void *to, floats values);
INLINE words load_u16(const void *from);
INLINE ints load_int8(const void *from);
INLINE void store_int8(void *to, ints values);
/* Each byte of `indexes`, which is below 16, picks a byte of table[16]. */
INLINE words look_up(const uint8_t *table, words indexes);

/* Each lane's two int16 products, added to `sum`. */
INLINE ints dot_pairs(ints sum, ints a, ints b);

/* Adds each lane's four unsigned codes times x[4 * step] to x[4 * step + 3]. */
INLINE ints dot_step(ints partial, words codes, const int8_t *x, int step, int code_bits);
/* Adds a partial sum that fits an int16, times a small factor that dot_factor has prepared. */
INLINE ints dot_scaled(ints total, ints partial, ints factor);
INLINE ints dot_factor(ints factor);

INLINE floats load_floats(const void *from) {
    floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE words load_words(const void *from) { return (words)load_floats(from); }
INLINE void store_floats(void *to, floats values) { memcpy(to, &values, sizeof values); }
INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }

INLINE floats smaller(floats a, floats b) { return -larger(-a, -b); }

/* The first `count` lanes. */
INLINE floats load_some(const float *from, int count) {
    floats values = {0};
    memcpy(&values, from, count * sizeof *from);
    return values;
}

INLINE void store_some(float *to, floats values, int count) {
    memcpy(to, &values, count * sizeof *to);
}

/* Four bytes, repeated in every lane. */
INLINE ints splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (ints){0} + word;
}

INLINE words each_byte(uint32_t byte) { return (words){0} + byte * 0x01010101U; }

/* Makes 16 bits of each byte of `low` and its like in `high`: the even bytes, then the odd ones. */
INLINE void pair_bytes(words low, words high, words out[2]) {
    out[0] = (low & 0x00ff00ffU) | (words)((unsigned_shorts)high << 8);
    out[1] = (words)((unsigned_shorts)low >> 8) | (high & 0xff00ff00U);
}
