/* The types that weights are stored in, and their plain decoding. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* How a block's scale is written. */
typedef enum scale_format {
    SCALE_F16,
    SCALE_BF16,
    SCALE_F32,
    SCALE_EXPONENT, /* a byte e that stands for 2^(e - 128) */
} scale_format;

/* 2, 3, 4, 5, 6 or 8 bits; groups of 32, 64 or 128; scales in F16, BF16 or F32. */
enum { GROUPED_TYPE_COUNT = 6 * 3 * 3 };

typedef enum block_type {
    /* GGUF's, byte for byte. */
    TYPE_F32,
    TYPE_F16,
    TYPE_BF16,
    TYPE_Q8_0,
    TYPE_Q4_0,
    TYPE_Q4_1,
    TYPE_Q5_0,
    TYPE_Q5_1,
    TYPE_Q4_K,
    TYPE_Q5_K,
    TYPE_Q6_K,
    TYPE_MXFP4,
    TYPE_Q2_K,
    TYPE_Q3_K,
    TYPE_IQ4_NL,
    TYPE_IQ4_XS,
    /* GGUF's low-bit types: those with a codebook (codebook.h), then the ternary and 1-bit ones. */
    TYPE_IQ1_S,
    TYPE_IQ1_M,
    TYPE_IQ2_XXS,
    TYPE_IQ2_XS,
    TYPE_IQ2_S,
    TYPE_IQ3_XXS,
    TYPE_IQ3_S,
    TYPE_TQ1_0,
    TYPE_TQ2_0,
    TYPE_Q1_0,
    TYPE_Q2_0,
    /* Other files keep codes and scales apart, and a row is gathered into blocks of these types.
     * Their codes are one little-endian stream of bits. */
    TYPE_FP8,   /* f32 scale, e4m3 codes[128] */
    TYPE_NVFP4, /* f32 scale, e4m3 group scales[16], e2m1 codes[256] */
    /* scale, offset, codes[group]: scale * code + offset. See block_type_affine. */
    TYPE_FIRST_AFFINE,
    /* scale, uint8 zero, codes[group]: scale * (code - zero). See block_type_zero_point. */
    TYPE_FIRST_ZERO_POINT = TYPE_FIRST_AFFINE + GROUPED_TYPE_COUNT,
    TYPE_COUNT = TYPE_FIRST_ZERO_POINT + GROUPED_TYPE_COUNT,
} block_type;

static inline bool block_type_is_low_bit(block_type type) {
    return type >= TYPE_IQ1_S && type <= TYPE_Q2_0;
}

/* Both give TYPE_COUNT if there is no such type. */
block_type block_type_affine(int64_t bits, int64_t group, scale_format scales);
block_type block_type_zero_point(int64_t bits, int64_t group, scale_format scales);

enum { BLOCK_MAX_VALUES = 256, BLOCK_MAX_GROUPS = 16 };

/* One quantised block of any type, spelled out. With g = i / group_values:
 *
 *     value[i] = scale * group_scales[g] * (codes[i] - code_zero) - min_scale * group_mins[g]
 *
 * Back ends repack from this form, so they never read a file type's bytes themselves. A type
 * without group scales has one group with a scale of 1, and a minimum of 1 if it has minimums.
 * A type with a code table has code_table[codes[i]] in place of codes[i] - code_zero, and one
 * with a scale_shift divides its scale by 2 to that power. */
typedef struct unpacked_block {
    uint32_t scale, min_scale; /* their bits, in the type's scale_format */
    int8_t group_scales[BLOCK_MAX_GROUPS];
    uint8_t group_mins[BLOCK_MAX_GROUPS];
    uint8_t codes[BLOCK_MAX_VALUES]; /* each below 2^code_bits */
} unpacked_block;

typedef struct block_info {
    const char *name;
    int block_values; /* 1 for floats */
    int block_bytes;
    int code_bits; /* 0 for floats, which have none of the fields below */
    int group_values;
    void (*unpack)(const struct block_info *info, const uint8_t *block, unpacked_block *out);
    const int8_t *code_table;        /* [16], or NULL */
    const struct codebook *codebook; /* or NULL */
    int code_zero;
    int scale_shift;
    scale_format scale_format;
    int scale_offset; /* in the block's bytes; the minimums' scale, if it has its own, follows */
    bool has_mins;
    bool mins_are_zero_points; /* min_scale equals scale, so a minimum is a code */
    bool groups_are_e4m3;      /* group_scales holds the bits of 8-bit floats */
    bool codes_are_e4m3;       /* and so does `codes` */
} block_info;

const block_info *block_info_of(block_type type);

static inline void block_unpack(const block_info *info, const uint8_t *block, unpacked_block *out) {
    info->unpack(info, block, out);
}

static inline int scale_bytes(scale_format format) {
    return format == SCALE_F32 ? 4 : format == SCALE_EXPONENT ? 1 : 2;
}

float scale_value(scale_format format, uint32_t bits);
/* Writes a block's scale where its type keeps it, and leaves the rest of the block as it is. */
void block_set_scale(block_type type, uint8_t *block, uint32_t bits);

/* A quantised row has a multiple of 32 values. If they end inside a block, that is stored whole. */
size_t block_row_bytes(block_type type, int64_t values);
/* Writes `values` floats. `source` needs no alignment. */
void block_decode(block_type type, const void *source, float *out, int64_t values);
