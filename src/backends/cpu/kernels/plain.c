/* The kernels for any processor, on the compiler's own 128-bit vectors. */
#define LANES 4
#define QUANTISED_TILE 2
#define FLOAT_TILE 4
#define PAIRED_PARTIALS 0
#define CENTRES_BYTES 0
#include "backends/cpu/kernels/vector.h"
#include "base/half.h"

typedef uint16_t lane_shorts __attribute__((vector_size(2 * LANES)));
typedef int8_t lane_bytes __attribute__((vector_size(LANES)));

INLINE floats splat(float value) { return (floats){value, value, value, value}; }
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE floats larger(floats a, floats b) {
    return (floats)(((ints)a & (a > b)) | ((ints)b & ~(a > b)));
}

INLINE words load_u16(const void *from) {
    lane_shorts values;
    memcpy(&values, from, sizeof values);
    return __builtin_convertvector(values, words);
}

/* As float_from_f16. */
INLINE floats load_f16(const void *from) {
    words bits = load_u16(from);
    words rest = (bits & 0x7fff) << 13;
    words not_finite = (words)((ints)rest >= 0x7c00 << 13) & 0x7f800000U;
    return (floats)((bits & 0x8000) << 16 | (words)((floats)rest * 0x1p112F) | not_finite);
}

INLINE void store_f16(void *to, floats values) {
    for (int i = 0; i < LANES; i++) ((uint16_t *)to)[i] = f16_from_float(values[i]);
}

INLINE ints load_int8(const void *from) {
    lane_bytes values;
    memcpy(&values, from, sizeof values);
    return __builtin_convertvector(values, ints);
}

INLINE void store_int8(void *to, ints values) {
    lane_bytes narrow = __builtin_convertvector(values, lane_bytes);
    memcpy(to, &narrow, sizeof narrow);
}

INLINE words look_up(const uint8_t *table, words indexes) {
    uint8_t bytes[VECTOR_BYTES];
    memcpy(bytes, &indexes, sizeof bytes);
    for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = table[bytes[i]];
    return load_words(bytes);
}

INLINE ints low_shorts(ints pairs) { return (ints)((words)pairs << 16) >> 16; }

INLINE ints dot_pairs(ints sum, ints a, ints b) {
    return sum + low_shorts(a) * low_shorts(b) + (a >> 16) * (b >> 16);
}

INLINE ints dot_step(ints partial, words codes, const int8_t *x, int step, int code_bits UNUSED) {
    ints four = splat_word(x + 4 * step);
    ints even = (ints)((shorts)(codes & 0x00ff00ffU) * ((shorts)((words)four << 8) >> 8));
    ints odd = (ints)((shorts)((unsigned_shorts)codes >> 8) * ((shorts)four >> 8));
    return partial + low_shorts(even) + (even >> 16) + low_shorts(odd) + (odd >> 16);
}

INLINE ints dot_scaled(ints total, ints partial, ints factor) { return total + partial * factor; }
INLINE ints dot_factor(ints factor) { return factor; }

#define KERNEL_TABLE cpu_kernels_plain
#define KERNEL_TABLE_NAME "plain"
#include "backends/cpu/kernels/table.h"
