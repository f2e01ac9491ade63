/* The bytes of each block type. Every loop has a constant length and unaliased operands, so that
 * compilers turn it into vector code: unpacking is most of the work of loading a model. */
#include "quant/quant.h"

#include <string.h>

#include "base/half.h"
#include "quant/codebook.h"

#define UNPACKER(name)                                               \
    static void name(const block_info *info __attribute__((unused)), \
                     const uint8_t *restrict block, unpacked_block *restrict out)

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
UNPACKER(unpack_q8_0) {
    set_scale(block, out);
    for (int i = 0; i < 32; i++) out->codes[i] = block[2 + i] ^ 0x80;
}

/* f16 scale, nibbles[16] */
UNPACKER(unpack_q4_0) {
    set_scale(block, out);
    split_nibbles(block + 2, out->codes);
}

/* f16 scale, f16 offset, nibbles[16] */
UNPACKER(unpack_q4_1) {
    set_scale_and_offset(block, out);
    split_nibbles(block + 4, out->codes);
}

/* f16 scale, fifth bits[4], nibbles[16] */
UNPACKER(unpack_q5_0) {
    set_scale(block, out);
    split_nibbles(block + 6, out->codes);
    add_fifth_bits(block + 2, out->codes);
}

/* f16 scale, f16 offset, fifth bits[4], nibbles[16] */
UNPACKER(unpack_q5_1) {
    set_scale_and_offset(block, out);
    split_nibbles(block + 8, out->codes);
    add_fifth_bits(block + 4, out->codes);
}

/* exponent, nibbles[16]. The codes are 4-bit floats, doubled here to make them whole. */
static const int8_t doubled_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

