/* Sizes and plain decoding, from the table in unpack.c. */
#include "quant/quant.h"

#include <math.h>
#include <string.h>

#include "base/common.h"
#include "base/half.h"

static block_type find_grouped(block_type first, int64_t bits, int64_t group, scale_format scales) {
    for (block_type type = first; type < first + GROUPED_TYPE_COUNT; type++) {
        const block_info *info = block_info_of(type);
        if (info->code_bits == bits && info->group_values == group && info->scale_format == scales)
            return type;
    }
    return TYPE_COUNT;
}

block_type block_type_affine(int64_t bits, int64_t group, scale_format scales) {
    return find_grouped(TYPE_FIRST_AFFINE, bits, group, scales);
}

block_type block_type_zero_point(int64_t bits, int64_t group, scale_format scales) {
    return find_grouped(TYPE_FIRST_ZERO_POINT, bits, group, scales);
}

float scale_value(scale_format format, uint32_t bits) {
    switch (format) {
    case SCALE_F16: return float_from_f16((uint16_t)bits);
    case SCALE_BF16: return float_from_bf16((uint16_t)bits);
    case SCALE_F32: return float_from_bits(bits);
    default: return ldexpf(1, (int)bits - 128);
    }
}

void block_set_scale(block_type type, uint8_t *block, uint32_t bits) {
    const block_info *info = block_info_of(type);
    uint8_t *scale = block + info->scale_offset;
    if (type != TYPE_IQ1_M) {
        memcpy(scale, &bits, (size_t)scale_bytes(info->scale_format));
        return;
    }
    for (int i = 0; i < 4; i++, bits >>= 4) /* the top nibbles of four 16-bit words */
        scale[2 * i + 1] = (uint8_t)((scale[2 * i + 1] & 15) | bits << 4);
}

size_t block_row_bytes(block_type type, int64_t values) {
    const block_info *info = block_info_of(type);
    return (size_t)divide_up(values, info->block_values) * (size_t)info->block_bytes;
}

enum { DECODE_RUN = 16 }; /* divides every group */

static inline void scale_codes(const uint8_t *restrict codes, int zero, float scale, float minimum,
                               float *restrict out) {
    for (int i = 0; i < DECODE_RUN; i++) out[i] = scale * (float)(codes[i] - zero) - minimum;
}

static void decode_block(const block_info *info, const uint8_t *source, float *out, int values) {
    unpacked_block block;
    block_unpack(info, source, &block);
    float scale = scale_value(info->scale_format, block.scale) / (float)(1 << info->scale_shift);
    if (info->codes_are_e4m3) {
        for (int i = 0; i < values; i++) out[i] = scale * float_from_e4m3(block.codes[i]);
        return;
    }
    int zero = info->code_zero;
    float min_scale = 0;
    if (info->code_table) {
        zero = 128;
        for (int i = 0; i < values; i++)
            block.codes[i] = (uint8_t)(info->code_table[block.codes[i]] + zero);
    } else if (info->mins_are_zero_points) {
        zero = block.group_mins[0];
    } else if (info->has_mins) {
        min_scale = scale_value(info->scale_format, block.min_scale);
    }
    for (int group = 0, at = 0; at < values; group++) {
        int8_t stored = block.group_scales[group];
        float factor = info->groups_are_e4m3 ? float_from_e4m3((uint8_t)stored) : (float)stored;
        for (int i = 0; i < info->group_values && at < values; i += DECODE_RUN, at += DECODE_RUN)
            scale_codes(block.codes + at, zero, scale * factor, min_scale * block.group_mins[group],
                        out + at);
    }
}

static uint16_t half_at(const uint8_t *halves, int64_t index) {
    uint16_t value;
    memcpy(&value, halves + 2 * index, sizeof value);
    return value;
}

static void decode_bf16(const uint8_t *restrict source, float *restrict out, int64_t values) {
    int64_t at = 0;
    for (; at + DECODE_RUN <= values; at += DECODE_RUN)
        for (int i = 0; i < DECODE_RUN; i++) out[at + i] = float_from_bf16(half_at(source, at + i));
    for (; at < values; at++) out[at] = float_from_bf16(half_at(source, at));
}

static void decode_f16(const uint8_t *restrict source, float *restrict out, int64_t values) {
    int64_t at = 0;
    for (; at + DECODE_RUN <= values; at += DECODE_RUN)
        for (int i = 0; i < DECODE_RUN; i++) out[at + i] = float_from_f16(half_at(source, at + i));
    for (; at < values; at++) out[at] = float_from_f16(half_at(source, at));
}

void block_decode(block_type type, const void *source, float *out, int64_t values) {
    const block_info *info = block_info_of(type);
    const uint8_t *bytes = source;
    switch (type) {
    case TYPE_F32: memcpy(out, bytes, (size_t)values * sizeof *out); break;
    case TYPE_F16: decode_f16(bytes, out, values); break;
    case TYPE_BF16: decode_bf16(bytes, out, values); break;
    default:
        for (int64_t at = 0; at < values; at += info->block_values, bytes += info->block_bytes)
            decode_block(info, bytes, out + at, (int)min64(info->block_values, values - at));
    }
}
