/* Products of quantised weights and int8 activations. layout.h describes the bytes. */
#pragma once

#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/unpacking.h"

enum { PACKED_TILE = 4 }; /* the largest tile that unpacks codes as it goes */

INLINE size_t chunk_bytes(strip_format format) {
    return 2 * (size_t)(format.is_expanded ? 8 : format.code_bits) * VECTOR_BYTES;
}

/* The cache lines that cover a chunk and its share of the scales. */
INLINE int chunk_lines(strip_format format) {
    /* For one row of a strip, in the commonest type with that scaling. */
    static const int usual_scale_bytes[SCALING_COUNT] = {16, 32, 16, 8, 16, 18, 20, 20};
    int scales = scaling_has_groups(format.scaling) && !has_groups_of_16(format)
                     ? 16
                     : usual_scale_bytes[format.scaling];
    return (int)divide_up((int64_t)chunk_bytes(format) + PANEL_ROWS * scales / STRIP_CHUNKS,
                          CACHE_LINE);
}

/* What a strip's tiles share. */
typedef struct open_strip {
    const uint8_t *codes;
    const uint8_t *ahead;             /* the first line to ask for... */
    size_t line_stride, chunk_stride; /* ...and from it to a chunk's next, and the next chunk's */
    int chunks;
    const strip_scales *scales;
    const block_info *type;
    const uint8_t *whole; /* as `kernel` takes it */
    quantised_kernel *kernel;
} open_strip;

/* Each step asks for its share of the bytes to come. Asked for in bursts, they would overflow the
 * core's queue of misses and stall it. */
INLINE void prefetch_step(strip_format format, open_strip strip, int chunk, int step,
                          bool is_near) {
    int lines = chunk_lines(format);
    int first = lines * step / CHUNK_STEPS, end = lines * (step + 1) / CHUNK_STEPS;
    UNROLLED (int line = first; line < end; line++) {
        size_t offset = chunk * strip.chunk_stride + line * strip.line_stride;
        if (is_near)
            prefetch_near(strip.ahead, offset);
        else
            prefetch(strip.ahead, offset);
    }
}

/* Many tokens' activations do not fit the first-level cache, so each tile asks for the next's. */
INLINE void prefetch_next_tile(const quantised_strip *x, int tokens, int chunk, int step) {
    int lines = (int)divide_up(tokens * (int64_t)sizeof *x, STRIP_CHUNKS * CACHE_LINE);
    if (step < lines) prefetch_near(x + tokens, (size_t)(chunk * lines + step) * CACHE_LINE);
}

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
        if (!format.is_expanded)
            prefetch_step(format, strip, c, step, true);
        else
            prefetch_next_tile(x, tokens, c, step);
        words low = codes_of_step(format, strip.scales, chunk, step, 0);
        words high = codes_of_step(format, strip.scales, chunk, step, 1);
        UNROLLED (int t = 0; t < tokens; t++) {
            const int8_t *codes = x[t].codes + c * CHUNK_COLUMNS;
            partial[t][0] = dot_step(partial[t][0], low, codes, step, bits);
            partial[t][1] = dot_step(partial[t][1], high, codes, step, bits);
        }
    }
}

INLINE floats finish_partial(ints partial, int bits) {
    bool is_paired = PAIRED_PARTIALS && bits < 8;
    return to_floats(is_paired ? dot_pairs((ints){0}, partial, (ints){0} + 0x00010001) : partial);
}

INLINE floats sum_minimums(strip_format format, const strip_scales *scales,
                           const quantised_strip *x, int half) {
    const int16_t *sums = has_groups_of_16(format) ? x->group_sums : x->chunk_sums;
    int pairs = has_groups_of_16(format) ? 8 : 4;
    ints minimums = {0};
    UNROLLED (int i = 0; i < pairs; i++)
        minimums = dot_pairs(minimums, scales->minimum_pairs[i][half], splat_word(sums + 2 * i));
    return to_floats(minimums);
}

/* Integer group scales are applied in integers, so floats are touched once in 256 columns. A run
 * of steps is as long as its group and MAX_GROUP_MAGNITUDE allow. */
