/* The bytes of each type that lathe writes: unpack.c in reverse. */
#include "quant/encode.h"

#include <math.h>
#include <string.h>

#include "base/common.h"
#include "base/half.h"
#include "quant/encode_search.h"

#define F16_LARGEST 65504.0F

/* ---- Floats ---- */

static void store_u16(uint8_t *bytes, uint32_t value) {
    uint16_t half = (uint16_t)value;
    memcpy(bytes, &half, sizeof half);
}

static bool encode_halves(block_type type, const float *values, uint8_t *out, int64_t count) {
    uint16_t infinity = type == TYPE_F16 ? 0x7c00 : 0x7f80;
    bool held = true;
    for (int64_t i = 0; i < count; i++) {
        uint16_t half = type == TYPE_F16 ? f16_from_float(values[i]) : bf16_from_float(values[i]);
        if ((half & 0x7fff) == infinity && isfinite(values[i])) {
            half--;
            held = false;
        }
        store_u16(out + 2 * i, half);
    }
    return held;
}

/* ---- Blocks of 32 values with one scale ----
 * These are rounded in the customary way, so that they equal other programs' byte for byte. */

/* Zero for a scale so small that its inverse would overflow: as an f16 it is zero anyway. */
static float inverse_of(float scale) { return fabsf(scale) > 0x1p-100F ? 1 / scale : 0; }

/* The first of the values that lie farthest from zero. */
static float extreme_of(const float *x) {
    float extreme = 0, magnitude = 0;
    for (int i = 0; i < 32; i++) {
        if (fabsf(x[i]) <= magnitude) continue;
        extreme = x[i];
        magnitude = fabsf(extreme);
    }
    return extreme;
}

static void encode_q8_0(const float *restrict x, uint8_t *restrict out) {
    int32_t peak = 0; /* as bits, which the compiler compares a vector at a time */
    for (int i = 0; i < 32; i++) {
        int32_t bits = (int32_t)(float_bits(x[i]) & 0x7fffffff);
        peak = bits > peak ? bits : peak;
    }
    float scale = float_from_bits((uint32_t)peak) / 127, inverse = inverse_of(scale);
    store_u16(out, f16_from_float(scale));
    /* Halves go away from zero. The float just below 0.5 keeps the sum from rounding up early. */
    for (int i = 0; i < 32; i++)
        out[2 + i] = (uint8_t)(int)(x[i] * inverse + copysignf(0x1.fffffep-2F, x[i]));
}

static void round_codes(const float *restrict x, float low, float scale, int zero, int top,
                        uint8_t *restrict codes) {
    float inverse = inverse_of(scale), shift = (float)zero + 0.5F;
    for (int i = 0; i < 32; i++) {
        int code = (int)((x[i] - low) * inverse + shift);
        codes[i] = (uint8_t)(code < top ? code : top);
    }
}

/* A block ends with fifth bits, if its type has them, and then nibbles. */
static void pack_nibbles(const block_info *info, const uint8_t *restrict codes,
                         uint8_t *restrict out) {
    uint8_t *nibbles = out + info->block_bytes - 16;
    for (int i = 0; i < 16; i++) nibbles[i] = (uint8_t)((codes[i] & 15) | codes[16 + i] << 4);
    if (info->code_bits == 4) return;
    uint32_t fifth_bits = 0;
    for (int i = 0; i < 32; i++) fifth_bits |= (uint32_t)(codes[i] >> 4) << i;
    memcpy(nibbles - sizeof fifth_bits, &fifth_bits, sizeof fifth_bits);
}

/* It starts with a scale, and an offset if its type has one. */
static void encode_nibbles(const block_info *info, const float *restrict x, uint8_t *restrict out) {
    int top = (1 << info->code_bits) - 1;
    float low = 0, scale;
    if (info->has_mins) {
        float high = low = x[0];
        for (int i = 1; i < 32; i++) {
            low = x[i] < low ? x[i] : low;
            high = x[i] > high ? x[i] : high;
        }
        scale = (high - low) / (float)top;
        store_u16(out + 2, f16_from_float(low));
    } else {
        /* Negative codes reach one step farther, so the extreme is given that side. */
        scale = extreme_of(x) / (float)-info->code_zero;
    }
    store_u16(out, f16_from_float(scale));
    uint8_t codes[32];
    round_codes(x, low, scale, info->code_zero, top, codes);
    pack_nibbles(info, codes, out);
}

