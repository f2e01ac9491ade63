/* The CPU's inner loops, as one table for each instruction set.
 *
 * Every kernel treats each token alike, whatever else is in the call, and adds floats in one fixed
 * order. That is what makes logits independent of batching, chunking and threads. */
#pragma once

#include "backends/cpu/layout.h"
#include "backends/cpu/low_bit.h"
#include "backends/cpu/prefetch.h"
#include "lathe.h"
#include "plan/adapter.h"

/* sums[token][row] += strip * x[token], for one strip of a quantised panel. */
typedef void quantised_kernel(const block_info *type, const uint8_t *strip, const read_ahead *ahead,
                              int chunks, const quantised_strip *x, int tokens,
                              float *sums /* [tokens][panel_rows] */);

/* sums[token][row] += weights[column][row] * x[token][column], for a panel's worth of rows. */
typedef struct float_product {
    const uint8_t *weights;
    size_t column_stride; /* in bytes */
    int columns;
    read_ahead ahead;
    const float *x; /* tokens are a float_strip apart */
    int tokens;
    float *sums;
    size_t sums_stride; /* in floats */
} float_product;

typedef struct short_piece {
    const uint8_t *codes; /* [pair of columns][row][2] */
    read_ahead ahead;
} short_piece;

/* sums[token][row] = weights[row] . x[token] in int16, for a panel's worth of rows. Its columns,
 * at most a strip of them, may lie in several pieces. */
typedef struct short_product {
    const short_piece *pieces;
    int piece_count, pairs;  /* of columns, in each piece */
    const float *row_scales; /* or NULL for ones */
    const short_strip *x;
    int tokens;
    float *sums;
    size_t sums_stride; /* in floats */
    bool adds;          /* to what is in `sums` */
} short_product;

/* One token of the delta rule, for a slab of one head's columns that is two panels wide. */
typedef struct delta_step {
    const float *from; /* [key_size][2 * panel_rows]; may be `to` */
    float *to;
    int key_size;
    int columns;              /* that `value` and `out` have; the rest of the slab is padding */
    const float *query, *key; /* [key_size] */
    float query_dot_key;
    const float *value;
    float decay, rate;
    float *out;
} delta_step;

/* A run of tokens of Mamba-2's scan, for a slab of one head's columns that is one panel wide. */
typedef struct scan_stretch {
    const float *from; /* [state_size][panel_rows]; may be `to` */
    float *to;
    int state_size, tokens;
    int columns;                 /* that `x` and `out` have; the rest of the slab is padding */
    const float *x, *b, *c;      /* of the first token */
    const float *steps, *decays; /* [tokens] */
    float skip;
    float *out;                   /* C S + skip * x */
    int64_t x_stride, out_stride; /* from token to token; the first also for `b` and `c` */
} scan_stretch;

/* out[token].values[first_out + k] = scale * a[k] . x[token], for LOW_RANK_STEP rows of A. */
typedef struct shrinking {
    const uint16_t *a;
    int64_t a_stride;
    const float *x; /* [tokens][columns] */
    int columns, tokens;
    float scale;
    float_strip *out;
    int first_out;
} shrinking;

enum { GATHERED_ROWS = 4, GATHERED_HEADS = 4, GATHERED_COLUMNS = 64 };

/* Either half of attention, over keys that are rows at scattered addresses. Sizes are multiples of
 * those above; `count` need not be, but `rows` is filled up to one. */
typedef struct gathered_product {
    element_type element; /* f16 or int8 */
    const uint8_t *const *rows;
    size_t values_offset; /* from a key to its value; 0 if it has none */
    int count, columns, heads;
    float *vectors;      /* [heads][columns]: the queries, or the sums of weighted values */
    float_strip *scores; /* [heads] */
} gathered_product;

typedef struct cpu_kernels {
    const char *name;
    int panel_rows;
    /* By scaling and code bits; NULL where no file type needs one. */
    quantised_kernel *multiply_quantised[SCALING_COUNT][9];
    quantised_kernel *multiply_low_bit[TYPE_FIRST_AFFINE]; /* by type */
    void (*multiply_floats[ELEMENT_COUNT])(const float_product *product);

    /* These three are NULL where int16 is no faster than floats. */
    void (*multiply_shorts)(const short_product *product);
    /* Returns the scale, which is NaN unless `x` is finite. Zeros pad `codes` to a vector. */
    float (*round_to_shorts)(short_limits limits, const float *x, int count, int16_t *codes);
    /* Rounds shares * factors, of which none is negative. `count` is as for `exponentiate`. */
    void (*round_shares)(const float *shares, const float *factors, int count, short_strip *out);

    void (*quantise[INPUT_FORM_COUNT])(const float *x, int chunks, quantised_strip *out);
    void (*normalise)(const float *x, const float *gains, int count, float epsilon, float *out);
    void (*normalise_layer)(const layer_norm_op *norm, const float *x, int count, float *out);
    /* `x` is NULL for ones. */
    void (*gate)(activation how, const float *gates, const float *x, int64_t count, float *out);
    void (*scale)(scale_op how, const float *x, int64_t count, float *out);
    float (*dot)(const float *a, const float *b, int count);
    /* rows[tap] is the input that each tap weighs, or NULL for zeros. */
    void (*convolve)(const convolution_op *c, const float *const *rows, int64_t width, float *out);
    void (*shrink)(const shrinking *s);
    void (*delta_rule)(const delta_step *s);
    void (*scan)(const scan_stretch *run);
    /* Replaces each score by exp(score - peak), where peak is the largest; returns their sum.
     * `count` is a multiple of the panel's rows. */
    float (*exponentiate)(float *scores, int count, float *peak);
    /* out = out * out_factor + x * x_factor, for any count. */
    void (*blend)(float *out, float out_factor, const float *x, float x_factor, int count);
    void (*round_to_f16)(const float *x, int count, uint16_t *out);
    void (*score_gathered)(const gathered_product *p);
    void (*weigh_gathered)(const gathered_product *p);
} cpu_kernels;

extern const cpu_kernels cpu_kernels_plain, cpu_kernels_avx2, cpu_kernels_avxvnni,
    cpu_kernels_avx512, cpu_kernels_neon, cpu_kernels_i8mm;

/* This architecture's instruction sets from the plainest up, and then NULL. */
const char *cpu_level_name(int index);

/* The best table that this processor runs, capped by the environment variable LATHE_CPU. */
lathe_status cpu_kernels_choose(const cpu_kernels **kernels, lathe_error *error);
