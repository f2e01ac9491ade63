/* Products in int16, which x86 multiplies twice as fast as floats: 16-bit weights, and both halves
 * of attention. layout.h says why no sum overflows. */
#pragma once

#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/rows.h"

typedef int16_t half_vector __attribute__((vector_size(2 * LANES)));

INLINE void store_rounded(int16_t *to, floats x, floats inverse) {
    ints rounded = (ints)multiply_add(x, inverse, splat(ROUNDER));
    half_vector codes = __builtin_convertvector(rounded, half_vector);
    memcpy(to, &codes, sizeof codes);
}

INLINE floats load_padded(const float *x, int at, int count) {
    return at + LANES <= count ? load_floats(x + at) : load_some(x + at, count - at);
}

/* In units of the peak, so that no square overflows or vanishes. */
INLINE float length_in_peaks(const float *x, int count, float peak) {
    floats inverse = splat(1 / peak), squares = {0};
    for (int i = 0; i < count; i += LANES) {
        floats part = load_padded(x, i, count) * inverse;
        squares = multiply_add(part, part, squares);
    }
    return sqrtf(add_lanes(squares));
}

static float round_to_shorts(short_limits limits, const float *x, int count, int16_t *codes) {
    float peak = peak_of(x, count), scale = peak * 0; /* NaN unless all are finite */
    if (peak > 1e-30F && scale == 0) {
        float by_length = limits.length ? length_in_peaks(x, count, peak) / limits.length : 0;
        scale = peak * fmaxf(by_length, 1 / limits.peak);
        if (limits.in_powers_of_two)
            scale = float_from_bits((float_bits(scale) + 0x7fffff) & 0x7f800000);
    }
    floats inverse = splat(scale > 0 ? 1 / scale : 0);
    for (int i = 0; i < count; i += LANES)
        store_rounded(codes + i, load_padded(x, i, count), inverse);
    return scale;
}

static void round_shares(const float *shares, const float *factors, int count, short_strip *out) {
    floats sums = {0}, peaks = {0};
    for (int i = 0; i < count; i += LANES) {
        floats share = load_floats(shares + i) * load_floats(factors + i);
        sums += share;
        peaks = larger(share, peaks);
    }
    float by_sum = add_lanes(sums) / SHARES_SUM, by_peak = largest_lane(peaks) / INT16_MAX;
    out->scale = by_peak > by_sum ? by_peak : by_sum; /* which keeps a NaN */
    floats inverse = splat(out->scale > 1e-36F ? 1 / out->scale : 0);
    for (int i = 0; i < count; i += LANES)
        store_rounded(out->codes + i, load_floats(shares + i) * load_floats(factors + i), inverse);
}

INLINE void multiply_short_tile(const short_product *p, int first, int tokens) {
    const short_strip *x = p->x + first;
    ints totals[FLOAT_TILE][2];
    UNROLLED (int t = 0; t < tokens; t++) totals[t][0] = totals[t][1] = (ints){0};
    for (int i = 0, column = 0; i < p->piece_count; i++) {
        const short_piece piece = p->pieces[i];
        for (size_t at = 0; at < p->pairs * 2 * (size_t)VECTOR_BYTES; at += 2 * VECTOR_BYTES) {
            UNROLLED (size_t line = 0; line < 2 * VECTOR_BYTES; line += CACHE_LINE)
                prefetch_floats(&piece.ahead, at + line, tokens);
            if (tokens == FLOAT_TILE) /* the next tile's activations */
                prefetch_near(x + tokens, sizeof *x * tokens / STRIP_COLUMNS * column);
            ints low = (ints)load_words(piece.codes + at);
            ints high = (ints)load_words(piece.codes + at + VECTOR_BYTES);
            UNROLLED (int t = 0; t < tokens; t++) {
                ints pair = splat_word(x[t].codes + column);
                totals[t][0] = dot_pairs(totals[t][0], low, pair);
                totals[t][1] = dot_pairs(totals[t][1], high, pair);
            }
            column += 2;
        }
    }
    UNROLLED (int h = 0; h < 2; h++) {
        floats row_scales = p->row_scales ? load_floats(p->row_scales + h * LANES) : splat(1);
        UNROLLED (int t = 0; t < tokens; t++) {
            float *sum = p->sums + (first + t) * p->sums_stride + h * LANES;
            store_floats(sum, multiply_add(to_floats(totals[t][h]), row_scales * x[t].scale,
                                           p->adds ? load_floats(sum) : (floats){0}));
        }
    }
}

static void multiply_shorts(const short_product *product) {
    static const int tiles[] = {12, 8, 6, 4, 3, 2, 1};
    short_product p = *product; /* a copy, which the stores cannot alias */
    int done = 0;
    UNROLLED (int i = 0; i < 7; i++) {
        if (tiles[i] > FLOAT_TILE) continue;
        for (; done + tiles[i] <= p.tokens; done += tiles[i])
            multiply_short_tile(&p, done, tiles[i]);
    }
}
