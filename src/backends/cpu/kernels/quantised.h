/* Products of quantised weights and int8 activations. layout.h describes the bytes. */
#pragma once

#include "backends/cpu/kernels/activations.h"

enum {
    /* From this many tokens, spelling a strip's codes out as bytes first repays its stores. */
    EXPAND_TOKENS = 24,
    PACKED_TILE = 4, /* the largest tile that unpacks codes as it goes */
};

/* The constants that a kernel is specialised on. */
typedef struct strip_format {
    scaling scaling;
    int code_bits;
    bool is_expanded; /* to a byte a code */
} strip_format;

/* 4-bit floats are multiplied as the 5-bit codes, with a zero of 16, of twice their values. */
static const uint8_t codes_of_floats[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                            16, 15, 14, 13, 12, 10, 8,  4};

INLINE int multiplied_bits(strip_format format) {
    return format.scaling == SCALING_CHUNK_EXPONENT ? 5 : format.code_bits;
}

/* A strip's scales, decoded once for all its tokens. The last index is the half of the panel. */
typedef struct strip_scales {
    floats scales[STRIP_CHUNKS][2], offsets[STRIP_CHUNKS][2]; /* with groups, only the first */
    ints group_factors[16][2];
    ints minimum_pairs[4][2]; /* two int16, to multiply two groups' sums of activations */
} strip_scales;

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
    if (format.is_expanded) return load_half(chunk, step, half);
    words codes = unpack_step(chunk, format.code_bits, step, half);
    return format.scaling == SCALING_CHUNK_EXPONENT ? look_up(codes_of_floats, codes) : codes;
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

INLINE void decode_group_scales(const uint8_t *groups, bool has_minimums, strip_scales *out) {
    UNROLLED (int h = 0; h < 2; h++) {
        ints pairs[8];
        UNROLLED (int i = 0; i < 4; i++) {
            words bytes = unpack_step(groups, has_minimums ? 6 : 8, i, h);
            split_into_pairs(bytes, &pairs[2 * i], &pairs[2 * i + 1]);
        }
        UNROLLED (int i = 0; i < 8; i++) {
            if (has_minimums && i >= 4)
                out->minimum_pairs[i - 4][h] = pairs[i];
            else
                split_pair(pairs[i], &out->group_factors[2 * i][h],
                           &out->group_factors[2 * i + 1][h]);
        }
    }
}

/* Codes with a scale a chunk are always centred, so a chunk's minimum moves to make up for it. */
INLINE void decode_scales(strip_format format, const uint8_t *strip, int chunks,
                          strip_scales *out) {
    scaling kind = format.scaling;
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
            if (has_minimums) out->offsets[c][h] = -load_f16(strip + (2 + h) * 2 * LANES);
            if (kind == SCALING_CHUNK_MINIMUM)
                out->offsets[c][h] += out->scales[c][h] * (float)(1 << (format.code_bits - 1));
        }
        strip += (has_minimums ? 2 : 1) * VECTOR_BYTES;
    }
    if (scaling_has_groups(kind)) decode_group_scales(strip, has_minimums, out);
}

INLINE size_t chunk_bytes(strip_format format) {
    return 2 * (size_t)(format.is_expanded ? 8 : format.code_bits) * VECTOR_BYTES;
}

/* Each step asks for its share of the bytes to come, scales included. Asked for in bursts, they
 * would overflow the core's queue of misses and stall it. */
INLINE void prefetch_step(strip_format format, const uint8_t *ahead, int chunk, int step) {
    size_t bytes = chunk_bytes(format) +
                   PANEL_ROWS * scaling_bytes(format.scaling, STRIP_CHUNKS) / STRIP_CHUNKS;
    int lines = (int)((bytes + CACHE_LINE - 1) / CACHE_LINE);
    int first = lines * step / CHUNK_STEPS, end = lines * (step + 1) / CHUNK_STEPS;
    UNROLLED (int line = first; line < end; line++)
        prefetch(ahead, chunk * bytes + (size_t)line * CACHE_LINE);
}

/* What a strip's tiles share. */
typedef struct open_strip {
    const uint8_t *codes;
    const uint8_t *ahead; /* where to prefetch a strip's worth of bytes from */
    int chunks;
    const strip_scales *scales;
    const uint8_t *whole; /* as `kernel` takes it */
    quantised_kernel *kernel;
} open_strip;

