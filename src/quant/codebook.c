/* The bytes of each type with a codebook. A chunk is 32 values, and a block has eight. */
#include "quant/codebook.h"

#include <string.h>

enum { CHUNKS = 8 };

#define READER(name) static void name(const uint8_t *restrict block, codebook_block *restrict out)

static uint16_t load_u16(const uint8_t *bytes) { return (uint16_t)(bytes[0] | bytes[1] << 8); }

static uint8_t odd_scale(unsigned stored) { return (uint8_t)(2 * stored + 1); }

static inline void read_scale_nibbles(const uint8_t *restrict nibbles, int count,
                                      uint8_t *restrict scales) {
    for (int i = 0; i < count / 2; i++) {
        scales[2 * i] = odd_scale(nibbles[i] & 15);
        scales[2 * i + 1] = odd_scale(nibbles[i] >> 4);
    }
}

/* Each byte has seven signs, and gains the eighth that makes their number even. */
static uint32_t complete_signs(uint32_t sevens) {
    uint32_t parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    return sevens | (parity & 0x80808080U);
}

/* A chunk's word: four times seven signs, then its scale. */
static inline void read_signs_and_scale(const uint8_t *bytes, int chunk, codebook_block *out) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    uint32_t signs = complete_signs((word & 0x7f) | (word << 1 & 0x7f00) | (word << 2 & 0x7f0000) |
                                    (word << 3 & 0x7f000000));
    memcpy(out->signs + 4 * chunk, &signs, sizeof signs);
    out->group_scales[chunk] = odd_scale(word >> 28);
}

/* f16 scale, low index bytes[32], then 16 bits for each chunk: the top three bits of its four
 * indexes, three of scale, and its sign */
READER(read_iq1_s) {
    out->scale = load_u16(block);
    for (int c = 0; c < CHUNKS; c++) {
        unsigned rest = load_u16(block + 34 + 2 * c);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            out->indexes[4 * c + i] = (uint16_t)(block[2 + 4 * c + i] | (rest >> 3 * i & 7) << 8);
        out->group_scales[c] = odd_scale(rest >> 12 & 7);
        memset(out->signs + 4 * c, rest >> 15 ? 0xff : 0, 4);
    }
}

/* low index bytes[32], nibbles[16] of an index's top three bits and its sign, then four times 16
 * bits: four scales of three bits, and a nibble of the f16 scale */
READER(read_iq1_m) {
    uint8_t nibbles[32];
    for (int i = 0; i < 16; i++) {
        nibbles[2 * i] = block[32 + i] & 15;
        nibbles[2 * i + 1] = block[32 + i] >> 4;
    }
    for (int i = 0; i < 32; i++) {
        out->indexes[i] = (uint16_t)(block[i] | (nibbles[i] & 7) << 8);
        out->signs[i] = nibbles[i] & 8 ? 0xff : 0;
    }
    out->scale = 0;
    for (int part = 0; part < 4; part++) {
        unsigned scales = load_u16(block + 48 + 2 * part);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            out->group_scales[4 * part + i] = odd_scale(scales >> 3 * i & 7);
        out->scale |= (uint16_t)(scales >> 12 << 4 * part);
    }
}

/* f16 scale, then for each chunk indexes[4] and its word */
READER(read_iq2_xxs) {
    out->scale = load_u16(block);
    for (int c = 0; c < CHUNKS; c++) {
        for (int i = 0; i < 4; i++) out->indexes[4 * c + i] = block[2 + 8 * c + i];
        read_signs_and_scale(block + 6 + 8 * c, c, out);
    }
}

/* f16 scale, 32 times nine bits of index and seven signs, scale nibbles[8] */
READER(read_iq2_xs) {
    uint16_t stored[32];
    uint32_t signs[CHUNKS];
    out->scale = load_u16(block);
    memcpy(stored, block + 2, sizeof stored);
    for (int i = 0; i < 32; i++) {
        out->indexes[i] = stored[i] & 511;
        out->signs[i] = (uint8_t)(stored[i] >> 9);
    }
    memcpy(signs, out->signs, sizeof signs);
    for (int c = 0; c < CHUNKS; c++) signs[c] = complete_signs(signs[c]);
    memcpy(out->signs, signs, sizeof signs);
    read_scale_nibbles(block + 66, 16, out->group_scales);
}

