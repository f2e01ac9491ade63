/* How the CPU keeps the low-bit types: IQ1 to IQ3, and the ternary and 1-bit ones.
 *
 * Panels, strips and steps are those of layout.h, and a "word" is one row's lane of a vector. But
 * each 16 columns are interleaved, in weights and activations alike: step s has columns 2s and
 * 2s + 1, then 2s + 8 and 2s + 9. A lane with two entries of a codebook, of 16 bits each, so gives
 * whole steps by shifts alone.
 *
 * A strip is the f16 scale[row] of each block, and then its words:
 *
 *     CODING_BITS     1 or 2 words a chunk, whose bytes hold steps from their lowest bits up
 *     CODING_TERNARY  13 words. A byte is 128 plus five steps, as a fraction of 256 in base 3
 *     CODING_ENTRIES  indexes   a word for each run of four entries, with their low bytes
 *                     planes    for each further bit and eight runs, a word with run r in bit r
 *                     groups    a nibble for each group's scale, halved. IQ1_S's sign is its top
 * bit signs     a word a chunk, with step s in bit s / 2 + s % 2 * 4 of each byte. IQ1_M has one
 * word in all, laid out as a plane
 *
 * The eighth sign, which three types leave to parity, is stored: that adds up to 6% to them. IQ1_M
 * gains 4% by its scales, and the rest nothing. */
#pragma once

#include "backends/cpu/layout.h"
#include "quant/codebook.h"

typedef enum low_bit_coding { CODING_BITS, CODING_TERNARY, CODING_ENTRIES } low_bit_coding;

enum {
    LOW_BIT_TYPES = TYPE_Q2_0 - TYPE_IQ1_S + 1,
    TERNARY_DIGITS = 5,
    TERNARY_WORDS = 13,
    MAX_ENTRIES = 1 << CODEBOOK_MAX_INDEX_BITS,
    MAX_RUNS = 16, /* in a strip */
};

/* What block_info and codebook say of a type, as constants that a kernel is specialised on. */
typedef struct low_bit_format {
    low_bit_coding coding;
    int bits; /* of a code or an index */
    int group_values, entry_values, sign_values;
    bool is_wide; /* some weights are over 15 times their scale */
} low_bit_format;

static inline __attribute__((always_inline)) low_bit_format low_bit_format_of(block_type type) {
    static const low_bit_format FORMATS[] = {
        [TYPE_IQ1_S] = {CODING_ENTRIES, 11, 32, 8, 32, false},
        [TYPE_IQ1_M] = {CODING_ENTRIES, 11, 16, 8, 8, false},
        [TYPE_IQ2_XXS] = {CODING_ENTRIES, 8, 32, 8, 1, true},
        [TYPE_IQ2_XS] = {CODING_ENTRIES, 9, 16, 8, 1, true},
        [TYPE_IQ2_S] = {CODING_ENTRIES, 10, 16, 8, 1, true},
        [TYPE_IQ3_XXS] = {CODING_ENTRIES, 8, 32, 4, 1, true},
        [TYPE_IQ3_S] = {CODING_ENTRIES, 9, 32, 4, 1, false},
        [TYPE_TQ1_0] = {CODING_TERNARY, 2, .group_values = 256},
        [TYPE_TQ2_0] = {CODING_BITS, 2, .group_values = 256},
        [TYPE_Q1_0] = {CODING_BITS, 1, .group_values = 128},
        [TYPE_Q2_0] = {CODING_BITS, 2, .group_values = 64},
    };
    return FORMATS[type];
}

/* Where the parts of CODING_ENTRIES start and end, in words. */
static inline int planes_word(low_bit_format f) { return STRIP_COLUMNS / 4 / f.entry_values; }
static inline int groups_word(low_bit_format f) { return planes_word(f) / 8 * f.bits; }
static inline int signs_word(low_bit_format f) { return groups_word(f) + 32 / f.group_values; }
static inline int end_word(low_bit_format f) { return signs_word(f) + 8 / f.sign_values; }

static inline int low_bit_blocks(low_bit_format f, int chunks) {
    if (f.coding == CODING_ENTRIES) return 1;
    return (int)divide_up(chunks * CHUNK_COLUMNS, max64(f.group_values, CHUNK_COLUMNS));
}

static inline int low_bit_words(low_bit_format f, int chunks) {
    if (f.coding == CODING_BITS) return chunks * f.bits;
    return f.coding == CODING_TERNARY ? TERNARY_WORDS : end_word(f);
}

/* Of one row, over that many chunks of a strip. */
static inline size_t low_bit_row_bytes(low_bit_format f, int chunks) {
    return chunks ? 2 * (size_t)low_bit_blocks(f, chunks) + 4 * (size_t)low_bit_words(f, chunks)
                  : 0;
}

typedef struct low_bit_tables {
    /* Byte b of an entry has values b, 2 + b, 4 + b and 6 + b: the first two in the low bits of its
     * nibbles, and any others two bits above them. */
    _Alignas(64) uint16_t entries[MAX_ENTRIES];
    uint8_t entry_bytes[2][MAX_ENTRIES];
    /* What a nibble stands for: a level below a sign, or else each of the codes that it holds. */
    int8_t weights[4][16];
} low_bit_tables;

/* By type, from TYPE_IQ1_S. Any thread may read them once it has called low_bit_make_tables. */
extern low_bit_tables low_bit_tables_by_type[LOW_BIT_TYPES];
void low_bit_make_tables(void);

/* Writes one row of a strip, in a panel of `rows`, from the file's blocks. */
void low_bit_repack_row(block_type type, const uint8_t *source, int chunks, int row, int rows,
                        uint8_t *strip);