/* Adds to partial[token][half] the dot products over `count` steps of one chunk. */
INLINE void dot_run(strip_format format, open_strip strip, int c, const quantised_strip *x,
                    int first_step, int count, int tokens, ints partial[][2]) {
    const uint8_t *chunk = strip.codes + c * chunk_bytes(format);
    int bits = multiplied_bits(format);
#ifdef MULTIPLIES_MATRICES
    if (format.is_expanded) {
        matrix_run(chunk, x, c * CHUNK_COLUMNS, first_step, count, tokens, partial);
        return;
    }
#endif
    UNROLLED (int step = first_step; step < first_step + count; step++) {
        if (!format.is_expanded) prefetch_step(format, strip.ahead, c, step);
        words low = codes_of_step(format, chunk, step, 0);
        words high = codes_of_step(format, chunk, step, 1);
        UNROLLED (int t = 0; t < tokens; t++) {
            const int8_t *codes = x[t].codes + c * CHUNK_COLUMNS;
            partial[t][0] = dot_step(partial[t][0], low, codes, step, bits);
            partial[t][1] = dot_step(partial[t][1], high, codes, step, bits);
        }
    }
}

/* Group scales are applied in integers, so floats are touched once in 256 columns. A run of steps
 * is as long as MAX_GROUP_MAGNITUDE allows. */
INLINE void multiply_tile_by_groups(strip_format format, open_strip strip, const quantised_strip *x,
                                    int tokens, float *sums) {
    const strip_scales *scales = strip.scales;
    bool has_minimums = format.scaling == SCALING_GROUP_MINIMUM;
    int run = format.code_bits == 4 ? CHUNK_STEPS : 4;
    ints totals[QUANTISED_TILE][2], partial[QUANTISED_TILE][2];
    UNROLLED (int t = 0; t < tokens; t++) totals[t][0] = totals[t][1] = (ints){0};
    for (int c = 0; c < STRIP_CHUNKS; c++) {
        UNROLLED (int step = 0; step < CHUNK_STEPS; step += run) {
            int group = has_minimums ? c : 2 * c + step / run;
            UNROLLED (int t = 0; t < tokens; t++)
                partial[t][0] = partial[t][1] =
                    has_minimums ? (ints){0} : splat_word(&x[t].group_starts[group]);
            dot_run(format, strip, c, x, step, run, tokens, partial);
            UNROLLED (int t = 0; t < tokens; t++)
                UNROLLED (int h = 0; h < 2; h++) {
                    totals[t][h] =
                        dot_scaled(totals[t][h], partial[t][h], scales->group_factors[group][h]);
                }
        }
    }
    UNROLLED (int t = 0; t < tokens; t++)
        UNROLLED (int h = 0; h < 2; h++) {
            floats value = to_floats(totals[t][h]) * scales->scales[0][h];
            if (has_minimums) {
                ints minimums = {0};
                UNROLLED (int i = 0; i < 4; i++)
                    minimums = dot_pairs(minimums, scales->minimum_pairs[i][h],
                                         splat_word(x[t].chunk_sums + 2 * i));
                value = multiply_add(to_floats(minimums), scales->offsets[0][h], value);
            }
            float *sum = sums + t * PANEL_ROWS + h * LANES;
            store_floats(sum, multiply_add(value, splat(x[t].scale), load_floats(sum)));
        }
}

INLINE ints start_chunk(const int32_t *start, int bits) {
    if (bits == 8 && CENTRES_BYTES) return (ints){0};
    words lanes = (words)splat_word(start);
    return PAIRED_PARTIALS ? (ints)((unsigned_shorts)lanes << (bits - 1))
                           : (ints)(lanes << (bits - 1));
}

INLINE floats finish_chunk(ints partial, int bits) {
    bool is_paired = PAIRED_PARTIALS && bits < 8;
    return to_floats(is_paired ? dot_pairs((ints){0}, partial, (ints){0} + 0x00010001) : partial);
}

