/* The types that weights are stored in, and their plain decoding. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum block_type {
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
    TYPE_COUNT,
} block_type;

enum { BLOCK_MAX_VALUES = 256, BLOCK_MAX_GROUPS = 16 };

/* One quantised block of any type, spelled out. With g = i / group_values:
 *
 *     value[i] = scale * group_scales[g] * (codes[i] - code_zero) - min_scale * group_mins[g]
 *
 * Back ends repack from this form, so they never read a file type's bytes themselves. A type
 * without group scales has one group with a scale of 1, and a minimum of 1 if it has minimums.
 * A type with a code table has code_table[codes[i]] in place of codes[i] - code_zero. */
typedef struct unpacked_block {
    uint16_t scale;     /* f16; or a byte e that stands for 2^(e - 128), if scale_is_exponent */
    uint16_t min_scale; /* f16 */
    int8_t group_scales[BLOCK_MAX_GROUPS];
    uint8_t group_mins[BLOCK_MAX_GROUPS];
    uint8_t codes[BLOCK_MAX_VALUES]; /* each below 2^code_bits */
} unpacked_block;

typedef struct block_info {
    const char *name;
    int block_values; /* 1 for floats */
    int block_bytes;
    int code_bits; /* 0 for floats, which have none of the fields below */
    int code_zero;
    int group_values;
    int has_mins;
    const int8_t *code_table; /* [16], or NULL */
    int scale_is_exponent;
    int scale_offset; /* in the block's bytes; the minimums' scale, if any, follows it */
    void (*unpack)(const uint8_t *block, unpacked_block *out);
} block_info;

const block_info *block_info_of(block_type type);

/* `values` is a whole number of blocks. */
size_t block_row_bytes(block_type type, int64_t values);
/* `source` needs no alignment. */
void block_decode(block_type type, const void *source, float *out, int64_t values);
