/* A matrix as its file holds it. */
#pragma once

#include "quant/packing.h"

/* The bytes stay mapped for as long as the plan lives. Two ops may name the same bytes, as a tied
 * output head does. Back ends read through weight_rows, which hides the packing. */
typedef struct weight {
    const char *name;
    block_type type;
    int64_t rows;    /* outputs */
    int64_t columns; /* inputs; a multiple of 32 if quantised */
    const uint8_t *data;
    matrix_packing packing;
    /* If set, its rows are this matrix's columns, decoded. `packing` then only picks rows. */
    const struct weight *transposes;
    bool may_be_rounded; /* a back end may hold it in 16 bits, though it is F32 */
} weight;

static inline size_t weight_row_bytes(const weight *w) {
    return block_row_bytes(w->type, w->columns);
}

static inline uint64_t weight_bytes(const weight *w) { return w->rows * weight_row_bytes(w); }

/* Rows as consecutive blocks of their type: in place, or gathered in `scratch`, which has room for
 * `count` times weight_row_bytes. To read a whole matrix, ask for 32 rows or so at a time. */
row_run weight_rows(const weight *w, int64_t first, int64_t count, uint8_t *scratch);

static inline const uint8_t *weight_row(const weight *w, int64_t row, uint8_t *scratch) {
    return weight_rows(w, row, 1, scratch).data;
}

/* The matrix of `count` rows, `step` apart, from `first` on. */
weight weight_pick_rows(weight w, int64_t first, int64_t count, int64_t step);

enum { MAX_TRANSPOSED_COLUMNS = 1 << 12 };

/* In floats, which are F16 if `w` is quantised. `w` must last as long as the result. */
weight weight_transpose(const weight *w);

/* Whether every zero point is the middle code, or there are none. */
bool weight_is_centred(const weight *w);

/* Lets the system drop the file's pages that hold these rows. They can still be read. */
void weight_release_rows(const weight *w, int64_t first, int64_t count);
