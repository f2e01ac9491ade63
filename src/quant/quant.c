/* GGUF's block layouts. Every loop has a constant length and unaliased operands, so that compilers
 * turn it into vector code: unpacking is most of the work of loading a model. */
#include "quant/quant.h"

#include <math.h>
#include <string.h>

#include "base/half.h"

static uint16_t load_u16(const uint8_t *bytes) {
    uint16_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

/* ---- Blocks of 32 values with one scale ---- */

static void set_scale(const uint8_t *block, unpacked_block *out) {
    out->scale = load_u16(block);
    out->min_scale = 0;
    out->group_scales[0] = 1;
    out->group_mins[0] = 0;
}

/* These types add their offset, where the unpacked form subtracts a minimum: flip its sign. */
static void set_scale_and_offset(const uint8_t *block, unpacked_block *out) {
    out->scale = load_u16(block);
    out->min_scale = load_u16(block + 2) ^ 0x8000;
    out->group_scales[0] = 1;
    out->group_mins[0] = 1;
}

/* The low nibbles of 16 bytes are the first 16 codes, and the high nibbles the rest. */
static inline void split_nibbles(const uint8_t *restrict packed, uint8_t *restrict codes) {
    for (int i = 0; i < 16; i++) codes[i] = packed[i] & 15;
    for (int i = 0; i < 16; i++) codes[16 + i] = packed[i] >> 4;
}

/* Bit i of four bytes is the fifth bit of code i. */
static inline void add_fifth_bits(const uint8_t *restrict bits, uint8_t *restrict codes) {
    for (int byte = 0; byte < 4; byte++) {
        /* Keeps bit k in byte k of eight copies; the addition carries it to that byte's top. */
        uint64_t spread = bits[byte] * 0x0101010101010101U & 0x8040201008040201U;
        uint64_t eight_codes;
        memcpy(&eight_codes, codes + 8 * byte, sizeof eight_codes);
        eight_codes |= ((spread + 0x7f7f7f7f7f7f7f7fU) & 0x8080808080808080U) >> 3;
        memcpy(codes + 8 * byte, &eight_codes, sizeof eight_codes);
    }
}

/* f16 scale, int8 values[32] */
static void unpack_q8_0(const uint8_t *restrict block, unpacked_block *restrict out) {
    set_scale(block, out);
    for (int i = 0; i < 32; i++) out->codes[i] = block[2 + i] ^ 0x80;
}

/* f16 scale, nibbles[16] */
static void unpack_q4_0(const uint8_t *restrict block, unpacked_block *restrict out) {
    set_scale(block, out);
    split_nibbles(block + 2, out->codes);
}

/* f16 scale, f16 offset, nibbles[16] */
static void unpack_q4_1(const uint8_t *restrict block, unpacked_block *restrict out) {
    set_scale_and_offset(block, out);
    split_nibbles(block + 4, out->codes);
}

/* f16 scale, fifth bits[4], nibbles[16] */
static void unpack_q5_0(const uint8_t *restrict block, unpacked_block *restrict out) {
    set_scale(block, out);
    split_nibbles(block + 6, out->codes);
    add_fifth_bits(block + 2, out->codes);
}

/* f16 scale, f16 offset, fifth bits[4], nibbles[16] */
static void unpack_q5_1(const uint8_t *restrict block, unpacked_block *restrict out) {
    set_scale_and_offset(block, out);
    split_nibbles(block + 8, out->codes);
    add_fifth_bits(block + 4, out->codes);
}

/* ---- Blocks of 256 values with a scale for each group ---- */

/* Two f16 scales, then twelve bytes for eight 6-bit scales and eight 6-bit minimums. Groups 0-3 lie
 * whole in bytes 0-7. Groups 4-7 have their low nibbles in bytes 8-11, and their top two bits in
 * what bytes 0-7 had to spare. */
static inline void set_group_scales(const uint8_t *restrict block, unpacked_block *restrict out) {
    out->scale = load_u16(block);
    out->min_scale = load_u16(block + 2);
    uint32_t words[3];
    memcpy(words, block + 4, sizeof words);
    uint32_t scales[2] = {words[0] & 0x3f3f3f3f,
                          (words[2] & 0x0f0f0f0f) | (words[0] >> 2 & 0x30303030)};
    uint32_t mins[2] = {words[1] & 0x3f3f3f3f,
                        (words[2] >> 4 & 0x0f0f0f0f) | (words[1] >> 2 & 0x30303030)};
    memcpy(out->group_scales, scales, sizeof scales);
    memcpy(out->group_mins, mins, sizeof mins);
}

/* Each run of 32 bytes holds one group in its low nibbles and the next in its high ones. */
static inline void split_group_nibbles(const uint8_t *restrict packed, uint8_t *restrict codes) {
    for (int run = 0; run < 4; run++, packed += 32, codes += 64) {
        for (int i = 0; i < 32; i++) codes[i] = packed[i] & 15;
        for (int i = 0; i < 32; i++) codes[32 + i] = packed[i] >> 4;
    }
}

/* scales[16], nibbles[128] */
static void unpack_q4_k(const uint8_t *restrict block, unpacked_block *restrict out) {
    set_group_scales(block, out);
    split_group_nibbles(block + 16, out->codes);
}

/* scales[16], fifth bits[32] (bit g of byte i belongs to code i of group g), nibbles[128] */
static void unpack_q5_k(const uint8_t *restrict block, unpacked_block *restrict out) {
    set_group_scales(block, out);
    split_group_nibbles(block + 48, out->codes);
    for (int group = 0; group < 8; group++) {
        uint8_t *codes = out->codes + 32 * group;
        uint8_t bit = (uint8_t)(1 << group);
        for (int i = 0; i < 32; i++) codes[i] |= (uint8_t)(block[16 + i] & bit) ? 16 : 0;
    }
}

/* nibbles[128], top two bits[64], int8 group scales[16], f16 scale */
static void unpack_q6_k(const uint8_t *restrict block, unpacked_block *restrict out) {
    out->scale = load_u16(block + 208);
    out->min_scale = 0;
    memcpy(out->group_scales, block + 192, 16);
    memset(out->group_mins, 0, 16);
    for (int half = 0; half < 2; half++) {
        const uint8_t *low = block + 64 * half;
        const uint8_t *high = block + 128 + 32 * half;
        uint8_t *codes = out->codes + 128 * half;
        for (int i = 0; i < 32; i++) {
            codes[i] = (low[i] & 15) | (high[i] << 4 & 48);
            codes[32 + i] = (low[32 + i] & 15) | (high[i] << 2 & 48);
            codes[64 + i] = low[i] >> 4 | (high[i] & 48);
            codes[96 + i] = low[32 + i] >> 4 | (high[i] >> 2 & 48);
        }
    }
}

/* exponent, nibbles[16]. The codes are 4-bit floats, doubled here to make them whole. */
static const int8_t doubled_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

static void unpack_mxfp4(const uint8_t *restrict block, unpacked_block *restrict out) {
    out->scale = block[0];
    out->min_scale = 0;
    out->group_scales[0] = 1;
    out->group_mins[0] = 0;
    for (int i = 0; i < 16; i++) {
        out->codes[i] = block[1 + i] & 15;
        out->codes[16 + i] = block[1 + i] >> 4;
    }
}

/* ---- The table ---- */

static const block_info block_infos[TYPE_COUNT] = {
    /* name, values, bytes, code bits, code zero, group, minimums, code table, exponent,
     * scale offset, unpack */
    [TYPE_F32] = {"F32", 1, 4, 0, 0, 0, 0, NULL, 0, 0, NULL},
    [TYPE_F16] = {"F16", 1, 2, 0, 0, 0, 0, NULL, 0, 0, NULL},
    [TYPE_BF16] = {"BF16", 1, 2, 0, 0, 0, 0, NULL, 0, 0, NULL},
    [TYPE_Q8_0] = {"Q8_0", 32, 34, 8, 128, 32, 0, NULL, 0, 0, unpack_q8_0},
    [TYPE_Q4_0] = {"Q4_0", 32, 18, 4, 8, 32, 0, NULL, 0, 0, unpack_q4_0},
    [TYPE_Q4_1] = {"Q4_1", 32, 20, 4, 0, 32, 1, NULL, 0, 0, unpack_q4_1},
    [TYPE_Q5_0] = {"Q5_0", 32, 22, 5, 16, 32, 0, NULL, 0, 0, unpack_q5_0},
    [TYPE_Q5_1] = {"Q5_1", 32, 24, 5, 0, 32, 1, NULL, 0, 0, unpack_q5_1},
    [TYPE_Q4_K] = {"Q4_K", 256, 144, 4, 0, 32, 1, NULL, 0, 0, unpack_q4_k},
    [TYPE_Q5_K] = {"Q5_K", 256, 176, 5, 0, 32, 1, NULL, 0, 0, unpack_q5_k},
    [TYPE_Q6_K] = {"Q6_K", 256, 210, 6, 32, 16, 0, NULL, 0, 208, unpack_q6_k},
    [TYPE_MXFP4] = {"MXFP4", 32, 17, 4, 0, 32, 0, doubled_e2m1, 1, 0, unpack_mxfp4},
};

const block_info *block_info_of(block_type type) { return &block_infos[type]; }

size_t block_row_bytes(block_type type, int64_t values) {
    const block_info *info = block_info_of(type);
    return (size_t)(values / info->block_values) * (size_t)info->block_bytes;
}

/* ---- Decoding ---- */

enum { DECODE_RUN = 16 }; /* divides every group */

static inline void scale_codes(const uint8_t *restrict codes, int zero, float scale, float minimum,
                               float *restrict out) {
    for (int i = 0; i < DECODE_RUN; i++) out[i] = scale * (float)(codes[i] - zero) - minimum;
}

static void decode_quantised(const block_info *info, const uint8_t *source, float *out,
                             int64_t values) {
    for (int64_t done = 0; done < values; source += info->block_bytes) {
        unpacked_block block;
        info->unpack(source, &block);
        float scale =
            info->scale_is_exponent ? ldexpf(1, block.scale - 128) : float_from_f16(block.scale);
        int zero = info->code_table ? 128 : info->code_zero;
        for (int i = 0; info->code_table && i < info->block_values; i++)
            block.codes[i] = (uint8_t)(info->code_table[block.codes[i]] + zero);
        float min_scale = float_from_f16(block.min_scale);
        for (int group = 0, at = 0; at < info->block_values; group++)
            for (int i = 0; i < info->group_values; i += DECODE_RUN, at += DECODE_RUN)
                scale_codes(block.codes + at, zero, scale * block.group_scales[group],
                            min_scale * block.group_mins[group], out + done + at);
        done += info->block_values;
    }
}

static void decode_bf16(const uint8_t *restrict source, float *restrict out, int64_t values) {
    int64_t at = 0;
    for (; at + DECODE_RUN <= values; at += DECODE_RUN)
        for (int i = 0; i < DECODE_RUN; i++)
            out[at + i] = float_from_bf16(load_u16(source + 2 * (at + i)));
    for (; at < values; at++) out[at] = float_from_bf16(load_u16(source + 2 * at));
}

void block_decode(block_type type, const void *source, float *out, int64_t values) {
    const uint8_t *bytes = source;
    switch (type) {
    case TYPE_F32: memcpy(out, bytes, (size_t)values * sizeof *out); break;
    case TYPE_F16:
        for (int64_t i = 0; i < values; i++) out[i] = float_from_f16(load_u16(bytes + 2 * i));
        break;
    case TYPE_BF16: decode_bf16(bytes, out, values); break;
    default: decode_quantised(block_info_of(type), bytes, out, values);
    }
}
