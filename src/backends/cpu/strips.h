/* Activations, prepared for the matrices that will multiply them. */
#pragma once

#include "backends/cpu/matrix.h"

/* A set of input_form, one bit each. */
typedef unsigned form_set;
enum { EVERY_FORM = (1 << INPUT_FORM_COUNT) - 1 };
static inline form_set form_of(const packed_matrix *m) { return m ? 1U << m->form : 0; }

/* Each form is NULL unless asked for. They are [strip][token], so that a strip of weights stays in
 * the first-level cache while every token streams past it. */
typedef struct input_strips {
    int tokens;
    int64_t columns;
    float_strip *floats;
    short_strip *shorts;
    quantised_strip *quantised[INPUT_FORM_COUNT]; /* by form, from INPUT_CHUNKS on */
} input_strips;

size_t strips_bytes(int64_t tokens, int64_t columns, form_set forms);
input_strips strips_lay_out(void *memory, int tokens, int64_t columns, form_set forms);

void strips_write(const input_strips *to, int token, const float *x, const cpu_kernels *kernels);
void strips_copy(const input_strips *to, int token, const input_strips *from, int from_token);

/* Neighbouring panels that take turns at each strip of activations, while that is in the cache. */
typedef struct panel_run {
    int64_t first;
    int count; /* 1 for a matrix that stays in its file */
    /* They are part of this span of panels, which the thread reads in order, and then goes on to
     * `next`. A span of 0 is the whole matrix, and NULL is the bytes that follow it. */
    int64_t span_first, span_count;
    const uint8_t *next;
} panel_run;

/* sums[panel][token][row] = panel * x[token] + bias. `bias` is the whole matrix's, or NULL.
 * `scratch` has room for matrix_scratch_bytes. */
void strips_multiply(const input_strips *x, const packed_matrix *m, panel_run run,
                     const float *bias, uint8_t *scratch, float *sums);
