/* How a file packs a matrix, and how its rows are gathered into blocks of its type.
 *
 * GGUF holds the blocks themselves. Safetensors files hold codes in one tensor, and scales, offsets
 * and zero points in others. Gathering only moves bits, so it loses nothing. */
#pragma once

#include "quant/quant.h"

/* What the matrix's own bytes hold. A word has 32 bits, and streams start at the lowest bit. */
typedef enum packing_kind {
    PACKING_BLOCKS,     /* [rows][blocks] */
    PACKING_TRANSPOSED, /* [columns][file_rows] floats */
    PACKING_STREAMS,    /* [rows] streams of codes */
    PACKING_GPTQ,       /* [words of a row's stream][file_rows] */
    PACKING_AWQ,        /* [columns][file_rows / 8] words, of rows 0, 2, 4, 6, 1, 3, 5, 7 */
    PACKING_NEIGHBOURS, /* as Q4_0's or MXFP4's blocks, but neighbours share a byte */
    PACKING_FLAT_Q4_K,  /* Q4_K blocks that run on from row to row; gathered as AFFINE4_G32_F32 */
    PACKING_GGUF_NVFP4, /* [rows] blocks of e4m3 scales[4] and then their groups' codes */
} packing_kind;

enum { GGUF_NVFP4_VALUES = 64, GGUF_NVFP4_BYTES = 36 };

/* Something that each group of values has. Strides are in bytes; 0 repeats an entry. */
typedef struct group_plane {
    const uint8_t *data; /* or NULL */
    size_t row_stride, group_stride;
} group_plane;

/* All zero for rows of blocks that simply follow one another. */
typedef struct matrix_packing {
    packing_kind kind;
    /* Row r is the file's row first_row + r * (1 + skipped_rows). */
    int64_t first_row, skipped_rows;
    int64_t file_rows; /* of the whole tensor, where it is stored by columns */

    /* A group is one block of the type or several; for NVFP4, 16 values. */
    int64_t group_rows, group_columns;
    group_plane scales;
    scale_format fp8_scales; /* other types keep their scales as the file has them */
    const uint8_t *offsets;  /* of affine types; laid out like the scales */
    /* NVFP4 has one more scale for each matrix of a stack. NULL stands for ones. */
    const float *matrix_scales;
    int64_t matrix_rows;
    /* A group's zero points are one stream down the rows, and row_stride leads to its next word.
     * Without them, zero is the middle code. */
    group_plane zeros;
    bool zeros_lack_one; /* as GPTQ's first format wrote them */
    bool codes_are_signed;

    /* [columns], or NULL. GPTQ's act-order scatters each group over the row. Gathering brings it
     * together: value i of a gathered row belongs to column column_order[i]. */
    const int32_t *column_order;
} matrix_packing;

typedef struct stored_matrix {
    block_type type;
    int64_t columns;
    const uint8_t *data;
    const matrix_packing *packing;
} stored_matrix;

/* Row i is the blocks at data + i * stride. */
typedef struct row_run {
    const uint8_t *data;
    size_t stride;
} row_run;

/* The rows in place, or gathered in `scratch`, which has room for count * block_row_bytes. What is
 * stored by columns gathers many times faster in runs of 32 rows than row by row. */
row_run packing_rows(stored_matrix m, int64_t first, int64_t count, uint8_t *scratch);

/* Whether every zero point of the first `count` rows is the middle code, or there are none. */
bool packing_is_centred(stored_matrix m, int64_t count);

/* Lets the system drop the file's pages that hold these rows. Where every row touches every page,
 * that is only worth doing if they are `all` the rows. */
void packing_release(stored_matrix m, int64_t first, int64_t count, bool all);
