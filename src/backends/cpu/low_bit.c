/* Tables and repacking for the low-bit types. low_bit.h describes the bytes. */
#include "backends/cpu/low_bit.h"

#include <pthread.h>
#include <string.h>

#define SPECIALISED static inline __attribute__((always_inline))

enum { STRIP_STEPS = STRIP_CHUNKS * CHUNK_STEPS, MAX_WORDS = 32 };

/* ---- Tables ---- */

low_bit_tables low_bit_tables_by_type[LOW_BIT_TYPES];

static void make_codebook_tables(const block_info *type, low_bit_tables *out) {
    const codebook *book = type->codebook;
    for (int index = 0; index < 1 << book->index_bits; index++) {
        for (int i = 0; i < book->entry_values; i++)
            out->entry_bytes[i % 2][index] |=
                (uint8_t)(codebook_level(book, index, i) << (i / 2 % 2 * 4 + i / 4 * 2));
        out->entries[index] =
            (uint16_t)(out->entry_bytes[0][index] | out->entry_bytes[1][index] << 8);
    }
    int used_bits = CODEBOOK_SIGN | (book->entry_values == 8 ? 3 : 7);
    for (int i = 0; i < 16; i++) out->weights[0][i] = type->code_table[i & used_bits];
}

static void make_code_tables(const block_info *type, low_bit_tables *out) {
    int bits = type->code_bits;
    for (int field = 0; field < 4 / bits; field++)
        for (int i = 0; i < 16; i++) {
            int code = i >> field * bits & ((1 << bits) - 1);
            out->weights[field][i] =
                (int8_t)(type->code_table ? type->code_table[code] : code - type->code_zero);
        }
}

static void make_tables(void) {
    for (int i = 0; i < LOW_BIT_TYPES; i++) {
        const block_info *type = block_info_of(TYPE_IQ1_S + i);
        (type->codebook ? make_codebook_tables : make_code_tables)(type,
                                                                   &low_bit_tables_by_type[i]);
    }
}

void low_bit_make_tables(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_tables);
}

/* ---- Entries ---- */

/* Moves each bit to the place whose number has bits `high` and `low` exchanged. */
SPECIALISED uint32_t exchange_places(uint32_t word, int high, int low) {
    static const uint32_t PLACES_WITH_BIT[] = {0xaaaaaaaaU, 0xccccccccU, 0xf0f0f0f0U, 0xff00ff00U,
                                               0xffff0000U};
    int distance = (1 << high) - (1 << low);
    uint32_t changed = (word >> distance ^ word) & PLACES_WITH_BIT[low] & ~PLACES_WITH_BIT[high];
    return word ^ changed ^ changed << distance;
}

/* From a bit for each column of a chunk. */
static inline uint32_t signs_by_step(uint32_t signs) {
    signs = exchange_places(exchange_places(signs, 4, 3), 3, 0);
    return exchange_places(exchange_places(signs, 2, 1), 1, 0);
}

/* A run's even bytes are for its first 16 columns if it has 32, and else for its first two steps.
 */
SPECIALISED void order_runs(low_bit_format f, uint32_t *runs) {
    for (int r = 0; f.entry_values == 8 && r < STRIP_CHUNKS; r++)
        runs[r] = exchange_places(runs[r], 4, 3);
}

static inline uint32_t plane_of(const uint32_t runs[8], int bit) {
    uint32_t plane = 0;
    for (int r = 0; r < 8; r++) plane |= (runs[r] >> bit & 0x01010101U) << r;
    return plane;
}

