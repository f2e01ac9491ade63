/* The first half of an adapter's product: A x. The second is an ordinary product in floats. */
#pragma once

#include "backends/cpu/kernels/rows.h"

enum { SHRINK_TILE = FLOAT_TILE >= 8 ? 4 : 2 }; /* tokens whose sums the registers hold */

INLINE void shrink_columns(const shrinking *s, const float *x, int at, int count, int tokens,
                           floats sums[SHRINK_TILE][LOW_RANK_STEP]) {
    floats a[LOW_RANK_STEP];
    UNROLLED (int k = 0; k < LOW_RANK_STEP; k++) a[k] = load_f16(s->a + k * s->a_stride + at);
    prefetch(s->a + LOW_RANK_STEP * s->a_stride, sizeof *s->a * LOW_RANK_STEP * at);
    prefetch(s->a + LOW_RANK_STEP * s->a_stride, sizeof *s->a * LOW_RANK_STEP * at + CACHE_LINE);
    UNROLLED (int t = 0; t < tokens; t++) {
        floats values = load_some(x + (size_t)t * s->columns + at, count);
        UNROLLED (int k = 0; k < LOW_RANK_STEP; k++)
            sums[t][k] = multiply_add(a[k], values, sums[t][k]);
    }
}

INLINE void shrink_tile(const shrinking *s, int first, int tokens) {
    const float *x = s->x + (size_t)first * s->columns;
    floats sums[SHRINK_TILE][LOW_RANK_STEP] = {0};
    int at = 0;
    for (; at + LANES <= s->columns; at += LANES) shrink_columns(s, x, at, LANES, tokens, sums);
    if (at < s->columns) shrink_columns(s, x, at, s->columns - at, tokens, sums);
    UNROLLED (int t = 0; t < tokens; t++)
        UNROLLED (int k = 0; k < LOW_RANK_STEP; k++) {
            s->out[first + t].values[s->first_out + k] = add_lanes(sums[t][k]) * s->scale;
        }
}

static void shrink(const shrinking *s) {
    int done = 0;
    for (; done + SHRINK_TILE <= s->tokens; done += SHRINK_TILE) shrink_tile(s, done, SHRINK_TILE);
    for (; done < s->tokens; done++) shrink_tile(s, done, 1);
}