INLINE void multiply_tile_by_chunks(strip_format format, open_strip strip, const quantised_strip *x,
                                    int tokens, float *sums) {
    const strip_scales *scales = strip.scales;
    int bits = multiplied_bits(format);
    floats totals[QUANTISED_TILE][2];
    ints partial[QUANTISED_TILE][2];
    UNROLLED (int i = 0; i < 2 * tokens; i++) totals[i / 2][i % 2] = load_floats(sums + i * LANES);
    for (int c = 0; c < strip.chunks; c++) {
        UNROLLED (int t = 0; t < tokens; t++)
            partial[t][0] = partial[t][1] = start_chunk(&x[t].chunk_starts[c], bits);
        dot_run(format, strip, c, x, 0, CHUNK_STEPS, tokens, partial);
        UNROLLED (int t = 0; t < tokens; t++)
            UNROLLED (int h = 0; h < 2; h++) {
                floats value = finish_chunk(partial[t][h], bits) * scales->scales[c][h];
                totals[t][h] = multiply_add(value, splat(x[t].chunk_scales[c]), totals[t][h]);
                if (format.scaling == SCALING_CHUNK_MINIMUM)
                    totals[t][h] = multiply_add(scales->offsets[c][h],
                                                splat(x[t].scaled_chunk_sums[c]), totals[t][h]);
            }
    }
    UNROLLED (int i = 0; i < 2 * tokens; i++) store_floats(sums + i * LANES, totals[i / 2][i % 2]);
}

/* Its tile has added nothing for this token. */
static __attribute__((noinline)) void multiply_flat(quantised_kernel *kernel, const uint8_t *strip,
                                                    const quantised_strip *x, float *sums) {
    for (int parity = 0; parity < 2; parity++) {
        quantised_strip half;
        halve_strip(x, parity, &half);
        kernel(strip, strip, STRIP_CHUNKS, &half, 1, sums);
    }
}

/* Runs tiles of `tile` tokens from `done` for as long as they fit; returns how many are done. */
INLINE int multiply_tiles(strip_format format, open_strip strip, const quantised_strip *x, int done,
                          int tokens, int tile, float *sums) {
    for (; done + tile <= tokens; done += tile) {
        /* Or the compiler keeps scales in registers from tile to tile, and spills the sums. */
        __asm__ volatile("" : "+r"(strip.scales));
        float *tile_sums = sums + (size_t)done * PANEL_ROWS;
        if (!scaling_has_groups(format.scaling)) {
            multiply_tile_by_chunks(format, strip, x + done, tile, tile_sums);
            continue;
        }
        multiply_tile_by_groups(format, strip, x + done, tile, tile_sums);
        UNROLLED (int t = 0; t < tile; t++)
            if (__builtin_expect(float_bits(x[done + t].flat_scale) != 0, 0))
                multiply_flat(strip.kernel, strip.whole, &x[done + t], tile_sums + t * PANEL_ROWS);
    }
    return done;
}

INLINE void expand_chunk(strip_format format, open_strip strip, int c, words out[CHUNK_STEPS][2]) {
    UNROLLED (int step = 0; step < CHUNK_STEPS; step++) {
        prefetch_step(format, strip.ahead, c, step);
        UNROLLED (int h = 0; h < 2; h++)
            out[step][h] = codes_of_step(format, strip.codes + c * chunk_bytes(format), step, h);
    }
#ifdef MULTIPLIES_MATRICES
    arrange_as_matrices(out, format.code_bits);
#endif
}

INLINE void multiply_strip(quantised_kernel *kernel, scaling kind, int bits, const uint8_t *bytes,
                           const uint8_t *ahead, int chunks, const quantised_strip *x, int tokens,
                           float *sums) {
    strip_format packed = {kind, bits, false};
    strip_scales scales;
    decode_scales(packed, bytes, chunks, &scales);
    open_strip strip = {.codes = bytes + PANEL_ROWS * scaling_bytes(kind, chunks),
                        .ahead = ahead,
                        .chunks = chunks,
                        .scales = &scales,
                        .whole = bytes,
                        .kernel = kernel};
    int done = 0;
    if (tokens >= EXPAND_TOKENS) {
        words codes[STRIP_CHUNKS][CHUNK_STEPS][2];
        for (int c = 0; c < chunks; c++) expand_chunk(packed, strip, c, codes[c]);
        open_strip expanded = strip;
        expanded.codes = (const uint8_t *)codes;
        done = multiply_tiles((strip_format){kind, bits, true}, expanded, x, done, tokens,
                              QUANTISED_TILE, sums);
    }
    UNROLLED (int tile = PACKED_TILE; tile >= 1; tile--) {
        if (tile <= QUANTISED_TILE)
            done = multiply_tiles(packed, strip, x, done, tokens, tile, sums);
    }
}

#define QUANTISED_KERNEL(name, kind, bits)                                       \
    static void name(const uint8_t *strip, const uint8_t *ahead, int chunks,     \
                     const quantised_strip *x, int tokens, float *sums) {        \
        multiply_strip(name, kind, bits, strip, ahead, chunks, x, tokens, sums); \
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