UNPACKER(unpack_mxfp4) {
    out->scale = block[0];
    out->min_scale = 0;
    out->group_scales[0] = 1;
    out->group_mins[0] = 0;
    split_nibbles(block + 1, out->codes);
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
UNPACKER(unpack_q4_k) {
    set_group_scales(block, out);
    split_group_nibbles(block + 16, out->codes);
}

/* Bit c of byte i is the top bit of code i in run c of 32. */
static inline void add_top_bits(const uint8_t *restrict bits, uint8_t top,
                                uint8_t *restrict codes) {
    for (int run = 0; run < 8; run++, codes += 32) {
        uint8_t bit = (uint8_t)(1 << run);
        for (int i = 0; i < 32; i++) codes[i] |= (uint8_t)(bits[i] & bit) ? top : 0;
    }
}

/* scales[16], fifth bits[32], nibbles[128] */
UNPACKER(unpack_q5_k) {
    set_group_scales(block, out);
    split_group_nibbles(block + 48, out->codes);
    add_top_bits(block + 16, 16, out->codes);
}

/* nibbles[128], top two bits[64], int8 group scales[16], f16 scale */
UNPACKER(unpack_q6_k) {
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

/* Each run of 32 bytes holds four runs of codes, from its lowest two bits up. */
static inline void split_two_bit_runs(const uint8_t *restrict packed, uint8_t *restrict codes) {
    for (int half = 0; half < 2; half++, packed += 32)
        for (int shift = 0; shift < 8; shift += 2, codes += 32)
            for (int i = 0; i < 32; i++) codes[i] = packed[i] >> shift & 3;
}

/* a scale below a minimum[16], two-bit codes[64], f16 scale, f16 scale of the minimums */
UNPACKER(unpack_q2_k) {
    out->scale = load_u16(block + 80);
    out->min_scale = load_u16(block + 82);
    for (int group = 0; group < 16; group++) {
        out->group_scales[group] = (int8_t)(block[group] & 15);
        out->group_mins[group] = block[group] >> 4;
    }
    split_two_bit_runs(block + 16, out->codes);
}

/* third bits[32], two-bit codes[64], the scales' nibbles[8] and top two bits[4],
 * f16 scale */
UNPACKER(unpack_q3_k) {
    out->scale = load_u16(block + 108);
    out->min_scale = 0;
    memset(out->group_mins, 0, 16);
    for (int group = 0; group < 16; group++) {
        int low = block[96 + group % 8] >> group / 8 * 4 & 15;
        int high = block[104 + group % 4] >> group / 4 * 2 & 3;
        out->group_scales[group] = (int8_t)((low | high << 4) - 32);
    }
    split_two_bit_runs(block + 32, out->codes);
    add_top_bits(block, 4, out->codes);
}

/* What IQ4_NL's and IQ4_XS's codes stand for: steps that are finest near zero. */
static const int8_t uneven_steps[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};

/* f16 scale, the group scales' top two bits[2] and nibbles[4], then nibbles[16] for each group */
UNPACKER(unpack_iq4_xs) {
    out->scale = load_u16(block);
    out->min_scale = 0;
    memset(out->group_mins, 0, 16);
    for (int group = 0; group < 8; group++) {
        int low = block[4 + group / 2] >> group % 2 * 4 & 15;
        int high = load_u16(block + 2) >> 2 * group & 3;
        out->group_scales[group] = (int8_t)((low | high << 4) - 32);
        split_nibbles(block + 8 + 16 * group, out->codes + 32 * group);
    }
}

/* ---- Blocks that are gathered from several tensors ---- */

/* Eight codes fill `bits` bytes. Three shifts spread them: into halves, quarters and bytes. */
static inline void split_stream_of(const uint8_t *restrict packed, int bits, int count,
                                   uint8_t *restrict codes) {
    uint64_t fours = ((uint64_t)1 << 4 * bits) - 1;
    uint64_t twos = (((uint64_t)1 << 2 * bits) - 1) * 0x0000000100000001U;
    uint64_t ones = (((uint64_t)1 << bits) - 1) * 0x0001000100010001U;
    for (int at = 0; at < count; at += 8, packed += bits) {
        uint64_t eight = 0;
        memcpy(&eight, packed, (size_t)bits);
        eight = (eight & fours) | (eight >> 4 * bits) << 32;
        eight = (eight & twos) | (eight >> 2 * bits & twos) << 16;
        eight = (eight & ones) | (eight >> bits & ones) << 8;
        memcpy(codes + at, &eight, sizeof eight);
    }
}

/* The codes that end a block. A constant width gives each its own straight code. */
static void split_stream(const block_info *info, const uint8_t *block, uint8_t *codes) {
    int count = info->block_values;
    const uint8_t *packed = block + info->block_bytes - count / 8 * info->code_bits;
    switch (info->code_bits) {
    case 1: split_stream_of(packed, 1, count, codes); break;
    case 2: split_stream_of(packed, 2, count, codes); break;
    case 3: split_stream_of(packed, 3, count, codes); break;
    case 4: split_stream_of(packed, 4, count, codes); break;
    case 5: split_stream_of(packed, 5, count, codes); break;
    case 6: split_stream_of(packed, 6, count, codes); break;
    default: memcpy(codes, packed, (size_t)count);
    }
}

static uint32_t load_scale(const block_info *info, const uint8_t *bytes) {
    uint32_t high = info->scale_format == SCALE_F32 ? load_u16(bytes + 2) : 0;
    return load_u16(bytes) | high << 16;
}

UNPACKER(unpack_fp8) {
    out->scale = load_scale(info, block);
    out->min_scale = 0;
    out->group_scales[0] = 1;
    out->group_mins[0] = 0;
    split_stream(info, block, out->codes);
}

UNPACKER(unpack_nvfp4) {
    out->scale = float_bits(float_from_bits(load_scale(info, block)) / 2); /* see doubled_e2m1 */
    out->min_scale = 0;
    memcpy(out->group_scales, block + 4, 16);
    memset(out->group_mins, 0, 16);
    split_stream(info, block, out->codes);
}

UNPACKER(unpack_affine) {
    int bytes = scale_bytes(info->scale_format);
    out->scale = load_scale(info, block);
    out->min_scale = load_scale(info, block + bytes) ^ 1U << (8 * bytes - 1);
    out->group_scales[0] = 1;
    out->group_mins[0] = 1;
    split_stream(info, block, out->codes);
}

UNPACKER(unpack_zero_point) {
    out->scale = out->min_scale = load_scale(info, block);
    out->group_scales[0] = 1;
    out->group_mins[0] = block[scale_bytes(info->scale_format)];
    split_stream(info, block, out->codes);
}

/* ---- Low-bit types ---- */

/* What a codebook's levels stand for, without the sign bit and with it. IQ1's are in eighths. */
static const int8_t iq1_levels[16] = {-7, 1, 9, [CODEBOOK_SIGN] = -9, -1, 7};
static const int8_t iq2_levels[16] = {8, 25, 43, [CODEBOOK_SIGN] = -8, -25, -43};
static const int8_t iq3_xxs_levels[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                          -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t iq3_s_levels[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                        -1, -3, -5, -7, -9, -11, -13, -15};

/* A byte is a fraction of 256 in base 3. Each of its digits belongs to another run of codes. */
static inline void split_ternary_runs(const uint8_t *restrict packed, int count, int digits,
                                      uint8_t *restrict codes) {
    uint8_t power = 1;
    for (int digit = 0; digit < digits; digit++, power *= 3, codes += count)
        for (int i = 0; i < count; i++) codes[i] = (uint8_t)((uint8_t)(packed[i] * power) * 3 >> 8);
}

/* bytes of five digits[32], the same[16], bytes of four digits[4], f16 scale */
UNPACKER(unpack_tq1_0) {
    set_scale(block + 52, out);
    split_ternary_runs(block, 32, 5, out->codes);
    split_ternary_runs(block + 32, 16, 5, out->codes + 160);
    split_ternary_runs(block + 48, 4, 4, out->codes + 240);
}

/* two-bit codes[64], f16 scale */
UNPACKER(unpack_tq2_0) {
    set_scale(block + 64, out);
    split_two_bit_runs(block, out->codes);
}

static const int8_t plus_or_minus[16] = {-1, 1};

/* Q1_0 and Q2_0: f16 scale, a stream of codes[16] */
UNPACKER(unpack_scaled_stream) {
    set_scale(block, out);
    split_stream(info, block, out->codes);
}

/* ---- The table ---- */

#define AFFINE(bits, group, format, bytes)                                                       \
    {                                                                                            \
        "AFFINE" #bits "_G" #group "_" #format, group, 2 * (bytes) + (group) / 8 * (bits), bits, \
            group, unpack_affine, .scale_format = SCALE_##format, .has_mins = true               \
    }
#define ZERO_POINT(bits, group, format, bytes)                                                \
    {                                                                                         \
        "INT" #bits "_G" #group "_" #format, group, (bytes) + 1 + (group) / 8 * (bits), bits, \
            group, unpack_zero_point, .scale_format = SCALE_##format, .has_mins = true,       \
                                      .mins_are_zero_points = true                            \
    }
#define EACH_FORMAT(TYPE, bits, group) \
    TYPE(bits, group, F16, 2), TYPE(bits, group, BF16, 2), TYPE(bits, group, F32, 4)
#define EACH_GROUP(TYPE, bits) \
    EACH_FORMAT(TYPE, bits, 32), EACH_FORMAT(TYPE, bits, 64), EACH_FORMAT(TYPE, bits, 128)
#define EACH_WIDTH(TYPE)                                                                \
    EACH_GROUP(TYPE, 2), EACH_GROUP(TYPE, 3), EACH_GROUP(TYPE, 4), EACH_GROUP(TYPE, 5), \
        EACH_GROUP(TYPE, 6), EACH_GROUP(TYPE, 8)

static const block_info block_infos[TYPE_COUNT] = {
    /* name, values, bytes, code bits, values in a group, unpacker */
    [TYPE_F32] = {"F32", 1, .block_bytes = 4},
    [TYPE_F16] = {"F16", 1, .block_bytes = 2},
    [TYPE_BF16] = {"BF16", 1, .block_bytes = 2},
    [TYPE_Q8_0] = {"Q8_0", 32, 34, 8, 32, unpack_q8_0, .code_zero = 128},
    [TYPE_Q4_0] = {"Q4_0", 32, 18, 4, 32, unpack_q4_0, .code_zero = 8},
    [TYPE_Q4_1] = {"Q4_1", 32, 20, 4, 32, unpack_q4_1, .has_mins = true},
    [TYPE_Q5_0] = {"Q5_0", 32, 22, 5, 32, unpack_q5_0, .code_zero = 16},
    [TYPE_Q5_1] = {"Q5_1", 32, 24, 5, 32, unpack_q5_1, .has_mins = true},
    [TYPE_Q4_K] = {"Q4_K", 256, 144, 4, 32, unpack_q4_k, .has_mins = true},
    [TYPE_Q5_K] = {"Q5_K", 256, 176, 5, 32, unpack_q5_k, .has_mins = true},
    [TYPE_Q6_K] = {"Q6_K", 256, 210, 6, 16, unpack_q6_k, .code_zero = 32, .scale_offset = 208},
    [TYPE_MXFP4] = {"MXFP4", 32, 17, 4, 32, unpack_mxfp4, .code_table = doubled_e2m1,
                    .scale_format = SCALE_EXPONENT},
    [TYPE_Q2_K] = {"Q2_K", 256, 84, 2, 16, unpack_q2_k, .scale_offset = 80, .has_mins = true},
    [TYPE_Q3_K] = {"Q3_K", 256, 110, 3, 16, unpack_q3_k, .code_zero = 4, .scale_offset = 108},
    [TYPE_IQ4_NL] = {"IQ4_NL", 32, 18, 4, 32, unpack_q4_0, .code_table = uneven_steps},
    [TYPE_IQ4_XS] = {"IQ4_XS", 256, 136, 4, 32, unpack_iq4_xs, .code_table = uneven_steps},
    [TYPE_IQ1_S] = {"IQ1_S", 256, 50, 4, 32, codebook_unpack, iq1_levels, &codebook_iq1_s,
                    .scale_shift = 3},
    [TYPE_IQ1_M] = {"IQ1_M", 256, 56, 4, 16, codebook_unpack, iq1_levels, &codebook_iq1_m,
                    .scale_shift = 3, .scale_offset = 48},
    [TYPE_IQ2_XXS] = {"IQ2_XXS", 256, 66, 4, 32, codebook_unpack, iq2_levels, &codebook_iq2_xxs,
                      .scale_shift = 3},
    [TYPE_IQ2_XS] = {"IQ2_XS", 256, 74, 4, 16, codebook_unpack, iq2_levels, &codebook_iq2_xs,
                     .scale_shift = 3},
    [TYPE_IQ2_S] = {"IQ2_S", 256, 82, 4, 16, codebook_unpack, iq2_levels, &codebook_iq2_s,
                    .scale_shift = 3},
    [TYPE_IQ3_XXS] = {"IQ3_XXS", 256, 98, 4, 32, codebook_unpack, iq3_xxs_levels, &codebook_iq3_xxs,
                      .scale_shift = 2},
    [TYPE_IQ3_S] = {"IQ3_S", 256, 110, 4, 32, codebook_unpack, iq3_s_levels,
                    .codebook = &codebook_iq3_s},
    [TYPE_TQ1_0] = {"TQ1_0", 256, 54, 2, 256, unpack_tq1_0, .code_zero = 1, .scale_offset = 52},
    [TYPE_TQ2_0] = {"TQ2_0", 256, 66, 2, 256, unpack_tq2_0, .code_zero = 1, .scale_offset = 64},
    [TYPE_Q1_0] = {"Q1_0", 128, 18, 1, 128, unpack_scaled_stream, .code_table = plus_or_minus},
    [TYPE_Q2_0] = {"Q2_0", 64, 18, 2, 64, unpack_scaled_stream, .code_zero = 1},
    [TYPE_FP8] = {"FP8", 128, 132, 8, 128, unpack_fp8, .scale_format = SCALE_F32,
                  .codes_are_e4m3 = true},
    [TYPE_NVFP4] = {"NVFP4", 256, 148, 4, 16, unpack_nvfp4, .code_table = doubled_e2m1,
                    .scale_format = SCALE_F32, .groups_are_e4m3 = true},
    [TYPE_FIRST_AFFINE] = EACH_WIDTH(AFFINE),
    [TYPE_FIRST_ZERO_POINT] = EACH_WIDTH(ZERO_POINT),
};

const block_info *block_info_of(block_type type) { return &block_infos[type]; }
