/* The IQ1, IQ2 and IQ3 types, whose blocks hold indexes into a fixed list of short vectors.
 *
 * block_unpack spells these out as it does any type: a code is a value's level in its entry, plus
 * CODEBOOK_SIGN if its sign bit is set, and the type's code_table says what that stands for. Such
 * codes take 4 bits, so a back end that keeps the file's size repacks from a codebook_block. */
#pragma once

#include "quant/quant.h"

enum { CODEBOOK_SIGN = 8, CODEBOOK_MAX_INDEX_BITS = 11 };

/* One block. Value i is
 *
 *     scale / 2^scale_shift * group_scales[i / group_values] * code_table[level + 8 * sign]
 *
 * where `level` is value i % entry_values of entry indexes[i / entry_values]. */
typedef struct codebook_block {
    uint16_t scale;                         /* the bits of an f16 */
    uint8_t group_scales[BLOCK_MAX_GROUPS]; /* odd, and below 32; for IQ1, below 16 */
    uint8_t signs[BLOCK_MAX_VALUES / 8];    /* value i has bit i % 8 of byte i / 8 */
    uint16_t indexes[BLOCK_MAX_VALUES / 4];
} codebook_block;

typedef struct codebook {
    const uint16_t *entries; /* [2^index_bits]; see codebook_level */
    int index_bits;
    int entry_values; /* 8 with levels below 3, or 4 with levels below 8 */
    /* How many neighbours share a sign bit. At 1 it negates its value. In IQ1, at 8 or 32, it says
     * whether an eighth is added to them or taken off. */
    int sign_values;
    bool has_even_signs; /* every byte of `signs` has an even number of bits set */
    void (*read)(const uint8_t *block, codebook_block *out);
} codebook;

/* An entry's 16 bits are shared equally among its values, the first lowest. */
static inline int codebook_level(const codebook *book, int index, int value) {
    int bits = 16 / book->entry_values;
    return book->entries[index] >> value * bits & ((1 << bits) - 1);
}

extern const codebook codebook_iq1_s, codebook_iq1_m, codebook_iq2_xxs, codebook_iq2_xs,
    codebook_iq2_s, codebook_iq3_xxs, codebook_iq3_s;

/* The unpacker of every type with a codebook. */
void codebook_unpack(const block_info *info, const uint8_t *block, unpacked_block *out);

/* In codebook_tables.c. */
extern const uint16_t iq1_entries[2048], iq2_xxs_entries[256], iq2_xs_entries[512],
    iq2_s_entries[1024], iq3_xxs_entries[256], iq3_s_entries[512];
