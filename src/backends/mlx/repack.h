/* A row of any weight type, rewritten in one of the layouts that MLX multiplies. */
#pragma once

#include "backends/mlx/library.h"
#include "quant/quant.h"

typedef struct row_format {
    mx_layout layout;
    mx_type type;        /* of floats or affine scales, and so of the rows that it multiplies */
    bool is_requantised; /* the codes are new ones, for the decoded values */
    bool has_factors;    /* each row is stored divided by a factor of its own */
    int level_step;      /* unless 0, codes count such steps through the type's table of levels */
} row_format;

/* What repacking found out about one weight so far. It starts as zeros. */
typedef struct row_findings {
    float largest;        /* of the weights' sizes, where they might not suit 16-bit floats */
    bool has_mixed_scale; /* an NVFP4 row whose blocks do not share their outer scale */
} row_findings;

typedef struct repacked_row {
    uint8_t *parts[MX_PARTS];
    float *factor; /* if the format has them */
} repacked_row;

row_format repack_format(block_type type, int64_t columns);
/* If the findings rule `format` out, changes it to the next best and returns true. */
bool repack_reconsider(row_format *format, block_type type, int64_t columns, row_findings found);

mx_type repack_part_type(row_format format, int part);
/* In elements of the part's type; 0 if the layout lacks the part. */
int64_t repack_part_columns(row_format format, int part, int64_t columns);

void repack_row(block_type type, const uint8_t *source, int64_t columns, row_format format,
                repacked_row out, row_findings *found);