/* ---- Blocks of 256 values with a scale for each group ---- */

static void pack_q4_k_or_q5_k(const block_info *info, const unpacked_block *restrict block,
                              uint8_t *restrict out) {
    store_u16(out, block->scale);
    store_u16(out + 2, block->min_scale);
    const uint8_t *scales = (const uint8_t *)block->group_scales, *mins = block->group_mins;
    for (int i = 0; i < 4; i++) {
        out[4 + i] = (uint8_t)(scales[i] | (scales[4 + i] & 48) << 2);
        out[8 + i] = (uint8_t)(mins[i] | (mins[4 + i] & 48) << 2);
        out[12 + i] = (uint8_t)((scales[4 + i] & 15) | mins[4 + i] << 4);
    }
    uint8_t *nibbles = out + info->block_bytes - 128;
    for (int run = 0; run < 4; run++) {
        const uint8_t *codes = block->codes + 64 * run;
        for (int i = 0; i < 32; i++)
            nibbles[32 * run + i] = (uint8_t)((codes[i] & 15) | codes[32 + i] << 4);
    }
    if (info->code_bits == 4) return;
    memset(out + 16, 0, 32);
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++) out[16 + i] |= (block->codes[32 * run + i] >> 4) << run;
}

static void pack_q6_k(const unpacked_block *restrict block, uint8_t *restrict out) {
    for (int half = 0; half < 2; half++) {
        const uint8_t *codes = block->codes + 128 * half;
        for (int i = 0; i < 64; i++)
            out[64 * half + i] = (uint8_t)((codes[i] & 15) | codes[64 + i] << 4);
        for (int i = 0; i < 32; i++)
            out[128 + 32 * half + i] = (uint8_t)(codes[i] >> 4 | (codes[32 + i] & 48) >> 2 |
                                                 (codes[64 + i] & 48) | (codes[96 + i] & 48) << 2);
    }
    memcpy(out + 192, block->group_scales, 16);
    store_u16(out + 208, block->scale);
}

/* ---- Any type ---- */

/* The magnitude up to which a block's f16 scales stay finite, whatever else is in the block. */
static float largest_value(block_type type) {
    switch (type) {
    case TYPE_Q8_0: return 127 * F16_LARGEST;
    case TYPE_Q4_0: return 8 * F16_LARGEST;
    case TYPE_Q5_0: return 16 * F16_LARGEST;
    case TYPE_Q4_1:
    case TYPE_Q5_1: return F16_LARGEST;
    case TYPE_Q4_K:
    case TYPE_Q5_K: return 63 * F16_LARGEST;
    case TYPE_Q6_K: return 31 * 127 * F16_LARGEST;
    default: return 0;
    }
}

bool block_can_encode(block_type type) {
    return block_info_of(type)->code_bits == 0 || largest_value(type) > 0;
}

/* Returns whether they all lay within the limit already. */
static bool limit_values(float *x, int count, float limit) {
    int outside = 0;
    for (int at = 0; at < count; at += 32)
        for (int i = 0; i < 32; i++) outside |= !(fabsf(x[at + i]) <= limit);
    if (!outside) return true;
    for (int i = 0; i < count; i++) x[i] = isnan(x[i]) ? 0 : fmaxf(-limit, fminf(x[i], limit));
    return false;
}

static void encode_block(block_type type, const float *x, const float *importance, uint8_t *out) {
    const block_info *info = block_info_of(type);
    unpacked_block block;
    if (type == TYPE_Q8_0) {
        encode_q8_0(x, out);
    } else if (info->block_values == 32) {
        encode_nibbles(info, x, out);
    } else if (type == TYPE_Q6_K) {
        search_centred_block(info, x, importance, &block);
        pack_q6_k(&block, out);
    } else {
        search_block_with_mins(info, x, importance, &block);
        pack_q4_k_or_q5_k(info, &block, out);
    }
}

