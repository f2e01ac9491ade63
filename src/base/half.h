/* 16- and 8-bit floats, as their bit patterns. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bf16(uint16_t bits) { return float_from_bits((uint32_t)bits << 16); }

/* Rounds to nearest, ties to even. */
static inline uint16_t bf16_from_float(float value) {
    uint32_t bits = float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return (uint16_t)(bits >> 16 | 0x40); /* NaN */
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float float_from_f16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
    uint32_t rest = (uint32_t)(bits & 0x7fff) << 13;
    uint32_t not_finite = (int32_t)rest >= 0x7c00 << 13 ? 0x7f800000U : 0;
    /* Scaling moves the exponent to its new bias, and normalises subnormals on the way. */
    return float_from_bits(sign | not_finite | float_bits(float_from_bits(rest) * 0x1p112F));
}

/* Four bits of exponent and three of mantissa, with no infinity. In an f16's low exponent bits and
 * top mantissa bits, they spell 1/256 of their value. */
static inline float float_from_e4m3(uint8_t bits) {
    if ((bits & 0x7f) == 0x7f) return float_from_bits(0x7fc00000);
    return 256 * float_from_f16((uint16_t)((bits & 0x80) << 8 | (bits & 0x7f) << 7));
}

/* Rounds to nearest, ties to even. */
static inline uint16_t f16_from_float(float value) {
    uint32_t sign = float_bits(value) >> 16 & 0x8000;
    uint32_t rest = float_bits(value) & 0x7fffffff;
    if (rest > 0x7f800000U) return (uint16_t)(sign | 0x7e00);
    if (rest >= float_bits(65520.0F)) return (uint16_t)(sign | 0x7c00);
    if (rest < float_bits(0x1p-14F)) /* the last place of 0.5 is the step between subnormals */
        return (uint16_t)(sign | (float_bits(float_from_bits(rest) + 0.5F) - float_bits(0.5F)));
    rest += 0xfff + (rest >> 13 & 1);
    return (uint16_t)(sign | (rest - (112U << 23)) >> 13);
}