SPECIALISED void pack_entries(low_bit_format f, const codebook_block *block,
                              uint32_t *restrict words) {
    int runs = planes_word(f);
    uint32_t tops[MAX_RUNS], signs[STRIP_CHUNKS];
    for (int i = 0; i < 4 * runs; i++) {
        ((uint8_t *)words)[i] = (uint8_t)block->indexes[i];
        ((uint8_t *)tops)[i] = (uint8_t)(block->indexes[i] >> 8);
    }
    order_runs(f, words);
    order_runs(f, tops);
    for (int bit = 0; bit < f.bits - 8; bit++)
        for (int r = 0; r < runs; r += 8)
            words[runs + (bit * runs + r) / 8] = plane_of(tops + r, bit);

    uint8_t *groups = (uint8_t *)(words + groups_word(f));
    for (int i = 0; i < STRIP_COLUMNS / f.group_values / 2; i++) {
        groups[i] =
            (uint8_t)(block->group_scales[2 * i] / 2 | block->group_scales[2 * i + 1] / 2 << 4);
        if (f.sign_values == CHUNK_COLUMNS)
            groups[i] |= (block->signs[8 * i] & 0x08) | (block->signs[8 * i + 4] & 0x80);
    }
    memcpy(signs, block->signs, sizeof signs);
    if (f.sign_values == 1) {
        for (int c = 0; c < STRIP_CHUNKS; c++) words[signs_word(f) + c] = signs_by_step(signs[c]);
    } else if (f.sign_values == f.entry_values) {
        order_runs(f, signs);
        words[signs_word(f)] = plane_of(signs, 0);
    }
}

/* ---- Codes ---- */

static inline void interleave_steps(const uint8_t *restrict codes, int count,
                                    uint32_t *restrict steps) {
    for (int at = 0; at < count; at += 16) {
        uint16_t pairs[8];
        memcpy(pairs, codes + at, sizeof pairs);
        for (int s = 0; s < 4; s++) steps[at / 4 + s] = pairs[s] | (uint32_t)pairs[4 + s] << 16;
    }
}

SPECIALISED void pack_bits(low_bit_format f, const uint32_t *restrict steps, int chunks,
                           uint32_t *restrict words) {
    for (int w = 0; w < chunks * f.bits; w++) {
        words[w] = 0;
        for (int shift = 0; shift < 8; shift += f.bits) words[w] |= *steps++ << shift;
    }
}

static inline void pack_ternary(const uint32_t *restrict steps, uint32_t *restrict words) {
    for (int w = 0; w < TERNARY_WORDS; w++) {
        words[w] = 0;
        for (int digit = 0; digit < TERNARY_DIGITS; digit++) words[w] = 3 * words[w] + *steps++;
    }
    uint8_t *bytes = (uint8_t *)words;
    for (int i = 0; i < 4 * TERNARY_WORDS; i++)
        bytes[i] = (uint8_t)((uint16_t)(bytes[i] * 256 + 242) / 243 + 128);
}

/* ---- Rows ---- */

SPECIALISED void repack_row(block_type type, const uint8_t *source, int chunks, size_t row,
                            size_t rows, uint8_t *restrict strip) {
    const block_info *info = block_info_of(type);
    low_bit_format f = low_bit_format_of(type);
    uint32_t words[MAX_WORDS];
    if (f.coding == CODING_ENTRIES) {
        codebook_block block;
        info->codebook->read(source, &block);
        memcpy(strip + 2 * row, &block.scale, 2);
        pack_entries(f, &block, words);
    } else {
        uint32_t steps[STRIP_STEPS + 1] = {0}; /* the last ternary word has a digit to spare */
        for (size_t b = 0; b < (size_t)low_bit_blocks(f, chunks); b++) {
            unpacked_block block;
            block_unpack(info, source + b * info->block_bytes, &block);
            memcpy(strip + 2 * (b * rows + row), &block.scale, 2);
            interleave_steps(block.codes, f.group_values, steps + b * f.group_values / 4);
        }
        if (f.coding == CODING_TERNARY)
            pack_ternary(steps, words);
        else
            pack_bits(f, steps, chunks, words);
    }
    strip += 2 * rows * low_bit_blocks(f, chunks) + 4 * row;
    for (int w = 0; w < low_bit_words(f, chunks); w++) memcpy(strip + 4 * rows * w, &words[w], 4);
}

void low_bit_repack_row(block_type type, const uint8_t *source, int chunks, int row, int rows,
                        uint8_t *strip) {
    /* A constant type gives each its own straight code. */
#pragma GCC unroll 16
    for (block_type constant = TYPE_IQ1_S; constant <= TYPE_Q2_0; constant++)
        if (type == constant) repack_row(constant, source, chunks, row, rows, strip);
}
