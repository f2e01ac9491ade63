/* Weights on the device: loading them, looking rows up and multiplying. */
#pragma once

#include "backends/mlx/library.h"
#include "base/thread_pool.h"
#include "plan/weight.h"

/* The rows of one or more weights, end to end. Experts' are cut into a stack of equal matrices. */
typedef struct matrix {
    mx_matrix stored;
    mx_type type;          /* that its inputs are rounded to */
    int32_t rows;          /* of each matrix in a stack */
    mx_array *row_factors; /* [rows], or [stack, 1, rows]; or NULL */
    mx_array *bias;        /* likewise */
    uint64_t bytes;
} matrix;

typedef struct matrix_source {
    const weight *weight;
    const float *bias; /* or NULL */
} matrix_source;

/* Whether two weights may be sources of one matrix. */
bool matrix_can_join(const weight *a, const weight *b);
/* `stack` is 0 for a single matrix. Call it outside mx_enter, so that other models keep running.
 * Even after a failure, `m` must be freed. */
lathe_status matrix_load(matrix *m, const matrix_source *sources, int32_t count, int32_t stack,
                         thread_pool *threads, int thread_count, lathe_error *error);
void matrix_free(matrix *m);

/* As 32-bit floats. */
mx_array *matrix_look_up(const matrix *m, const mx_array *rows);

typedef struct product {
    mx_array *x;
    /* Neither x nor the result can overflow 16-bit floats. Other rows are scaled down and back. */
    bool is_modest;
    const mx_array *chosen; /* matrices of a stack; or NULL */
    bool is_sorted;         /* `chosen` never falls */
} product;

/* The result is in the matrix's type or in 32-bit floats. */
mx_array *matrix_multiply(const matrix *m, product p);
/* a + b in 32-bit floats, as one kernel whatever their types. */
mx_array *matrix_add(mx_array *a, mx_array *b);
