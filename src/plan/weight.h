/* A matrix as its file holds it. */
#pragma once

#include "quant/quant.h"

/* The bytes stay mapped for as long as the plan lives. Two ops may name the same bytes, as a tied
 * output head does. The fields after `data` are zero where rows and their blocks simply follow one
 * another. Back ends read through weight_row, which hides them. */
typedef struct weight {
    const char *name;
    block_type type;
    int64_t rows;    /* outputs */
    int64_t columns; /* inputs; a whole number of blocks */
    const uint8_t *data;
    size_t row_stride;    /* in bytes, if rows are interleaved with others or transposed */
    size_t column_stride; /* in bytes, for transposed floats */
    /* MXFP4 as safetensors holds it: `data` has 16 bytes of codes a block, neighbours sharing a
     * byte, and this has the block's exponent. Its rows are a sixteenth as far apart. */
    const uint8_t *exponents;
} weight;

static inline size_t weight_row_bytes(const weight *w) {
    return block_row_bytes(w->type, w->columns);
}

static inline uint64_t weight_bytes(const weight *w) { return w->rows * weight_row_bytes(w); }

/* The row as consecutive blocks of its type: in place, or gathered in `scratch`, which has room for
 * weight_row_bytes. */
const uint8_t *weight_row(const weight *w, int64_t row, uint8_t *scratch);

/* Lets the system drop the file's pages that hold these rows. They can still be read. */
void weight_release_rows(const weight *w, int64_t first, int64_t count);
