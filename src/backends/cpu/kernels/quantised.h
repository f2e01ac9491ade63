/* Products of quantised weights and int8 activations. layout.h describes the bytes. */
#pragma once

#include "backends/cpu/kernels/vector.h"

enum {
    /* From this many tokens, spelling a strip's codes out as bytes first repays its stores. */
    EXPAND_TOKENS = 24,
};

/* The constants that a kernel is specialised on. */
typedef struct strip_format {
    scaling scaling;
    int code_bits;
    int stored_bits; /* code_bits, or 8 once expanded */
} strip_format;

/* 4-bit floats are multiplied as the 5-bit codes, with a zero of 16, of twice their values. */
static const uint8_t codes_of_floats[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                            16, 15, 14, 13, 12, 10, 8,  4};

INLINE int multiplied_bits(strip_format format) {
    return format.scaling == SCALING_CHUNK_EXPONENT ? 5 : format.code_bits;
}

/* A strip's scales, decoded once for all its tokens. The last index is the half of the panel. */
typedef struct strip_scales {
    floats scales[STRIP_CHUNKS][2], minimums[STRIP_CHUNKS][2]; /* with groups, only the first */
    ints group_factors[16][2];
    ints group_offset_pairs[8][2]; /* two int16, to multiply two groups' sums of activations */
} strip_scales;

INLINE words each_byte(uint32_t byte) { return (words){0} + byte * 0x01010101U; }

INLINE words load_half(const uint8_t *packed, int index, int half) {
    return load_words(packed + (2 * index + half) * VECTOR_BYTES);
}

/* Step `step` of a chunk, for one half of the panel. */
INLINE words unpack_step(const uint8_t *packed, int bits, int step, int half) {
    if (bits == 8) return load_half(packed, step, half);
    if (bits == 6) {
        int first = step / 4 * 3;
        if (step % 4 < 3) return load_half(packed, first + step % 4, half) & each_byte(0x3f);
        return (load_half(packed, first, half) >> 6 & each_byte(0x03)) |
               (load_half(packed, first + 1, half) >> 4 & each_byte(0x0c)) |
               (load_half(packed, first + 2, half) >> 2 & each_byte(0x30));
    }
    words codes = load_half(packed, step / 2, half) >> step % 2 * 4 & each_byte(0x0f);
    if (bits == 4) return codes;
    words fifth = load_half(packed, 4, half);
    return codes | ((step < 4 ? fifth << (4 - step) : fifth >> (step - 4)) & each_byte(0x10));
}

INLINE words codes_of_step(strip_format format, const uint8_t *chunk, int step, int half) {
    words codes = unpack_step(chunk, format.stored_bits, step, half);
    bool are_floats = format.scaling == SCALING_CHUNK_EXPONENT && format.stored_bits == 4;
    return are_floats ? look_up(codes_of_floats, codes) : codes;
}

/* Spreads each lane's four signed bytes over two vectors of int16 pairs. */
INLINE void split_into_pairs(words bytes, ints *first, ints *second) {
    *first = (ints)((shorts)(bytes << 8) >> 8);
    *second = (ints)((shorts)bytes >> 8);
}

INLINE void split_pair(ints pair, ints *first, ints *second) {
    *first = dot_factor((ints)((words)pair << 16) >> 16);
    *second = dot_factor(pair >> 16);
}

INLINE void decode_scales(const uint8_t *strip, scaling kind, int chunks, strip_scales *out) {
    bool has_minimums = kind == SCALING_CHUNK_MINIMUM || kind == SCALING_GROUP_MINIMUM;
    if (kind == SCALING_CHUNK_EXPONENT) {
        for (int i = 0; i < 2 * chunks; i++)
            out->scales[i / 2][i % 2] =
                (floats)((words)load_int8(strip + i * LANES) << 24 >> 1) / 2;
        return;
    }
    for (int c = 0; c < (scaling_has_groups(kind) ? 1 : chunks); c++) {
        UNROLLED (int h = 0; h < 2; h++) {
            out->scales[c][h] = load_f16(strip + h * 2 * LANES);
            if (has_minimums) out->minimums[c][h] = load_f16(strip + (2 + h) * 2 * LANES);
        }
        strip += (has_minimums ? 2 : 1) * VECTOR_BYTES;
    }
    if (!scaling_has_groups(kind)) return;
    int pair_count = has_minimums ? 4 : 8;
    UNROLLED (int h = 0; h < 2; h++) {
        ints pairs[8];
        UNROLLED (int i = 0; i < 4; i++) {
            words bytes = unpack_step(strip, has_minimums ? 6 : 8, i, h);
            split_into_pairs(bytes, &pairs[2 * i], &pairs[2 * i + 1]);
        }
        UNROLLED (int i = 0; i < pair_count; i++) {
            split_pair(pairs[i], &out->group_factors[2 * i][h], &out->group_factors[2 * i + 1][h]);
            out->group_offset_pairs[i][h] = pairs[has_minimums ? 4 + i : i];
        }
    }
}

