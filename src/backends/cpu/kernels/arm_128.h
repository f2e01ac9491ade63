/* The primitives of NEON with the dot-product extension. */
#pragma once

#include <arm_neon.h>

#define LANES 4
#define QUANTISED_TILE 4
#define FLOAT_TILE 8
#define PAIRED_PARTIALS 0
#define CENTRES_BYTES 1
#include "backends/cpu/kernels/vector.h"

INLINE floats splat(float value) { return vdupq_n_f32(value); }
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats larger(floats a, floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }

INLINE floats load_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE void store_f16(void *to, floats values) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(values)));
}

INLINE words load_u16(const void *from) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }

INLINE ints load_int8(const void *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_word(from)))));
}

INLINE void store_int8(void *to, ints values) {
    int16x4_t halved = vmovn_s32(values);
    int8x8_t narrow = vmovn_s16(vcombine_s16(halved, halved));
    memcpy(to, &narrow, LANES);
}

INLINE words look_up(const uint8_t *table, words indexes) {
    return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indexes);
}

INLINE ints dot_pairs(ints sum, ints a, ints b) {
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return sum + vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}

/* The instructions take signed codes. Those of fewer than 8 bits read the same either way. */
INLINE int8x16_t signed_codes(words codes, int code_bits) {
    return (int8x16_t)(code_bits == 8 ? codes ^ each_byte(0x80) : codes);
}

/* One load serves four steps. */
INLINE ints dot_step(ints partial, words codes, const int8_t *x, int step, int code_bits) {
    int8x16_t weights = signed_codes(codes, code_bits), sixteen = vld1q_s8(x + step / 4 * 16);
    switch (step % 4) {
    case 0: return vdotq_laneq_s32(partial, weights, sixteen, 0);
    case 1: return vdotq_laneq_s32(partial, weights, sixteen, 1);
    case 2: return vdotq_laneq_s32(partial, weights, sixteen, 2);
    default: return vdotq_laneq_s32(partial, weights, sixteen, 3);
    }
}

INLINE ints dot_scaled(ints total, ints partial, ints factor) {
    return vmlaq_s32(total, partial, factor);
}

INLINE ints dot_factor(ints factor) { return factor; }