INLINE void multiply_tile_by_groups(strip_format format, open_strip strip, const quantised_strip *x,
                                    int tokens, float *sums) {
    const strip_scales *scales = strip.scales;
    bool has_offsets = has_minimums(format.scaling),
         in_floats = format.scaling == SCALING_GROUP_FLOAT;
    int run = multiplied_bits(format) == 4 ? CHUNK_STEPS : 4;
    ints totals[QUANTISED_TILE][2], partial[QUANTISED_TILE][2]; /* the totals may be floats' bits */
    UNROLLED (int t = 0; t < tokens; t++) totals[t][0] = totals[t][1] = (ints){0};
    for (int c = 0; c < (in_floats ? strip.chunks : STRIP_CHUNKS); c++) {
        UNROLLED (int step = 0; step < CHUNK_STEPS; step += run) {
            int group = has_groups_of_16(format) ? 2 * c + step / run : c;
            UNROLLED (int t = 0; t < tokens; t++)
                partial[t][0] = partial[t][1] =
                    has_offsets ? (ints){0} : splat_word(&x[t].group_starts[group]);
            dot_run(format, strip, c, x, step, run, tokens, partial);
            UNROLLED (int t = 0; t < tokens; t++)
                UNROLLED (int h = 0; h < 2; h++) {
                    ints factor = scales->group_factors[group][h];
                    totals[t][h] = in_floats
                                       ? (ints)multiply_add(finish_partial(partial[t][h], 6),
                                                            (floats)factor, (floats)totals[t][h])
                                       : dot_scaled(totals[t][h], partial[t][h], factor);
                }
        }
    }
    UNROLLED (int t = 0; t < tokens; t++)
        UNROLLED (int h = 0; h < 2; h++) {
            floats total = in_floats ? (floats)totals[t][h] : to_floats(totals[t][h]);
            floats value = total * scales->scales[0][h];
            if (has_offsets)
                value = multiply_add(sum_minimums(format, scales, &x[t], h), scales->offsets[0][h],
                                     value);
            float *sum = sums + t * PANEL_ROWS + h * LANES;
            floats scale = splat(has_offsets ? x[t].unsigned_scale : x[t].scale);
            store_floats(sum, multiply_add(value, scale, load_floats(sum)));
        }
}

INLINE ints start_chunk(const int32_t *start, int bits) {
    if (bits == 8 && CENTRES_BYTES) return (ints){0};
    words lanes = (words)splat_word(start);
    return PAIRED_PARTIALS ? (ints)((unsigned_shorts)lanes << (bits - 1))
                           : (ints)(lanes << (bits - 1));
}

INLINE void dot_span(strip_format format, open_strip strip, int c, const quantised_strip *x,
                     int tokens, floats values[][2]) {
    int bits = multiplied_bits(format), span = chunks_at_a_time(format.scaling);
    ints partial[QUANTISED_TILE][2];
    UNROLLED (int t = 0; t < tokens; t++)
        partial[t][0] = partial[t][1] = start_chunk(&x[t].chunk_starts[c], bits);
    UNROLLED (int i = 0; i < span; i++)
        dot_run(format, strip, c + i, x, 0, CHUNK_STEPS, tokens, partial);
    UNROLLED (int i = 0; i < 2 * tokens; i++)
        values[i / 2][i % 2] = finish_partial(partial[i / 2][i % 2], bits);
}

INLINE void multiply_tile_by_chunks(strip_format format, open_strip strip, const quantised_strip *x,
                                    int tokens, float *sums) {
    const strip_scales *scales = strip.scales;
    floats totals[QUANTISED_TILE][2], dots[QUANTISED_TILE][2];
    UNROLLED (int i = 0; i < 2 * tokens; i++) totals[i / 2][i % 2] = load_floats(sums + i * LANES);
    for (int c = 0; c < strip.chunks; c += chunks_at_a_time(format.scaling)) {
        dot_span(format, strip, c, x, tokens, dots);
        UNROLLED (int t = 0; t < tokens; t++)
            UNROLLED (int h = 0; h < 2; h++) {
                floats value = dots[t][h] * scales->scales[c][h];
                totals[t][h] = multiply_add(value, splat(x[t].chunk_scales[c]), totals[t][h]);
                if (has_minimums(format.scaling))
                    totals[t][h] = multiply_add(scales->offsets[c][h],
                                                splat(x[t].scaled_chunk_sums[c]), totals[t][h]);
            }
    }
    UNROLLED (int i = 0; i < 2 * tokens; i++) store_floats(sums + i * LANES, totals[i / 2][i % 2]);
}

INLINE bool is_flat(strip_format format, const quantised_strip *x) {
    return float_bits(has_minimums(format.scaling) ? x->unsigned_flat_scale : x->flat_scale) != 0;
}