bool block_weighs_columns(block_type type) {
    return block_info_of(type)->block_values == BLOCK_MAX_VALUES;
}

/* Training leaves small weights on the inputs that are large, so a column's errors count in inverse
 * proportion to its mean square. That needs no text to calibrate on. */
void block_importance_from_squares(float *columns, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += sqrtf(columns[i]);
    float usual = (float)(total / (double)count);
    for (int64_t i = 0; i < count; i++) /* 0 / 0 counts as the least */
        columns[i] = fminf(fmaxf(usual * usual / columns[i], 0.05F), 100);
}

bool block_encode(block_type type, const float *values, const float *importance, void *out,
                  int64_t count) {
    if (type == TYPE_F32) {
        memcpy(out, values, (size_t)count * sizeof *values);
        return true;
    }
    if (type == TYPE_F16 || type == TYPE_BF16) return encode_halves(type, values, out, count);
    const block_info *info = block_info_of(type);
    uint8_t *bytes = out;
    float x[BLOCK_MAX_VALUES] = {0}, weights[BLOCK_MAX_VALUES];
    bool held = true;
    for (int64_t at = 0; at < count; at += info->block_values, bytes += info->block_bytes) {
        size_t given = (size_t)min64(info->block_values, count - at);
        memcpy(x, values + at, given * sizeof *x);
        memset(x + given, 0, ((size_t)info->block_values - given) * sizeof *x);
        held &= limit_values(x, info->block_values, largest_value(type));
        for (size_t i = 0; i < (size_t)info->block_values; i++)
            weights[i] = importance && i < given ? importance[at + i] : 1;
        encode_block(type, x, weights, bytes);
    }
    return held;
}

/* ---- Codes that move to another type as they are ---- */

block_type block_type_with_same_values(block_type type, bool is_centred) {
    const block_info *info = block_info_of(type);
    if (type < TYPE_FIRST_AFFINE || info->scale_format == SCALE_F32) return TYPE_COUNT;
    int bits = info->code_bits;
    if (!info->mins_are_zero_points)
        return bits <= 4 ? TYPE_Q4_1 : bits == 5 ? TYPE_Q5_1 : TYPE_COUNT;
    /* A code less its zero point takes one more bit. An offset would have to be rounded. */
    bits += !is_centred;
    return bits <= 4 ? TYPE_Q4_0 : bits == 5 ? TYPE_Q5_0 : bits <= 8 ? TYPE_Q8_0 : TYPE_COUNT;
}

bool block_move_codes(block_type from, const void *source, block_type to, void *out,
                      int64_t count) {
    const block_info *old = block_info_of(from), *info = block_info_of(to);
    const uint8_t *stored = source;
    uint8_t *bytes = out;
    bool held = true;
    for (int64_t at = 0; at < count; at += old->block_values, stored += old->block_bytes) {
        unpacked_block block;
        block_unpack(old, stored, &block);
        const float head[2] = {scale_value(old->scale_format, block.scale),
                               -scale_value(old->scale_format, block.min_scale)};
        held &= fabsf(head[0]) <= F16_LARGEST && fabsf(head[1]) <= F16_LARGEST;
        int shift = info->has_mins ? 0 : info->code_zero - block.group_mins[0];
        for (int64_t first = 0; first < min64(old->block_values, count - at); first += 32) {
            uint8_t codes[32];
            for (int i = 0; i < 32; i++) codes[i] = (uint8_t)(block.codes[first + i] + shift);
            store_u16(bytes, f16_from_float(head[0]));
            if (info->has_mins) store_u16(bytes + 2, f16_from_float(head[1]));
            if (to == TYPE_Q8_0)
                for (int i = 0; i < 32; i++) bytes[2 + i] = codes[i] ^ 0x80;
            else
                pack_nibbles(info, codes, bytes);
            bytes += info->block_bytes;
        }
    }
    return held;
}