INLINE size_t chunk_bytes(int bits) { return 2 * (size_t)bits * VECTOR_BYTES; }

/* Each step asks for its share of the bytes to come, scales included. Asked for in bursts, they
 * would overflow the core's queue of misses and stall it. */
INLINE void prefetch_step(strip_format format, const uint8_t *codes, int chunk, int step,
                          int tokens) {
    size_t bytes = chunk_bytes(format.code_bits) +
                   PANEL_ROWS * scaling_bytes(format.scaling, STRIP_CHUNKS) / STRIP_CHUNKS;
    int lines = (int)((bytes + CACHE_LINE - 1) / CACHE_LINE);
    int first = lines * step / CHUNK_STEPS, end = lines * (step + 1) / CHUNK_STEPS;
    UNROLLED (int line = first; line < end; line++)
        prefetch(codes, prefetch_distance(tokens) + chunk * bytes + (size_t)line * CACHE_LINE);
}

/* partial[token][half] = the dot products over `count` steps of one chunk. */
INLINE void dot_run(strip_format format, const uint8_t *codes, int c, const quantised_strip *x,
                    int first_step, int count, int tokens, ints partial[][2]) {
    const uint8_t *chunk = codes + c * chunk_bytes(format.stored_bits);
    UNROLLED (int t = 0; t < tokens; t++) partial[t][0] = partial[t][1] = (ints){0};
    UNROLLED (int step = first_step; step < first_step + count; step++) {
        if (format.stored_bits == format.code_bits) prefetch_step(format, codes, c, step, tokens);
        words low = codes_of_step(format, chunk, step, 0);
        words high = codes_of_step(format, chunk, step, 1);
        UNROLLED (int t = 0; t < tokens; t++) {
            ints four = splat_word(x[t].codes + c * CHUNK_COLUMNS + 4 * step);
            partial[t][0] = dot_step(partial[t][0], low, four, multiplied_bits(format));
            partial[t][1] = dot_step(partial[t][1], high, four, multiplied_bits(format));
        }
    }
}

/* Group scales are applied in integers, so floats are touched once in 256 columns. */
INLINE void multiply_tile_by_groups(strip_format format, const uint8_t *codes,
                                    const strip_scales *scales, const quantised_strip *x,
                                    int tokens, float *sums) {
    bool has_minimums = format.scaling == SCALING_GROUP_MINIMUM;
    int group_steps = has_minimums ? 8 : 4, pair_count = has_minimums ? 4 : 8;
    int run = dot_steps(format.code_bits) < group_steps ? dot_steps(format.code_bits) : group_steps;
    ints totals[QUANTISED_TILE][2], partial[QUANTISED_TILE][2];
    UNROLLED (int t = 0; t < tokens; t++) totals[t][0] = totals[t][1] = (ints){0};
    for (int c = 0; c < STRIP_CHUNKS; c++) {
        UNROLLED (int step = 0; step < CHUNK_STEPS; step += run) {
            dot_run(format, codes, c, x, step, run, tokens, partial);
            const ints *factors =
                scales->group_factors[c * (CHUNK_STEPS / group_steps) + step / group_steps];
            UNROLLED (int t = 0; t < tokens; t++) {
                totals[t][0] += dot_widen_scaled(partial[t][0], factors[0]);
                totals[t][1] += dot_widen_scaled(partial[t][1], factors[1]);
            }
        }
    }
    UNROLLED (int t = 0; t < tokens; t++) {
        const int16_t *x_sums = has_minimums ? x[t].sums_of_32 : x[t].sums_of_16;
        ints offsets[2] = {{0}, {0}};
        UNROLLED (int i = 0; i < pair_count; i++) {
            ints pair = splat_word(x_sums + 2 * i);
            offsets[0] = dot_pairs(offsets[0], scales->group_offset_pairs[i][0], pair);
            offsets[1] = dot_pairs(offsets[1], scales->group_offset_pairs[i][1], pair);
        }
        UNROLLED (int h = 0; h < 2; h++) {
            if (!has_minimums) totals[t][h] -= offsets[h] * (1 << (format.code_bits - 1));
            floats value = to_floats(totals[t][h]) * scales->scales[0][h];
            if (has_minimums)
                value = multiply_add(-to_floats(offsets[h]), scales->minimums[0][h], value);
            float *sum = sums + t * PANEL_ROWS + h * LANES;
            store_floats(sum, multiply_add(value, splat(x[t].scale), load_floats(sum)));
        }
    }
}

