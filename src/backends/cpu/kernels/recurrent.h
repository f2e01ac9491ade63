/* One token's work in the recurrent ops. */
#pragma once

#include "backends/cpu/kernels/rows.h"

INLINE void convolve_some(const convolution_op *c, const float *const *rows, int64_t width,
                          int64_t at, int count, float *out) {
    floats sum = c->bias ? load_some(c->bias + at, count) : splat(0);
    for (int tap = 0; tap < c->taps; tap++)
        if (rows[tap])
            sum = multiply_add(load_some(c->filters + tap * width + at, count),
                               load_some(rows[tap] + at, count), sum);
    store_some(out + at, c->is_linear ? sum : times_sigmoid(sum, sum), count);
}

static void convolve(const convolution_op *c, const float *const *rows, int64_t width, float *out) {
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES) convolve_some(c, rows, width, at, LANES, out);
    if (at < width) convolve_some(c, rows, width, at, (int)(width - at), out);
}

/* The new state is decay * S + k delta, so the query can read the old one in the key's own pass. */
static void delta_rule(const delta_step *given) {
    enum { VECTORS = 4, COLUMNS = VECTORS * LANES };
    const delta_step s = *given; /* a copy, which the stores cannot alias */
    float row[COLUMNS] = {0};
    memcpy(row, s.value, s.columns * sizeof *row);
    floats recalled[VECTORS] = {0}, read[VECTORS] = {0}, deltas[VECTORS];
    for (int64_t i = 0; i < s.key_size; i++)
        UNROLLED (int v = 0; v < VECTORS; v++) {
            floats state = load_floats(s.from + i * COLUMNS + v * LANES);
            recalled[v] = multiply_add(state, splat(s.key[i]), recalled[v]);
            read[v] = multiply_add(state, splat(s.query[i]), read[v]);
        }
    UNROLLED (int v = 0; v < VECTORS; v++) {
        deltas[v] = (load_floats(row + v * LANES) - recalled[v] * s.decay) * s.rate;
        store_floats(row + v * LANES, read[v] * s.decay + deltas[v] * s.query_dot_key);
    }
    memcpy(s.out, row, s.columns * sizeof *row);
    for (int64_t i = 0; i < s.key_size; i++) {
        floats key = splat(s.key[i]);
        UNROLLED (int v = 0; v < VECTORS; v++) {
            floats faded = load_floats(s.from + i * COLUMNS + v * LANES) * s.decay;
            store_floats(s.to + i * COLUMNS + v * LANES, multiply_add(deltas[v], key, faded));
        }
    }
}