/* f16 scale, low index bytes[32], signs[32], the indexes' top two bits[8], scale nibbles[8] */
READER(read_iq2_s) {
    out->scale = load_u16(block);
    for (int c = 0; c < CHUNKS; c++)
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            out->indexes[4 * c + i] =
                (uint16_t)(block[2 + 4 * c + i] | (block[66 + c] >> 2 * i & 3) << 8);
    memcpy(out->signs, block + 34, sizeof out->signs);
    read_scale_nibbles(block + 74, 16, out->group_scales);
}

/* f16 scale, indexes[64], the chunks' words[8] */
READER(read_iq3_xxs) {
    out->scale = load_u16(block);
    for (int i = 0; i < 64; i++) out->indexes[i] = block[2 + i];
    for (int c = 0; c < CHUNKS; c++) read_signs_and_scale(block + 66 + 4 * c, c, out);
}

/* f16 scale, low index bytes[64], the indexes' top bits[8], signs[32], scale nibbles[4] */
READER(read_iq3_s) {
    static const uint16_t BITS[8] = {1, 2, 4, 8, 16, 32, 64, 128};
    out->scale = load_u16(block);
    for (int i = 0; i < 64; i++) out->indexes[i] = block[2 + i];
    for (int c = 0; c < CHUNKS; c++)
        for (int i = 0; i < 8; i++)
            out->indexes[8 * c + i] |= (uint16_t)(block[66 + c] & BITS[i]) ? 256 : 0;
    memcpy(out->signs, block + 74, sizeof out->signs);
    read_scale_nibbles(block + 106, 8, out->group_scales);
}

/* entries, index bits, values in an entry, values to a sign, whether signs are even, reader */
const codebook codebook_iq1_s = {iq1_entries, 11, 8, 32, false, read_iq1_s};
const codebook codebook_iq1_m = {iq1_entries, 11, 8, 8, false, read_iq1_m};
const codebook codebook_iq2_xxs = {iq2_xxs_entries, 8, 8, 1, true, read_iq2_xxs};
const codebook codebook_iq2_xs = {iq2_xs_entries, 9, 8, 1, true, read_iq2_xs};
const codebook codebook_iq2_s = {iq2_s_entries, 10, 8, 1, false, read_iq2_s};
const codebook codebook_iq3_xxs = {iq3_xxs_entries, 8, 4, 1, true, read_iq3_xxs};
const codebook codebook_iq3_s = {iq3_s_entries, 9, 4, 1, false, read_iq3_s};

/* Eight fields of `bits` bits become a byte each. */
static inline uint64_t spread_fields(uint64_t fields, int bits) {
    fields = (fields | fields << (32 - 4 * bits)) & ((1U << 4 * bits) - 1) * 0x0000000100000001U;
    fields = (fields | fields << (16 - 2 * bits)) & ((1U << 2 * bits) - 1) * 0x0001000100010001U;
    return (fields | fields << (8 - bits)) & ((1U << bits) - 1) * 0x0101010101010101U;
}

void codebook_unpack(const block_info *info, const uint8_t *block, unpacked_block *out) {
    const codebook *book = info->codebook;
    codebook_block stored;
    book->read(block, &stored);
    out->scale = stored.scale;
    out->min_scale = 0;
    memcpy(out->group_scales, stored.group_scales, BLOCK_MAX_VALUES / info->group_values);
    memset(out->group_mins, 0, sizeof out->group_mins);
    for (int i = 0; i < BLOCK_MAX_VALUES / 8; i++) {
        uint64_t codes = spread_fields(stored.signs[i], 1) * CODEBOOK_SIGN;
        if (book->entry_values == 8)
            codes |= spread_fields(book->entries[stored.indexes[i]], 2);
        else
            codes |= spread_fields(book->entries[stored.indexes[2 * i]] |
                                       (uint32_t)book->entries[stored.indexes[2 * i + 1]] << 16,
                                   4);
        memcpy(out->codes + 8 * i, &codes, sizeof codes);
    }
}