INLINE void multiply_tile_by_chunks(strip_format format, const uint8_t *codes, int chunks,
                                    const strip_scales *scales, const quantised_strip *x,
                                    int tokens, float *sums) {
    bool has_minimums = format.scaling == SCALING_CHUNK_MINIMUM;
    int bits = multiplied_bits(format), run = dot_steps(bits);
    int zero = has_minimums || dot_is_centred(bits) ? 0 : 1 << (bits - 1);
    floats totals[QUANTISED_TILE][2];
    ints dots[QUANTISED_TILE][2], partial[QUANTISED_TILE][2];
    UNROLLED (int i = 0; i < 2 * tokens; i++) totals[i / 2][i % 2] = load_floats(sums + i * LANES);
    for (int c = 0; c < chunks; c++) {
        UNROLLED (int step = 0; step < CHUNK_STEPS; step += run) {
            dot_run(format, codes, c, x, step, run, tokens, partial);
            UNROLLED (int t = 0; t < tokens; t++) {
                if (step == 0)
                    dots[t][0] = dots[t][1] = splat_word(&x[t].negated_chunk_sums[c]) * zero;
                dots[t][0] += dot_widen(partial[t][0], bits);
                dots[t][1] += dot_widen(partial[t][1], bits);
            }
        }
        UNROLLED (int t = 0; t < tokens; t++)
            UNROLLED (int h = 0; h < 2; h++) {
                floats value = to_floats(dots[t][h]) * scales->scales[c][h];
                if (has_minimums)
                    value = multiply_add(to_floats(splat_word(&x[t].negated_chunk_sums[c])),
                                         scales->minimums[c][h], value);
                totals[t][h] = multiply_add(value, splat(x[t].chunk_scales[c]), totals[t][h]);
            }
    }
    UNROLLED (int i = 0; i < 2 * tokens; i++) store_floats(sums + i * LANES, totals[i / 2][i % 2]);
}

/* Runs tiles of `tile` tokens from `done` for as long as they fit; returns how many are done. */
INLINE int multiply_tiles(strip_format format, const uint8_t *codes, int chunks,
                          const strip_scales *scales, const quantised_strip *x, int done,
                          int tokens, int tile, float *sums) {
    for (; done + tile <= tokens; done += tile) {
        float *tile_sums = sums + (size_t)done * PANEL_ROWS;
        if (scaling_has_groups(format.scaling))
            multiply_tile_by_groups(format, codes, scales, x + done, tile, tile_sums);
        else
            multiply_tile_by_chunks(format, codes, chunks, scales, x + done, tile, tile_sums);
    }
    return done;
}

INLINE void multiply_strip(scaling kind, int bits, const uint8_t *strip, int chunks,
                           const quantised_strip *x, int tokens, float *sums) {
    strip_scales scales;
    decode_scales(strip, kind, chunks, &scales);
    const uint8_t *codes = strip + PANEL_ROWS * scaling_bytes(kind, chunks);
    strip_format packed = {kind, bits, bits};
    int done = 0;
    if (tokens >= EXPAND_TOKENS) {
        words expanded[STRIP_CHUNKS][CHUNK_STEPS][2];
        for (int c = 0; bits < 8 && c < chunks; c++)
            UNROLLED (int step = 0; step < CHUNK_STEPS; step++) {
                prefetch_step(packed, codes, c, step, EXPAND_TOKENS);
                expanded[c][step][0] =
                    codes_of_step(packed, codes + c * chunk_bytes(bits), step, 0);
                expanded[c][step][1] =
                    codes_of_step(packed, codes + c * chunk_bytes(bits), step, 1);
            }
        done = multiply_tiles((strip_format){kind, bits, 8}, bits < 8 ? (uint8_t *)expanded : codes,
                              chunks, &scales, x, done, tokens, QUANTISED_TILE, sums);
    }
    UNROLLED (int tile = 4; tile >= 1; tile /= 2) {
        if (tile <= QUANTISED_TILE)
            done = multiply_tiles(packed, codes, chunks, &scales, x, done, tokens, tile, sums);
    }
}

#define QUANTISED_KERNEL(name, kind, bits)                                                   \
    static void name(const uint8_t *strip, int chunks, const quantised_strip *x, int tokens, \
                     float *sums) {                                                          \
        multiply_strip(kind, bits, strip, chunks, x, tokens, sums);                          \
    }
QUANTISED_KERNEL(multiply_chunk_4, SCALING_CHUNK, 4)
QUANTISED_KERNEL(multiply_chunk_5, SCALING_CHUNK, 5)
QUANTISED_KERNEL(multiply_chunk_8, SCALING_CHUNK, 8)
QUANTISED_KERNEL(multiply_chunk_minimum_4, SCALING_CHUNK_MINIMUM, 4)
QUANTISED_KERNEL(multiply_chunk_minimum_5, SCALING_CHUNK_MINIMUM, 5)
QUANTISED_KERNEL(multiply_chunk_exponent_4, SCALING_CHUNK_EXPONENT, 4)
QUANTISED_KERNEL(multiply_group_6, SCALING_GROUP, 6)
QUANTISED_KERNEL(multiply_group_minimum_4, SCALING_GROUP_MINIMUM, 4)
QUANTISED_KERNEL(multiply_group_minimum_5, SCALING_GROUP_MINIMUM, 5)
