/* Writing weights in the layout of matrix.h. */
#pragma once

#include "backends/cuda/matrix.h"
#include "plan/weight.h"

/* Without its pointers. */
cuda_matrix repack_shape(const weight *source, bool is_gated);

/* One side of a strip. */
typedef struct side_rows {
    const uint8_t *rows[CUDA_SIDE]; /* NULL past the matrix's end */
    int side;
    bool keeps_remainders; /* of floats: what their rounding to f16 left out */
} side_rows;

/* Into a strip that began as zeros. Returns the side's unit, and raises `longest` to a bound on the
 * length of each row. */
uint8_t repack_side(const cuda_matrix *shape, const weight *source, const side_rows *from,
                    uint8_t *strip, float *longest);
