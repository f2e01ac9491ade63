/* Mamba-2's scan. Several tokens pass over each row of the state while it is in registers. Each
 * does what it would do alone, so the bits do not depend on how they are grouped. */
#pragma once

#include "backends/cpu/kernels/vector.h"

/* A token keeps five vectors in registers. */
enum { SCAN_TILE = FLOAT_TILE >= 8 ? 4 : 2 };

INLINE void scan_tile(const scan_stretch *run, const float *from, int first, int count) {
    const scan_stretch s = *run; /* a copy, which the stores cannot alias */
    floats inputs[SCAN_TILE][2], outputs[SCAN_TILE][2], decays[SCAN_TILE];
    float row[PANEL_ROWS] = {0};
    bool is_whole = s.columns == PANEL_ROWS;
    UNROLLED (int t = 0; t < count; t++) {
        const float *x = s.x + (first + t) * s.x_stride;
        if (!is_whole) x = memcpy(row, x, s.columns * sizeof *x);
        decays[t] = splat(s.decays[first + t]);
        UNROLLED (int v = 0; v < 2; v++) {
            inputs[t][v] = load_floats(x + v * LANES) * s.steps[first + t];
            outputs[t][v] = load_floats(x + v * LANES) * s.skip;
        }
    }
    const float *b = s.b + first * s.x_stride, *c = s.c + first * s.x_stride;
    for (int64_t i = 0; i < s.state_size; i++) {
        floats state[2];
        UNROLLED (int v = 0; v < 2; v++) state[v] = load_floats(from + i * PANEL_ROWS + v * LANES);
        UNROLLED (int t = 0; t < count; t++) {
            floats write = splat(b[t * s.x_stride + i]), read = splat(c[t * s.x_stride + i]);
            UNROLLED (int v = 0; v < 2; v++) {
                state[v] = multiply_add(state[v], decays[t], inputs[t][v] * write);
                outputs[t][v] = multiply_add(state[v], read, outputs[t][v]);
            }
        }
        UNROLLED (int v = 0; v < 2; v++) store_floats(s.to + i * PANEL_ROWS + v * LANES, state[v]);
    }
    UNROLLED (int t = 0; t < count; t++) {
        float *out = s.out + (first + t) * s.out_stride;
        UNROLLED (int v = 0; v < 2; v++)
            store_floats((is_whole ? out : row) + v * LANES, outputs[t][v]);
        if (!is_whole) memcpy(out, row, s.columns * sizeof *out);
    }
}

static void scan_slab(const scan_stretch *run) {
    int t = 0;
    for (; t + SCAN_TILE <= run->tokens; t += SCAN_TILE)
        scan_tile(run, t ? run->to : run->from, t, SCAN_TILE);
    for (; t < run->tokens; t++) scan_tile(run, t ? run->to : run->from, t, 1);
}