/* Its tile has added nothing for this token. */
static __attribute__((noinline)) void multiply_flat(quantised_kernel *kernel,
                                                    const block_info *type, const uint8_t *strip,
                                                    int chunks, const quantised_strip *x,
                                                    float *sums) {
    for (int parity = 0; parity < 2; parity++) {
        quantised_strip half;
        halve_strip(x, parity, &half);
        kernel(type, strip, &(read_ahead){.from = strip}, chunks, &half, 1, sums);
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
            if (__builtin_expect(is_flat(format, &x[done + t]), 0))
                multiply_flat(strip.kernel, strip.type, strip.whole, strip.chunks, &x[done + t],
                              tile_sums + t * PANEL_ROWS);
    }
    return done;
}

INLINE void expand_chunk(strip_format format, open_strip strip, int c, words out[CHUNK_STEPS][2]) {
    UNROLLED (int step = 0; step < CHUNK_STEPS; step++) {
        prefetch_step(format, strip, c, step, false);
        UNROLLED (int h = 0; h < 2; h++)
            out[step][h] =
                codes_of_step(format, strip.scales, strip.codes + c * chunk_bytes(format), step, h);
    }
#ifdef MULTIPLIES_MATRICES
    arrange_as_matrices(out, multiplied_bits(format));
#endif
}

FOR_EACH_TYPE void multiply_strip(quantised_kernel *kernel, scaling kind, int bits,
                                  const block_info *type, const uint8_t *bytes,
                                  const read_ahead *ahead, int chunks, const quantised_strip *x,
                                  int tokens, float *sums) {
    strip_format packed = {kind, bits, false};
    size_t lines = (size_t)chunk_lines(packed);
    strip_scales scales;
    decode_scales(packed, type, bytes, chunks, &scales);
    open_strip strip = {.codes = bytes + PANEL_ROWS * strip_scale_bytes(type, chunks),
                        .ahead = address_ahead(ahead->from, ahead->done / lines),
                        .line_stride = ahead->window ? ahead->window / lines : CACHE_LINE,
                        .chunk_stride = ahead->window ? CACHE_LINE : lines * CACHE_LINE,
                        .chunks = chunks,
                        .scales = &scales,
                        .type = type,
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
        strip.line_stride = strip.chunk_stride = 0; /* all has been asked for */
    }
    UNROLLED (int tile = PACKED_TILE; tile >= 1; tile--) {
        if (tile <= QUANTISED_TILE)
            done = multiply_tiles(packed, strip, x, done, tokens, tile, sums);
    }
}

#define QUANTISED_KERNEL(name, kind, bits)                                                  \
    static void name(const block_info *type, const uint8_t *strip, const read_ahead *ahead, \
                     int chunks, const quantised_strip *x, int tokens, float *sums) {       \
        multiply_strip(name, kind, bits, type, strip, ahead, chunks, x, tokens, sums);      \
    }
QUANTISED_KERNEL(multiply_chunk_4, SCALING_CHUNK, 4)
QUANTISED_KERNEL(multiply_chunk_5, SCALING_CHUNK, 5)
QUANTISED_KERNEL(multiply_chunk_8, SCALING_CHUNK, 8)
QUANTISED_KERNEL(multiply_chunk_minimum_2, SCALING_CHUNK_MINIMUM, 2)
QUANTISED_KERNEL(multiply_chunk_minimum_3, SCALING_CHUNK_MINIMUM, 3)
QUANTISED_KERNEL(multiply_chunk_minimum_4, SCALING_CHUNK_MINIMUM, 4)
QUANTISED_KERNEL(multiply_chunk_minimum_5, SCALING_CHUNK_MINIMUM, 5)
QUANTISED_KERNEL(multiply_chunk_minimum_6, SCALING_CHUNK_MINIMUM, 6)
QUANTISED_KERNEL(multiply_chunk_minimum_8, SCALING_CHUNK_MINIMUM, 8)
QUANTISED_KERNEL(multiply_pair_minimum_4, SCALING_PAIR_MINIMUM, 4)
QUANTISED_KERNEL(multiply_chunk_exponent_4, SCALING_CHUNK_EXPONENT, 4)
QUANTISED_KERNEL(multiply_chunk_table_4, SCALING_CHUNK_TABLE, 4)
QUANTISED_KERNEL(multiply_group_3, SCALING_GROUP, 3)
QUANTISED_KERNEL(multiply_group_6, SCALING_GROUP, 6)
QUANTISED_KERNEL(multiply_group_minimum_2, SCALING_GROUP_MINIMUM, 2)
QUANTISED_KERNEL(multiply_group_minimum_4, SCALING_GROUP_MINIMUM, 4)
QUANTISED_KERNEL(multiply_group_minimum_5, SCALING_GROUP_MINIMUM, 5)
QUANTISED_KERNEL(multiply_group_float_4, SCALING_GROUP_FLOAT, 4)
