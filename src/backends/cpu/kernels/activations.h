/* Rounds activations to the int8 strips of layout.h. */
#pragma once

#include <stdlib.h>

#include "backends/cpu/kernels/vector.h"
#include "base/half.h"

enum { STRIP_GROUPS = STRIP_COLUMNS / 16 };

typedef int8_t signed_bytes __attribute__((vector_size(VECTOR_BYTES)));

/* Magnitudes are compared as integers, among which NaN is the largest, so a NaN spoils the scale
 * and is not lost on the way to the sampler. */
INLINE float peak_of(const float *x, int count) {
    int32_t peak_bits = 0;
    for (int i = 0; i < count; i++) {
        int32_t bits = (int32_t)(float_bits(x[i]) & 0x7fffffff);
        peak_bits = bits > peak_bits ? bits : peak_bits;
    }
    return float_from_bits((uint32_t)peak_bits);
}

/* Writes `count` codes and returns their scale. */
INLINE float quantise(const float *x, int count, int8_t *codes) {
    float peak = peak_of(x, count);
    floats inverse = splat(peak > 1e-30F ? 127 / peak : 0);
    for (int i = 0; i < count; i += LANES) {
        floats rounded = multiply_add(load_floats(x + i), inverse, splat(ROUNDER));
        store_int8(codes + i, (ints)((words)rounded - float_bits(ROUNDER)));
    }
    return peak / 127;
}

/* For each group of 16 codes, adds the first two of each four in a word's low half and the second
 * two in its high half. What is added is a code's magnitude, or else the code plus 128. */
INLINE void add_groups(const int8_t *codes, bool magnitudes, uint32_t halves[STRIP_GROUPS]) {
    uint32_t fours[STRIP_COLUMNS / 4];
    for (int i = 0; i < STRIP_COLUMNS; i += VECTOR_BYTES) {
        signed_bytes values = (signed_bytes)load_words(codes + i), negative = values < 0;
        words bytes =
            magnitudes ? (words)((values ^ negative) - negative) : (words)values ^ each_byte(0x80);
        store_floats(fours + i / 4, (floats)((bytes & 0x00ff00ffU) + (bytes >> 8 & 0x00ff00ffU)));
    }
    for (int i = 0; i < STRIP_GROUPS; i++)
        halves[i] = fours[4 * i] + fours[4 * i + 1] + fours[4 * i + 2] + fours[4 * i + 3];
}

INLINE int32_t both_halves(uint32_t halves) {
    return (int32_t)((halves & 0xffff) + (halves >> 16));
}

/* The start that takes `zero` times each of `count` codes off, given their halves. */
INLINE int32_t start_of(uint32_t halves, uint32_t count, uint32_t zero) {
    uint32_t low = (64 * count - (halves & 0xffff)) * zero;
    uint32_t high = (64 * count - (halves >> 16)) * zero;
    return (int32_t)(PAIRED_PARTIALS ? (low & 0xffff) | high << 16 : low + high);
}

INLINE void sum_strip(quantised_strip *x) {
    uint32_t halves[STRIP_GROUPS];
    add_groups(x->codes, false, halves);
    for (int i = 0; i < STRIP_GROUPS; i++) {
        x->group_starts[i] = start_of(halves[i], 16, 32);
        x->group_sums[i] = (int16_t)(both_halves(halves[i]) - 128 * 16);
    }
    for (int c = 0; c < STRIP_CHUNKS; c++)
        x->chunk_sums[c] = (int16_t)(x->group_sums[2 * c] + x->group_sums[2 * c + 1]);
}

static void quantise_strip(const float *x, int chunks, quantised_strip *out) {
    float padded[STRIP_COLUMNS];
    if (chunks < STRIP_CHUNKS) {
        memset(padded, 0, sizeof padded);
        x = memcpy(padded, x, sizeof *x * chunks * CHUNK_COLUMNS);
    }
    float scale = quantise(x, STRIP_COLUMNS, out->codes);
    sum_strip(out);
    uint32_t halves[STRIP_GROUPS];
    add_groups(out->codes, true, halves);
    int is_flat = 0, is_one_sided = 0;
    for (int i = 0; i < STRIP_GROUPS; i++) {
        int32_t magnitude = both_halves(halves[i]);
        is_flat |= magnitude > MAX_GROUP_MAGNITUDE;
        is_one_sided |= magnitude + abs(out->group_sums[i]) > 2 * MAX_GROUP_MAGNITUDE;
    }
    out->scale = is_flat ? 0 : scale;
    out->flat_scale = is_flat ? scale : 0;
    out->unsigned_scale = is_one_sided ? 0 : scale;
    out->unsigned_flat_scale = is_one_sided ? scale : 0;
}

/* The even or the odd columns of a flat strip, as a strip that is not flat. */
static void halve_strip(const quantised_strip *flat, int parity, quantised_strip *out) {
    for (int i = 0; i < STRIP_COLUMNS; i += VECTOR_BYTES)
        store_floats(out->codes + i,
                     (floats)(load_words(flat->codes + i) & 0x00ff00ffU << 8 * parity));
    out->scale = out->unsigned_scale = flat->flat_scale;
    out->flat_scale = out->unsigned_flat_scale = 0;
    sum_strip(out);
}

/* Each `span` chunks share a scale. */
INLINE void quantise_spans(const float *x, int chunks, int span, quantised_strip *out) {
    int columns = span * CHUNK_COLUMNS;
    for (int c = 0; c < chunks; c += span, x += columns)
        out->chunk_scales[c] = quantise(x, columns, out->codes + c * CHUNK_COLUMNS);
    uint32_t halves[STRIP_GROUPS];
    add_groups(out->codes, false, halves);
    for (int c = 0; c < chunks; c += span) {
        uint32_t sum = 0;
        for (int i = 0; i < 2 * span; i++) sum += halves[2 * c + i];
        out->chunk_starts[c] = start_of(sum, columns, 1);
        out->scaled_chunk_sums[c] =
            out->chunk_scales[c] * (float)(both_halves(sum) - 128 * columns);
    }
}

static void quantise_chunks(const float *x, int chunks, quantised_strip *out) {
    quantise_spans(x, chunks, 1, out);
}

static void quantise_pairs(const float *x, int chunks, quantised_strip *out) {
    quantise_spans(x, chunks, 2, out);
}
